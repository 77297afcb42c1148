"""Renders results as text, JSON, HTML, figures and data frames. Nothing here runs or judges an experiment.

`dispatch` maps each class of `whyrl.results` to the module that words and serialises it. That module builds
a `document.Document`, from which the text, the page, the figures and the GIF are all drawn.
"""

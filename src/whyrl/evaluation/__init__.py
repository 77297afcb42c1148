"""Measurements of explanations, surrogates and agents, each with a confidence interval."""

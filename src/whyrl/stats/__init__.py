"""Confidence intervals, significance tests and successive halving."""

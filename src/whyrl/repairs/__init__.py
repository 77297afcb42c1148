"""Repairs of an agent (rule patches and retraining), and the audit of a reward function."""

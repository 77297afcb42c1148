"""Experiments that explain an episode: when it went wrong, why, and what would have worked."""

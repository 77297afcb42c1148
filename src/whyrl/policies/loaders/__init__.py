"""Loaders of agent files, one module per format."""

"""Stored formats, atomic writes, the episode store, and readers of other programs' logs."""

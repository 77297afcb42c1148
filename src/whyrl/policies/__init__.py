"""The policy protocol, its adapters, and a loader for each file format."""

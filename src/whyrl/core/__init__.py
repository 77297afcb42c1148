"""The types that runners and analyses share."""

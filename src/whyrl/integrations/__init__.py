"""Parts that run inside the user's own loop."""

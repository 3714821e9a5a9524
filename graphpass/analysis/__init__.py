"""Questions about a model. Each answer is plain data."""

"""Rewrites. Each takes a model and returns a new one."""

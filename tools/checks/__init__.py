"""Checks against other installs and releases, and on real sentences."""

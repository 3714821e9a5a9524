"""Pictures of models and of diffs.

A `Scene` holds every node with what is to be said of it. It is folded into views of a few dozen
boxes, and each view is laid out on its own.
"""

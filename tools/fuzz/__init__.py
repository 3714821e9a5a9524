"""Seeded searches for faults, which stock TensorFlow judges."""

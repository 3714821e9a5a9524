"""Test the proof and verification on mutated models, with stock TensorFlow as the judge."""

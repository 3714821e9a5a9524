"""What TensorFlow defines: messages, data types, ops and kernels, mostly as generated data."""

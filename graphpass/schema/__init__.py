"""What TensorFlow defines, as generated data: messages, data types, ops and kernels."""

"""Judge the static audit by stock TensorFlow, on seeded mutants."""

"""Load a model in stock TensorFlow. With OUT, save it with other input keys.

python -m tools.bench.wrapping MODEL [OUT]
"""

import sys

import tensorflow as tf


def main(source: str, output: str | None = None) -> None:
    model = tf.saved_model.load(source)
    if output is None:
        return
    signature = model.signatures["serving_default"]
    specs = signature.structured_input_signature[1]
    renamed = [tf.TensorSpec(spec.shape, spec.dtype, f"new_{key}") for key, spec in specs.items()]

    @tf.function(input_signature=renamed, autograph=False)
    def serve(*values: tf.Tensor) -> dict[str, tf.Tensor]:
        return signature(**dict(zip(specs, values, strict=True)))

    tf.saved_model.save(model, output, signatures=serve)


if __name__ == "__main__":
    main(*sys.argv[1:])

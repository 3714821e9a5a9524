"""The conversion as people write it today: python -m tools.bench.by_hand MODEL OUT"""

import sys
from typing import Any

import tensorflow as tf


def main(source: str, output: str) -> None:
    model = tf.saved_model.load(source)
    signature = model.signatures["serving_default"]
    specs = signature.structured_input_signature[1]

    def compute(*values: Any) -> list[Any]:
        return list(signature(**dict(zip(specs, values, strict=True))).values())

    @tf.function(autograph=False)
    def on_tpu(*values: Any) -> Any:
        return tf.compat.v1.tpu.rewrite(compute, list(values))

    body = on_tpu.get_concrete_function(*specs.values())

    @tf.function(input_signature=list(specs.values()), autograph=False)
    def serve(*values: Any) -> Any:
        return tf.raw_ops.TPUPartitionedCall(
            args=[*values, *body.captured_inputs],
            device_ordinal=tf.raw_ops.TPUOrdinalSelector(),
            Tout=[tensor.dtype for tensor in body.outputs],
            f=body,
        )

    tf.saved_model.save(model, output, signatures=serve)


if __name__ == "__main__":
    main(*sys.argv[1:])

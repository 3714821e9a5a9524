"""Print the median seconds of a request: python -m tools.bench.latency BATCH IMAGE_MODEL..."""

import statistics
import sys
import time
from collections.abc import Callable

import numpy as np
import tensorflow as tf

ROUNDS = 5


def loaded(path: str, batch: int) -> Callable[[], float]:
    v1 = tf.compat.v1
    session = v1.Session(graph=tf.Graph(), config=v1.ConfigProto(device_count={"CPU": 2}))
    with session.graph.as_default():
        signature = v1.saved_model.loader.load(session, ["serve"], path).signature_def["serve"]
    (image,) = signature.inputs.values()
    shape = (batch, *(dim.size for dim in image.tensor_shape.dim[1:]))
    feed = {image.name: np.random.default_rng(0).random(shape, np.float32)}

    def request() -> float:
        start = time.perf_counter()
        session.run([info.name for info in signature.outputs.values()], feed)
        return time.perf_counter() - start

    return request


if __name__ == "__main__":
    requests = [loaded(path, int(sys.argv[1])) for path in sys.argv[2:]]
    rounds = [[request() for request in requests] for _ in range(ROUNDS + 1)][1:]
    print(*map(statistics.median, zip(*rounds, strict=True)))

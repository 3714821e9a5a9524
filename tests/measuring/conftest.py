import numpy as np
import pytest

from tests.stock import save_module, weights


@pytest.fixture(scope="session")
def normed(tf, tmp_path_factory):
    """A convolution under a batch norm, a matrix held twice, a check, a table and dead weight."""
    kernel, dense = tf.Variable(weights(3, 3, 4, 32) / 6), tf.Variable(weights(32, 64) / 6)
    again, slot = tf.Variable(dense.numpy()), tf.Variable(weights(64, 64))
    norm = [tf.Variable(weights(32, seed=seed) ** 2 + 0.1) for seed in range(4)]
    names = tf.lookup.KeyValueTensorInitializer(np.arange(64), [f"c{n}" for n in range(64)])
    table = tf.lookup.StaticHashTable(names, "")

    def serve(x):
        tf.debugging.assert_less(x, 1e4)
        with tf.name_scope("conv"):
            hidden = tf.nn.batch_normalization(tf.nn.conv2d(x, kernel, 1, "SAME"), *norm, 1e-3)
        pooled = tf.reduce_mean(tf.nn.relu(hidden), [1, 2])
        with tf.name_scope("head"):
            y = pooled @ dense + tf.tanh(pooled) @ again
        return {"y": y, "label": table.lookup(tf.argmax(y, 1))}

    kept, path = [kernel, dense, again, slot, *norm, table], tmp_path_factory.mktemp("normed") / "m"
    spec = tf.TensorSpec([None, 6, 6, 4], name="x")
    return save_module(tf, path, kept, serving_default=(serve, spec))

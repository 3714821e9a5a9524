"""Small models of sequences, each written as one expression.

`h` is [batch, length, 4], `m` its mask [batch, length], `s` the scores of attention, and `n` the
length. `P` has 12 positions.
"""

from tests.stock import weights
from tests.verification.builders import graph

W, TABLE, P = weights(4, 4), weights(10, 4, seed=1), weights(12, 4, seed=2)
K2, K3 = weights(2, 4, 4, seed=3), weights(3, 4, 4, seed=4)
# From [batch, length, 4] to the same with any length.
LAYERS = [
    "attend(tf, h)",
    "h - tf.reduce_mean(h, 1, True)",
    "tf.nn.softmax(h, 1)",
    "tf.cumsum(h, 1)",
    "tf.cumsum(h, 1, reverse=True)",
    "h[:, ::-1]",
    "h[:, ::2]",
    "tf.nn.conv1d(h, K3, 1, 'SAME')",
    "tf.nn.conv1d(h, K2, 2, 'SAME')",
    "tf.nn.conv1d(tf.pad(h, [[0, 0], [2, 0], [0, 0]]), K3, 1, 'VALID')",
    "tf.nn.avg_pool1d(tf.pad(h, [[0, 0], [1, 1], [0, 0]], constant_values=2), 3, 2, 'VALID')",
    "tf.nn.max_pool1d(h, 3, 1, 'SAME')",
    "tf.concat([tf.ones([tf.shape(h)[0], 1, 4]), h], 1)",
    "fused_layer_norm(tf, h)",
    "recur(tf, h)[1]",
]
POOLS = [
    "h",
    "h[:, 0]",
    "h[:, -1]",
    "tf.reduce_sum(h, 1)",
    "tf.reduce_mean(h, 1)",
    "tf.reduce_max(h, 1)",
    "tf.reduce_min(h, [1, 2])",
    "recur(tf, h)[0]",
]
# Requests share a batch through all of these.
BY_ROW = [
    *LAYERS,
    *POOLS,
    "h[:, :1]",
    "h[:, 1:-1]",
    "h[:, -2:]",
    "h[:, : n - 1] - h[:, 1:]",
    "h[:, :6]",
    "tf.gather(h, 2, axis=1)",
    "tf.reverse(h, [1, 2])",
    "tf.reduce_prod(h, 1)",
    "tf.reduce_logsumexp(h, 1)",
    "tf.reduce_all(h > -1, 1)",
    "tf.reduce_max(tf.cast(h * 9, tf.int32) - 99, 1)",
    "tf.argmax(h, 1)",
    "tf.argmax(h, -1)",
    "tf.reduce_mean(s, [1, 2])",
    "tf.reduce_sum(tf.reshape(h, [tf.shape(h)[0], n * 4]), 1)",
    "tf.einsum('bt,btd->bd', 1 / m, h)",
    "tf.nn.softmax(s + (m[:, None] - 1) * 1e4)",
    "tf.nn.softmax(tf.where(ids[:, None] > 8, s, -1e9)) @ h",
    "tf.nn.softmax(tf.where(tf.range(n)[:, None] > tf.range(n), s, -1e9)) @ h",
    "tf.nn.softmax(tf.where(tf.range(n)[:, None] >= tf.range(n) - n + n, s, -1e9)) @ h",
    "tf.nn.softmax(s - 1e9 * (1 - tf.linalg.band_part(tf.ones([n, n]), -1, 0))) @ h",
    "merged_heads(tf, h)",
    "s + relative_bias(tf, n)",
    "h + tf.constant(P)[:n]",
    "h + tf.gather(P, tf.range(2, n + 2))",
    "h + tf.gather(P, tf.cumsum(tf.sign(ids), 1))",
    "h + tf.reshape(tf.gather(TABLE, tf.reshape(ids, [-1])), tf.shape(h))",
    "tf.concat(tf.split(h, 2, -1)[::-1], -1)",
    "tf.nn.conv1d(h, K3, 1, 'VALID')",
    "tf.math.top_k(h, 2)[0]",
]
BY_REQUEST = [
    "h / tf.cast(n, tf.float32)",
    "h * tf.cast(tf.size(s), tf.float32)",
    "h[:, 0] * tf.cast(tf.shape(h, tf.int64)[1] - 1, tf.float32)",
    "tf.reduce_mean(h)",
    "s + tf.gather(P[:6, 0], tf.abs(tf.range(n)[:, None] - tf.range(n)))",
    "tf.transpose(h, [1, 0, 2])",
    "h + tf.gather(P, tf.range(n) - n + 11)",
    "h + tf.constant(P)[:n][::-1]",
    "h + tf.reduce_mean(tf.constant(P)[:n], 0)",
    "h * tf.einsum('ii->', tf.ones([n, n]))",
    "tf.linalg.band_part(s, 2, 1)",
    "tf.cond(n > 2, lambda: 1.0, lambda: 3.0) * h",
    "tf.cast(60 // (ids - 77), tf.float32)[..., None] * h",
    "tf.nn.softmax(s) @ h",
]
REFUSED = [
    ("tf.reshape(h, [-1, 4])", "Identity"),
    ("tf.concat([h, h], 1)", "ConcatV2"),
    ("tf.concat([h, h[:, :1]], 1)", "ConcatV2"),
    ("tf.roll(h, 1, 1)", "Roll"),
    ("tf.tile(h, [1, 2, 1])", "Tile"),
    ("tf.gather(h, ids, batch_dims=1)", "GatherV2"),
    ("tf.nn.conv1d(h, K3, 2, 'SAME')", "Conv2D"),
    ("tf.nn.avg_pool1d(h, 3, 1, 'SAME')", "AvgPool"),
    ("tf.reduce_mean(ids, 1)", "Mean"),
    ("tf.math.top_k(m, 1)[0]", "TopKV2"),
    ("tf.linalg.inv(s)", "MatrixInverse"),
    ("tf.compat.v1.nn.fused_batch_norm(h[:, None], *W[:2])[0]", "FusedBatchNormV3"),
    ("h[:, 9]", "StridedSlice"),
    ("h[:, n // 2]", "StridedSlice"),
    ("h + tf.random.normal(tf.shape(h))", "AddV2"),
    ("tf.boolean_mask(h, ids > 0)", "Where"),
    ("tf.cond(n > 2, lambda: h, lambda: -h)", "StatelessIf"),
    ("recur(tf, h, lambda t: h[:, n - 1 - t])[0]", "StatelessWhile"),
    ("recur(tf, h, lambda t: h[:, t] + tf.gather(P, t))[0]", "StatelessWhile"),
    ("recur(tf, h, lambda t: tf.gather(TABLE, ids[:, t]))[0]", "StatelessWhile"),
    ("recur(tf, h, lambda t: tf.reduce_sum(h, 1))[0]", "StatelessWhile"),
]


def attend(tf, h):
    return tf.nn.softmax(tf.matmul(h, h, transpose_b=True)) @ h


def merged_heads(tf, h):
    """As BART has them, on one axis with the batch."""
    rows, n = tf.shape(h)[0], tf.shape(h)[1]
    heads = tf.transpose(tf.reshape(h, [rows, n, 2, 2]), [0, 2, 1, 3])
    return tf.reshape(attend(tf, tf.reshape(heads, [rows * 2, n, 2])), [rows, 2, n, 2])


def relative_bias(tf, n):
    """As T5 has it: far positions share an entry."""
    distance = tf.abs(tf.range(n)[:, None] - tf.range(n)[None])
    far = 2 + tf.cast(tf.math.log(tf.cast(distance, tf.float32) / 2) * 2, tf.int32)
    return tf.gather(P[:5, 0], tf.where(distance < 2, distance, tf.minimum(far, 4)))


def fused_layer_norm(tf, h):
    """As Keras 2 writes it."""
    count = tf.reduce_prod(tf.shape(h)[:2])
    given = tf.reshape(h, [1, count, 4, 1]), tf.ones([count]), tf.zeros([count])
    return tf.reshape(tf.compat.v1.nn.fused_batch_norm(*given, data_format="NCHW")[0], tf.shape(h))


def recur(tf, h, read=None):
    """The last state of a plain recurrence, and all of them."""

    def step(t, state, states):
        state = tf.tanh(state @ W + (read(t) if read else h[:, t]))
        return t + 1, state, states.write(t, state)

    n = tf.shape(h)[1]
    start = 0, tf.zeros([tf.shape(h)[0], 4]), tf.TensorArray(tf.float32, n, element_shape=[None, 4])
    _, last, states = tf.while_loop(lambda t, *_: t < n, step, start)
    return last, tf.transpose(states.stack(), [1, 0, 2])


def text_model(tf, expression):
    def build(ids):
        m, h = tf.cast(ids > 0, tf.float32), tf.tensordot(tf.gather(TABLE, ids), W, 1)
        scope = {"m": m, "h": h, "ids": ids, "s": tf.matmul(h, h, transpose_b=True)}
        return eval(expression, {"tf": tf, "n": tf.shape(ids)[1], **globals(), **scope})

    whole = graph(tf, build, ids=("int32", [None, None]))
    return tf.compat.v1.graph_util.extract_sub_graph(whole, ["y0"])

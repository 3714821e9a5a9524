"""Small models with many kinds of ops and objects. This imports TensorFlow.

python -m tools.fuzz.judge_audit.models FOLDER
"""

import collections
import sys
from pathlib import Path
from typing import Any

import tensorflow as tf

from tools.fuzz.sabotage import models
from tools.fuzz.sabotage.models import ROWS, function, normal
from tools.fuzz.sabotage.subjects import OWN, WORDS

v1 = tf.compat.v1
_TEXTS = tf.TensorSpec([None], tf.string, "words")
_COLUMN = tf.lookup.TextFileIndex


def images(path: Path) -> None:
    root = tf.Module()
    root.kernel, root.depth = tf.Variable(normal(3, 3, 3, 4)), tf.Variable(normal(3, 3, 4, 2))

    def serve(image: Any) -> Any:
        h = tf.pad(image, [[0, 0], [1, 1], [1, 1], [0, 0]], "REFLECT")
        h = tf.nn.bias_add(tf.nn.conv2d(h, root.kernel, 1, "VALID"), normal(4))
        h = v1.nn.fused_batch_norm(h, *[abs(normal(4))] * 4, is_training=False)[0]
        h = tf.nn.depthwise_conv2d(tf.nn.relu(h), root.depth, [1] * 4, "SAME")
        h = tf.nn.depth_to_space(tf.nn.max_pool2d(h, 2, 2, "VALID"), 2)
        h = tf.nn.avg_pool2d(tf.image.resize(h, [4, 4]), 2, 1, "SAME")
        h = tf.nn.conv2d_transpose(h, normal(2, 2, 3, 2), [tf.shape(h)[0], 8, 8, 3], 2)
        scores = tf.reshape(tf.reduce_mean(h + image, [1, 2], True), [-1, 3]) @ normal(3, 5)
        return {"scores": tf.nn.softmax(scores), "label": tf.argmax(scores, 1)}

    tf.saved_model.save(root, str(path), function(serve, tf.TensorSpec([None, 8, 8, 3])))


def sequences(path: Path) -> None:
    root = tf.Module()
    root.rows, root.w = tf.Variable(normal(5, 6)), tf.Variable(normal(6, 2, 3))

    def serve(x: Any) -> Any:
        ids = tf.raw_ops.Bucketize(input=x, boundaries=[-1.0, 0.0, 0.5, 1.0])
        h = tf.gather(root.rows, ids) + tf.one_hot(ids, 6) + tf.cast(tf.range(6), tf.float32)
        heads = tf.einsum("btd,dhk->bhtk", h, root.w)
        weights = tf.matmul(heads, heads, transpose_b=True)
        weights = tf.where(tf.linalg.band_part(tf.ones([4, 4]), -1, 0) > 0, weights, -1e9)
        h = tf.reshape(tf.transpose(tf.nn.softmax(weights) @ heads, [0, 2, 1, 3]), [-1, 4, 6])
        left, right = tf.split(tf.cumsum(h, 1), [2, 4], 2)
        h = tf.concat([tf.tile(left, [1, 1, 2]), right[:, ::-1]], 1)[:, 1:, 0]
        best = tf.math.top_k(tf.gather(h, [0, 2, 4], axis=1), 2)
        return {
            "best": tf.stack([best.values, tf.slice(h, [0, 1], [-1, 2])], 1),
            "at": best.indices,
        }

    tf.saved_model.save(root, str(path), function(serve, ROWS))


def text(path: Path) -> None:
    root, pairs = tf.Module(), path.with_suffix(".tsv")
    pairs.write_text("".join(f"{word}\t{at}\t{at / 4}\n" for at, word in enumerate(WORDS[:-2])))
    columns = tf.lookup.TextFileInitializer(str(pairs), tf.string, 0, tf.int64, 1, vocab_size=6)
    root.ids = tf.lookup.StaticHashTable(columns, 0)
    names = tf.lookup.KeyValueTensorInitializer(tf.constant([0, 1, 2], tf.int64), ["a", "b", "c"])
    root.names = tf.lookup.StaticHashTable(names, "?")

    def serve(words: Any) -> Any:
        clean = tf.strings.regex_replace(tf.strings.lower(words), "[!?]+(s|es)?", "")
        ids = root.ids.lookup(clean) + tf.strings.to_hash_bucket_strong(clean, 3, [1, 2])
        shown = tf.strings.as_string(tf.cast(ids, tf.float32), precision=1)
        return {"name": tf.strings.join([root.names.lookup(ids), shown], " "), "id": ids}

    tf.saved_model.save(root, str(path), function(serve, _TEXTS))


def detector(path: Path) -> None:
    """Boxes, crops and the ops around them."""

    def serve(x: Any) -> Any:
        corners = tf.sigmoid(x)
        boxes = tf.concat([corners[:, :2] / 2, tf.clip_by_value(corners[:, 2:] + 0.5, 0, 1)], -1)
        kept = tf.image.non_max_suppression(boxes, tf.unstack(x, axis=1)[0], 3)
        image = tf.nn.lrn(tf.nn.atrous_conv2d(normal(1, 8, 8, 3), normal(3, 3, 3, 4), 2, "SAME"))
        crops = tf.image.crop_and_resize(image, tf.gather(boxes, kept), kept * 0, [2, 2])
        flat = tf.squeeze(tf.nn.space_to_depth(crops, 2), [1, 2])
        rounded = tf.quantization.fake_quant_with_min_max_args(tf.reverse(flat, [1]))
        return {"y": tf.pad(tf.expand_dims(rounded, -1), [[0, 0], [0, 1], [0, 0]])}

    tf.saved_model.save(tf.Module(), str(path), function(serve, ROWS))


def recurrent(path: Path) -> None:
    root = tf.Module()
    root.w, root.u = tf.Variable(normal(2, 6)), tf.Variable(normal(3, 6))

    def serve(x: Any) -> Any:
        steps = tf.TensorArray(tf.float32, 2).unstack(
            tf.transpose(tf.reshape(x, [-1, 2, 2]), [1, 0, 2])
        )

        def step(i: Any, h: Any, states: Any) -> Any:
            gate, new = tf.split(steps.read(i) @ root.w + h @ root.u, 2, 1)
            h = tf.sigmoid(gate) * tf.tanh(new)
            return i + 1, h, states.write(i, h)

        start = 0, tf.zeros([tf.shape(x)[0], 3]), tf.TensorArray(tf.float32, 2)
        _, h, states = tf.while_loop(lambda i, *_: i < 2, step, start)
        return {"last": h, "all": tf.transpose(states.stack(), [1, 0, 2])}

    tf.saved_model.save(root, str(path), function(serve, ROWS))


def compiled(path: Path) -> None:
    root = tf.Module()
    root.w = tf.Variable(normal(4, 4))

    @tf.function(jit_compile=True, autograph=False)  # type: ignore[misc,untyped-decorator,unused-ignore]
    def core(x: Any) -> Any:
        hidden = tf.tanh(x @ root.w)
        longest = tf.cast(tf.reduce_max(hidden), tf.int32) + tf.shape(x)[1]
        return hidden * tf.cast(tf.range(tf.shape(x)[1]) < longest, tf.float32)

    tf.saved_model.save(root, str(path), function(lambda x: {"y": core(x)}, ROWS))


def objects(path: Path) -> None:
    """Lists, dicts, an optimiser's state, a constant, and functions with structured results."""
    root, scale = tf.Module(), tf.constant(normal(4))
    root.layers = [tf.Module(), tf.Module()]
    for seed, layer in enumerate(root.layers):
        layer.weights = {"w": tf.Variable(normal(4, 4, seed=seed)), "b": tf.Variable(normal(4))}
    root.optimizer = tf.Module()
    root.optimizer.step, root.optimizer.m = tf.Variable(0), tf.Variable(normal(4, 4))
    pair = collections.namedtuple("pair", "hidden scaled")

    def layers(x: Any, factor: float = 2.0) -> Any:
        for layer in root.layers:
            x = x @ layer.weights["w"] + layer.weights["b"]
        return pair(x, x * scale * factor)

    root.call = function(layers, ROWS)
    root.positives = function(lambda x: tf.ragged.boolean_mask(x, x > 0), ROWS)
    tf.saved_model.save(root, str(path), function(lambda x: {"y": root.call(x).scaled}, ROWS))


def tf1_tables(path: Path) -> None:
    """An asset whose path goes through a variable, an init op, and two signatures."""
    words = path.with_suffix(".txt")
    words.write_text("\n".join(WORDS[:-2]) + "\n")
    with tf.Graph().as_default(), v1.Session() as session:
        asset = tf.constant(str(words), name="asset")
        kept = v1.Variable(asset, trainable=False, collections=[], use_resource=False)
        with tf.control_dependencies([kept.initializer]):
            name = kept.read_value()
        columns = tf.string, _COLUMN.WHOLE_LINE, tf.int64, _COLUMN.LINE_NUMBER
        table = v1.lookup.StaticHashTable(tf.lookup.TextFileInitializer(name, *columns), 6)
        given, x = v1.placeholder(tf.string, [None]), v1.placeholder(tf.float32, [None, 4])
        rows = v1.Variable(normal(7, 4), use_resource=False)
        define = v1.saved_model.predict_signature_def
        signatures = {
            "embed": define({"words": given}, {"y": tf.gather(rows, table.lookup(given))}),
            "score": define({"x": x}, {"y": tf.matmul(x, rows, transpose_b=True)}),
        }
        session.run(rows.initializer)
        builder = v1.saved_model.Builder(str(path))
        init = tf.group(table.initializer)
        builder.add_meta_graph_and_variables(session, ["serve"], signatures, [asset], main_op=init)
        builder.save()


if __name__ == "__main__":
    for name in OWN:
        models.build(name, Path(sys.argv[1], name))
    for build in (images, sequences, text, detector, recurrent, compiled, objects, tf1_tables):
        build(Path(sys.argv[1], build.__name__))

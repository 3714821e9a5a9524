"""Feeds are valid without help, and the user's own are checked."""

import numpy as np
import pytest

from graphpass.analysis.selection import Selection
from graphpass.io.read import read_model
from graphpass.messages.errors import OptionError
from graphpass.verification import VerifyOptions
from tests.verification.builders import export, graph, rows, verify
from tools.corpus.running import run_model

pytestmark = pytest.mark.usefixtures("unproved")


def assert_fully_compared(result):
    assert (result.verdict, result.warnings) == ("equal", ()), result.reason
    assert {c.feeds for c in result.comparisons if c.purpose == "plain"} == {5}


def test_ids_masks_and_segments(tf):
    def encoder(ids, mask, segments):
        words = tf.gather(tf.range(3000.0), tf.cast(ids, "int32"))
        kinds = tf.gather([1.0, 2.0], segments)
        is_binary = tf.debugging.assert_less_equal(mask, 1)
        with tf.control_dependencies([is_binary]):
            return (words + kinds) * tf.cast(mask, "float32")

    ints = ("int32", [None, None])
    model = graph(tf, encoder, ids=("float32", [None, None]), mask=ints, segments=ints)
    assert_fully_compared(verify(model))


@pytest.mark.parametrize("home", ["asset", "constant", "checkpoint"])
def test_words_come_from_the_vocabulary(tf, tmp_path, home):
    words = ["zebu", "quoll", "okapi", "saiga"]
    ids = tf.range(4, dtype="int64")
    if home == "checkpoint":
        table = tf.lookup.experimental.MutableHashTable("string", "int64", -1)
        table.insert(words, ids)
    else:
        (tmp_path / "words").write_text("\n".join(words))
        source = tf.lookup.KeyValueTensorInitializer(words, ids)
        if home == "asset":
            source = tf.lookup.TextFileInitializer(
                str(tmp_path / "words"), "string", -2, "int64", -1
            )
        table = tf.lookup.StaticHashTable(source, -1)
    spec = tf.TensorSpec([None], "string", "text")
    path = export(
        tf, tmp_path / "m", lambda t: table.lookup(tf.strings.lower(t)), spec, table=table
    )
    # With unknown words alone, the output would be -1 throughout and the verdict weak.
    assert_fully_compared(verify(path))


def test_sparse_and_ragged_inputs_of_a_tf2_export(tf, tmp_path):
    def serve(sparse, ragged):
        return tf.sparse.to_dense(sparse), tf.reduce_sum(ragged, 1) + ragged.to_tensor()[:, 0]

    specs = tf.SparseTensorSpec([None, 7]), tf.RaggedTensorSpec([None, None], "float32", 1)
    assert_fully_compared(verify(export(tf, tmp_path / "m", serve, *specs)))


def test_sparse_tensors_in_a_tf1_signature(tf, tmp_path):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.sparse_placeholder("float32", [None, 7])
        outputs = {"y": tf.sparse.sparse_dense_matmul(x, tf.ones([7, 2])), "s": x * 2}
        v1.saved_model.simple_save(session, str(tmp_path / "m"), {"x": x}, outputs)
    result = verify(tmp_path / "m")
    # The indices of `s` are those of `x`, which only Python's Session hands back.
    assert result.verdict == "weak" and "both fed and fetched" in result.reason
    names = [output.name for output in result.comparisons[0].outputs]
    assert names == ["s/dense_shape", "s/indices", "s/values", "y"]


def test_examples_are_built_from_the_parse_op(tf):
    def parse(x):
        context, lists, _ = tf.io.parse_sequence_example(
            x,
            {"id": tf.io.FixedLenFeature([2], "int64"), "w": tf.io.VarLenFeature("float32")},
            {"steps": tf.io.FixedLenSequenceFeature([3], "float32")},
        )
        return tf.gather([1.0, 2.0, 4.0], context["id"]), context["w"].values, lists["steps"]

    assert_fully_compared(verify(graph(tf, parse, x=("string", [None]))))


@pytest.mark.parametrize(
    "decode",
    [
        lambda tf, x: tf.io.decode_jpeg(tf.io.decode_base64(x), 3),
        lambda tf, x: tf.audio.decode_wav(x).audio,
        lambda tf, x: tf.io.decode_csv(x, [[0.0], [0]])[0],
    ],
)
def test_encoded_strings(tf, decode):
    assert_fully_compared(verify(graph(tf, lambda x: decode(tf, x), x=("string", []))))


def test_unknown_ranks_and_mode_flags(tf):
    def net(x, keep_prob, is_training):
        y = tf.nn.conv2d(x, tf.ones([20, 20, 5, 1]), 1, "VALID")
        y = tf.compat.v1.nn.dropout(y, rate=1 - keep_prob)
        return tf.cond(is_training, lambda: y + tf.random.normal([]), lambda: y)

    model = graph(tf, net, x=("float32",), keep_prob=("float32",), is_training=("bool",))
    assert_fully_compared(verify(model))


def test_a_size_that_only_an_error_reveals(tf):
    model = graph(tf, lambda x: tf.exp(x / 16) + tf.ones([37]), x=("float32", [None, None]))
    assert_fully_compared(verify(model))


def test_leading_sizes_that_are_no_batch(tf):
    def net(a, b):
        return tf.reshape(a, [6]), tf.reshape(b, [7])

    spec = ("float32", [None])
    assert_fully_compared(verify(graph(tf, net, a=spec, b=spec)))


def test_random_initial_values_are_equal_on_both_sides(tf):
    def net(x):
        return x @ tf.compat.v1.Variable(tf.random.normal([3, 2]))

    result = verify(rows(tf, net))
    assert result.verdict == "equal"
    assert "initial values" in result.warnings[0]


def test_a_batch_size_that_before_refuses_is_reported(tf):
    result = verify(rows(tf, lambda x: tf.reshape(x, [-1, 6])), test_batches=(2, 3))
    assert (result.verdict, result.comparisons[0].batches) == ("equal", (2,))
    assert result.warnings[0].startswith("batch 3 was not tested")


def test_a_partial_feed_sets_the_batch_of_the_other_inputs(tf):
    spec = ("float32", [None, 3])
    model = graph(tf, lambda a, b: tf.concat([a, b], 1), a=spec, b=spec)
    assert verify(model, feed={"a": np.ones((7, 3))}).comparisons[0].batches == (7,)


def test_run_model_casts_the_feed_and_widens_bfloat16(tf):
    model = read_model(graph(tf, lambda x: x * 2, x=("bfloat16", [2])))
    outputs = run_model(model, VerifyOptions(Selection(), ({"x:0": [1, 2]},)))
    assert outputs["y0:0"].tolist() == [2, 4]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"feed": {"z": [1]}}, "--feed names z, which is not an input; the inputs are x:0"),
        ({"feed": {"x": [1, 2, 3]}}, r"shape \[3\], but the graph takes \[\?, 3\]"),
        ({"feed": {"x": [[1.5, 2, 3]]}}, "float64 values that do not fit the input's int32"),
        ({"feed": {"x": [[1, 2, 30]]}}, "the graph rejects the --feed"),
        ({"feed": "absent.npz"}, "--feed absent.npz cannot be read"),
        ({"shapes": {"x": (2, 4)}}, r"--shape gives x:0 the shape \[2, 4\]"),
        ({"shapes": {"x": (10**12, 3)}}, "too large to make test data"),
        ({"rtol": float("nan")}, "--rtol is nan"),
        ({"test_batches": ()}, "--test-batches needs one or more sizes"),
    ],
)
def test_bad_options_get_one_message(tf, options, message):
    model = graph(tf, lambda x: tf.gather(tf.range(5), x), x=("int32", [None, 3]))
    with pytest.raises(OptionError, match=message):
        verify(model, **options)

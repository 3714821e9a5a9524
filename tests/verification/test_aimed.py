"""Pairs that agree on ordinary random feeds, and right rewrites that hard feeds must not fail."""

import numpy as np
import pytest

from graphpass.messages.errors import OptionError
from graphpass.render.verification import verification_text
from tests.verification.builders import export, graph, rows, verify

pytestmark = pytest.mark.long

WORDS = [f"term{i}" for i in range(9000)]
TABLE = np.random.default_rng(0).normal(size=(30_000, 2)).astype("float32")
WEIGHTS = np.random.default_rng(1).normal(size=(3, 6)).astype("float32")


def table(tf, words):
    source = tf.lookup.KeyValueTensorInitializer(words, np.arange(len(words)))
    return tf.lookup.StaticHashTable(source, 0)


@pytest.mark.parametrize(
    "pair",
    [
        lambda tf, x: (tf.math.divide_no_nan(x + 1, x), (x + 1) / x),
        lambda tf, x: (tf.cast(x > 7, "float32") + x, tf.cast(x >= 7, "float32") + x),
        lambda tf, x: (tf.where(tf.math.is_nan(x), 0.0, x), x),
        lambda tf, x: (tf.where(tf.equal(x, -777), 0.0, x), x),
        lambda tf, x: (tf.minimum(x, 5e6), x),
        lambda tf, x: (tf.minimum(x @ WEIGHTS, 900), x @ WEIGHTS),
        lambda tf, x: [tf.raw_ops.Bucketize(input=x, boundaries=[0, b]) for b in (700, 701)],
        lambda tf, x: (tf.reduce_mean(x, 0), tf.reduce_mean(x[:20], 0)),
        lambda tf, x: (tf.reduce_mean(x, 0), tf.reduce_mean(x[:300], 0)),
        lambda tf, x: [tf.concat([x, x[:, :1] * small], 1) for small in (1e-9, 2e-9)],
    ],
)
def test_values_and_batches_come_from_the_graph(tf, pair):
    before, after = (rows(tf, lambda x, side=side: pair(tf, x)[side]) for side in (0, 1))
    result = verify(before, after, outputs=("y0",))
    assert result.verdict == "different"
    assert verify(before, after, outputs=("y0",), feed=result.saved_feed).verdict == "different"


@pytest.mark.parametrize(
    "changed",
    [
        lambda tf, ids: tf.gather(TABLE, ids) * tf.cast(tf.not_equal(ids, 0), "float32")[..., None],
        lambda tf, ids: tf.gather(TABLE + (np.arange(30_000) == 12_345)[:, None], ids),
        lambda tf, ids: tf.gather(TABLE, ids[:, :1024]),
    ],
)
def test_padding_changed_rows_and_long_sequences(tf, changed):
    def model(embed):
        return graph(tf, lambda ids: tf.reduce_sum(embed(ids), 1), ids=("int32", [None, None]))

    before = model(lambda ids: tf.gather(TABLE, ids))
    assert verify(before, model(lambda ids: changed(tf, ids))).verdict == "different"


@pytest.mark.parametrize(
    ("words", "clean"),
    [
        (WORDS[:-1], lambda tf, text: text),
        ([*WORDS, "new"], lambda tf, text: text),
        (WORDS, lambda tf, text: tf.strings.lower(text)),
        (WORDS, lambda tf, text: tf.strings.strip(text)),
        (WORDS, lambda tf, text: tf.strings.regex_replace(text, "[!.]", "")),
        (WORDS, lambda tf, text: tf.strings.regex_replace(text, "[^[:ascii:]]", "")),
    ],
)
def test_changed_words_and_unclean_text(tf, words, clean):
    spec = ("string", [None])
    before = graph(tf, lambda text: table(tf, WORDS).lookup(text), text=spec)
    after = graph(tf, lambda text: table(tf, words).lookup(clean(tf, text)), text=spec)
    assert verify(before, after, outputs=("y0",)).verdict == "different"


@pytest.mark.parametrize("name", ["dropoff_km", "mask_level"])
def test_a_name_does_not_pin_an_input(tf, name):
    spec = {name: ("float32", [] if "drop" in name else [None]), "x": ("float32", [None])}
    before = graph(tf, lambda x, **other: x + other[name], **spec)
    after = graph(tf, lambda x, **other: x + other[name] ** 2, **spec)
    assert verify(before, after).verdict == "different"


def test_a_large_column_hides_nothing_under_bfloat16(tf):
    weights = np.abs(WEIGHTS) * np.array([1000, 1, 1, 1, 1, 1], "float32")

    def narrow(x, kept):
        product = tf.cast(x, "bfloat16") @ tf.cast(weights, "bfloat16")
        return tf.cast(product, "float32") * kept

    before = rows(tf, lambda x: x @ weights)
    assert verify(before, rows(tf, lambda x: narrow(x, [1, 1, 1, 1, 1, 0]))).verdict == "different"
    assert verify(before, rows(tf, lambda x: narrow(x, 1))).verdict == "close"


def test_an_error_of_the_size_of_the_originals_rounding_is_no_difference(tf):
    offset = 300 * WEIGHTS.sum(0)
    before = rows(tf, lambda x: (x + 300) @ WEIGHTS - offset)
    result = verify(before, rows(tf, lambda x: x @ WEIGHTS))
    # No claim explains where the offset went, so the answers agree but that shows little.
    assert (result.verdict, "only BEFORE has these stored values" in result.reason) == (
        "weak",
        True,
    )
    assert "BEFORE's own rounding" in result.warnings[0]
    assert verify(before, rows(tf, lambda x: x @ WEIGHTS + 0.01)).verdict == "different"


def test_noise_hides_only_what_is_as_small(tf):
    before = rows(tf, lambda x: x + 1e-3 * tf.random.normal(tf.shape(x)))
    assert verify(before, rows(tf, lambda x: x + 1)).verdict == "different"
    assert verify(before, rows(tf, lambda x: x)).verdict == "weak"


def test_a_near_tie_in_top_k_is_no_difference_and_a_wrong_order_is(tf):
    def ranks(scores):
        return tf.math.top_k(scores, 4).indices

    before = rows(tf, lambda x: ranks(tf.concat([x, x * 3 / 3], 1)))
    assert verify(before, rows(tf, lambda x: ranks(tf.tile(x, [1, 2])))).verdict != "different"
    before = rows(tf, lambda x: ranks(x @ WEIGHTS))
    assert verify(before, rows(tf, lambda x: ranks(-x @ WEIGHTS))).verdict == "different"


def test_a_collapse_of_top_1_is_never_equal(tf):
    before, after = (rows(tf, lambda x, s=s: [x, 1 + s * tf.tanh(x)]) for s in (0.01, -0.01))
    result = verify(before, after, atol=0.03)
    assert result.verdict == "weak"
    assert "keeps its largest element in only" in result.reason


def test_no_tolerance_is_advised_that_would_pass_anything(tf):
    result = verify(rows(tf, lambda x: x), rows(tf, lambda x: x * 3))
    assert result.verdict == "different"
    assert "would pass" not in verification_text(result)


def test_nan_outputs_are_traced_to_their_start(tf):
    result = verify(rows(tf, lambda x: tf.sqrt(-1 - x * x, name="root") + 1))
    assert "only NaN for y0:0, which starts at root:0 (Sqrt)" in verification_text(result)


def test_a_tensor_that_is_fed_and_fetched_cannot_be_served(tf):
    result = verify(rows(tf, lambda x: x + 1), outputs=("x", "y0"))
    assert result.verdict == "weak"
    assert "both fed and fetched" in result.reason


def test_a_signature_without_outputs_is_skipped(tf, tmp_path):
    module, spec = tf.Module(), [tf.TensorSpec([None, 3], name="x")]
    act, reset = (tf.function(f, input_signature=spec) for f in (lambda x: x * 2, lambda x: {}))
    tf.saved_model.save(module, str(tmp_path), {"act": act, "reset": reset})
    result = verify(tmp_path)
    assert result.verdict == "equal"
    assert result.warnings == ("signature reset has no outputs, so it was skipped",)


def test_sparse_parts_are_found_by_their_use_and_fit_the_weight(tf, tmp_path):
    def serve(i, v, s):
        return tf.sparse.sparse_dense_matmul(tf.SparseTensor(i, v, s), TABLE[:41])

    specs = tf.TensorSpec([None, 2], "int64"), tf.TensorSpec([None]), tf.TensorSpec([2], "int64")
    assert verify(export(tf, tmp_path, serve, *specs)).verdict == "equal"


def test_a_feed_that_overflows_is_refused(tf):
    with pytest.raises(OptionError, match="do not fit the input's float32"):
        verify(rows(tf, lambda x: x), feed={"x": [[1e300, 1, 1]]})


def test_the_rounding_of_weights_is_no_difference_behind_a_pooling(tf):
    """The errors of many positions cancel in their mean, and those of the weights do not."""
    kernel = np.random.default_rng(2).normal(size=(16, 50)).astype("float32")
    kernel[:, 1:] -= kernel[:, 1:].mean(0) - 1e-4

    def pooled(x, dtype):
        spread = tf.tile(2 + tf.tanh(x[:, :1]), [4096, 16])
        product = tf.cast(tf.cast(spread, dtype) @ tf.cast(kernel, dtype), "float32")
        return tf.reduce_mean(tf.reshape(product, [4096, -1, 50]), 0)

    before, after = (rows(tf, lambda x, t=t: pooled(x, t)) for t in ("float32", "bfloat16"))
    assert verify(before, after).verdict != "different"

"""What a proof spares, and what "equal" takes where there is none."""

import re

import numpy as np
import pytest

import graphpass
from graphpass.render.verification import verification_text
from tests.verification.builders import graph, rows, verify
from tests.verification.test_aimed import WEIGHTS


def test_a_proof_needs_fewer_feeds(tf):
    before = rows(tf, lambda x: x * 2)
    proved, tested = verify(before), verify(before, rows(tf, lambda x: x + x))
    assert (proved.proof.status, tested.proof.status) == ("proved", "not-proved")
    assert proved.feeds == 3 < tested.feeds
    assert verification_text(proved).startswith("verdict: equal, proved for all inputs\n")
    assert verification_text(tested).startswith(f"verdict: equal, tested on {tested.feeds} feeds\n")


def test_prove_only_starts_no_process_even_for_an_untrusted_model(tf, monkeypatch):
    monkeypatch.setattr("graphpass.runtime.launch._running_server", pytest.fail)

    def model(scale):
        return rows(tf, lambda x: [x * scale, tf.strings.length(tf.io.read_file("notes"))])

    assert verify(model(2), prove_only=True).verdict == "equal"
    result = verify(model(2), model(3), prove_only=True)
    assert result.verdict == "not-run"
    assert result.reason.startswith("not proved: the stored values differ")


def test_a_threshold_that_was_crossed_is_exercised(tf):
    result = verify(rows(tf, lambda x: tf.nn.relu(x)), rows(tf, lambda x: tf.maximum(x, 0)))
    assert result.verdict == "equal"


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        (
            lambda tf, x: tf.nn.relu(tf.tanh(x)),
            lambda tf, x: tf.nn.relu6(tf.tanh(x)),
            "no feed made it lower a value",
        ),
        (
            lambda tf, x: x + 1e-30 * tf.sin(x),
            lambda tf, x: x + 1e-30 * tf.cos(x),
            "an error there would not have reached an output",
        ),
        (
            lambda tf, x: tf.tanh(x) @ WEIGHTS + tf.nn.relu(tf.tanh(x[:, :1]) - 5),
            lambda tf, x: tf.tanh(x) @ WEIGHTS + tf.nn.relu(tf.tanh(x[:, :1]) - 6),
            "feeds cannot show that this is harmless",
        ),
    ],
)
def test_a_difference_that_no_feed_exercised_is_weak(tf, before, after, cause):
    result = verify(rows(tf, lambda x: before(tf, x)), rows(tf, lambda x: after(tf, x)))
    assert result.verdict == "weak"
    assert result.reason.endswith(cause)


def hashed(tf, text):
    return tf.cast(tf.strings.to_hash_bucket_fast(text, 1000), "float32")


@pytest.mark.parametrize(
    ("dtype", "pair", "op"),
    [
        ("int64", lambda tf, x: (x, tf.where(tf.equal(x * 7, 864_192), 0 * x, x)), "Equal"),
        ("int64", lambda tf, x: (x, tf.cast(x, "int32")), "Cast"),
        ("float32", lambda tf, x: (x, x[:5000]), "StridedSlice"),
        ("float32", lambda tf, x: [x + 1e-30 * tf.sin(x * k) for k in (3, 4)], "Mul"),
        ("float32", lambda tf, x: [tf.minimum(tf.tanh(x), k) for k in (101, 104)], "Minimum"),
        (
            "string",
            lambda tf, x: [hashed(tf, tf.strings.regex_replace(x, "zzqq", to)) for to in "ab"],
            "StaticRegexReplace",
        ),
        ("float32", lambda tf, x: [tf.floor(x) + tf.nn.relu(x - 1e13)] * 2, None),
    ],
)
def test_a_harmless_change_hides_nothing_that_comes_before_it(tf, dtype, pair, op):
    def model(x, side):
        with tf.name_scope(f"side{side}"):
            value = tf.cast(pair(tf, x)[side], "float32")
        return value + value if side else value * 2

    before, after = (
        graph(tf, lambda x, side=side: model(x, side), x=(dtype, [None])) for side in (0, 1)
    )
    result = verify(before, after, outputs=("y0",))
    assert result.verdict == ("weak" if op else "equal")
    assert not op or re.search(rf"in this form, at \S+ \({op}\)", result.reason)


def test_many_folds_are_not_too_many_places(tf):
    def model(x):
        for layer in range(10):
            kernel = np.eye(3, dtype="float32")[None, None] * (1 + layer / 100)
            stats = [np.full(3, value + layer / 100, "float32") for value in (1, 0.1, 0.2, 1.1)]
            x = tf.nn.conv2d(x, kernel, 1, "SAME")
            x = tf.compat.v1.nn.fused_batch_norm(x, *stats, is_training=False)[0]
        return x

    before = graph(tf, model, x=("float32", [None, 2, 2, 3]))
    result = graphpass.transform(before, passes=["fold-batch-norms"], outputs=["y0"])
    assert result.verification.proof.status == "not-proved"
    assert result.verification.verdict == "equal"


def test_a_cast_that_rounds_large_integers_is_not_equal(tf):
    spec = ("int64", [None])
    before = graph(tf, lambda x: tf.cast(x, "float64"), x=spec)
    after = graph(tf, lambda x: tf.cast(tf.cast(x, "float32"), "float64"), x=spec)
    assert "AFTER has Cast (Cast) there" in verify(before, after).reason


def test_a_signature_that_changed_is_run_although_it_was_not_selected(tf, tmp_path):
    def model(name, sign):
        spec = [tf.TensorSpec([None, 3], name="x")]
        a, b = (tf.function(f, input_signature=spec) for f in (lambda x: x + 1, lambda x: x * sign))
        tf.saved_model.save(tf.Module(), str(tmp_path / name), {"a": a, "b": b})
        return tmp_path / name

    result = verify(model("before", 1), model("after", -1), signatures=("a",))
    assert result.verdict == "different"
    assert result.reason.startswith("signature b")

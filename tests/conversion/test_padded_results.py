"""Loops with a Where inside, and weights that a device cannot keep."""

import numpy as np
import pytest

import graphpass
from tests.auditing.cases import findings
from tests.stock import placed_ops, save_module, weights


def looping(tf, folder, use):
    w = tf.Variable(weights(256, 256) / 16)

    def step(i, h):
        last = tf.cast(use(tf.where(h[0] > 0.9), h[0]), h.dtype)
        return i + 1, tf.tanh(h @ w + tf.maximum(last, 0) / 256)

    def serve(x):
        return {"y": tf.while_loop(lambda i, h: i < 3, step, (0, x))[1]}

    return save_module(tf, folder / "m", [w], f=(serve, tf.TensorSpec([None, 256], name="x")))


@pytest.mark.long
def test_a_loop_that_only_reduces_a_where_is_placed_whole(tf, tmp_path):
    path = looping(tf, tmp_path, lambda at, row: tf.reduce_max(at))
    done = graphpass.convert(path)
    assert "While" in placed_ops(graphpass.plan(path))
    assert (done.verification.verdict, done.verification.proof.status) == ("equal", "proved")
    assert [f for f in findings(done.model) if f.op == "Where"] == []


@pytest.mark.parametrize(
    "use",
    [
        lambda tf, at, row: tf.reduce_sum(tf.gather_nd(row, at)),
        lambda tf, at, row: tf.shape(at)[0],
        lambda tf, at, row: tf.reduce_max(at, 1)[0],
    ],
)
def test_any_other_where_keeps_its_loop_on_the_host_and_says_what_to_change(tf, tmp_path, use):
    plan = graphpass.plan(looping(tf, tmp_path, lambda *given: use(tf, *given)))
    assert "While" not in placed_ops(plan)
    assert "tf.where(mask, a, b)" in " ".join(str(plan).split())


def test_a_gpu_gets_an_int32_weight_with_each_request(tf, tmp_path):
    w, order = tf.Variable(weights(4, 4)), tf.Variable(np.array([2, 0, 3, 1], "i4"))
    serve = lambda x: {"y": tf.gather(x @ w, order, axis=1) @ w}  # noqa: E731
    path = save_module(
        tf, tmp_path / "m", [w, order], f=(serve, tf.TensorSpec([None, 4], name="x"))
    )

    def copies(model):
        functions = model.metagraph().functions.values()
        return {
            n.attr("dtype") for f in functions for n in f.nodes.values() if n.op == "VarHandleOp"
        }

    on_gpus, on_cpus = (
        graphpass.convert(path, target=t, replicas=2, prove_only=True) for t in ("gpu", "cpu")
    )
    assert copies(on_cpus.model) - copies(on_gpus.model) == {tf.int32.as_datatype_enum}
    assert findings(on_gpus.model, "TGT001") == []

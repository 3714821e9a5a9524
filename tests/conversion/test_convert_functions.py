"""Conversions of TF2 SavedModels, each run before and after through both loaders."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

import graphpass
from tests.stock import (
    CONTRACTIONS,
    assert_same,
    host_reasons,
    placed_ops,
    save_module,
    v1_loaded,
    v2_loaded,
    weights,
)
from tools.fixtures import large_models

X = weights(3, 64)


@pytest.fixture
def spec(tf):
    return tf.TensorSpec([None, 64], name="x")


@pytest.fixture
def kernel(tf):
    return tf.Variable(weights(64, 64) / 8)


def converted(tf, path, requests, **options):
    """The plan, once the conversion has been seen to answer the requests as the original does."""
    result = graphpass.convert(path, verify=False, **options)
    lowered = graphpass.lower(result.model, output=path.with_name("cpu"), force=True).output
    for loaded in (v1_loaded, v2_loaded):
        with loaded(tf, path) as old:
            wanted = [old(name, **feed) for name, feed in requests]
        with loaded(tf, lowered) as new:
            for (name, feed), answer in zip(requests, wanted, strict=True):
                assert_same(new(name, **feed), answer)
    return result.plan


def test_the_text_model_keeps_only_text_handling_on_the_host(sentiment, tmp_path):
    result = graphpass.convert(sentiment, output=tmp_path / "tpu")
    assert result.verification.verdict == "equal"
    assert {check.status for check in result.verification.cluster_checks} == {"passed"}
    assert len(result.plan.clusters) == 1
    for node in (node for group in result.plan.host for node in group.nodes):
        assert "/words/" in node.name or node.op in ("_Arg", "Identity", "NoOp")
    (old,), (new,) = (graphpass.inspect(path).metagraphs for path in (sentiment, tmp_path / "tpu"))
    assert (new.tags, new.signatures) == (("serve", "tpu"), old.signatures)


def test_both_loaders_see_the_rewrite(tf, sentiment, tmp_path):
    graphpass.convert(sentiment, output=tmp_path / "tpu", verify=False)
    for loaded in (v1_loaded, v2_loaded):
        with (
            loaded(tf, tmp_path / "tpu", ["serve", "tpu"]) as answer,
            pytest.raises(tf.errors.OpError, match="TPU"),
        ):
            answer("serving_default", text=[b"good"])


def test_converting_needs_no_tensorflow_and_gives_equal_bytes(sentiment, tmp_path):
    script = (
        "import sys, graphpass; graphpass.inspect(sys.argv[1]); "
        "graphpass.lower(graphpass.convert(sys.argv[1], output=sys.argv[2], verify=False).model); "
        "assert 'tensorflow' not in sys.modules"
    )
    for name in "ab":
        subprocess.run([sys.executable, "-c", script, sentiment, tmp_path / name], check=True)
    assert len({(tmp_path / name / "saved_model.pb").read_bytes() for name in "ab"}) == 1


@pytest.mark.parametrize("name", ["bert_small", "rnn"])
@pytest.mark.long
def test_keras_models_give_one_cluster_with_all_their_products(tmp_path, name):
    large_models.EXPORTS[name](tmp_path / name)
    result = graphpass.convert(tmp_path / name)
    assert result.verification.verdict == "equal"
    assert len(result.plan.clusters) == 1
    assert host_reasons(result.plan).keys().isdisjoint(CONTRACTIONS | {"While"})


def test_nested_calls_are_flattened_into_one_cluster(tf, tmp_path, spec, kernel):
    function = tf.function(lambda x: tf.tanh(x @ kernel), autograph=False)
    for _ in range(4):
        function = tf.function(lambda x, f=function: f(x) + f(-x), autograph=False)
    path = save_module(tf, tmp_path / "m", kernel, f=(lambda x: function(x), spec))
    (cluster,) = converted(tf, path, [("f", {"x": X})]).clusters
    assert cluster.ops["MatMul"] == 16


@pytest.mark.parametrize("chosen", [None, "predict"])
def test_a_variable_that_any_signature_writes_crosses_as_a_value(
    tf, tmp_path, spec, kernel, chosen
):
    bias = tf.Variable(tf.zeros(64))
    update = tf.function(lambda x: bias.assign_add(x[0]), autograph=False)
    path = save_module(
        tf,
        tmp_path / "m",
        [kernel, bias],
        predict=(lambda x: x @ kernel + bias, spec),
        learn=(lambda x: tf.cond(x[0, 0] < 9, lambda: update(x), lambda: x[0]), spec),
    )
    requests = [(name, {"x": X}) for name in ("predict", "learn", "predict")]
    plan = converted(tf, path, requests, signature=chosen)
    assert [(len(c.variables), len(c.inputs)) for c in plan.clusters] == [(1, 2)]
    assert "written-variable" in host_reasons(plan)["ReadVariableOp"]


def test_a_write_inside_an_inlined_call_still_happens_in_order(tf, tmp_path, spec, kernel):
    total = tf.Variable(0.0)

    @tf.function(autograph=False)
    def counted(x):
        total.assign_add(tf.reduce_sum(x @ kernel))
        return x

    path = save_module(
        tf,
        tmp_path / "m",
        [kernel, total],
        f=(lambda x: counted(counted(x) @ kernel) * total, spec),
    )
    assert "MatMul" in placed_ops(converted(tf, path, [("f", {"x": X})] * 2))


def test_a_loop_with_a_host_op_is_split_inside_its_body(tf, tmp_path, spec, kernel):
    def step(i, h):
        return i + 1, tf.tanh(tf.debugging.check_numerics(h, "host") @ kernel)

    path = save_module(
        tf,
        tmp_path / "m",
        kernel,
        f=(lambda x: tf.while_loop(lambda i, _: i < 3, step, (0, x))[1], spec),
    )
    plan = converted(tf, path, [("f", {"x": X})])
    (loop,) = (node for group in plan.host for node in group.nodes if node.op == "While")
    assert "(CheckNumerics)" in loop.detail
    assert [("body" in c.function, c.ops["MatMul"]) for c in plan.clusters] == [(True, 1)]
    assert graphpass.convert(path).verification.verdict == "equal"


def test_a_loop_whose_tensor_grows_stays_on_the_host(tf, tmp_path, spec, kernel):
    def grow(x):
        shapes = (tf.TensorShape([]), tf.TensorShape([None, 64]))
        step = lambda i, h: (i + 1, tf.concat([h, x], 0))  # noqa: E731
        return tf.while_loop(lambda i, _: i < 2, step, (0, x), shapes)[1] @ kernel

    path = save_module(tf, tmp_path / "m", kernel, f=(grow, spec))
    assert host_reasons(converted(tf, path, [("f", {"x": X})]))["StatelessWhile"] == {
        "dynamic-shape"
    }


def test_branches_go_to_the_cluster_whole(tf, tmp_path, spec, kernel):
    def choose(x):
        hidden = tf.cond(x[0, 0] > 0, lambda: x @ kernel, lambda: -x)
        return tf.switch_case(
            tf.argmax(x[0, :2], 0, tf.int32), [lambda: hidden, lambda: hidden @ kernel]
        )

    path = save_module(tf, tmp_path / "m", kernel, f=(choose, spec))
    assert {"If", "Case"} <= placed_ops(converted(tf, path, [("f", {"x": x}) for x in (X, -X)]))
    assert graphpass.convert(path).verification.verdict == "equal"


def test_function_and_signature_limit_what_is_placed(tf, tmp_path, spec, kernel):
    inner = tf.function(lambda x: tf.nn.relu(x @ kernel), autograph=False)
    path = save_module(
        tf,
        tmp_path / "m",
        [kernel, inner],
        tf.saved_model.SaveOptions(function_aliases={"tpu_func": inner}),
        a=(lambda x: tf.tanh(inner(x) @ kernel), spec),
        b=(lambda x: inner(x) + 1, spec),
    )
    requests = [("a", {"x": X}), ("b", {"x": X})]
    plan = converted(tf, path, requests, function="tpu_func", signature="a")
    assert [dict(c.ops) for c in plan.clusters] == [{"ReadVariableOp": 1, "MatMul": 1, "Relu": 1}]
    graphpass.convert(path, output=tmp_path / "tpu", signature="a", verify=False)
    with v2_loaded(tf, tmp_path / "tpu") as answer:
        (found,) = answer("b", x=X).values()
    assert_same([found], [np.maximum(X @ kernel.numpy(), 0) + 1])
    with pytest.raises(graphpass.OptionError, match="it has tpu_func"):
        graphpass.plan(path, function="typo")


def test_a_model_that_cannot_run_here_names_the_way_out(tf, tmp_path, spec, kernel):
    path = save_module(tf, tmp_path / "m", kernel, f=(lambda x: x @ kernel, spec))
    shutil.rmtree(path / "variables")
    with pytest.raises(graphpass.VerificationError, match="--no-verify") as caught:
        graphpass.convert(path, output=tmp_path / "out")
    assert (caught.value.exit_code, caught.value.verification.verdict) == (2, "not-run")
    assert [p.name for p in tmp_path.iterdir()] == ["m"]


def test_a_wrong_rewrite_leaves_no_output(sentiment, tmp_path, monkeypatch):
    from dataclasses import replace

    from graphpass.conversion.forms import tpu_serving

    def sabotaged(*args, honest=tpu_serving.moved_nodes):
        return [replace(n, op="Elu") if n.op == "Relu" else n for n in honest(*args)]

    monkeypatch.setattr(tpu_serving, "moved_nodes", sabotaged)
    with pytest.raises(graphpass.VerificationError) as caught:
        graphpass.convert(sentiment, output=tmp_path / "out")
    assert (caught.value.exit_code, caught.value.verification.verdict) == (1, "different")
    assert not list(tmp_path.iterdir())

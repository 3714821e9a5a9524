"""`convert --bfloat16`."""

import numpy as np
import pytest

import graphpass
from tests.stock import on_cpu, run_graph, save_module, v1_loaded, weights
from tests.verification.builders import rows

KERNEL = weights(3, 16)


def cluster_types(graph_def):
    """The float dtype that each op of the cluster computes in."""
    (body,) = (f for f in graph_def.library.function if f.signature.name == "graphpass_cluster_0")
    names = {1: "float32", 14: "bfloat16"}
    return {n.op: names.get(n.attr["T"].type) for n in body.node_def if "T" in n.attr}


def classifier(tf):
    def build(x):
        hidden = tf.nn.relu(tf.nn.bias_add((x * 3) @ KERNEL, weights(16)))
        return tf.nn.softmax(tf.einsum("bi,io->bo", hidden, weights(16, 5) / 8))

    return rows(tf, build)


def test_products_are_narrow_and_sensitive_ops_are_not(tf):
    result = graphpass.convert(classifier(tf), bfloat16=True)
    types = cluster_types(result.model.to_graph_def())
    assert {op for op, dtype in types.items() if dtype == "bfloat16"} == {
        *("MatMul", "BiasAdd", "Relu", "Einsum")
    }
    assert types["Softmax"] == types["Mul"] == types["TPUReplicatedOutput"] == "float32"
    assert result.plan.clusters[0].saved_bytes == 2 * (3 * 16 + 16 + 16 * 5)
    found = result.verification
    (output,) = found.comparisons[0].outputs
    assert (found.verdict, output.dtype, output.top1_agreement) == ("close", "float32", 1.0)
    assert output.max_abs_error > 1e-4
    assert "rtol 0.02" in found.tolerance


def test_keep_float32_adds_to_the_sensitive_ops(tf):
    result = graphpass.convert(classifier(tf), bfloat16=True, keep_float32="Einsum", verify=False)
    assert cluster_types(result.model.to_graph_def())["Einsum"] == "float32"
    with pytest.raises(graphpass.OptionError, match="--keep-float32 Conv2D matches no node"):
        graphpass.plan(classifier(tf), bfloat16=True, keep_float32="Conv2D")
    with pytest.raises(graphpass.OptionError, match="add that flag"):
        graphpass.plan(classifier(tf), keep_float32="Einsum")


def test_constants_are_rounded_as_tensorflow_rounds_them(tf):
    kernel = weights(3, 64)
    kernel[0, :5] = [np.inf, -np.inf, np.nan, 1 + 2**-8, 1 + 3 * 2**-8]
    kernel[1, 0] = np.finfo(np.float32).min
    model = graphpass.convert(rows(tf, lambda x: x @ kernel), bfloat16=True, verify=False).model
    (body,) = model.to_graph_def().library.function
    (stored,) = (tf.make_ndarray(n.attr["value"].tensor) for n in body.node_def if n.op == "Const")
    wanted = tf.cast(kernel, tf.bfloat16).numpy()
    wanted[1, 0] = tf.bfloat16.min
    np.testing.assert_array_equal(stored.astype(np.float32), wanted.astype(np.float32))


def test_the_wider_tolerance_still_catches_a_wrong_model(tf):
    before = rows(tf, lambda x: x @ KERNEL)
    other = rows(tf, lambda x: x @ (KERNEL * 1.15))
    after = graphpass.convert(other, bfloat16=True, verify=False).model
    assert graphpass.verify(before, after).verdict == "different"
    assert graphpass.verify(other, after).verdict == "close"
    assert graphpass.verify(other, after, rtol=1e-4).verdict == "different"


@pytest.mark.parametrize(("close", "verdict"), [(1, "weak"), (15, "different")])
def test_a_turned_tie_is_reported_and_many_fail(tf, close, verdict):
    def build(x):
        second = np.where(np.arange(16) < close, 1.0001, 2).astype(np.float32)
        kernel = np.stack([np.ones(16, np.float32), second], 1).reshape(1, 32)
        scores = tf.reshape((tf.abs(x[:, :1]) + 1) @ kernel, [-1, 16, 2])
        return scores, tf.argmax(scores, 2)

    before = rows(tf, build)
    found = graphpass.verify(before, graphpass.convert(before, bfloat16=True, verify=False).model)
    assert found.verdict == verdict
    assert found.comparisons[0].outputs[1].top1_agreement == pytest.approx(1 - close / 16)


@pytest.mark.parametrize(
    "form", [{}, {"replicas": 2}, {"target": "cpu", "replicas": 2}], ids=["serving", "tpu", "cpu"]
)
@pytest.mark.long
def test_variables_are_cast_by_the_first_request_alone(tf, tmp_path, form):
    table, kernel = tf.Variable(weights(9, 16)), tf.Variable(weights(16, 16) / 4)

    def serve(ids):
        return {"y": tf.tanh(tf.gather(table, ids) @ kernel)}

    spec = tf.TensorSpec([None], tf.int32, "ids")
    source = save_module(tf, tmp_path / "m", [table, kernel], serve=(serve, spec))
    result = graphpass.convert(source, bfloat16=True, **form)
    assert result.verification.verdict == "close"
    assert result.plan.clusters[0].saved_bytes == 2 * (9 * 16 + 16 * 16)
    assert {finding.code for finding in result.audit.findings} <= {"TPU016", "TGT003"}
    plain = result.model if "target" in form else graphpass.lower(result.model).model
    path, v1 = plain.save(tmp_path / "out"), tf.compat.v1
    with tf.Graph().as_default(), v1.Session(config=v1.ConfigProto(device_count={"CPU": 2})) as s:
        signature = v1.saved_model.loader.load(s, ["serve"], str(path)).signature_def["serve"]
        copies = []
        for _ in range(2):
            metadata, options = v1.RunMetadata(), v1.RunOptions(trace_level="SOFTWARE_TRACE")
            feed = {signature.inputs["ids"].name: [1, 2]}
            s.run(signature.outputs["y"].name, feed, options, metadata)
            ran = [n.timeline_label for d in metadata.step_stats.dev_stats for n in d.node_stats]
            copies.append(any(" = AssignVariableOp(" in label for label in ran))
    assert copies == [True, False]
    with v1_loaded(tf, path, cpus=2) as answer:
        assert answer("serve", ids=[1])["y"].dtype == np.float32


def test_a_loop_body_is_narrowed_in_a_copy(tf):
    def build(x):
        step = lambda i, h: (i + 1, tf.tanh(h @ weights(3, 3)))  # noqa: E731
        return tf.while_loop(lambda i, h: i < 3, step, (0, x))[1]

    before = rows(tf, build)
    result = graphpass.convert(before, bfloat16=True, outputs="y0:0")
    assert any(" > " in name for name in result.plan.clusters[0].bfloat16)
    assert result.verification.verdict == "close"
    feed = {"x:0": weights(4, 3)}
    (new,), (old,) = (run_graph(tf, g, ["y0:0"], feed) for g in (on_cpu(result.model), before))
    assert 1e-5 < np.abs(new - old).max() < 0.05


def test_an_output_that_nothing_rounds_keeps_the_ordinary_tolerance(tf):
    def build(factor):
        return rows(tf, lambda x: (x @ KERNEL, x * factor))

    after = graphpass.convert(build(2.02), bfloat16=True, outputs="y0:0", verify=False).model
    found = graphpass.verify(build(2.0), after)
    assert [output.status for output in found.comparisons[0].outputs] == ["equal", "different"]


@pytest.mark.parametrize(("dtype", "replicas"), [("bfloat16", None), ("float16", 3)])
def test_a_mixed_precision_model_gets_a_wider_tolerance(tf, dtype, replicas):
    def build(x):
        hidden = tf.cast(x, dtype) @ tf.cast(KERNEL, dtype)
        return tf.cast(hidden, tf.float32) @ weights(16, 4)

    found = graphpass.convert(rows(tf, build), replicas=replicas).verification
    assert found.verdict == "equal"
    assert found.tolerance.startswith(f"for {dtype}")

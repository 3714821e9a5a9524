"""Replicas on host devices as a server meets them: threads, failing requests, restored weights."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import graphpass
from tests.stock import assert_same, save_module, session_of, v1_graph, weights

KERNEL = weights(4, 4)
THREE_CPUS = """
import sys
import tensorflow as tf

(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 3)
"""
UNDER_LOAD = """
from tests.conversion.test_host_replicas import serve_under_load
from tests.stock import v1_loaded, v2_loaded

for loaded in (v1_loaded(tf, sys.argv[1], cpus=3), v2_loaded(tf, sys.argv[1])):
    with loaded as answer:
        print(*serve_under_load(tf, answer))
"""
DOUBLING = """
for path in sys.argv[1:]:
    loaded = tf.saved_model.load(path)
    for _ in range(2):
        print(int(loaded.signatures["serving_default"](x=tf.ones((3, 4)))["y"][2, 0]))
        loaded.double()
"""


def on_three_cpus(pytestconfig, script, *paths):
    """Logical CPUs must be set up before TensorFlow starts, so this takes a process of its own."""
    command = [sys.executable, "-c", THREE_CPUS + script, *paths]
    return subprocess.run(
        command, cwd=pytestconfig.rootpath, capture_output=True, text=True, check=False
    )


def serve_under_load(tf, answer):
    """How many requests were answered rightly, and how many bad ones were refused."""

    def request(seed):
        ids = np.random.default_rng(seed).integers(0, 4, 1 + seed % 9, dtype=np.int32)
        if seed % 3 == 0:
            ids[-1] = 99
        try:
            found = answer("serve", ids=ids)
        # One replica's failure cancels the others, and TensorFlow may report that first.
        except (tf.errors.InvalidArgumentError, tf.errors.CancelledError):
            return "refused" if seed % 3 == 0 else "wrong"
        hidden = np.tanh(KERNEL[ids] @ KERNEL)
        assert_same(found, {"y": hidden, "total": hidden.sum(0)})
        return "right"

    with ThreadPoolExecutor(8) as pool:
        outcomes = list(pool.map(request, range(480)))
    return outcomes.count("right"), outcomes.count("refused")


@pytest.mark.long
def test_eight_threads_with_failing_requests_get_no_wrong_row(tf, tmp_path, pytestconfig):
    kernel = tf.Variable(KERNEL)

    def serve(ids):
        hidden = tf.tanh(tf.gather(kernel, ids) @ kernel)
        return {"y": hidden, "total": tf.reduce_sum(hidden, 0)}

    spec = tf.TensorSpec([None], tf.int32, "ids")
    save_module(tf, tmp_path / "m", [kernel], serve=(serve, spec))
    result = graphpass.convert(
        tmp_path / "m", target="cpu", replicas=3, output=tmp_path / "out", verify=False
    )
    assert "ResourceGather" in result.plan.clusters[0].ops
    done = on_three_cpus(pytestconfig, UNDER_LOAD, result.output)
    assert done.stdout.split() == ["320", "160"] * 2, done.stderr


@pytest.mark.parametrize("use_resource", [True, False])
def test_weights_are_sent_once_and_again_after_they_change(tf, use_resource):
    v1 = tf.compat.v1
    with v1_graph(tf):
        kernel = v1.Variable(KERNEL, use_resource=use_resource, name="kernel")
        tf.matmul(v1.placeholder(tf.float32, [None, 4], "x"), kernel, name="y")
        v1.global_variables_initializer()
        saver = v1.train.Saver()
        meta_graph = saver.export_meta_graph()
    result = graphpass.convert(meta_graph, target="cpu", replicas=2, outputs="y:0", verify=False)
    x = weights(5, 4)

    with session_of(tf, result.model.to_graph_def(), 2) as session:

        def copies_made(kernel):
            metadata, options = v1.RunMetadata(), v1.RunOptions(trace_level="SOFTWARE_TRACE")
            assert_same([session.run("y:0", {"x:0": x}, options, metadata)], [x @ kernel])
            ran = [n.timeline_label for d in metadata.step_stats.dev_stats for n in d.node_stats]
            return sum(" = AssignVariableOp(" in label for label in ran)

        session.run("init")
        assert (copies_made(KERNEL) > 0, copies_made(KERNEL)) == (True, 0)
        session.run("init", {kernel.initializer.inputs[1].name: KERNEL * 2})
        assert (copies_made(KERNEL * 2) > 0, copies_made(KERNEL * 2)) == (True, 0)


def test_several_workers_reduce_within_each_and_then_across(tf):
    with v1_graph(tf) as graph:
        tf.reduce_sum(tf.compat.v1.placeholder(tf.float32, [None, 4]) @ KERNEL, 0)
    devices = [f"/job:w/task:{task}/device:CPU:{cpu}" for task in (0, 1) for cpu in (0, 1, 2)]
    result = graphpass.convert(
        graph.as_graph_def(), target="cpu", devices=devices, collectives=True
    )
    tables = {
        str(tf.make_ndarray(node.attr["value"].tensor).tolist())
        for node in result.model.to_graph_def().node
        if "/groups" in node.name
    }
    assert tables == {"[[0, 1, 2], [3, 4, 5]]", "[[0, 3], [1, 4], [2, 5]]"}
    assert result.verification.verdict == "equal"


@pytest.mark.parametrize("dtype", ["int32", "bool", "int8"])
def test_gpus_exchange_small_integers_as_int64(tf, dtype):
    with v1_graph(tf) as graph:
        hidden = tf.compat.v1.placeholder(tf.float32, [None, 4]) @ KERNEL
        tf.cast(hidden > 0, dtype, name="rows") if dtype != "bool" else tf.less(hidden, 0, "rows")
        tf.reduce_any(hidden > 1, 0, name="any")
        # The sum wraps around, as it must still do in the wider type.
        tf.reduce_sum(tf.cast(hidden > 0, tf.int32) * 2**30, 0, name="sum")
    result = graphpass.convert(graph.as_graph_def(), target="gpu", replicas=2, collectives=True)
    exchanges = [n for n in result.model.to_graph_def().node if n.op.startswith("Collective")]
    assert {(n.op, n.attr["T"].type) for n in exchanges if "T" in n.attr} == {
        ("CollectiveGatherV2", tf.int64.as_datatype_enum),
        ("CollectiveReduceV2", tf.int64.as_datatype_enum),
    }
    assert result.verification.verdict == "equal"
    assert "TGT001" not in [finding.code for finding in result.audit.findings]


@pytest.mark.long
def test_an_exported_function_that_writes_a_weight_renews_its_copies(tf, tmp_path, pytestconfig):
    module = tf.Module()
    module.w = tf.Variable(tf.eye(4))
    spec = tf.TensorSpec([None, 4], name="x")
    module.serve = tf.function(lambda x: {"y": x @ module.w}, input_signature=[spec])
    module.double = tf.function(lambda: module.w.assign(module.w * 2), input_signature=[])
    tf.saved_model.save(module, str(tmp_path / "in"), module.serve)
    options = {"verify": False, "replicas": 2}
    graphpass.convert(tmp_path / "in", output=tmp_path / "cpus", target="cpu", **options)
    graphpass.lower(graphpass.convert(tmp_path / "in", **options).model, output=tmp_path / "tpus")
    done = on_three_cpus(pytestconfig, DOUBLING, tmp_path / "cpus", tmp_path / "tpus")
    assert done.stdout.split() == ["1", "2"] * 2, done.stderr

"""`convert --batch-sizes`, judged by stock TensorFlow's BatchFunction under threads."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import graphpass
from tests.stock import (
    assert_same,
    host_reasons,
    on_cpu,
    placed_ops,
    run_graph,
    session_of,
    v1_graph,
    weights,
)
from tests.verification.builders import graph, rows

KERNEL, WIDE = weights(3, 4), weights(3, 64)


def batching_nodes(graph_def):
    nodes = (node for function in graph_def.library.function for node in function.node_def)
    return [node for node in nodes if node.op == "BatchFunction"]


@pytest.mark.parametrize(
    "form",
    [{}, {"replicas": 1}, {"replicas": 2}, {"target": "cpu", "replicas": 2}],
    ids=["serving", "one", "tpu", "cpu"],
)
def test_concurrent_requests_of_any_size_get_their_own_rows(tf, form):
    before = rows(tf, lambda x: tf.nn.softmax(x @ KERNEL))
    model = graphpass.convert(before, batch_sizes="4,2", verify=False, **form).model
    after = model.to_graph_def() if "target" in form else on_cpu(model)
    (node,) = batching_nodes(after)
    assert list(node.attr["allowed_batch_sizes"].list.i) == [2, 4]
    feeds = [{"x:0": weights(n % 12, 3, seed=n)} for n in range(96)]
    with (
        session_of(tf, before) as old,
        session_of(tf, after, 2) as new,
        ThreadPoolExecutor(8) as pool,
    ):
        found = list(pool.map(lambda feed: new.run("y0:0", feed), feeds))
        assert_same(found, [old.run("y0:0", feed) for feed in feeds])


def test_a_saved_model_is_verified_under_concurrent_requests(sentiment):
    result = graphpass.convert(sentiment, batch_sizes=[1, 8], signature="serve")
    found = result.verification
    assert found.verdict == "equal"
    assert {(c.loader, c.threads) for c in found.comparisons} == {
        (loader, threads) for loader in ("v1", "v2") for threads in (1, 8)
    }
    assert (found.proof.status, found.comparisons[0].batches) == ("proved", (1, 2))
    assert {check.status for check in found.cluster_checks} == {"passed"}


def test_verify_catches_rows_that_mix_only_when_requests_share_a_batch(tf):
    def centred(x):
        return x - tf.reduce_mean(x, 0)

    batched = tf.nondifferentiable_batch_function(1, 64, 100_000, autograph=False)(centred)
    found = graphpass.verify(rows(tf, centred), rows(tf, lambda x: batched(x)), test_batches="2,3")
    assert found.verdict == "different"
    statuses = {(c.threads, c.outputs[0].status) for c in found.comparisons}
    assert statuses == {(1, "equal"), (8, "different")}


def test_each_queue_has_a_name_of_its_own(tf):
    def build(kernel):
        def both(a, b):
            return a @ kernel, tf.tanh(b @ kernel)

        spec = ("float32", [None, 3])
        return graphpass.convert(graph(tf, both, a=spec, b=spec), batch_sizes=4, verify=False)

    nodes = [n for k in (KERNEL, -KERNEL) for n in batching_nodes(build(k).model.to_graph_def())]
    assert len({node.attr["shared_name"].s for node in nodes} - {b""}) == 4


@pytest.mark.parametrize(
    "expression",
    [
        "h - tf.reduce_mean(h, 0)",
        "tf.cumsum(h, 0)",
        "tf.matmul(h[:, :2], h[:, :2], transpose_b=True)",
        "h / tf.cast(tf.shape(h)[0], tf.float32)",
        "h * scale",
        "h + h[:1]",
        "h * tf.tanh(x[-1:] @ WIDE)",
        "tf.tanh(x * scale) @ WIDE",
        "tf.tanh(tf.transpose(h))",
        "tf.tanh(tf.reshape(h, [-1, 2]))",
        "tf.reduce_sum(tf.RaggedTensor.from_tensor(h, tf.argmax(h, 1) + 1), 1)[:, None] * h",
        "tf.map_fn(lambda row: tf.strings.to_number(tf.strings.as_string(row)), x) @ WIDE",
        "tf.reduce_sum(tf.boolean_mask(x, x[:, 0] > 0) @ KERNEL) + h",
    ],
)
def test_what_is_not_row_by_row_runs_outside_the_batch(tf, expression):
    def build(x, scale):
        return eval(expression, {"tf": tf, "x": x, "h": x @ WIDE, "scale": scale, **globals()})

    before = graph(tf, build, x=("float32", [None, 3]), scale=("float32", []))
    result = graphpass.convert(before, batch_sizes="2,16", verify=False)
    assert "MatMul" in placed_ops(result.plan)
    feeds = [{"x:0": weights(1 + n % 5, 3, seed=n), "scale:0": n} for n in range(32)]
    with (
        session_of(tf, before) as old,
        session_of(tf, on_cpu(result.model)) as new,
        ThreadPoolExecutor(8) as pool,
    ):
        found = list(pool.map(lambda feed: new.run("y0:0", feed), feeds))
        assert_same(found, [old.run("y0:0", feed) for feed in feeds])


def test_a_random_scalar_is_drawn_for_each_request(tf):
    plan = graphpass.plan(rows(tf, lambda x: x @ WIDE * tf.random.uniform([])), batch_sizes=4)
    assert (plan.refusal, host_reasons(plan)["Mul"]) == (None, {"outside-batch"})


def test_heavy_work_that_mixes_rows_is_refused_with_every_node(tf, tmp_path):
    def build(x):
        return tf.matmul(x, x, transpose_b=True), tf.matmul(x, x, transpose_a=True)

    cause = r"node MatMul \(MatMul\) mixes.*node MatMul_1 \(MatMul\) mixes.*Without --batch-sizes"
    with pytest.raises(graphpass.NotApplicableError, match=cause):
        graphpass.convert(rows(tf, build), batch_sizes=4, output=tmp_path / "out", verify=False)
    assert not list(tmp_path.iterdir())


def test_images_of_any_size_are_resized_before_they_share_a_batch(tf):
    def build(x):
        return tf.nn.conv2d(tf.image.resize(x, (8, 8)), weights(3, 3, 3, 4), 1, "SAME")

    before = graph(tf, build, x=("float32", [None, None, None, 3]))
    result = graphpass.convert(before, batch_sizes=4, prove_only=True)
    assert result.verification.verdict == "equal"
    assert host_reasons(result.plan)["ResizeBilinear"] == {"outside-batch"}


def test_the_batch_is_kept_where_a_product_pairs_its_rows(tf):
    before = rows(tf, lambda x: tf.matmul(x @ weights(3, 3), x, transpose_b=True) @ x)
    plan = graphpass.plan(before, replicas=2)
    assert (plan.refusal, host_reasons(plan)["MatMul"]) == (None, {"mixes-rows"})


def test_replicas_of_a_batch_of_one_get_a_note(tf):
    plan = graphpass.plan(graph(tf, lambda x: x @ KERNEL, x=("float32", [1, 3])), replicas=4)
    assert any("only 1 of 4 replicas get real work" in note for note in plan.notes)


def test_a_node_that_mixes_rows_can_be_kept_outside_the_batch(tf):
    before = rows(tf, lambda x: (x - tf.reduce_mean(x, 0)) @ KERNEL)
    result = graphpass.convert(before, batch_sizes=4, keep_on_host=["Mean", "Sub"])
    assert result.verification.verdict == "equal"


def test_a_fixed_batch_size_is_refused(tf):
    before = graph(tf, lambda x: x @ KERNEL, x=("float32", [2, 3]))
    assert "fix the batch size at 2" in graphpass.plan(before, batch_sizes=4).refusal


def test_a_failing_request_is_an_error_and_later_ones_are_answered(tf):
    with v1_graph(tf) as built:
        ids = tf.compat.v1.placeholder(tf.int32, [None], "ids")
        tf.matmul(tf.gather(weights(5, 3), ids), KERNEL, name="y")
    model = graphpass.convert(built.as_graph_def(), batch_sizes=4, verify=False).model
    with session_of(tf, on_cpu(model)) as session:
        with pytest.raises(tf.errors.InvalidArgumentError):
            session.run("y:0", {"ids:0": [9]})
        assert_same([session.run("y:0", {"ids:0": [1]})], [weights(5, 3)[np.array([1])] @ KERNEL])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"batch_sizes": "0,4"}, "positive sizes"),
        ({"batch_sizes": ""}, "positive sizes"),
        ({"batch_sizes": 4, "batch_threads": 0}, "--batch-threads is 0"),
        ({"batch_queue": 4}, "add --batch-sizes"),
        ({"batch_sizes": 4, "target": "cpu", "replicas": 2, "collectives": True}, "not safe"),
    ],
)
def test_options_that_do_not_fit_are_refused(sentiment, options, cause):
    with pytest.raises(graphpass.OptionError, match=cause):
        graphpass.plan(sentiment, **options)


def test_reshapes_around_a_product_stay_inside_the_batch(tf):
    before = graph(tf, lambda x: tf.tensordot(x, KERNEL, 1), x=("float32", [None, 5, 3]))
    assert graphpass.convert(before, batch_sizes="2,4").verification.verdict == "equal"


def test_work_that_only_a_control_edge_waits_for_is_no_cluster(tf):
    def build(x):
        with tf.control_dependencies([x @ weights(3, 4096)]):
            ready = tf.strings.to_number(tf.strings.as_string(x, precision=8))
        return ready @ KERNEL

    result = graphpass.convert(rows(tf, build), batch_sizes=4, verify=False)
    assert [len(cluster.outputs) for cluster in result.plan.clusters] == [1]


def test_a_last_reshape_that_merges_rows_runs_after_the_batch(tf):
    before = rows(tf, lambda x: tf.reshape(x @ KERNEL, [-1, 2]))
    after = on_cpu(graphpass.convert(before, batch_sizes=4, verify=False).model)
    feed = {"x:0": weights(3, 3)}
    assert_same(run_graph(tf, after, ["y0:0"], feed), run_graph(tf, before, ["y0:0"], feed))
    assert graphpass.plan(rows(tf, lambda x: tf.reshape(x, [-1])), batch_sizes=4).refusal


@pytest.mark.parametrize("mutable", [False, True])
def test_the_size_of_a_table_is_shared_unless_it_can_change(tf, mutable):
    def build(x):
        make = tf.raw_ops.MutableHashTableV2 if mutable else tf.raw_ops.HashTableV2
        table = make(key_dtype=tf.int64, value_dtype=tf.int64)
        return x @ KERNEL / tf.cast(tf.raw_ops.LookupTableSizeV2(table_handle=table), tf.float32)

    assert ("RealDiv" in placed_ops(graphpass.plan(rows(tf, build), batch_sizes=4))) != mutable

"""Replicated forms, each run against the original in stock TensorFlow."""

from pathlib import Path

import numpy as np
import pytest

import graphpass
from tests.stock import assert_same, host_reasons, placed_ops, session_of, v1_graph, weights
from tests.verification.builders import rows
from tools.fuzz import replicas as fuzz_replicas

FORMS = {
    "tpu": {"target": "tpu"},
    "plain": {"target": "cpu"},
    "collectives": {"target": "cpu", "collectives": True},
}
REPLICAS = 3


def runnable(result):
    model = graphpass.lower(result.model).model if result.plan.target == "tpu" else result.model
    return model.to_graph_def()


def replicated(tf, build, shapes, *, batch=None, form="plain", batches=(0, 1, 2, 3, 7), **options):
    """The plan for `build`, once the replicas have been seen to give the original's answers."""
    with v1_graph(tf, functional=True) as graph:
        inputs = [
            tf.compat.v1.placeholder(tf.float32, (batch, *s), f"x{i}") for i, s in enumerate(shapes)
        ]
        outputs = [tf.identity(t).name for t in tf.nest.flatten(build(*inputs))]
    original = graph.as_graph_def()
    result = graphpass.convert(
        original, outputs=outputs, replicas=REPLICAS, verify=False, **FORMS[form], **options
    )
    with session_of(tf, original) as old, session_of(tf, runnable(result), REPLICAS) as new:
        for sizes in [batch] if batch else batches:
            sizes = sizes if isinstance(sizes, tuple) else (sizes,) * len(shapes)
            feed = {
                x.name: weights(n, *s, seed=i)
                for i, (x, n, s) in enumerate(zip(inputs, sizes, shapes, strict=True))
            }
            assert_same(new.run(outputs, feed), old.run(outputs, feed))
    return result.plan


@pytest.fixture(autouse=True)
def keep_every_cluster(monkeypatch):
    monkeypatch.setattr("graphpass.planning.placement.WORK_PER_BYTE", 0)


def cases():
    """Each line of the table: whether it is split, the op to look for, and an expression."""
    for line in Path(__file__).with_name("batch_cases.txt").read_text().splitlines():
        if line and not line.startswith("#"):
            yield pytest.param(*line.split(None, 2), id=line.split(None, 2)[2])


def expression(tf, text):
    def build(v, m, image):
        names = {
            "tf": tf,
            "raw": tf.raw_ops,
            "w": weights,
            "v": v * 2,
            "m": m * 2,
            "image": image * 2,
        }
        names |= {"n": tf.shape(v)[0], "ids": tf.cast(v > 0, tf.int32)}
        return [tf.tanh(v) + 1, eval(text, names)]

    return build, [(4,), (4, 4), (8, 8, 3)]


@pytest.mark.parametrize(("verdict", "op", "text"), list(cases()))
def test_each_rule_agrees_with_tensorflow(tf, verdict, op, text):
    plan = replicated(tf, *expression(tf, text), batches=(2, 7))
    reasons = host_reasons(plan).get(op, set()) - {"rim"}
    if verdict == "host":
        assert reasons & {"mixes-rows", "unknown-batch-axis"}
    else:
        assert op in placed_ops(plan)
        assert not reasons & {"mixes-rows", "unknown-batch-axis"}
        assert any(cluster.reductions for cluster in plan.clusters) == (verdict == "joined")


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64"])
def test_reductions_over_the_batch_leave_the_padding_out(tf, form, dtype):
    def build(x):
        x = tf.cast(x * 2, dtype)
        reductions = [tf.reduce_sum, tf.reduce_max, tf.reduce_min, tf.reduce_prod]
        reductions += [tf.reduce_mean] * dtype.startswith("float")
        return [
            *(x - reduce(x, 0) for reduce in reductions),
            *(reduce(x) for reduce in reductions),
            *(reduce(x > 0, 0) for reduce in (tf.reduce_any, tf.reduce_all)),
            tf.matmul(x, x, transpose_a=True),
        ]

    plan = replicated(tf, build, [(3,)], form=form)
    assert sum(len(cluster.reductions) for cluster in plan.clusters) >= 11 - (
        form == "tpu" and dtype == "int64"
    )
    assert (len(plan.clusters) == 1) == (form == "tpu" and dtype.endswith("32"))


@pytest.mark.parametrize("form", FORMS)
def test_inputs_of_different_batch_sizes_still_broadcast(tf, form):
    def build(a, b):
        return (a + b) @ weights(4, 4) - tf.reduce_mean(a * b, 0), tf.tanh(b)

    replicated(tf, build, [(4,), (4,)], form=form, batches=[(5, 5), (5, 1), (1, 4), (0, 1)])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("batch", [1, 2, 8])
def test_a_fixed_batch_size_is_split_too(tf, form, batch):
    def build(x):
        flat = tf.ensure_shape(tf.reshape(tf.tanh(x), [batch, -1]), [batch, 6])
        return tf.concat([flat, weights(batch, 2)], 1) @ weights(8, 3)

    (cluster,) = replicated(tf, build, [(2, 3)], batch=batch, form=form).clusters
    assert {"Tanh", "Reshape", "MatMul"} <= cluster.ops.keys()


def test_a_second_batch_goes_whole_to_every_replica(tf):
    def build(queries, items):
        return tf.matmul(tf.tanh(queries), tf.tanh(items), transpose_b=True)

    (cluster,) = replicated(tf, build, [(4,), (4,)], batches=[(5, 2), (3, 3)]).clusters
    assert [tensor.batch_axis for tensor in cluster.inputs] == [0, None]


def test_batch_axis_overrides_the_guess(tf):
    def build(x):
        return tf.cumsum(x, 0) * 2

    with pytest.raises(graphpass.OptionError, match="has rank 2"):
        replicated(tf, build, [(5,)], batch_axis="x0=2")
    with pytest.raises(graphpass.NotApplicableError, match="nothing can be split"):
        replicated(tf, build, [(5,)], batch_axis={"x0": None})
    (cluster,) = replicated(tf, build, [(5,)], batch_axis="x0=1", batches=[1, 4]).clusters
    assert "Cumsum" in cluster.ops


def test_each_replica_gets_only_its_share(tf):
    with v1_graph(tf) as graph:
        tf.matmul(tf.compat.v1.placeholder(tf.float32, [None, 4], "x"), weights(4, 4), name="y")
    result = graphpass.convert(graph.as_graph_def(), target="cpu", replicas=3, verify=False)
    x = weights(7, 4)
    with session_of(tf, runnable(result), 3) as session:
        shares = session.run([f"graphpass_cluster_0/replica_{i}:0" for i in range(3)], {"x:0": x})
    assert_same(shares, np.split(x[[0, 1, 2, 3, 4, 5, 6, 6, 6]] @ weights(4, 4), 3))


def test_the_tpu_form_has_one_cluster_behind_a_plain_call(tf, tmp_path):
    with v1_graph(tf) as graph:
        x = tf.compat.v1.placeholder(tf.float32, [None, 4]) @ weights(4, 4)
        tf.tanh(x - tf.reduce_mean(x, 0))
    graphpass.assign(topology="v5e-8", replicas=4, output=tmp_path / "cores.pb")
    result = graphpass.convert(
        graph.as_graph_def(),
        topology="v5e-8",
        device_assignment=tmp_path / "cores.pb",
        tpu_metadata=["matrix_precision=float32", "step_marker_location=STEP_MARK_NONE"],
    )
    assert result.verification.verdict == "equal"
    assert {check.status for check in result.verification.cluster_checks} == {"passed"}
    (meta,) = graphpass.inspect(result.model).metagraphs
    assert (meta.ops["XlaAllReduce"], meta.ops["StatefulPartitionedCall"]) == (1, 1)
    assert meta.ops.keys().isdisjoint({"TPUPartitionedCall", "CollectiveAssignGroupV2"})
    metadata = meta.tpu_clusters[0].metadata
    assert (metadata["num_replicas"], metadata["step_marker_location"]) == (4, "STEP_MARK_NONE")
    assert metadata["tpu_compile_options_proto"] == {"matrix_unit_operand_precision": "float32"}


def test_one_replica_selects_the_replicated_form_and_splits_nothing(sentiment):
    result = graphpass.convert(sentiment, replicas=1, topology="v5e-1", verify=False)
    ops = graphpass.inspect(result.model).metagraphs[0].ops
    assert "TPUReplicateMetadata" in ops
    assert "TPUPartitionedCall" not in ops
    assert {tensor.batch_axis for tensor in result.plan.clusters[0].inputs} == {None}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"replicas": 0}, "--replicas is 0"),
        ({"replicas": 8, "topology": "v5e-4"}, "v5e-4"),
        ({"topology": "v5e-4"}, "add --replicas"),
        ({"replicas": 2, "collectives": True}, "does not apply to --target tpu"),
        ({"replicas": 2, "batch_axis": "txet=0"}, "choose from text"),
        ({"replicas": 2, "tpu_metadata": "padding_map=x"}, "deprecated"),
        ({"replicas": 2, "tpu_metadata": "step_marker_location=x"}, "STEP_MARK_NONE"),
        ({"target": "gpu"}, "needs --replicas"),
        ({"target": "gpu", "devices": "CPU:0,GPU:0"}, "no GPU"),
        ({"target": "cpu", "devices": "CPU:0,/device:CPU:0"}, "twice"),
        ({"target": "cpu", "replicas": 3, "devices": "CPU:0,CPU:1"}, "2 devices for 3"),
    ],
)
def test_options_that_do_not_fit_are_refused(sentiment, options, cause):
    with pytest.raises(graphpass.OptionError, match=cause):
        graphpass.plan(sentiment, **options)


@pytest.mark.parametrize("seed", range(45))
@pytest.mark.long
def test_random_graphs_give_no_wrong_answer(seed):
    assert fuzz_replicas.check(seed)


def test_an_input_of_unknown_rank_is_split_from_where_its_rank_is_known(tf):
    with v1_graph(tf) as graph:
        x = tf.compat.v1.placeholder(tf.float32, None, "x")
        tf.tanh(tf.raw_ops.MatMul(a=x * 2, b=weights(4, 4)), name="y")
    result = graphpass.convert(graph.as_graph_def(), target="cpu", replicas=2, verify=False)
    assert placed_ops(result.plan) == {"Const", "MatMul", "Tanh"}
    with session_of(tf, runnable(result), 2) as session:
        found = session.run(["y:0"], {"x:0": weights(5, 4)})
    assert_same(found, [np.tanh(weights(5, 4) * 2 @ weights(4, 4))])


@pytest.mark.parametrize("replaced", [False, True])
def test_a_loop_whose_state_comes_from_another_input_is_split(tf, replaced):
    def decoder(state, steps):
        items = tf.TensorArray(tf.float32, 3).unstack(tf.transpose(steps, [1, 0, 2]))

        def step(i, h):
            return i + 1, tf.tanh(items.read(i) @ weights(4, 4) + (0 if replaced else h))

        return [tf.while_loop(lambda i, _: i < 3, step, (0, state))[1], state @ weights(4, 4)]

    plan = replicated(tf, decoder, [(4,), (3, 4)], form="tpu", batches=(2, 7, (1, 5)))
    # A state that is replaced takes the other input's size, whatever that is.
    assert ("StatelessWhile" in placed_ops(plan)) != replaced


def test_the_batch_size_as_a_float_is_proved_without_a_reduction(tf):
    before = rows(tf, lambda x: x @ weights(3, 4) / tf.cast(tf.shape(x)[0], tf.float32))
    result = graphpass.convert(before, replicas=2, prove_only=True)
    assert "RealDiv" in result.plan.clusters[0].ops


def test_python_loads_the_replicas_of_a_tf2_model(tf, sentiment, tmp_path):
    graphpass.convert(sentiment, replicas=2, output=tmp_path / "out", prove_only=True)
    assert "serving_default" in tf.saved_model.load(str(tmp_path / "out")).signatures

"""Conversions of top-level graphs, each run before and after in stock TensorFlow."""

import random

import networkx as nx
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
    v1_loaded,
    v2_loaded,
    weights,
)

X = weights(3, 64)


def dense(tf, x, seed=0, name=None):
    return tf.matmul(x, weights(64, 64, seed=seed) / 8, name=name)


def placeholder(tf, name="x"):
    return tf.compat.v1.placeholder(tf.float32, [None, 64], name)


def converted(tf, graph, outputs, feed, first=(), **options):
    """The plan, once the conversion has been seen to give the original's answer."""
    result = graphpass.convert(graph.as_graph_def(), outputs=outputs, verify=False, **options)
    wanted = run_graph(tf, graph.as_graph_def(), outputs, feed, first)
    assert_same(run_graph(tf, on_cpu(result.model), outputs, feed, first), wanted)
    return result.plan


def test_the_serving_form_has_the_layout_that_tpu_rewrite_gives(tf):
    with v1_graph(tf) as graph:
        tf.nn.relu(dense(tf, placeholder(tf), name="product"), name="y")
    proto = graphpass.convert(graph.as_graph_def(), verify=False).model.to_graph_def()
    assert [(node.op, list(node.input)) for node in proto.node] == [
        ("Placeholder", []),
        ("Identity", ["graphpass_cluster_0/TPUPartitionedCall"]),
        ("TPUOrdinalSelector", []),
        ("TPUPartitionedCall", ["x", "graphpass_cluster_0/TPUOrdinalSelector"]),
    ]
    with v1_graph(tf) as reference:
        tf.compat.v1.tpu.rewrite(lambda x: tf.nn.relu(dense(tf, x)), [placeholder(tf)])

    def layout(nodes):
        marks = ("_tpu", "_pivot")
        return sorted(
            (node.op, node.device, sorted(key for key in node.attr if key.startswith(marks)))
            for node in nodes
            if node.op != "Placeholder"
        )

    assert layout(proto.library.function[0].node_def) == layout(reference.as_graph_def().node)


def test_a_host_op_parts_two_clusters_and_the_plan_shows_the_path(tf):
    with v1_graph(tf) as graph:
        hidden = dense(tf, placeholder(tf))
        text = tf.strings.as_string(hidden, precision=3, name="text")
        dense(tf, tf.strings.to_number(text, name="number") + hidden, 1, "y")
    plan = converted(tf, graph, ["y:0"], {"x:0": X})
    assert [cluster.after for cluster in plan.clusters] == [(), ("text", "number")]
    assert host_reasons(plan)["AsString"] == {"string"}


def test_slight_work_before_a_host_op_does_not_part_the_rest(tf):
    with v1_graph(tf) as graph:
        ids = tf.compat.v1.placeholder(tf.int32, [None, 1], "ids")
        looked_up = tf.strings.to_number(tf.strings.as_string(ids + 1))
        dense(tf, dense(tf, placeholder(tf)) + looked_up, 1, "y")
    plan = converted(tf, graph, ["y:0"], {"x:0": X, "ids:0": [[1], [2], [3]]})
    assert [cluster.ops["MatMul"] for cluster in plan.clusters] == [2]


def test_a_size_from_the_request_stays_on_the_host_and_one_from_a_shape_does_not(tf):
    with v1_graph(tf) as graph:
        x, count = placeholder(tf), tf.compat.v1.placeholder(tf.int32, [], "count")
        rows = tf.shape(x)[0]
        hidden = dense(tf, tf.tile(dense(tf, x), [count, 1]), 1)
        tf.tanh(tf.reshape(hidden, [rows, -1]), name="y")
    plan = converted(tf, graph, ["y:0"], {"x:0": X, "count:0": 2})
    assert host_reasons(plan)["Tile"] == {"dynamic-shape"}
    # The shape arithmetic is copied to where XLA needs it as a constant.
    assert {"Shape", "Reshape"} <= plan.clusters[1].ops.keys()
    assert graphpass.convert(graph.as_graph_def()).verification.verdict == "equal"


@pytest.mark.parametrize(
    ("op", "reason", "build"),
    [
        ("MatrixDeterminant", "no-kernel", lambda tf, h: tf.linalg.det(h[:2, :2])),
        ("Cast", "no-kernel", lambda tf, h: tf.math.real(tf.cast(h, tf.complex128))),
        ("Where", "dynamic-shape", lambda tf, h: tf.where(h > 0)),
        ("RandomUniform", "random", lambda tf, h: h + tf.random.uniform([64], seed=1)),
        ("CheckNumerics", "side-effect", lambda tf, h: tf.debugging.check_numerics(h, "bad")),
    ],
)
def test_what_a_tpu_cannot_do_stays_on_the_host(tf, op, reason, build):
    with v1_graph(tf) as graph:
        tf.identity(build(tf, dense(tf, placeholder(tf))), "y")
    plan = converted(tf, graph, ["y:0"], {"x:0": X})
    assert reason in host_reasons(plan)[op]
    assert "MatMul" in placed_ops(plan)


def test_an_assertion_still_refuses_a_bad_request(tf):
    with v1_graph(tf, functional=True) as graph:
        x = placeholder(tf)
        with tf.control_dependencies([tf.debugging.assert_less(x, 100.0)]):
            dense(tf, x, name="y")
    lowered = on_cpu(graphpass.convert(graph.as_graph_def(), outputs="y", verify=False).model)
    assert run_graph(tf, lowered, "y:0", {"x:0": X}).shape == (3, 64)
    with pytest.raises(tf.errors.InvalidArgumentError):
        run_graph(tf, lowered, "y:0", {"x:0": X + 1000})


def test_tf1_control_flow_stays_on_the_host_and_what_surrounds_it_does_not(tf):
    with v1_graph(tf) as graph:
        flag = tf.compat.v1.placeholder(tf.bool, [], "flag")
        hidden = dense(tf, placeholder(tf), 0, "before")
        hidden = tf.cond(flag, lambda: dense(tf, hidden, 1), lambda: hidden)
        _, hidden = tf.while_loop(
            lambda i, _: i < 3, lambda i, h: (i + 1, dense(tf, h, 2)), (0, hidden)
        )
        dense(tf, hidden, 3, "y")
    for value in (False, True):
        plan = converted(tf, graph, ["y:0"], {"x:0": X, "flag:0": value})
    assert [c.nodes[-1] for c in plan.clusters] == ["before", "y"]
    assert host_reasons(plan)["MatMul"] == {"tf1-control-flow"}


def test_reference_variables_colocation_and_training_survive(tf):
    with v1_graph(tf) as graph:
        kernel = tf.compat.v1.Variable(weights(64, 64), use_resource=False)
        hidden = tf.matmul(placeholder(tf), kernel, name="hidden")
        with graph.colocate_with(hidden):
            y = tf.tanh(hidden, name="y")
            tf.strings.as_string(y, name="text")
        tf.compat.v1.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_sum(y), name="train")
        tf.compat.v1.global_variables_initializer()
    result = graphpass.convert(graph.as_graph_def(), outputs="y", verify=False)
    assert host_reasons(result.plan)["VariableV2"] == {"reference-variable"}
    answers = []
    for proto in (graph.as_graph_def(), on_cpu(result.model)):
        with session_of(tf, proto) as session:
            session.run("init")
            session.run("train", {"x:0": X})
            answers.append(session.run(["y:0", "Sum:0"], {"x:0": X}))
    assert_same(*answers)


def test_outputs_with_their_own_inputs_can_still_be_fetched_alone(tf):
    with v1_graph(tf) as graph:
        dense(tf, placeholder(tf, "a"), 0, "from_a")
        dense(tf, placeholder(tf, "b"), 1, "from_b")
    result = graphpass.convert(graph.as_graph_def(), verify=False)
    assert len(result.plan.clusters) == 2
    found = run_graph(tf, on_cpu(result.model), ["from_b:0"], {"b:0": X})
    assert_same(found, [X @ weights(64, 64, seed=1) / 8])


@pytest.fixture(scope="module")
def shared_trunk(tf, tmp_path_factory):
    """`features` feeds the tensor that `whole` and `alias` compute; `other` has its own head."""
    path = tmp_path_factory.mktemp("trunk") / "model"
    saving = tf.compat.v1.saved_model
    with v1_graph(tf), tf.compat.v1.Session() as session:
        x = placeholder(tf)
        trunk = dense(tf, x, 0, "trunk")
        hidden = tf.tanh(dense(tf, trunk, 1), name="hidden")
        y = dense(tf, hidden, 2, "y")
        tf.compat.v1.add_to_collection("logits", trunk)
        ends = {"whole": (x, y), "alias": (x, y), "features": (hidden, y), "other": (x, -trunk)}
        signatures = {
            n: saving.predict_signature_def({"x": a}, {"y": b}) for n, (a, b) in ends.items()
        }
        builder = saving.Builder(str(path))
        builder.add_meta_graph_and_variables(session, ["serve"], signatures)
        builder.add_meta_graph(["train"], signatures)
        builder.save()
    return path


@pytest.mark.parametrize("chosen", [None, "whole", "features"])
@pytest.mark.parametrize("loaded", [v1_loaded, v2_loaded])
def test_every_signature_keeps_its_own_feeds(tf, shared_trunk, tmp_path, chosen, loaded):
    result = graphpass.convert(shared_trunk, signature=chosen, verify=False)
    assert [meta.tags for meta in result.model.metagraphs] == [("serve", "tpu"), ("train",)]
    graphpass.lower(result.model, output=tmp_path / "cpu")
    for name in ("whole", "alias", "features", "other"):
        with loaded(tf, shared_trunk, ["serve"]) as old:
            wanted = old(name, x=X)
        with loaded(tf, tmp_path / "cpu", ["serve"]) as new:
            assert_same(new(name, x=X), wanted)


def test_an_unchosen_signature_stays_on_the_host_unless_it_shares_an_output(shared_trunk):
    result = graphpass.convert(shared_trunk, signature="whole", verify=False)
    assert result.plan.signatures == ("whole", "alias", "features")
    view = result.model.to_networkx(tags="serve,tpu")
    assert nx.ancestors(view, "Neg") == {"x", "trunk", "trunk/b"}


def test_steering(tf):
    with v1_graph(tf) as graph:
        hidden = placeholder(tf)
        for index, scope in enumerate(["dense_1", "dense_10"]):
            with tf.name_scope(scope):
                hidden = tf.nn.softmax(dense(tf, hidden, index))
    proto = graph.as_graph_def()

    def kept(pattern):
        plan = graphpass.plan(proto, keep_on_host=pattern)
        return {
            n.name
            for g in plan.host
            if g.reason == "kept-on-host"
            for n in g.nodes
            if n.op != "Const"
        }

    assert kept("Softmax") == {"dense_1/Softmax", "dense_10/Softmax"}
    assert kept("dense_1") == kept("dense_1/*") == {"dense_1/MatMul", "dense_1/Softmax"}
    assert kept(r"^dense_\d0/M.*") == {"dense_10/MatMul"}
    with pytest.raises(graphpass.OptionError, match="matches no node"):
        kept("dense_2")
    with pytest.raises(graphpass.NotApplicableError, match=r"--min-share asks for 90\.0%"):
        graphpass.convert(proto, keep_on_host="dense_1", min_share=0.9)


def test_nothing_to_place_and_converting_twice_are_refused(tf):
    with v1_graph(tf) as text:
        tf.strings.lower(tf.compat.v1.placeholder(tf.string, [None]))
    with pytest.raises(graphpass.NotApplicableError, match="StringLower handles strings"):
        graphpass.convert(text.as_graph_def())
    with v1_graph(tf) as tiny:
        tf.compat.v1.placeholder(tf.float32, []) + 1
    once = graphpass.convert(tiny.as_graph_def(), verify=False).model
    with pytest.raises(graphpass.NotApplicableError, match="already converted"):
        graphpass.convert(once)


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_with_host_ops_and_control_edges_compute_the_same(tf, seed):
    rng = random.Random(seed)
    steps = [
        lambda a, b: dense(tf, a, rng.randrange(9)),
        lambda a, b: dense(tf, tf.tanh(a) * b),
        lambda a, b: a + tf.exp(tf.constant(weights(64)) / 9),
        lambda a, b: tf.debugging.check_numerics(a, "host"),
        lambda a, b: tf.identity(a),
        lambda a, b: tf.reshape(tf.sin(a), tf.shape(b)),
        lambda a, b: tf.concat(tf.split(a, 2, 1)[::-1], 1),
        lambda a, b: tf.map_fn(tf.cos, a),
        lambda a, b: tf.cond(b[0, 0] > 0, lambda: a, lambda: -a),
    ]
    with v1_graph(tf, functional=bool(seed % 2)) as graph:
        tensors = [placeholder(tf, "x"), placeholder(tf, "z")]
        tensors.append(dense(tf, tensors[0]))
        for _ in range(14):
            with tf.control_dependencies(rng.sample(tensors, rng.random() < 0.2)):
                tensors.append(rng.choice(steps)(rng.choice(tensors[-3:]), rng.choice(tensors)))
    outputs = [t.name for t in (tensors[2], *rng.sample(tensors[3:], 2), tensors[-1])]
    plan = converted(tf, graph, outputs, {"x:0": X, "z:0": np.flip(X)})
    assert plan.clusters


def test_a_gpu_model_loads_on_a_host_that_has_none(tf):
    with v1_graph(tf) as graph, tf.device("/gpu:0"):
        x = tf.compat.v1.placeholder(tf.float32, (None, 3), "x")
        kernel = tf.compat.v1.Variable(weights(3, 4), use_resource=True)
        tf.identity(x @ kernel, "y")
    after = on_cpu(graphpass.convert(graph.as_graph_def(), outputs="y:0", verify=False).model)
    assert not any(node.device for node in after.node)
    found = run_graph(tf, after, ["y:0"], {"x:0": weights(2, 3)}, [kernel.initializer.name])
    assert_same(found, [weights(2, 3) @ weights(3, 4)])

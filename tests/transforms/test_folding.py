import numpy as np
import pytest

import graphpass
from tests.stock import assert_same, run_graph, save_module, v1_graph, v1_loaded, v2_loaded, weights
from tests.transforms.listing import applied, listing, ops_of, text


def same(tf, graph, result, feed, fetches=("y:0",)):
    found = run_graph(tf, result.model.to_graph_def(), list(fetches), feed)
    assert_same(found, run_graph(tf, graph.as_graph_def(), list(fetches), feed))


def test_constants_fold_unless_random_large_or_shared(tf):
    with v1_graph(tf) as graph:
        x = tf.compat.v1.placeholder(tf.float32, [None, 40], "x")
        w, v = (
            tf.constant(weights(40, 40), name="w"),
            tf.constant(weights(40, 40, seed=1), name="v"),
        )
        h = tf.matmul(x, tf.negative(tf.tanh(w, "tanh"), "neg"), name="h")
        both = tf.matmul(tf.matmul(h, v, name="a"), tf.negative(v, "shared"), name="b")
        noise = tf.raw_ops.RandomUniform(shape=[40], dtype=tf.float32, seed=1, name="noise")
        wide = tf.raw_ops.Fill(dims=[900, 1, 40], value=2.0, name="wide")
        tf.add(tf.add(both, noise, "c"), wide, "y")
    before = """
        x = Placeholder()
        w = Const(float32[40, 40])
        v = Const(float32[40, 40])
        tanh = Tanh(w)
        neg = Neg(tanh)
        h = MatMul(x, neg)"""
    assert listing(graph.as_graph_def()).startswith(text(before))
    result = applied(graph.as_graph_def(), "fold-constants")
    assert listing(result.model) == text("""
        x = Placeholder()
        v = Const(float32[40, 40])
        neg = Const(float32[40, 40])
        h = MatMul(x, neg)
        a = MatMul(h, v)
        shared = Neg(v)
        b = MatMul(a, shared)
        noise/shape = Const(int32[1])
        noise = RandomUniform(noise/shape)
        wide/dims = Const(int32[3])
        wide/value = Const(float32[])
        wide = Fill(wide/dims, wide/value)
        c = AddV2(b, noise)
        y = AddV2(c, wide)""")
    assert result.model.to_graph_def().ByteSize() < graph.as_graph_def().ByteSize()
    same(tf, graph, result, {"x:0": weights(3, 40)})


def test_folding_keeps_branches_loops_and_fed_constants(tf):
    v1 = tf.compat.v1
    with v1_graph(tf) as graph:
        x, flag = v1.placeholder(tf.int32, [], "x"), v1.placeholder(tf.bool, [], "flag")
        fed = tf.constant(3, name="fed")
        picked = v1.cond(flag, lambda: tf.constant(1) // tf.constant(0), lambda: tf.constant(2) * 5)
        (total,) = v1.while_loop(
            lambda i: i < 40, lambda i: i + tf.constant(3) * 2, [x], return_same_structure=True
        )
        tf.add(picked + total, tf.negative(fed), "y")
    result = applied(graph.as_graph_def(), "fold-constants", inputs="x,flag,fed", outputs="y")
    assert "Mul" not in ops_of(result.model)
    assert {"FloorDiv", "Neg"} <= {*ops_of(result.model)}
    same(tf, graph, result, {"x:0": 1, "flag:0": False, "fed:0": 9})


def fused(tf, h, channels, **options):
    gamma, beta, mean, variance = (weights(channels, seed=seed) for seed in range(4))
    options = {"is_training": False, **options}
    return tf.raw_ops.FusedBatchNormV3(
        x=h, scale=gamma, offset=beta, mean=mean, variance=variance**2, name="bn", **options
    )[0]


def spelled_out(tf, h, channels):
    gamma, beta, mean, variance = (weights(channels, seed=seed) for seed in range(4))
    return tf.nn.batch_normalization(h, mean, variance**2, beta, gamma, 1e-3)


def test_a_batch_norm_becomes_a_bias(tf):
    with v1_graph(tf) as graph:
        x = tf.compat.v1.placeholder(tf.float32, [None, 5, 5, 2], "x")
        tf.nn.relu(fused(tf, tf.nn.conv2d(x, weights(3, 3, 2, 4), 1, "SAME", name="conv"), 4), "y")
    assert listing(graph.as_graph_def()) == text("""
        x = Placeholder()
        conv/filter = Const(float32[3, 3, 2, 4])
        conv = Conv2D(x, conv/filter)
        bn/scale = Const(float32[4])
        bn/offset = Const(float32[4])
        bn/mean = Const(float32[4])
        bn/variance = Const(float32[4])
        bn = FusedBatchNormV3(conv, bn/scale, bn/offset, bn/mean, bn/variance)
        y = Relu(bn)""")
    result = applied(graph.as_graph_def(), "fold-batch-norms")
    assert listing(result.model) == text("""
        x = Placeholder()
        conv/weights = Const(float32[3, 3, 2, 4])
        conv/scaled = Conv2D(x, conv/weights)
        bn/bias = Const(float32[4])
        bn = BiasAdd(conv/scaled, bn/bias)
        y = Relu(bn)""")
    same(tf, graph, result, {"x:0": weights(2, 5, 5, 2)})


def test_each_kind_of_product_folds_and_near_misses_do_not(tf):
    with v1_graph(tf) as graph:
        x = tf.compat.v1.placeholder(tf.float32, [None, 4, 4, 4], "x")
        rows, shared = x[:, 0, 0], tf.constant(weights(4, 4))

        def conv():
            return tf.nn.conv2d(x, weights(1, 1, 4, 4), 1, "SAME")

        read = conv()
        folding = [
            fused(tf, tf.nn.depthwise_conv2d(x, weights(2, 2, 4, 3), [1] * 4, "SAME"), 12),
            spelled_out(tf, tf.matmul(rows, weights(6, 4), transpose_b=True) + weights(6), 6),
            spelled_out(tf, tf.nn.conv1d(x[:, 0], weights(2, 4, 3), 1, "SAME"), 3),
            (weights(4) - conv()) / weights(1, 1, 1, 4),
            fused(tf, tf.nn.conv2d_transpose(x, weights(2, 2, 4, 4), [2, 8, 8, 4], 2), 4),
            spelled_out(tf, x @ weights(4, 3), 3),
            spelled_out(tf, tf.tensordot(x, weights(4, 3), 1), 3),
            spelled_out(tf, tf.matmul(x[:, 0], weights(4, 4), transpose_b=True), 4),
        ]
        staying = [
            fused(tf, conv(), 4, is_training=True),
            fused(tf, conv(), 4, data_format="NCHW"),
            conv() * weights(4, 1),
            weights(4) / conv(),
            tf.reshape(conv(), [-1, 8]) * weights(8),
            (x @ weights(4, 4)) * weights(4, 1),
            fused(tf, read, 4) + read,
            spelled_out(tf, rows @ shared, 4) @ shared,
        ]
        fetches = [tf.tanh(tensor).name for tensor in (*folding, *staying)]
    result = applied(graph.as_graph_def(), "fold-batch-norms")
    assert result.passes[0].summary == f"folded {len(folding)} batch norms"
    same(tf, graph, result, {"x:0": weights(2, 4, 4, 4)}, fetches)


def test_variables_must_be_frozen_first_and_two_signatures_share_the_result(tf, tmp_path):
    kept = [
        tf.Variable(weights(64, 64)),
        *(tf.Variable(weights(64, seed=s) ** 2) for s in range(4)),
    ]

    def serve(x):
        return {"y": tf.nn.batch_normalization(x @ kept[0], *kept[1:], 1e-3)}

    spec = tf.TensorSpec([None, 64], name="x")
    doubled = (lambda x: {"y": serve(x)["y"] * 2}, spec)
    path = save_module(tf, tmp_path / "model", kept, one=doubled, two=(serve, spec))
    (left,) = graphpass.transform(path, passes="fold-batch-norms").passes
    assert not left.changed and "-p freeze" in left.notes[0]
    out = applied(path, "freeze", "fold-batch-norms", output=tmp_path / "out").output
    assert "Rsqrt" not in ops_of(out)
    assert (out / "saved_model.pb").stat().st_size < 1.5 * 64 * 64 * 4
    x = weights(3, 64)
    wanted = serve(x)
    for loaded in (v1_loaded, v2_loaded):
        with loaded(tf, out) as answer:
            assert_same(answer("two", x=x), {"y": wanted["y"].numpy()})
            assert_same(answer("one", x=x), {"y": wanted["y"].numpy() * 2})


@pytest.mark.parametrize("jit", [False, True])
def test_inline_flattens_calls_but_not_what_xla_compiles(tf, jit):
    @tf.function(autograph=False, jit_compile=jit or None)
    def inner(x):
        return tf.tanh(x, "tanh")

    with v1_graph(tf, functional=True) as graph:
        tf.negative(inner(tf.compat.v1.placeholder(tf.float32, [2], "x")), "y")
    assert listing(graph.as_graph_def()) == text("""
        x = Placeholder()
        PartitionedCall = PartitionedCall(x)
        y = Neg(PartitionedCall)""")
    if jit:
        (done,) = graphpass.transform(graph.as_graph_def(), passes="inline").passes
        assert not done.changed and "left 1 call" in done.notes[0]
        return
    result = applied(graph.as_graph_def(), "inline")
    assert listing(result.model) == text("""
        x = Placeholder()
        PartitionedCall/tanh = Tanh(x)
        PartitionedCall/Identity = Identity(PartitionedCall/tanh)
        y = Neg(PartitionedCall/Identity)""")
    assert not result.model.metagraph().functions
    same(tf, graph, result, {"x:0": weights(2)})


def test_inline_keeps_the_clusters_of_two_signatures_apart(sentiment):
    replicated = graphpass.convert(sentiment, replicas=2, topology="v5e-4", verify=False).model
    assert ops_of(applied(replicated, "inline").model).count("TPUReplicateMetadata") == 1


def test_inlining_keeps_the_order_of_state_in_both_loaders(tf, tmp_path):
    total = tf.Variable(1.0)
    add = tf.function(lambda x: total.assign_add(x), autograph=False)
    double = tf.function(lambda: total.assign(total * 2), autograph=False)

    def serve(x):
        add(x), double(), add(x)
        return {"y": total + 0}

    path = save_module(tf, tmp_path / "model", total, serve=(serve, tf.TensorSpec([], name="x")))
    out = applied(path, "inline", output=tmp_path / "out").output
    for loaded in (v1_loaded, v2_loaded):
        with loaded(tf, out) as answer:
            assert [answer("serve", x=np.float32(3))["y"] for _ in range(2)] == [11, 31]


@pytest.mark.parametrize("channels", [4, None])
def test_a_folded_grouped_convolution_still_runs(tf, channels):
    with v1_graph(tf) as graph:
        x = tf.compat.v1.placeholder(tf.float32, [None, 6, 6, channels], "x")
        h = tf.nn.conv2d(x, weights(3, 3, 2, 8), 1, "SAME")
        tf.nn.relu(h * weights(8) + weights(8, seed=1), "y")
    result = graphpass.transform(graph.as_graph_def(), passes="fold-batch-norms", verify=False)
    assert not {"Mul", "BiasAdd"} & {node.op for node in result.model.to_graph_def().node}
    same(tf, graph, result, {"x:0": weights(2, 6, 6, 4)})


@pytest.mark.parametrize("first", [(), ("fold-constants",)])
def test_a_batch_norm_that_stays_is_named_after_any_pass(tf, first):
    with v1_graph(tf) as graph:
        x = tf.compat.v1.placeholder(tf.float32, [None, 4], "x")
        with tf.name_scope("late"):
            y = tf.nn.batch_normalization(
                tf.nn.relu(x @ weights(4, 4)), *[abs(weights(4))] * 4, 1e-3
            )
        tf.identity(y, "y")
    done = graphpass.transform(
        graph.as_graph_def(), passes=[*first, "fold-batch-norms"], verify=False
    )
    (note,) = done.passes[-1].notes
    assert note.startswith("left 1 batch norm, as it follows a Relu")
    assert "late/" in note

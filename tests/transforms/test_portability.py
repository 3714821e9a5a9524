"""The passes that make a model run somewhere else, and the audit findings that name them."""

import shlex

import numpy as np
import pytest
from click.testing import CliRunner

import graphpass
from graphpass.cli import group
from tests.stock import (
    assert_same,
    gather_with_policy,
    run_graph,
    save_module,
    v1_graph,
    v1_loaded,
    v2_loaded,
    weights,
)
from tests.transforms.listing import applied, listing, ops_of, text


def mend(path, code, out, **options):
    """Run the command that a finding names as its fix; the finding must be gone afterwards."""
    (fix,) = {f.fix for f in graphpass.audit(path, **options).findings if f.code == code}
    command = [str(out) if word == "OUT" else word for word in shlex.split(fix.split("`")[1])]
    done = CliRunner().invoke(group, [*command[1:], "--no-verify"], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    assert code not in {finding.code for finding in graphpass.audit(out, **options).findings}
    return graphpass.load(out)


def written(graph, path):
    path.write_bytes(graph.as_graph_def().SerializeToString())
    return path


def test_pins_and_stale_colocation_go(tf, tmp_path):
    with v1_graph(tf) as graph:
        x = tf.compat.v1.placeholder(tf.float32, [2], "x")
        with tf.device("/job:worker/GPU:3"):
            tf.negative(tf.tanh(x, "h"), "y")
    graph_def = graph.as_graph_def()
    graph_def.node[2].attr["_class"].list.s[:] = [b"loc:@gone", b"loc:@h"]
    assert listing(graph_def, "_class") == text("""
        x = Placeholder()
        h = Tanh(x) /job:worker/device:GPU:3
        y = Neg(h, _class=('loc:@gone', 'loc:@h')) /job:worker/device:GPU:3""")
    result = applied(graph_def, "clear-devices")
    assert listing(result.model, "_class") == text("""
        x = Placeholder()
        h = Tanh(x)
        y = Neg(h, _class=('loc:@h',))""")
    found = run_graph(tf, result.model.to_graph_def(), ["y:0"], {"x:0": weights(2)})
    assert_same(found, [-np.tanh(weights(2))])
    mend(written(graph, tmp_path / "in.pb"), "TGT003", tmp_path / "out.pb")


def test_the_pins_of_replicas_are_not_cleared(tf):
    with v1_graph(tf) as graph:
        tf.matmul(tf.compat.v1.placeholder(tf.float32, [None, 8], "x"), weights(8, 8), name="y")
    spread = graphpass.convert(graph.as_graph_def(), target="cpu", replicas=2, verify=False).model
    with pytest.raises(graphpass.NotApplicableError, match="spreads its replicas"):
        graphpass.transform(spread, passes="clear-devices")


def test_transposes_surround_a_run_of_channels_first_ops(tf, tmp_path):
    with v1_graph(tf) as graph:
        x = tf.compat.v1.placeholder(tf.float32, [None, 2, 6, 8], "x")
        h = tf.nn.conv2d(x, weights(3, 3, 2, 4), [1, 2], "SAME", "NCHW", name="conv")
        tf.nn.max_pool2d(tf.nn.relu(h, "relu"), [2, 1], 1, "VALID", "NCHW", name="y")
    assert listing(graph.as_graph_def(), "data_format", "strides") == text("""
        x = Placeholder()
        conv/filter = Const(float32[3, 3, 2, 4])
        conv = Conv2D(x, conv/filter, data_format=NCHW, strides=(1, 1, 1, 2))
        relu = Relu(conv)
        y = MaxPool(relu, data_format=NCHW, strides=(1, 1, 1, 1))""")
    model = mend(written(graph, tmp_path / "in.pb"), "TGT002", tmp_path / "out.pb")
    assert listing(model, "data_format", "strides") == text("""
        x = Placeholder()
        conv/filter = Const(float32[3, 3, 2, 4])
        conv/order = Const(int32[4])
        conv/to_nhwc = Transpose(x, conv/order)
        conv/nhwc = Conv2D(conv/to_nhwc, conv/filter, data_format=NHWC, strides=(1, 1, 2, 1))
        relu/nhwc = Relu(conv/nhwc)
        y/nhwc = MaxPool(relu/nhwc, data_format=NHWC, strides=(1, 1, 1, 1))
        y/order = Const(int32[4])
        y = Transpose(y/nhwc, y/order)""")


def images(tf, x, first):
    """The same network in either layout, on an input of 4 channels, 6 rows and 8 columns."""
    layout = "NCHW" if first else "NHWC"

    def sizes(n, c, h, w):
        return [n, c, h, w] if first else [n, h, w, c]

    pads = sizes([0, 0], [0, 0], [1, 0], [2, 3])
    h = tf.nn.conv2d(x, weights(2, 4, 4, 4), 1, pads, layout)
    h = tf.nn.bias_add(h, weights(4), layout) * weights(4).reshape(sizes(1, 4, 1, 1))
    norm = tf.compat.v1.nn.fused_batch_norm(h, weights(4), weights(4), data_format=layout)
    h = tf.nn.depthwise_conv2d(norm[0] + h, weights(2, 2, 4, 2), [1] * 4, "SAME", layout)
    h = tf.nn.avg_pool2d(
        tf.nn.depth_to_space(h, 2, data_format=layout), [2, 4], [2, 4], "VALID", layout
    )
    shape = sizes(tf.shape(x)[0], 3, 12, 5)
    h = tf.nn.conv2d_transpose(h, weights(2, 2, 3, 2), shape, [2, 1], "SAME", layout)
    h = tf.raw_ops.MaxPoolV2(
        input=h, ksize=sizes(1, 1, 3, 1), strides=[1] * 4, padding="VALID", data_format=layout
    )
    return h, norm[1]


def test_a_channels_first_network_equals_its_channels_last_twin(tf):
    x = weights(2, 4, 6, 8)
    with v1_graph(tf) as graph:
        outputs = images(tf, tf.compat.v1.placeholder(tf.float32, [None, 4, 6, 8], "x"), True)
    names = [tensor.name for tensor in outputs]
    result = applied(graph.as_graph_def(), "nchw-to-nhwc", outputs=names)
    assert "NCHW" not in listing(result.model, "data_format")
    image, mean = images(tf, tf.constant(x.transpose(0, 2, 3, 1)), False)
    found = run_graph(tf, result.model.to_graph_def(), names, {"x:0": x})
    assert_same(found, [image.numpy().transpose(0, 3, 1, 2), mean.numpy()])


def test_a_model_that_cannot_run_before_is_only_weakly_verified(tf):
    with v1_graph(tf) as graph:
        x = tf.compat.v1.placeholder(tf.float32, [None, 4, 2, 2], "x")
        tf.nn.depth_to_space(x, 2, "NCHW", "y")
    found = graphpass.transform(graph.as_graph_def(), passes="nchw-to-nhwc").verification
    assert found.verdict == "weak"
    assert "nchw-to-nhwc was not compared" in found.reason


@pytest.mark.parametrize("narrow", ["float16", "bfloat16"])
def test_narrow_ops_are_widened_and_the_interface_is_not(tf, narrow):
    w = tf.constant(weights(8, 8)).numpy().astype(tf.as_dtype(narrow).as_numpy_dtype)
    with v1_graph(tf) as graph:
        x = tf.compat.v1.placeholder(tf.float32, [None, 8], "x")
        tf.tanh(tf.matmul(tf.cast(x, narrow, "down"), tf.constant(w, name="w"), name="h"), "y")
    assert listing(graph.as_graph_def(), "T", "DstT") == text(f"""
        x = Placeholder()
        down = Cast(x, DstT={narrow})
        w = Const({narrow}[8, 8])
        h = MatMul(down, w, T={narrow})
        y = Tanh(h, T={narrow})""")
    result = applied(graph.as_graph_def(), "to-float32", verify=True)
    assert listing(result.model, "T", "DstT") == text(f"""
        x = Placeholder()
        down/float32 = Identity(x, T=float32)
        w/float32 = Const(float32[8, 8])
        h/float32 = MatMul(down/float32, w/float32, T=float32)
        y/float32 = Tanh(h/float32, T=float32)
        y = Cast(y/float32, DstT={narrow})""")
    assert result.verification.verdict == "equal"
    assert f"the {narrow} of BEFORE" in result.verification.tolerance
    (found,) = run_graph(tf, result.model.to_graph_def(), ["y/float32:0"], {"x:0": weights(2, 8)})
    assert_same([found], [np.tanh(weights(2, 8) @ w.astype(np.float32))])


def test_widening_gives_a_cpu_kernel_and_leaves_bits_alone(tf, tmp_path):
    with v1_graph(tf) as graph:
        x = tf.compat.v1.placeholder(tf.bfloat16, [1, 2, 2, 4], "x")
        first, second = tf.split(tf.nn.lrn(x), 2, 3)
        tf.bitcast(first + second, tf.int16, "y")
    model = mend(written(graph, tmp_path / "in.pb"), "TGT001", tmp_path / "out.pb")
    given = tf.cast(weights(1, 2, 2, 4), tf.bfloat16)
    wanted = tf.add(*tf.split(tf.nn.lrn(tf.cast(given, tf.float32)), 2, 3))
    found = run_graph(tf, model.to_graph_def(), ["y:0"], {"x:0": given.numpy()})
    assert_same(found, [tf.bitcast(tf.cast(wanted, tf.bfloat16), tf.int16).numpy()])


def test_a_widened_tpu_cluster_still_passes_the_bridge(tf):
    with v1_graph(tf) as graph:
        x = tf.compat.v1.placeholder(tf.bfloat16, [None, 8], "x")
        tf.tanh(x @ tf.cast(weights(8, 8), tf.bfloat16), "y")
    tpu = graphpass.convert(graph.as_graph_def(), verify=False).model
    found = applied(tpu, "to-float32", verify=True).verification
    assert found.verdict == "equal"
    assert {c.status for c in found.cluster_checks} == {"passed"}


def test_downgrade_rewrites_what_has_an_older_equal(tf):
    with v1_graph(tf) as graph:
        x = tf.compat.v1.placeholder(tf.float32, [2, 4], "x")
        h = tf.raw_ops.MatMul(a=x, b=x, transpose_b=True, grad_a=True, name="h")
        tf.negative(tf.math.top_k(h, 1, index_type=tf.int64, name="top")[1], "y")
    keys = ("grad_a", "index_type", "DstT")
    assert listing(graph.as_graph_def(), *keys) == text("""
        x = Placeholder()
        h = MatMul(x, x, grad_a=True)
        top/k = Const(int32[])
        top = TopKV2(h, top/k, index_type=9)
        y = Neg(top:1)""")
    result = applied(graph.as_graph_def(), "downgrade(runtime=2.10)")
    assert listing(result.model, *keys) == text("""
        x = Placeholder()
        h = MatMul(x, x)
        top/k = Const(int32[])
        top/indices = Cast(top:1, DstT=int64)
        top = TopKV2(h, top/k)
        y = Neg(top/indices)""")
    feed = {"x:0": weights(2, 4)}
    found = run_graph(tf, result.model.to_graph_def(), ["y:0"], feed)
    assert_same(found, run_graph(tf, graph.as_graph_def(), ["y:0"], feed))


def test_a_downgraded_export_is_clean_and_keeps_its_objects(tf, tmp_path):
    w = tf.Variable(weights(3, 3))
    entry = (lambda x: {"y": x @ w}, tf.TensorSpec([None, 3], name="x"))
    path, out = save_module(tf, tmp_path / "model", w, serve=entry), tmp_path / "out"
    assert "DisableCopyOnRead" not in ops_of(mend(path, "RUN001", out, runtime="2.8"))
    assert not graphpass.audit(out, runtime="2.8").findings
    assert_same([tf.saved_model.load(str(out)).kept], [w])
    for loaded in (v1_loaded, v2_loaded):
        with loaded(tf, out) as answer:
            assert_same(answer("serve", x=weights(2, 3)), {"y": weights(2, 3) @ weights(3, 3)})


def test_downgrade_names_what_has_no_older_equal(tf):
    with v1_graph(tf) as graph:
        x = tf.compat.v1.placeholder(tf.float32, [4], "x")
        tf.raw_ops.ApproxTopK(input=x, k=1, name="near")
        gather_with_policy(tf, x, "IGNORE", name="lax")
    with pytest.raises(
        graphpass.NotApplicableError, match=r"ApproxTopK.*near.*bad_indices_policy.*lax"
    ):
        graphpass.transform(graph.as_graph_def(), passes="downgrade(runtime=2.8)")

"""The host takes models from any source, and tells a wrong one from one that it cannot run."""

import json
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

import graphpass
from graphpass import edit
from graphpass.cli import group
from graphpass.ir import make_node
from graphpass.ir.marks import NOINLINE
from graphpass.runtime.tpu_host.process import TpuHost
from tests.rehearsal import models
from tests.rehearsal.models import WIDTH, needs_host
from tests.stock import save_module, v1_graph, weights

pytestmark = needs_host
FIRST = "graphpass_cluster_0"
REPLICAS = {"replicas": 4, "topology": "v5e-4"}
TWO_BY_TWO = {"replicas": 2, "topology": "v5e-4", "cores_per_replica": 2}


def converted(model, **options):
    return graphpass.convert(model, verify=False, **options).model


def with_cluster(model, change):
    meta = model.metagraphs[0]
    cluster = change(meta.functions[FIRST])
    return model.with_metagraph(meta, meta.with_graphs([cluster]))


def with_nodes(model, change):
    return with_cluster(model, lambda f: f.with_nodes(map(change, f.nodes.values())))


def unshielded(function):
    return replace(function, attrs={NOINLINE: function.attrs[NOINLINE]})


def without_readers(model):
    """Drop the node that reads every replica's result, so that each user reads the call."""
    (reader,) = edit.find(model, "IdentityN", name="*/results")
    (editor,) = (one for one in edit.editors(model) if one.function == reader.function)
    for old, new in zip(reader.outputs, reader.inputs, strict=True):
        editor.redirect(old, new)
    editor.remove(reader)
    return edit.apply(model, [editor])


def command(*words):
    return CliRunner().invoke(group, ["rehearse", *map(str, words)], catch_exceptions=False)


def test_a_wrong_all_reduce_differs_and_its_feed_shows_it_again(built):
    original = built(models.reductions)
    model = with_nodes(
        converted(original, **REPLICAS),
        lambda n: n.with_attrs(reduce_op="Min") if n.attr("reduce_op") == "Max" else n,
    )
    result = graphpass.rehearse(model, against=original)
    assert result.verdict == "different"
    again = graphpass.rehearse(model, against=original, feed=result.saved_feed)
    assert (again.verdict, again.comparisons[0].feeds) == ("different", 1)


def test_replicas_that_trade_their_rows_differ(built):
    def traded(node):
        is_batch = node.op == "TPUReplicatedInput" and node.attr("index") == 0
        return replace(node, inputs=node.inputs[::-1]) if is_batch else node

    model = with_nodes(converted(built(models.dense), **REPLICAS), traded)
    assert graphpass.rehearse(model, against=built(models.dense)).verdict == "different"


def test_a_variable_that_two_clusters_split_in_two_ways_fails(built):
    """Lowering drops the sharding, so only the runtime can see this."""
    original = built(models.two_products)
    by_rows, by_columns = (converted(original, cores_per_replica=2, shard=f"*:{d}") for d in (0, 1))
    assert graphpass.rehearse(by_rows).verdict == "equal"
    mixed = with_cluster(by_rows, lambda _: by_columns.metagraphs[0].functions[FIRST])
    result = graphpass.rehearse(mixed)
    assert result.verdict == "failed"
    assert "of the program is float[128,256], and its core is given float[256,128]" in result.reason


@pytest.mark.parametrize(
    ("builder", "options", "spoil", "cause", "rule"),
    [
        (
            models.dense,
            TWO_BY_TWO,
            lambda f: f.with_nodes(n.without_attrs("_handle_dtypes") for n in f.nodes.values()),
            "handle_type != DT_INVALID",
            "TPU021",
        ),
        (
            models.loops,
            REPLICAS,
            lambda f: unshielded(f).with_nodes(
                n.with_attrs(_lower_using_switch_merge=True) if "While" in n.op else n
                for n in f.nodes.values()
            ),
            "Undeclared output",
            "TPU020",
        ),
        (
            models.reductions,
            REPLICAS,
            lambda f: replace(unshielded(f), control_results={}),
            "the simulated TPU host crashed (Segmentation fault)",
            "TPU023",
        ),
        (models.batch_norm, REPLICAS, unshielded, "Undeclared output", "TPU024"),
    ],
    ids=["untyped variable", "lowered loop", "unread result", "rewritten node"],
)
def test_what_the_runtime_refuses_exits_1_and_the_audit_foresees_it(
    builder, options, spoil, cause, rule, built, tmp_path
):
    model = with_cluster(converted(built(builder), **options), spoil)
    path = without_readers(model).save(tmp_path / "model")
    done = command(path, "--format", "json")
    report = json.loads(done.stdout)
    assert (done.exit_code, report["verdict"]) == (1, "failed")
    assert cause in report["reason"]
    assert report["node"]
    assert rule in {finding.code for finding in graphpass.audit(path).findings}


def test_an_op_without_a_tpu_kernel_is_named(built):
    def unsupported(node):
        if node.op != "Softmax":
            return node
        return make_node(node.name, "BesselJ0", node.inputs).with_attrs(**node.attrs)

    original = built(models.dense)
    result = graphpass.rehearse(with_nodes(converted(original), unsupported), against=original)
    assert (result.verdict, result.node) == ("failed", "Softmax")
    assert "BesselJ0" in result.reason


def test_outside_compilation_is_not_checked(tf, tmp_path):
    w, spec = tf.Variable(weights(4, 4)), tf.TensorSpec([2, 4, 4], name="x")
    function = (lambda x: {"y": tf.linalg.det(x @ w)[:, None, None] * x @ w}, spec)
    original = save_module(tf, tmp_path / "original", [w], serving_default=function)
    done = command(converted(original, soft_placement=True).save(tmp_path / "soft"))
    assert done.exit_code == 2
    assert "rehearsal: not checked" in done.stdout
    assert "outside compilation" in done.stdout
    with pytest.raises(graphpass.RehearsalError, match="could not be rehearsed") as refusal:
        graphpass.convert(
            original, output=tmp_path / "out", soft_placement=True, rehearse=True, verify=False
        )
    assert refusal.value.exit_code == 2
    assert not (tmp_path / "out").exists()


def test_several_hosts_are_not_checked(sentiment):
    result = graphpass.rehearse(converted(sentiment, replicas=16, topology="v5e-16"))
    assert (result.verdict, result.comparisons) == ("not-checked", ())
    assert "4 hosts" in result.reason


def test_another_host_than_the_model_was_written_for_refuses_it(sentiment):
    model = converted(sentiment, replicas=4)
    assert graphpass.rehearse(model, topology="v5e-8").verdict == "failed"


def test_convert_rehearses_the_file_before_it_appears(sentiment, tmp_path):
    words = [
        "convert",
        str(sentiment),
        "-o",
        str(tmp_path / "out"),
        "--rehearse",
        "--replicas",
        "4",
    ]
    done = CliRunner().invoke(group, [*words, "--report", str(tmp_path / "page.html")])
    assert done.exit_code == 0
    assert "verdict: equal (TPU clusters emulated on CPU), proved for all inputs\n" in done.stdout
    assert "rehearsal: equal (on a simulated TPU host, v5e-4)\n" in done.stdout
    assert "rehearsal: equal" in (tmp_path / "page.html").read_text()


def by_tensorflow(tf, path, build):
    """A SavedModel around what `build` makes of an input and a variable."""
    v1 = tf.compat.v1
    with v1_graph(tf, functional=True), v1.Session() as session:
        x = v1.placeholder(tf.float32, [4, WIDTH], "x")
        w = v1.Variable(weights(WIDTH, WIDTH) / 4, use_resource=True)
        session.run(w.initializer)
        saver = v1.train.Saver()
        prefix = saver.save(session, f"{path}-weights", write_meta_graph=False)
        y = build(x, w)
        builder = v1.saved_model.Builder(str(path))
        builder._has_saved_variables = True
        signature = v1.saved_model.predict_signature_def({"x": x}, {"y": y})
        builder.add_meta_graph(["serve"], {"serving_default": signature}, saver=saver)
        builder.save()
    (path / "variables").mkdir()
    for file in path.parent.glob(f"{prefix.rpartition('/')[2]}.*"):
        file.rename(path / "variables" / f"variables{file.suffix}")
    return path


def test_tpu_rewrite(tf, tmp_path):
    def rewritten(x, w):
        return tf.compat.v1.tpu.rewrite(lambda a: tf.tanh(a @ w), [x])[0]

    model = by_tensorflow(tf, tmp_path / "tpu", rewritten)
    plain = by_tensorflow(tf, tmp_path / "plain", lambda x, w: tf.tanh(x @ w))
    other = by_tensorflow(tf, tmp_path / "other", lambda x, w: tf.tanh(x @ w) * 1.001)
    assert [command(model, "--against", one).exit_code for one in (plain, other)] == [0, 1]
    assert graphpass.rehearse(model).verdict == "equal"


def test_tpu_replicate_with_a_cross_replica_sum(tf, tmp_path):
    def replicated(x, w):
        def replica(rows):
            return rows @ w + tf.compat.v1.tpu.cross_replica_sum(rows)

        parts = tf.compat.v1.tpu.replicate(replica, [[rows] for rows in tf.split(x, 4)])
        return tf.concat([part[0] for part in parts], 0)

    model = by_tensorflow(tf, tmp_path / "tpu", replicated)
    plain = by_tensorflow(tf, tmp_path / "plain", lambda x, w: x @ w + tf.reduce_sum(x, 0))
    result = graphpass.rehearse(model, against=plain)
    assert (result.verdict, result.clusters[0].devices) == ("equal", (0, 1, 2, 3))


def test_a_cluster_that_writes_a_variable_keeps_it_between_requests(tf, tmp_path):
    def step(x, w):
        with tf.control_dependencies([w.assign(w * 0.5)]):
            return x @ w.read_value()

    model = by_tensorflow(
        tf, tmp_path / "tpu", lambda x, w: tf.compat.v1.tpu.rewrite(lambda a: step(a, w), [x])[0]
    )
    plain = by_tensorflow(tf, tmp_path / "plain", step)
    assert graphpass.rehearse(model, against=plain).verdict == "equal"


def test_a_model_that_cannot_be_lowered_is_run_but_not_called_equal(tf, tmp_path):
    def replicated(x, w):
        def replica(rows):
            body = lambda i, h: (i + 1, tf.compat.v1.tpu.cross_replica_sum(h @ w))  # noqa: E731
            return tf.while_loop(lambda i, _: i < 2, body, (0, rows))[1]

        return tf.compat.v1.tpu.replicate(replica, [[rows] for rows in tf.split(x, 4)])[0][0]

    model = by_tensorflow(tf, tmp_path / "tpu", replicated)
    result = graphpass.rehearse(model, feed={"x": np.ones((4, WIDTH), "f")})
    assert (result.verdict, len(result.clusters[0].devices)) == ("weak", 4)
    assert "cannot be lowered" in result.reason


def test_rounding_that_the_original_amplifies_is_no_difference_and_hides_none(tf, tmp_path):
    w, spec = tf.Variable(weights(512, 512)), tf.TensorSpec([None, 512], name="x")

    def saved(name, factor):
        function = (lambda x: {"y": tf.sin(16 * x @ w) * factor}, spec)
        return save_module(tf, tmp_path / name, [w], serving_default=function)

    original, feed = saved("original", 1.0), {"x": weights(3, 512)}
    result = graphpass.rehearse(
        converted(original, cores_per_replica=4, shard="Variable:0"), feed=feed
    )
    assert result.verdict == "equal"
    assert "is of the size of the rounding" in str(result.warnings), result
    off = converted(saved("off", 1.002))
    assert graphpass.rehearse(off, against=original, feed=feed).verdict == "different"


def test_what_the_host_must_compile_for_its_cpu_is_not_checked(tf, tmp_path):
    w, kernel = tf.Variable(weights(8, 8)), weights(1, 1, 2, 4)
    grouped = tf.function(lambda x: tf.nn.conv2d(x @ w, kernel, 1, "SAME"), jit_compile=True)
    function = (lambda x: {"y": grouped(x)}, tf.TensorSpec([None, 2, 2, 8], name="x"))
    original = save_module(tf, tmp_path / "in", [w], serving_default=function)
    result = graphpass.rehearse(converted(original, keep_on_host="Conv2D"), against=original)
    assert (result.verdict, "cannot compile a function" in result.reason) == ("not-checked", True)


def test_a_signature_or_a_cluster_that_gets_no_request_is_not_called_equal(tf, tmp_path):
    w, spec = tf.Variable(weights(8, 8)), tf.TensorSpec([None, 8], name="x")
    product, text = (lambda x: {"y": x @ w}, spec), (lambda x: {"y": tf.as_string(x)}, spec)
    one = save_module(tf, tmp_path / "one", [w], product=product)
    both = save_module(tf, tmp_path / "both", [w], product=product, text=text)
    model = converted(both)

    result = graphpass.rehearse(model, against=one)
    assert (result.verdict, "signature text got no request" in result.reason) == ("weak", True)
    assert graphpass.rehearse(model, against=one, signature="product").verdict == "equal"
    result = graphpass.rehearse(model, signature="text")
    assert (result.verdict, "runs a TPU cluster" in result.reason) == ("weak", True)
    result = graphpass.rehearse(converted(one), against=both)
    assert (result.verdict, "lacks signature text" in result.reason) == ("failed", True)


@pytest.mark.parametrize(("crashes", "verdict"), [(1, "equal"), (3, "failed")])
def test_first_requests_fail_only_if_they_keep_crashing(crashes, verdict, built, monkeypatch):
    ask, left = TpuHost.ask, [crashes]

    def crashing(host, job, *values, **fields):
        if job == "together" and left[0]:
            left[0] -= 1
            host._child._end()
        return ask(host, job, *values, **fields)

    monkeypatch.setattr(TpuHost, "ask", crashing)
    result = graphpass.rehearse(converted(built(models.dense)))
    assert (result.verdict, left) == (verdict, [0])
    assert "host crashed" in (result.reason or result.warnings[0])

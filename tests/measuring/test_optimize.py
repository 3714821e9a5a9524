"""`optimize`, `profile`, and verification on a data set."""

import json
import re

import numpy as np
import pytest
from click.testing import CliRunner

import graphpass
from graphpass.cli import group
from graphpass.io.warmup import read_warmup
from graphpass.measuring import machine
from graphpass.measuring.timing import Contender
from graphpass.render.verification import verification_text
from tests.stock import assert_same, save_module, v1_graph, weights
from tests.transforms.forms import TESTDATA, X, answer


def graph_of(tf, compute):
    with v1_graph(tf) as graph:
        tf.identity(compute(tf.compat.v1.placeholder(tf.float32, [None, 2], "x")), "y")
    return graph.as_graph_def()


def test_a_keras_2_model_loses_its_optimiser_and_answers_alike(tf, tmp_path):
    words = ["optimize", str(TESTDATA / "shapes"), "-o", str(tmp_path / "out"), "--format", "json"]
    found = json.loads(CliRunner().invoke(group, words, catch_exceptions=False).stdout)
    assert (found["goal"], found["verification"]["verdict"]) == ("startup", "equal")
    size = sum(path.stat().st_size for path in (tmp_path / "out").rglob("*") if path.is_file())
    assert size == found["after"]["size_bytes"] < 0.35 * found["before"]["size_bytes"]
    assert_same(answer(tf, tmp_path / "out", x=X), answer(tf, TESTDATA / "shapes", x=X))


@pytest.mark.long
def test_a_candidate_that_is_worse_is_not_kept(tf, monkeypatch):
    graph = graph_of(tf, lambda x: tf.tanh(x) + tf.tanh(x))
    monkeypatch.setattr(Contender, "against", lambda own, other, _: 1 + (own is not other))
    done = graphpass.optimize(graph, goal="size")
    assert done.chosen == "original" and done.model.to_graph_def() == graph
    assert "is larger" in {one.outcome for one in done.candidates}


def test_a_difference_within_the_noise_is_none():
    def timed(*seconds):
        return Contender(None, 0, {"ready": list(seconds)})

    old = timed(1.0, 1.2, 0.9)
    assert timed(0.5, 0.6, 0.4).against(old, "ready") == 0.5
    assert timed(0.5, 1.3, 0.4).against(old, "ready") == 1
    assert timed(0.98, 1.19, 0.88).against(old, "ready") == 1


def test_every_row_is_compared_and_the_worst_are_named(tf, tmp_path):
    rows = np.abs(weights(5000, 2))
    rows[4321, 0], rows[77, 0] = 2e6, 1.5e6
    np.savetxt(tmp_path / "rows.csv", rows, delimiter=",")
    before, after = graph_of(tf, lambda x: x), graph_of(tf, lambda x: tf.where(x > 1e6, -x, x))
    found = graphpass.verify(before, after, feed=tmp_path / "rows.csv", test_batches=64)
    assert (found.verdict, found.rows) == ("different", 5000)
    assert [row.place for row in found.worst_rows] == ["line 4322", "line 78"]
    assert "differs most: line 4322 of" in verification_text(found)
    same = graphpass.verify(before, before, feed=[{"x": rows}, {"x": rows[:3]}])
    assert "proved for all inputs, compared on 5,003 rows" in verification_text(same)


def test_a_row_that_the_model_refuses_is_named(tf):
    graph, rows = graph_of(tf, lambda x: tf.debugging.check_numerics(x, "bad")), weights(100, 2)
    rows[70] = np.nan
    with pytest.raises(graphpass.OptionError, match="BEFORE rejects row 64 to row 95"):
        graphpass.verify(graph, graph, feed={"x": rows})
    (finding,) = graphpass.audit(graph, run=True, feed={"x": rows}, select="EXE").findings
    assert "given row 64 to row 95" in finding.message


@pytest.mark.long
def test_a_failed_gate_leaves_the_weight_at_fault_wide(tf, tmp_path):
    """One row of a matrix, which no input reaches, takes the whole range of int8."""
    touchy = weights(32, 32)
    touchy[0] = 300
    first, second = tf.Variable(touchy, name="touchy"), tf.Variable(weights(32, 256), name="calm")
    serve = lambda x: {"y": x @ first @ second}, tf.TensorSpec([None, 32], name="x")
    path = save_module(tf, tmp_path / "m", [first, second], serving_default=serve)
    feed = {"x": weights(200, 32) * (np.arange(32) > 0)}
    narrow = graphpass.transform(path, passes="narrow-weights(to=int8)", verify=False).model
    failed = graphpass.verify(path, narrow, feed=feed)
    assert failed.verdict == "different"
    done = graphpass.optimize(
        path, weights="int8", feed=feed, min_agreement=0.9, output=tmp_path / "o"
    )
    assert (done.verification.verdict, done.verification.rows) == ("close", 200)
    assert done.passes[-1].notes == ("kept 1 weight in float16: touchy",)
    old, new = (answer(tf, p, x=np.float32(feed["x"]))["y"] for p in (path, done.output))
    agreement = np.mean(old.argmax(1) == new.argmax(1))
    assert done.verification.loss.top1_agreement == pytest.approx(agreement) and agreement >= 0.9
    gated = graphpass.verify(path, done.output, feed=feed, min_agreement=0, max_error=1e-6)
    assert gated.verdict == "different" and "--max-error is 1e-06" in gated.reason


@pytest.mark.long
def test_latency_tries_constants_xla_and_bfloat16(normed, monkeypatch):
    monkeypatch.setattr(machine, "has_bfloat16", lambda: True)
    done = graphpass.optimize(normed, goal="latency", bfloat16=True)
    assert {one.name for one in done.candidates if one.measurement} >= {
        "folded",
        "constants",
        "XLA",
        "bfloat16",
    }
    assert done.ratios["latency"] <= 1 and done.verification.verdict in ("equal", "close")


@pytest.mark.long
@pytest.mark.parametrize("target", [None, "gpu"])
def test_a_plain_model_gets_batching_and_warmup_on_no_device(tf, normed, tmp_path, target):
    asked = {"batch_sizes": "2,4", "warmup": True, "output": tmp_path / "out"}
    asked["feed"] = {"x": (rows := weights(700, 6, 6, 4))}
    done = (
        graphpass.convert(normed, target=target, **asked)
        if target
        else graphpass.optimize(normed, **asked)
    )
    assert (done.verification.verdict, done.verification.rows) == ("equal", 700)
    nodes = [*done.model.metagraph().nodes()]
    assert "BatchFunction" in {n.op for n in nodes} and not any("GPU" in n.device for n in nodes)
    records = (done.output / "assets.extra" / "tf_serving_warmup_requests").read_bytes()
    assert len([*read_warmup(records)]) == 2
    assert_same(answer(tf, done.output, x=rows[:3]), answer(tf, normed, x=rows[:3]))


def test_warmup_alone_leaves_the_graph_of_a_cpu_model(normed):
    done = graphpass.convert(normed, target="cpu", warmup=True, verify=False)
    assert graphpass.diff(normed, done.model).changes == () and done.model.files.written


def test_a_profile_counts_by_layer(normed, tmp_path):
    found = graphpass.profile(normed, test_batches=2, report=tmp_path / "page.html")
    layers = {layer.name: layer for layer in found.layers}
    assert (layers["conv"].multiply_adds, layers["conv"].parameters) == (
        36 * 36 * 32,
        36 * 32 + 128,
    )
    assert found.multiply_adds == 36 * 36 * 32 + 2 * 32 * 64 and found.examples == 2
    assert layers["conv"].seconds > 0 and layers["conv"].output_bytes >= 2 * 36 * 32 * 4
    assert sum(layer.share for layer in found.layers) == pytest.approx(1)
    assert "% of the time" in (tmp_path / "page.html").read_text()


def test_a_profile_counts_each_trip_of_a_loop_and_only_the_branch_taken(tf, tmp_path):
    w = tf.Variable(weights(8, 8))

    def serve(x):
        h = tf.while_loop(lambda i, _: i < 5, lambda i, h: (i + 1, tf.tanh(h @ w)), (0, x))[1]
        return {"y": tf.cond(tf.reduce_max(h) > 2, lambda: h @ w @ w, lambda: h @ w)}

    path = save_module(tf, tmp_path / "m", [w], f=(serve, tf.TensorSpec([None, 8], name="x")))
    found = graphpass.profile(path)
    assert (found.multiply_adds, found.parameters, found.notes) == (6 * 64, 64, ())


def test_a_profile_looks_into_a_call_that_is_not_inlined(tf, tmp_path):
    w = tf.Variable(weights(8, 8))

    @tf.function(experimental_attributes={"api_implements": "cell"})
    def cell(x, w):
        return tf.while_loop(lambda i, _: i < 5, lambda i, h: (i + 1, tf.tanh(h @ w)), (0, x))[1]

    def serve(x):
        with tf.name_scope("rnn"):
            return {"y": cell(x, w.read_value())}

    path = save_module(tf, tmp_path / "m", [w], f=(serve, tf.TensorSpec([None, 8], name="x")))
    found = graphpass.profile(path)
    assert (found.multiply_adds, found.notes) == (5 * 64, ())
    assert [layer.name for layer in found.layers] == ["rnn"]


def test_a_page_and_a_plan_give_a_layer_one_share(tf, tmp_path):
    small, large = tf.Variable(weights(64, 64)), tf.Variable(weights(64, 256))

    def serve(x):
        h = tf.einsum("bti,io->bto", x, small, name="narrow")
        return {"y": tf.tensordot(h, large, 1, name="wide")}

    spec = tf.TensorSpec([None, 128, 64], name="x")
    path = save_module(tf, tmp_path / "m", [small, large], f=(serve, spec))
    planned = graphpass.plan(path, keep_on_host="*wide*").share
    graphpass.draw(path, output=tmp_path / "page.html")
    shares = re.findall(r"([\d.]+)% of the estimated work", (tmp_path / "page.html").read_text())
    *_, narrow, wide = sorted(map(float, shares))
    assert narrow == pytest.approx(100 * planned, abs=0.1) and wide == pytest.approx(80, abs=2)

"""Passes that others write, and the command around them."""

import json
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import graphpass
from graphpass import edit
from graphpass.cli import group
from graphpass.ir.marks import COMPILED_ATTR
from graphpass.transforms.registry import parse_pass
from tests.corpus import corpus_entry
from tests.stock import (
    assert_same,
    run_graph,
    save_module,
    v1_graph,
    v1_loaded,
    v2_loaded,
    weights,
)
from tests.transforms.listing import listing, ops_of, text
from tools.corpus.transform import transform_cell
from tools.generate.pass_docs import PAGE, page

DOCS = Path(__file__).parents[2] / "docs"


def run(*args):
    return CliRunner().invoke(group, list(map(str, args)), catch_exceptions=False)


@pytest.fixture(scope="module")
def small(tf):
    with v1_graph(tf) as graph:
        x = tf.compat.v1.placeholder(tf.float32, [None, 2], "x")
        tf.negative(tf.tanh(tf.square(x, "a"), "b"), "y")
    return graph.as_graph_def()


def one(model, name):
    (node,) = edit.find(model, name=name)
    return node


@pytest.mark.long
def test_the_page_on_writing_a_pass_runs(tf, tmp_path, monkeypatch):
    blocks = re.findall(r"```(\w+)\n(.*?)```", (DOCS / "write-a-pass.md").read_text(), re.DOTALL)
    (_, module), (_, commands), (_, script), (_, mixed), (_, exposing) = blocks
    w = tf.Variable(5 * weights(3, 3))

    def serve(x):
        with tf.name_scope("block1"):
            return {"y": tf.minimum(tf.nn.relu(x @ w), 6.0), "z": tf.minimum(tf.nn.relu(x), 0.5)}

    save_module(tf, tmp_path / "my_model", w, serve=(serve, tf.TensorSpec([None, 3], name="x")))
    (tmp_path / "my_passes.py").write_text(module)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for command in commands.splitlines():
        done = run(*shlex.split(command)[1:])
        assert done.exit_code == 0 and "verdict: equal" in done.stdout, done.output
        assert [op for op in ops_of("fused") if op in ("Relu6", "Minimum")] == ["Relu6", "Minimum"]
    exec(script, names := {})
    assert not names["result"].diff.equal
    assert "Relu6" in ops_of("fused_again")
    exec(exposing.replace("dense/BiasAdd", "block1/matmul"), names := {"edit": edit})
    edited = graphpass.transform("my_model", passes=[names["with_logits"]], prove_only=True)
    assert "logits" in graphpass.inspect(edited.model).metagraphs[0].signatures[0].outputs

    with v1_graph(tf) as graph:
        x = tf.compat.v1.placeholder(tf.int32, [2], "x")
        with tf.control_dependencies([tf.raw_ops.Assert(condition=True, data=[x])]):
            tf.raw_ops.GatherV2(params=x, indices=x, axis=0, name="y")
    exec(mixed, names := {"edit": edit})
    assert listing(names["for_serving"](graphpass.load(graph.as_graph_def()))) == text("""
        x = Placeholder()
        y/axis = Const(int32[])
        y = GatherV2(x, x, y/axis) /device:CPU:0""")


def test_replace_keeps_names_and_what_removed_nodes_waited_for(tf):
    with v1_graph(tf) as graph:
        x = tf.compat.v1.placeholder(tf.float32, [], "x")
        with tf.control_dependencies([tf.raw_ops.Assert(condition=True, data=[x], name="check")]):
            a = tf.square(x, "a")
        tf.sqrt(a, "y")
    model = graphpass.load(graph.as_graph_def())
    x = one(model, "x")
    new = edit.replace(model, {one(model, "y"): edit.op("Maximum", x, edit.op("Mul", x, -1))})
    assert listing(new) == text("""
        x = Placeholder()
        check/condition = Const(bool[])
        check = Assert(check/condition, x)
        y/Const = Const(float32[])
        y/Mul = Mul(x, y/Const)
        y = Maximum(x, y/Mul, ^check)""")
    assert run_graph(tf, new.to_graph_def(), ["y:0"], {"x:0": -3}) == [3]


@pytest.mark.parametrize("names", ["ab", "ba"])
def test_removal_keeps_the_order_of_what_stays(tf, names):
    with v1_graph(tf) as graph:
        x = tf.compat.v1.placeholder(tf.float32, [], "x")
        last = tf.raw_ops.Assert(condition=True, data=[x], name="first")
        for name in "ab":
            with tf.control_dependencies([last]):
                last = tf.no_op(name)
        with tf.control_dependencies([last]):
            tf.negative(x, "y")
    model = graphpass.load(graph.as_graph_def())
    new = edit.remove(model, [one(model, name) for name in names])
    assert listing(new).splitlines()[2:] == [
        "first = Assert(first/condition, x)",
        "y = Neg(x, ^first)",
    ]


def test_a_copy_changes_control_edges_and_devices(small):
    model = graphpass.load(small)
    y, a = one(model, "y"), one(model, "a")
    new = one(edit.replace(model, {y: y.copy(controls=[a], device="/device:CPU:0")}), "y")
    assert ([node.name for node in new.controls], new.device) == (["a"], "/device:CPU:0")
    assert [node.name for node in new.controls[0].dependents] == ["b", "y"]
    assert [node.name for node in new.controls[0].users] == ["b"]


def test_new_nodes_stay_in_their_compiled_call(small):
    marked = type(small).FromString(small.SerializeToString())
    next(node for node in marked.node if node.name == "b").attr[COMPILED_ATTR].s = b"call"
    model = graphpass.load(marked)
    old = one(model, "b")
    after = edit.replace(model, {old: edit.op("Sin", edit.op("Cos", old.inputs[0]))})
    assert {n.op for n in after.to_graph_def().node if COMPILED_ATTR in n.attr} == {"Sin", "Cos"}


def test_weights_are_read_from_the_checkpoint(tf, tmp_path):
    w = tf.Variable(weights(3, 3), name="w")
    entry = (lambda x: {"y": x @ w}, tf.TensorSpec([None, 3], name="x"))
    found = edit.weights(graphpass.load(save_module(tf, tmp_path / "model", w, serve=entry)))
    assert {node.name: array.tolist() for node, array in found.items()} == {"w": w.numpy().tolist()}


def test_insert_reaches_readers_and_outputs(tf, small):
    model = graphpass.load(small)
    nodes = edit.find(model, ["Placeholder", "Tanh", "Neg"])
    new = edit.insert(model, {node: edit.op("AddV2", node, 1) for node in nodes})
    found = run_graph(tf, new.to_graph_def(), ["y:0"], {"x:0": weights(1, 2)})
    assert_same(found, [1 - (np.tanh((weights(1, 2) + 1) ** 2) + 1)])


def test_outline_makes_a_function_that_both_loaders_run(tf, tmp_path):
    w = tf.Variable(weights(3, 3))
    entry = (lambda x: {"y": tf.tanh(x @ w) + x}, tf.TensorSpec([None, 3], name="x"))
    path = save_module(tf, tmp_path / "model", w, serve=entry)

    def dense(model):
        (product,) = edit.find(model, "MatMul")
        return edit.outline(model, [product.inputs[1].node, product, *product.users], "dense")

    out = graphpass.transform(path, passes=dense, output=tmp_path / "out", verify=False).output
    assert listing(out, function="dense").endswith("Tanh = Tanh(matmul)")
    wanted = {"y": entry[0](weights(2, 3))["y"].numpy()}
    for loaded in (v1_loaded, v2_loaded):
        with loaded(tf, out) as answer:
            assert_same(answer("serve", x=weights(2, 3)), wanted)


def test_views_tell_types_shapes_and_values(tf):
    with v1_graph(tf) as graph:
        x = tf.compat.v1.placeholder(tf.float32, [None, 2], "x")
        tf.matmul(x, tf.identity(tf.compat.v1.constant([1.0, 2.0], shape=[2, 3])), name="y")
    y = one(graphpass.load(graph.as_graph_def()), "y")
    assert (y.attr("T"), y.attr("transpose_a"), y.attr("none", 7)) == ("float32", False, 7)
    assert (y.outputs[0].shape, y.inputs[0].value, y.inputs[0].node.users) == (
        (None, 3),
        None,
        (y,),
    )
    assert y.inputs[1].value.tolist() == [[1, 2, 2], [2, 2, 2]]
    rounded = edit.constant(weights(50), "bfloat16").outputs[0].value
    assert_same([rounded], [tf.cast(tf.cast(weights(50), tf.bfloat16), tf.float32)])


def stale(model):
    node = one(model, "b")
    return edit.replace(edit.replace(model, {one(model, "y"): node}), {node: node.inputs[0]})


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda m: 1 / 0, r"raised ZeroDivisionError at .*test_library.py:\d+"),
        (lambda m: None, "returned None"),
        (lambda m: sys.exit(0), "raised SystemExit"),
        (lambda m: edit.op("Rleu", one(m, "x")), "did you mean Relu"),
        (lambda m: edit.op("Cast", one(m, "x")), "needs the attributes DstT"),
        (lambda m: edit.op("AddV2", edit.constant(1), 0.5), "no int32 can hold 0.5"),
        (lambda m: edit.replace(m, {one(m, "b"): edit.constant(1)}), r"gives \[float32\]"),
        (lambda m: edit.replace(m, {one(m, "a"): one(m, "y")}), "invalid model.*cycle"),
        (lambda m: edit.outline(m, [one(m, "a"), one(m, "y")], "f"), "comes back"),
        (lambda m: edit.remove(m, [one(m, "a")]), "is still read"),
        (lambda m: edit.apply(m, edit.editors(m) + edit.editors(m)), "the same graph"),
        (stale, "find it again"),
    ],
)
def test_a_faulty_pass_gets_one_message(small, function, message):
    with pytest.raises(graphpass.GraphpassError, match=message) as caught:
        graphpass.transform(small, passes=[function], verify=False)
    assert caught.value.exit_code == 2


def test_a_pass_that_changes_the_answer_writes_only_its_report(small, tmp_path):
    def wrong(model):
        return edit.replace(model, {one(model, "b"): edit.op("Sigmoid", one(model, "a"))})

    with pytest.raises(graphpass.VerificationError) as caught:
        graphpass.transform(small, passes=wrong, output=tmp_path / "o", report=tmp_path / "r.html")
    assert caught.value.verification.verdict == "different"
    assert [path.name for path in tmp_path.iterdir()] == ["r.html"]


def options(model, *, text: str = "", **others):
    return model


def test_options_are_literals_or_text():
    given = "text=2.10, a=2.10, b=true, c='x,y)', d=[1, x], e-f=block/*"
    sys.modules["some_passes"] = type(sys)("some_passes")
    sys.modules["some_passes"].options = options
    found = parse_pass(f"some_passes:options({given})").options
    assert found == {
        "text": "2.10",
        "a": 2.1,
        "b": True,
        "c": "x,y)",
        "d": [1, "x"],
        "e_f": "block/*",
    }


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("prun", "did you mean prune"),
        ("prune,inline", "its own -p"),
        ("prune(", "is not a pass"),
        ("inline(a=1)", "takes no options"),
        ("downgrade(runtime=2.8, a=1)", "unexpected keyword argument 'a'"),
        ("downgrade", "runtime="),
        ("downgrade(2.8)", "key=value"),
        ("downgrade(runtime=1.15)", "from 2.8 to"),
        ("no_such_module:f", "cannot be imported"),
        ("json:nothing", "has no function nothing"),
        ("dir/passes.py:f", "not a file"),
    ],
)
def test_a_bad_pass_is_refused(sentiment, tmp_path, given, message):
    done = run("transform", sentiment, "-o", tmp_path / "out", "-p", given, "--no-verify")
    assert done.exit_code == 2 and message in done.stderr
    assert not list(tmp_path.iterdir())


def test_nothing_to_do_is_said_and_written(sentiment, tmp_path):
    done = run(
        "transform", sentiment, "-o", tmp_path / "out", "-p", "to-float32", "--format", "json"
    )
    result = json.loads(done.stdout)
    assert (done.exit_code, list(result)) == (0, ["output", "passes", "verification", "audit"])
    assert not result["passes"][0]["changed"]
    assert graphpass.diff(sentiment, tmp_path / "out").equal


def test_every_pass_is_listed_and_documented():
    names = [
        found["name"] for found in json.loads(run("passes", "--format", "json").stdout)["passes"]
    ]
    assert {"prune", "fold-constants"} <= set(names)
    assert all(name in run("passes").stdout for name in names)
    assert all(found.summary for found in graphpass.passes())
    assert PAGE.read_text(encoding="utf-8") == page(), "run python -m tools.generate.pass_docs"


@pytest.mark.parametrize(
    ("name", "column"),
    [("serving_hp2_tf2", "freeze"), ("serving_hp2_gpu", "clear-devices"), ("tfx_keras", "prune")],
)
def test_public_models_keep_verifying(name, column):
    cell = transform_cell(corpus_entry(name), column)
    assert cell.outcome == "equal", cell.note


def test_a_pattern_matches_in_either_order_and_is_rewritten_until_none_is_left(tf):
    with v1_graph(tf) as graph:
        x, other = (tf.compat.v1.placeholder(tf.float32, [2], name) for name in ("x", "other"))
        inner = tf.identity(tf.sigmoid(x)) * x
        tf.add(inner * tf.sigmoid(inner), other * tf.sigmoid(x), "y")
    model = graphpass.load(graph.as_graph_def())
    swish = edit.pattern("Mul", "x", edit.pattern("Sigmoid", "x"))
    assert [node.name for node in edit.match(model, swish)] == ["mul", "mul_1"]

    def divided(x):
        return edit.op("RealDiv", x, edit.op("AddV2", edit.op("Exp", edit.op("Neg", x)), 1.0))

    new = edit.rewrite(model, swish, divided)
    assert (len(edit.find(new, "RealDiv")), len(edit.find(new, "Mul"))) == (2, 1)
    feed = {"x:0": weights(2), "other:0": weights(2, seed=1)}
    assert_same(*(run_graph(tf, one.to_graph_def(), ["y:0"], feed) for one in (new, model)))
    with pytest.raises(ValueError, match="still matches"):
        edit.rewrite(model, edit.pattern("Sigmoid", "x"), lambda x: edit.op("Sigmoid", x))


def test_new_nodes_have_shapes(tf):
    with v1_graph(tf) as graph:
        tf.compat.v1.placeholder(tf.float32, [None, 6], "x")
    (x,) = edit.find(graphpass.load(graph.as_graph_def()), "Placeholder")
    product = edit.op("MatMul", x, weights(6, 4))
    assert edit.op("Reshape", product, [-1, 2, 2]).outputs[0].shape == (None, 2, 2)
    assert [one.shape for one in edit.op("TopKV2", product, 3).outputs] == [(None, 3)] * 2


def test_weights_are_written_for_both_loaders(tf, tmp_path):
    w, name = tf.Variable(weights(2, 2)), tf.Variable("old")
    spec = tf.TensorSpec([None, 2], name="x")
    serve = (lambda x: {"y": x @ w, "name": tf.identity(name)}, spec)
    model = graphpass.load(save_module(tf, tmp_path / "m", [w, name], serve=serve))
    known = edit.weights(model)
    values = {node: value * 2 if value.ndim else "new" for node, value in known.items()}
    edit.with_weights(model, values).save(tmp_path / "out")
    for loader in v1_loaded, v2_loaded:
        with loader(tf, tmp_path / "out") as answer:
            found = answer("serve", x=weights(3, 2))
        assert_same(found, {"y": weights(3, 2) @ (2 * w.numpy()), "name": b"new"})
    with pytest.raises(ValueError, match="has shape"):
        edit.with_weights(model, dict.fromkeys(known, np.zeros(7)))

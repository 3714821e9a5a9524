"""Weights move into the checkpoint, fold there and narrow there, and the proof recomputes each."""

from dataclasses import replace

import numpy as np
import pytest

import graphpass
from graphpass.io.checkpoint import read_index
from graphpass.io.new_files import NewTensor, with_new_files
from graphpass.io.tensor_data import read_tensor
from tests.stock import assert_same, save_module, v1_graph, v1_loaded, v2_loaded, weights
from tests.transforms.forms import answer
from tests.transforms.listing import ops_of

X = weights(3, 6, 6, 4)


def stored(path):
    index = read_index(str(path / "variables" / "variables"))
    return {key: read_tensor(index, key) for key in index.entries}


def test_folds_go_into_the_checkpoint_and_checks_stay(tf, normed, tmp_path):
    done = graphpass.transform(normed, passes="fold-weights", output=tmp_path / "out")
    assert done.verification.verdict == "equal" and "Rsqrt" not in ops_of(done.output)
    assert sorted(a.shape for a in stored(done.output).values()) == [(3, 3, 4, 32), (32, 64)]
    assert_same(answer(tf, done.output, x=X), answer(tf, normed, x=X))
    for loaded in (v1_loaded, v2_loaded):
        with loaded(tf, done.output) as ask, pytest.raises(tf.errors.InvalidArgumentError):
            ask("serving_default", x=X + 1e5)
    assert not graphpass.transform(done.output, passes="fold-weights").passes[0].changed


@pytest.mark.parametrize(
    ("form", "share"), [pytest.param("float16", 2e-3, marks=pytest.mark.long), ("int8", 3e-2)]
)
def test_narrow_weights_are_close_and_one_wrong_element_is_not(tf, normed, tmp_path, form, share):
    passes = ["fold-weights", f"narrow-weights(to={form})"]
    done = graphpass.transform(normed, passes=passes, output=tmp_path / "out")
    claims = {one.claim for one in done.verification.proof.differences}
    assert (done.verification.verdict, claims) == ("close", {"fold", form})
    assert not [one for one in done.audit.findings if one.severity != "note"]
    old, new = (answer(tf, path, x=X)["y"] for path in (normed, done.output))
    assert 0 < np.abs(new - old).max() < share * np.abs(old).max()
    model = graphpass.load(done.output)
    narrow = {key: a for key, a in stored(done.output).items() if a.dtype == form}
    assert len(narrow) == 2
    for key, array in narrow.items():
        wrong = array.copy()
        wrong.flat[7] = wrong.flat[7] * 1.01 if form == "float16" else wrong.flat[7] ^ 1
        dtype = read_index(model.files.checkpoint).entries[key].dtype
        changed = with_new_files(model, {key.encode(): NewTensor(wrong, dtype)})
        found = graphpass.verify(normed, changed, prove_only=key != min(narrow))
        assert found.verdict not in ("equal", "close")
        assert not all(one.claim for one in found.proof.differences)


def test_a_transposition_whose_order_is_folded_is_still_followed(tf, tmp_path):
    w = tf.Variable(weights(8, 4))
    serve = (
        lambda x: {"y": tf.tensordot(tf.tanh(x), w, 1)},
        tf.TensorSpec([None, None, 8], name="x"),
    )
    path = save_module(tf, tmp_path / "m", [w], serving_default=serve)
    found = graphpass.transform(path, passes="fold-weights").verification
    assert (found.verdict, [one.claim for one in found.proof.differences]) == ("equal", ["fold"])


def test_a_layer_norm_keeps_its_variables_and_so_needs_no_guard(tf, tmp_path):
    w, gamma, beta = (
        tf.Variable(weights(64, 64)),
        *(tf.Variable(weights(64, seed=s)) for s in (1, 2)),
    )

    def serve(x):
        mean, variance = tf.nn.moments(h := x @ w, [2], keepdims=True)
        return {"y": tf.nn.batch_normalization(h, mean, variance, beta, gamma, 1e-12)}

    spec = tf.TensorSpec([None, 3, 64], name="x")
    path = save_module(tf, tmp_path / "m", [w, gamma, beta], serving_default=(serve, spec))
    meta = graphpass.transform(path, passes="fold-weights", verify=False).model.metagraph()
    assert not meta.init_nodes and not any(
        "_grappler_do_not_remove" in n.attrs for n in meta.nodes()
    )


def test_blocks_lose_less_than_channels(tf, tmp_path):
    touchy = weights(128, 32)
    touchy[0] = 50
    w, x = tf.Variable(touchy, name="w"), weights(4, 128)
    serve = lambda x: {"y": x @ w}, tf.TensorSpec([None, 128], name="x")
    path, errors = save_module(tf, tmp_path / "m", [w], serving_default=serve), []
    for name, more in (("channels", ""), ("blocks", ", blocks=w")):
        passes = f"narrow-weights(to=int8{more})"
        done = graphpass.transform(path, passes=passes, output=tmp_path / name, verify=False)
        proof = graphpass.verify(path, done.output, prove_only=True).proof
        assert [one.claim for one in proof.differences] == ["int8"]
        errors.append(np.square(answer(tf, done.output, x=x)["y"] - x @ touchy).sum())
    assert errors[1] < errors[0] / 2


def test_a_coarse_scale_is_no_rounding_to_int8(tf, tmp_path):
    w = tf.Variable(weights(64, 32))
    spec = tf.TensorSpec([None, 64], name="x")
    path = save_module(tf, tmp_path / "m", [w], f=(lambda x: {"y": x @ w}, spec))
    model = graphpass.transform(path, passes="narrow-weights(to=int8)", verify=False).model
    (scale_key, scale), (key, _) = sorted(stored(model.files.folder).items(), reverse=True)

    def claims(step):
        levels = np.rint(w.numpy() / step).astype(np.int8)
        tensors = {key.encode(): NewTensor(levels, 6), scale_key.encode(): NewTensor(step, 1)}
        coarse = with_new_files(replace(model), tensors)
        return {d.claim for d in graphpass.verify(path, coarse, prove_only=True).proof.differences}

    assert claims(scale) == {"int8"} and None in claims(scale * 4)


def test_what_a_type_cannot_hold_and_what_is_written_stay_wide(tf, tmp_path):
    huge, tiny = (tf.Variable(weights(32, 32) * size) for size in (1e6, 1e-9))
    plain, state = tf.Variable(weights(32, 32)), tf.Variable(weights(32, 32, seed=1))

    def serve(x):
        return {"y": x @ huge @ tiny @ plain @ state.assign_add(state)}

    spec = tf.TensorSpec([None, 32], name="x")
    path = save_module(tf, tmp_path / "m", [huge, tiny, plain, state], f=(serve, spec))
    out = graphpass.transform(path, passes="narrow-weights", output=tmp_path / "out").output
    assert sorted(a.dtype.name for a in stored(out).values()) == ["float16", *["float32"] * 3]


def test_unfreeze_wraps_a_frozen_graph_and_reaches_into_a_tf1_loop(tf, tmp_path):
    with v1_graph(tf) as graph:
        x = tf.compat.v1.placeholder(tf.float32, [None, 40], "x")
        start = x @ weights(40, 40)
        step = lambda i, h: (i + 1, tf.tanh(h @ weights(40, 40, seed=1)))  # noqa: E731
        tf.identity(tf.while_loop(lambda i, _: i < 2, step, (0, start))[1], "y")
    frozen, given = tmp_path / "frozen.pb", weights(2, 40)
    frozen.write_bytes(graph.as_graph_def().SerializeToString())
    done = graphpass.transform(frozen, passes="unfreeze", outputs="y:0", output=tmp_path / "out")
    assert done.verification.verdict == "equal" and len(stored(done.output)) == 2
    assert (done.output / "saved_model.pb").stat().st_size < 40 * 40 * 4
    with tf.compat.v1.Session(graph=graph) as session:
        wanted = {"y": session.run("y:0", {x: given})}
    assert_same(answer(tf, done.output, x=given), wanted)


def test_duplicates_merge_unless_they_are_random_or_fed(tf):
    with v1_graph(tf) as graph:
        x = tf.compat.v1.placeholder(tf.float32, [2], "x")
        fed = tf.tanh(x, "fed")
        draws = tf.random.normal([2], seed=1) - tf.random.normal([2], seed=1)
        tf.add_n([tf.tanh(x) * 2, tf.tanh(x) * 2, fed, draws], "y")
    chosen = {"inputs": "x:0,fed:0", "outputs": "y:0", "prove_only": True}
    done = graphpass.transform(graph.as_graph_def(), passes="merge-duplicates", **chosen)
    ops = [node.op for node in done.model.to_graph_def().node]
    assert (ops.count("Tanh"), ops.count("RandomStandardNormal")) == (2, 2)


@pytest.mark.long
def test_xla_gets_the_products_and_leaves_the_checks(tf, normed, tmp_path):
    done = graphpass.transform(normed, passes="compile-xla", output=tmp_path / "out")
    compiled = done.model.metagraph().functions["compiled"]
    assert done.verification.verdict == "equal" and "_XlaMustCompile" in compiled.attrs
    assert "Conv2D" in compiled.ops and "Assert" not in compiled.ops

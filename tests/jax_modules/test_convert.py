"""Models that hold an XlaCallModule, through each command."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import jax2tf

import graphpass
from graphpass.ops.stablehlo.follow import follow
from tests.conftest import ROOT
from tests.stock import assert_same, host_reasons, placed_ops, save_module, v1_loaded, weights

KERAS = ROOT / "testdata" / "jax_images"
W = weights(6, 6)
long = pytest.mark.long


def dense(x):
    return jnp.tanh(x @ W)


def converted(function, platforms=("cpu", "tpu"), shapes=("b, 6",), **more):
    return jax2tf.convert(
        function,
        polymorphic_shapes=list(shapes),
        native_serialization_platforms=platforms,
        with_gradient=False,
        **more,
    )


@pytest.fixture
def export(tf, tmp_path):
    def saved(call, name="model", variables=()):
        serve = (lambda x: {"y": call(x)}), tf.TensorSpec([None, 6], name="x")
        return save_module(tf, tmp_path / name, list(variables), serve=serve)

    return saved


@pytest.mark.parametrize(
    "form", [{}, {"batch_sizes": [2, 8]}, {"replicas": 4}, {"target": "cpu", "replicas": 2}]
)
def test_keras_state_does_not_hold_the_network_back(form):
    done = graphpass.convert(KERAS, prove_only=True, **form)
    (cluster,) = done.plan.clusters
    assert (len(cluster.inputs), len(cluster.outputs), len(cluster.variables)) == (1, 1, 9)
    assert (done.plan.share, done.verification.proof.status) == (1, "proved")


@long
def test_replicas_answer_as_the_original_does(tf, tmp_path):
    new = graphpass.lower(graphpass.convert(KERAS, replicas=4, verify=False).model).model
    with v1_loaded(tf, KERAS) as old, v1_loaded(tf, new.save(tmp_path / "new")) as answer:
        for images in (weights(size, 8, 8, 3) for size in (1, 7)):
            assert_same(answer("serve", images=images), old("serve", images=images))


@long
def test_a_batched_keras_model_gets_concurrent_requests():
    verification = graphpass.convert(KERAS, batch_sizes=[2, 8]).verification
    assert verification.verdict == "equal"
    assert any(comparison.threads > 1 for comparison in verification.comparisons)


@long
def test_keras_state_does_not_stop_freezing(tf, tmp_path):
    done = graphpass.transform(KERAS, passes=["freeze"], output=tmp_path / "new")
    assert done.verification.verdict == "equal"
    assert "VarHandleOp" not in {node.op for node in done.model.to_graph_def().node}
    with v1_loaded(tf, KERAS) as old, v1_loaded(tf, tmp_path / "new") as new:
        images = weights(3, 8, 8, 3)
        assert_same(new("serve", images=images), old("serve", images=images))


def test_bfloat16_says_that_it_leaves_a_module_alone():
    plan = graphpass.plan(KERAS, bfloat16=True)
    assert not plan.clusters[0].bfloat16
    assert any("leaves a JAX module" in note for note in plan.notes)


@long
@pytest.mark.parametrize("change", [lambda a, b: (a + 1, b), lambda a, b: (b, a)])
def test_state_that_changes_is_still_written(tf, export, tmp_path, change):
    state = tf.Variable(1.0), tf.Variable(2.0)
    step = converted(lambda x, a, b: (dense(x) * a, change(a, b)), shapes=("b, 6", None, None))

    def call(x):
        y, new = step(x, *state)
        for variable, value in zip(state, new, strict=True):
            variable.assign(value)
        return y

    path = export(call, variables=state)
    assert graphpass.plan(path, batch_sizes=[4]).refusal
    new = graphpass.lower(graphpass.convert(path, replicas=2, prove_only=True).model).model
    with v1_loaded(tf, path) as old, v1_loaded(tf, new.save(tmp_path / "new")) as answer:
        for _ in range(3):
            assert_same(answer("serve", x=W), old("serve", x=W))


@long
def test_a_module_for_the_cpu_alone_says_how_to_export_it(export):
    path = export(converted(dense, ("cpu",)))
    plan = graphpass.plan(path)
    assert host_reasons(plan)["XlaCallModule"] == {"platform"}
    assert "native_serialization_platforms=('cpu', 'tpu')" in plan.refusal
    assert "XlaCallModule" in placed_ops(graphpass.plan(path, target="cpu", replicas=2))


@long
def test_a_module_for_the_tpu_alone_is_proved_and_never_left_on_the_host(tf, export):
    module = converted(dense, ("tpu",))
    path = export(lambda x: tf.tanh(module(x) @ W))
    verification = graphpass.convert(path).verification
    assert (verification.verdict, verification.proof.status) == ("equal", "proved")
    assert "TPU alone" in graphpass.plan(path, keep_on_host="XlaCallModule").refusal


@long
def test_a_tpu_branch_that_differs_is_found(export):
    def function(x):
        return jax.lax.platform_dependent(dense(x), cpu=jnp.sin, tpu=jnp.cos)

    with pytest.raises(graphpass.VerificationError) as caught:
        graphpass.convert(export(converted(function)))
    assert caught.value.verification.verdict == "different"


@long
def test_a_module_that_calls_tensorflow_stays_on_the_host(tf, export):
    outside = jax2tf.call_tf(tf.sin, call_tf_graph=True, output_shape_dtype=W)
    module = converted(lambda x: dense(x) @ outside(W))
    plan = graphpass.plan(export(module))
    assert not plan.clusters
    assert "XlaCallModule" in plan.refusal


@long
def test_a_module_that_mixes_rows_is_neither_batched_nor_split(export, monkeypatch):
    path = export(converted(lambda x: dense(x - x.mean(0))))
    assert "reduce along the batch axis" in graphpass.plan(path, batch_sizes=[4]).refusal
    assert host_reasons(graphpass.plan(path, replicas=2))["XlaCallModule"] == {"mixes-rows"}
    # Nor does the proof take the planner's word for it.
    with monkeypatch.context() as patch:
        patch.setattr("graphpass.ops.stablehlo.follow._keeps_rows", lambda *_: True)
        patch.setattr("graphpass.ops.stablehlo.follow._Follower.refuse", lambda *_: None)
        patch.setattr("graphpass.ops.stablehlo.follow.follow", follow.__wrapped__)
        broken = graphpass.convert(path, replicas=2, verify=False).model
    assert graphpass.verify(path, broken, prove_only=True).proof.status != "proved"


@long
def test_a_damaged_module_stays_on_the_host(tmp_path):
    path = shutil.copytree(KERAS, tmp_path / "model") / "saved_model.pb"
    content = path.read_bytes()
    at = content.index(b"StableHLO_v") + 40
    path.write_bytes(content[:at] + bytes(200) + content[at + 200 :])
    plan = graphpass.plan(path)
    assert (plan.clusters, "jaxlib does not take" in plan.refusal) == ((), True)


@long
def test_the_diff_sees_ops_and_constants_and_no_source_lines(export):
    large = weights(6, 40)
    other = large + np.eye(6, 40, 30, dtype=np.float32)
    functions = [
        lambda x: jnp.sin(x @ large),
        lambda x: jnp.sin(x @ large),
        lambda x: jnp.cos(x @ large),
        lambda x: jnp.sin(x @ other),
    ]
    first, *rest = (export(converted(f), str(i)) for i, f in enumerate(functions))
    diffs = [graphpass.diff(first, path) for path in rest]
    assert [diff.equal for diff in diffs] == [True, False, False]
    assert "stablehlo.cosine" in str(diffs[1].changes)

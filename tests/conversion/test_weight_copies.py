"""No copy of a weight outlives a change of it, whichever way the change comes."""

from functools import cache

import numpy as np
import pytest

import graphpass
from tests.conversion.test_host_replicas import on_three_cpus
from tests.stock import assert_same, host_reasons, session_of, v1_graph, v1_loaded, weights

KERNEL, X = weights(4, 4), weights(5, 4)
ON_CPUS = {"target": "cpu", "replicas": 2}
FORMS = {
    "cpu": ON_CPUS,
    "cpu-bfloat16": {**ON_CPUS, "bfloat16": True},
    "cpu-batched": {"target": "cpu", "replicas": 1, "batch_sizes": "2,8"},
    "collectives": {**ON_CPUS, "collectives": True},
    "serving": {},
    "serving-bfloat16": {"bfloat16": True},
    "tpu": {"replicas": 2},
}
SERVING_UNDER_LOAD = """
from tests.conversion import test_weight_copies
print(getattr(test_weight_copies, sys.argv[1])(tf, sys.argv[2]))
"""


def export(tf, path, update=None, **how):
    module = tf.Module()
    module.w, module.fixed = tf.Variable(KERNEL), tf.Variable(tf.eye(4))
    spec = tf.TensorSpec([None, 4], name="x")
    module.serve = tf.function(lambda x: {"y": x @ module.w @ module.fixed}, input_signature=[spec])
    if update:
        spec = tf.TensorSpec([])
        module.update = tf.function(lambda v: update(module.w, v), [spec], autograph=False, **how)
    tf.saved_model.save(module, str(path), module.serve)
    return path


@cache
def converted(source, form):
    """The proved conversion, as a CPU can run it."""
    model = graphpass.convert(source, verify=False, **FORMS[form]).model
    if "bfloat16" not in form:
        assert graphpass.verify(source, model, prove_only=True).proof.differences == ()
    model = model if "target" in FORMS[form] else graphpass.lower(model, verify=False).model
    return model.save(source.with_name(form))


@pytest.fixture(scope="module")
def dense(tf, tmp_path_factory):
    return export(tf, tmp_path_factory.mktemp("dense") / "in")


@pytest.mark.parametrize("form", ["cpu", "cpu-bfloat16", "cpu-batched", "collectives", "serving"])
def test_an_assignment_from_python_is_followed(tf, dense, form):
    loaded = tf.saved_model.load(str(converted(dense, form)))
    first = loaded.serve(X)["y"]
    loaded.w.assign(KERNEL * 2)
    assert_same([loaded.serve(X)["y"]], [first * 2])


@pytest.mark.parametrize("form", ["tpu", "serving-bfloat16"])
def test_a_tpu_that_keeps_a_copy_refuses_requests_after_an_assignment(tf, dense, form):
    loaded = tf.saved_model.load(str(converted(dense, form)))
    first = loaded.serve(X)["y"]
    loaded.w.assign(KERNEL * 2)
    with pytest.raises(tf.errors.InvalidArgumentError, match="assigned after the first request"):
        loaded.serve(X)
    loaded.w.assign(KERNEL)
    assert_same([loaded.serve(X)["y"]], [first])
    with pytest.raises(LookupError, match="train the original"), tf.GradientTape() as tape:
        tape.gradient(loaded.serve(X)["y"], loaded.w)


def test_the_serving_form_compares_the_weights_before_its_launch(tf, dense, tmp_path):
    path = graphpass.convert(dense, verify=False).model.save(tmp_path / "out")
    loaded = tf.saved_model.load(str(path))
    library = loaded.signatures["serving_default"].graph.as_graph_def().library
    nodes = {node.name: node for function in library.function for node in function.node_def}
    (launch,) = (node for node in nodes.values() if node.op == "TPUPartitionedCall")
    assert [nodes[name[1:]].name for name in launch.input if name[0] == "^"] == [
        "graphpass_cluster_0/weights/unchanged"
    ]


def test_host_replicas_have_the_originals_gradient(tf, dense):
    gradients = []
    for path in (converted(dense, "cpu"), dense):
        loaded, x = tf.saved_model.load(str(path)), tf.constant(X)
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(loaded.signatures["serving_default"](x=x)["y"] ** 2)
        gradients.append(map(tf.convert_to_tensor, tape.gradient(loss, [loaded.w, x])))
    assert_same(*gradients)


@pytest.mark.parametrize("form", ["cpu", "tpu"])
def test_a_compiled_update_is_followed(tf, tmp_path, form):
    source = export(tf, tmp_path / "in", lambda w, v: w.assign(tf.eye(4) * v), jit_compile=True)
    loaded = tf.saved_model.load(str(converted(source, form)))
    for value in (2.0, 3.0):
        loaded.update(value)
        assert_same([loaded.serve(X)["y"]], [X * value])


@pytest.mark.parametrize("form", ["cpu", "tpu"])
def test_an_update_that_fails_after_its_write_is_followed(tf, tmp_path, form):
    def update(w, value):
        with tf.control_dependencies([w.assign(tf.eye(4) * value)]):
            return tf.debugging.check_numerics(1 / (value - 2), "two")

    loaded = tf.saved_model.load(str(converted(export(tf, tmp_path / "in", update), form)))
    loaded.serve(X)
    with pytest.raises(tf.errors.InvalidArgumentError):
        loaded.update(2.0)
    assert_same([loaded.serve(X)["y"]], [X * 2])


def test_what_a_training_op_writes_is_read_for_each_request(tf):
    with v1_graph(tf) as graph:
        w = tf.compat.v1.Variable(KERNEL, use_resource=True)
        tf.matmul(tf.compat.v1.placeholder(tf.float32, [None, 4], "x"), w, name="y")
        tf.raw_ops.AssignAddVariableOp(resource=w.handle, value=KERNEL, name="train")
        tf.compat.v1.global_variables_initializer()
        meta = tf.compat.v1.train.export_meta_graph()
    del graph
    signature = meta.signature_def["serve"]
    for infos, name in ((signature.inputs, "x"), (signature.outputs, "y")):
        infos[name].name, infos[name].dtype = f"{name}:0", 1
        infos[name].tensor_shape.CopyFrom(tf.TensorShape([None, 4]).as_proto())
    assert "written-variable" in host_reasons(graphpass.plan(meta))["ReadVariableOp"]
    after = graphpass.convert(meta, verify=False, **ON_CPUS).model.to_graph_def()
    with session_of(tf, after, cpus=2) as session:
        session.run("init")
        for scale in (1, 2):
            assert_same([session.run("y:0", {"x:0": X})], [X @ KERNEL * scale])
            session.run("train")


@pytest.mark.parametrize("form", ["cpu", "collectives", "tpu"])
def test_a_session_uses_the_copies(tf, dense, form):
    v1 = tf.compat.v1
    with v1_loaded(tf, converted(dense, form), cpus=2) as answer:
        assert_same(answer("serving_default", x=X), {"y": X @ KERNEL})
        handles = (op for op in v1.get_default_graph().get_operations() if op.type == "VarHandleOp")
        for handle in handles:
            tf.raw_ops.DestroyResourceOp(resource=handle.outputs[0]).run()
        assert_same(answer("serving_default", x=X), {"y": X @ KERNEL})


def wrong_answers(tf, path):
    """How many requests miss a change that has returned, while four threads send others."""
    from concurrent.futures import ThreadPoolExecutor

    loaded, wrong, ones = tf.saved_model.load(path), 0, np.ones((3, 4), "f")
    with ThreadPoolExecutor(4) as pool:
        for value in range(1, 100):
            load = [pool.submit(loaded.serve, ones[: 1 + n % 3]) for n in range(8)]
            loaded.update(value)
            loaded.fixed.assign(np.eye(4) * value)
            wrong += not np.all(loaded.serve(ones)["y"] == value * value)
            wrong += sum(len(np.unique(request.result()["y"])) > 1 for request in load[: value - 1])
    return wrong


@pytest.mark.long
@pytest.mark.parametrize("form", ["cpu", "collectives"])
def test_changes_under_load_are_followed(tf, tmp_path, pytestconfig, form):
    source = export(tf, tmp_path / "in", lambda w, value: w.assign(tf.eye(4) * value))
    done = on_three_cpus(pytestconfig, SERVING_UNDER_LOAD, "wrong_answers", converted(source, form))
    assert done.stdout.split() == ["0"], done.stderr

"""Cases that `tf.saved_model.load` refuses. `audit --fix` mends those that are `revived`."""

import collections
import functools
import shutil
import tempfile
from pathlib import Path

from tests.auditing.cases import case, function
from tests.auditing.saved_cases import metagraph_of
from tests.auditing.serving_cases import in_session
from tests.stock import v1_graph, weights

REVIVED = {}
_EXPORTS = tempfile.TemporaryDirectory()


def revived(*lost):
    """`lost` are the attributes that go; "*" stands for all."""

    def register(build):
        REVIVED[build] = lost
        return build

    return register


@functools.cache
def _export(tf):
    """Two weights, an optimiser with a moment for each, and functions that no signature runs."""
    root, rows = tf.Module(), tf.TensorSpec([None, 4], name="x")
    root.w, root.b = tf.Variable(weights(4, 4)), tf.Variable(weights(4))
    root.optimizer = tf.Module()
    root.optimizer.used, root.optimizer.idle = (
        tf.Variable(weights(4, 4) * 2),
        tf.Variable(weights(4)),
    )
    root.trainer = tf.Module()
    root.trainer.optimizer = tf.Module()
    pair = collections.namedtuple("pair", "first second")
    root.extra = function(tf, lambda x: pair(x @ root.w, tf.sin(x)), input_signature=[rows])
    root.momentum = function(tf, lambda x: x @ root.optimizer.used, input_signature=[rows])
    root.either = function(tf, lambda x: x + x)
    for dtype in (tf.float32, tf.int32):
        root.either.get_concrete_function(tf.TensorSpec([None], dtype))
    serve = function(tf, lambda x: {"y": x @ root.w + root.b}, input_signature=[rows])
    tf.saved_model.save(root, _EXPORTS.name + "/model", serve)
    return Path(_EXPORTS.name, "model")


def with_objects(edit):
    @functools.wraps(edit)
    def build(tf, bad, folder):
        path = shutil.copytree(_export(tf), folder / "model")
        with metagraph_of(path) as meta:
            edit(meta, bad, path)
        return path

    return build


def number_of(meta, path):
    at = 0
    for name in path.split("."):
        (at,) = (
            c.node_id for c in meta.object_graph_def.nodes[at].children if c.local_name == name
        )
    return at


def object_at(meta, path):
    return meta.object_graph_def.nodes[number_of(meta, path)]


def trace_of(meta, path):
    node = object_at(meta, path)
    return node.bare_concrete_function.concrete_function_name or node.function.concrete_functions[0]


def record_of(meta, path):
    return meta.object_graph_def.concrete_functions[trace_of(meta, path)]


def body_of(meta, path):
    (body,) = (
        f for f in meta.graph_def.library.function if f.signature.name == trace_of(meta, path)
    )
    return body


def edit_checkpoint(path, change):
    import numpy as np

    import graphpass
    from graphpass.io.checkpoint import OBJECT_GRAPH_KEY, read_index
    from graphpass.io.checkpoint_objects import read_objects
    from graphpass.io.new_files import NewTensor, with_new_files
    from graphpass.schema.messages import message_class

    nodes = read_objects(read_index(f"{path}/variables/variables"))
    stored = message_class("tensorflow.TrackableObjectGraph")(nodes=nodes)
    change(stored.nodes)
    tensor = NewTensor(np.array(stored.SerializeToString(), object), 7)
    new = with_new_files(graphpass.load(path), {OBJECT_GRAPH_KEY.encode(): tensor})
    shutil.copytree(new.files.folder / "variables", path / "variables", dirs_exist_ok=True)


def as_slots(meta, nodes, holder="optimizer"):
    """Keras 2 numbers the objects of both graphs alike, and so does this export."""
    moments = nodes[number_of(meta, "optimizer")].children
    for child, variable in zip(moments, "wb", strict=True):
        ids = {"original_variable_node_id": number_of(meta, variable)}
        slots = nodes[number_of(meta, holder)].slot_variables
        slots.add(slot_name="m", slot_variable_node_id=child.node_id, **ids)
    if holder == "optimizer":
        del moments[:]


def typed(value, kind, name):
    inner = type(value).FromString(value.SerializeToString())
    spec = value.type_spec_value
    spec.type_spec_class, spec.type_spec_class_name = kind, name
    spec.type_state.tuple_value.values.append(inner)


@case("LDR001", "warning", judged=True)
@revived()
@with_objects
def keras_2_optimizer(meta, bad, path):
    object_at(meta, "optimizer").user_object.identifier = "optimizer"
    if bad:
        edit_checkpoint(path, lambda nodes: as_slots(meta, nodes))
        as_slots(meta, meta.object_graph_def.nodes)


@case("LDR001", "warning", judged=True)
@revived()
@with_objects
def slots_only_in_the_checkpoint(meta, bad, path):
    if bad:
        edit_checkpoint(path, lambda nodes: as_slots(meta, nodes, "trainer.optimizer"))


@case("LDR002", "warning", judged=True)
@revived("extra")
@with_objects
def result_of_tensorflow_probability(meta, bad, path):
    if bad:
        typed(record_of(meta, "extra").output_signature, 12, "tfp.distributions.Normal_ACTTypeSpec")


@case("LDR002", "warning", judged=True)
@revived()
@with_objects
def one_trace_takes_a_newer_type(meta, bad, path):
    if bad:
        given = record_of(meta, "either").canonicalized_input_signature
        typed(given.tuple_value.values[0].tuple_value.values[0], 40, "NewerSpec")


@case("LDR002", "warning", judged=True)
@revived("extra")
@with_objects
def input_signature_of_a_missing_package(meta, bad, path):
    if bad:
        wanted = object_at(meta, "extra").function.function_spec.input_signature
        typed(wanted.tuple_value.values[0], 12, "tensorflow_gnn.GraphTensorSpec")


@case("LDR002", "warning", judged=True)
@revived("momentum")
@with_objects
def object_of_a_newer_kind(meta, bad, path):
    if bad:
        object_at(meta, "optimizer.used").ClearField("variable")


@case("LDR004", "warning", judged=True)
@revived("*")
@with_objects
def saver_of_a_missing_package(meta, bad, path):
    def register(nodes):
        node = nodes[number_of(meta, "w")]
        node.registered_saver.name, node.registered_saver.object_name = "house.Saver", "w"
        del node.attributes[:]

    if bad:
        edit_checkpoint(path, register)
        object_at(meta, "w").registered_saver = "house.Saver"


@case("LDR002", "warning", judged=True)
@revived("*")
@with_objects
def signature_of_a_newer_type(meta, bad, path):
    if bad:
        result = record_of(meta, "signatures.serving_default").output_signature
        typed(result.dict_value.fields["y"], 40, "NewerSpec")


@case("LDR003", "warning", judged=True)
@revived("extra")
@with_objects
def field_that_python_reserves(meta, bad, path):
    record_of(meta, "extra").output_signature.named_tuple_value.values[0].key = "class" + "_" * (
        not bad
    )


@case("LDR003", "warning", judged=True)
@revived("extra")
@with_objects
def trace_with_an_argument_too_many(meta, bad, path):
    if bad:
        given = record_of(meta, "extra").canonicalized_input_signature
        given.tuple_value.values[0].tuple_value.values.add(bool_value=True)


@case("LDR003", "warning", judged=True)
@revived("extra")
@with_objects
def function_that_calls_itself(meta, bad, path):
    if bad:
        body = body_of(meta, "extra")
        body.node_def.add(
            name="again", op=body.signature.name, input=[a.name for a in body.signature.input_arg]
        )


@case("SAF006", judged=True)
@revived("extra")
@with_objects
def custom_op_that_no_signature_runs(meta, bad, path):
    if bad:
        body_of(meta, "extra").node_def.add(name="custom", op="HouseOp")


@case("STR024", "warning", judged=True)
@with_objects
def stale_shape_in_a_function(meta, bad, path):
    (node,) = (node for node in body_of(meta, "extra").node_def if node.op == "Sin")
    node.attr["_output_shapes"].list.shape[0].dim[1].size += bad


@case("STR013", judged=True)
@revived("momentum")
@with_objects
def captures_what_is_no_tensor(meta, bad, path):
    if bad:
        record_of(meta, "momentum").bound_inputs[0] = number_of(meta, "optimizer")


@case("LDR004", "warning", judged=True)
@revived("momentum")
@with_objects
def variable_under_another_name(meta, bad, path):
    object_at(meta, "optimizer").children[0].local_name += "_renamed" * bad


@case("LDR004", "warning", judged=True)
@revived("momentum")
@with_objects
def variable_of_another_shape(meta, bad, path):
    object_at(meta, "optimizer.used").variable.shape.dim[0].size = 5 if bad else -1


@case("LDR004", "warning", judged=True)
@revived()
def no_variables_and_no_checkpoint(tf, bad, folder):
    serve = function(
        tf, lambda x: {"y": x + 1}, input_signature=[tf.TensorSpec([None, 4], name="x")]
    )
    tf.saved_model.save(tf.Module(), str(folder / "model"), serve)
    if bad:
        shutil.rmtree(folder / "model/variables")
    return folder / "model"


@case("LDR005", "warning", judged=True)
@revived()
@in_session
def variable_returned_by_reference(tf, bad, x):
    total = tf.compat.v1.Variable(weights(4), use_resource=False)
    added = tf.compat.v1.assign_add(total, tf.reduce_sum(x, 0))
    return added if bad else added + 0


def _tf1(tf, folder, edit):
    path = variable_returned_by_reference(tf, False, folder)
    with metagraph_of(path) as meta:
        edit(meta)
    return path


@case("LDR005", "warning", judged=True)
def output_declared_with_another_shape(tf, bad, folder):
    def declare(meta):
        meta.signature_def["serving_default"].outputs["y"].tensor_shape.dim[0].size = (
            3 if bad else -1
        )

    return _tf1(tf, folder, declare)


@case("LDR005", "warning", judged=True)
def keys_that_are_one_name_in_python(tf, bad, folder):
    v1 = tf.compat.v1
    with v1_graph(tf), v1.Session() as session:
        x, other = (v1.placeholder(tf.float32, [None, 4]) for _ in range(2))
        define, second = v1.saved_model.predict_signature_def, "a_b" if bad else "a_c"
        signatures = {
            "serving_default": define({"x": x}, {"y": -x}),
            "pair": define({"a/b": x, second: other}, {"y": x + other}),
        }
        builder = v1.saved_model.Builder(str(folder / "model"))
        builder.add_meta_graph_and_variables(session, ["serve"], signatures)
        builder.save()
    return folder / "model"


@case("LDR006", "warning", judged=True)
@revived()
def collection_of_a_removed_node(tf, bad, folder):
    name = "gone:0" if bad else "x:0"
    return _tf1(
        tf, folder, lambda meta: meta.collection_def["summaries"].node_list.value.append(name)
    )


@case("LDR006", "warning", judged=True)
@revived()
@with_objects
def damaged_debug_information(meta, bad, path):
    (path / "debug").mkdir()
    (path / "debug/saved_model_debug_info.pb").write_bytes(b"version 1 of a pointer" * bad)


@case("STR023", "warning", judged=True)
@with_objects
def argument_declared_with_another_shape(meta, bad, path):
    for body in meta.graph_def.library.function:
        if {"MatMul", "AddV2"} <= {node.op for node in body.node_def}:
            body.arg_attr[0].attr["_output_shapes"].list.shape[0].dim[1].size += bad


@case("TGT001", "warning")
@with_objects
def no_kernel_in_an_exported_function(meta, bad, path):
    body = body_of(meta, "extra")
    cast = body.node_def.add(name="text", op="Cast", input=[body.signature.input_arg[0].name])
    cast.attr["SrcT"].type, cast.attr["DstT"].type = 1, 7 if bad else 3

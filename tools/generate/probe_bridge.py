"""Ask TensorFlow's TPU bridge about each op, by giving it a cluster that holds that op alone.

The bridge keeps its own list of compilable ops (mark_ops_for_outside_compilation.cc), which is
shorter than the TPU kernel table and cannot be read from Python. Used by generate_kernels.py.
"""

import multiprocessing
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_def_registry

Kernel = Mapping[str, Sequence[int]]

PREFERRED_TYPES = [dtype.as_datatype_enum for dtype in (tf.float32, tf.int32, tf.complex64)]
LIST_LENGTHS = {"strides": 4, "ksize": 4, "ksizes": 4, "rates": 4}
REFUSAL = "op isn't compilable for TPU device"


def rejected_ops(table: Mapping[str, Sequence[Kernel]]) -> dict[str, str]:
    """The ops that the bridge refuses under hard placement, each with its reason."""
    rejected = {}
    # A made-up node can abort TensorFlow, so the bridge runs in a worker that can be replaced.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tensorflow"])
    worker = ProcessPoolExecutor(1, context)
    for op, kernels in sorted(table.items()):
        definition = op_def_registry.get(op)
        if definition is None or not can_stand_alone(definition):
            continue
        cluster = lone_cluster(sample_node(definition, kernels[0]), definition)
        try:
            error = worker.submit(bridge_error, cluster).result()
        except BrokenProcessPool:
            worker, error = ProcessPoolExecutor(1, context), "TensorFlow crashed"
        if f"'tf.{op}' {REFUSAL}" in error:
            rejected[op] = "not compilable"
        elif error:
            print(f"no verdict on {op}: {error.splitlines()[0][:200]}", file=sys.stderr)
    worker.shutdown()
    return rejected


def can_stand_alone(definition: Any) -> bool:
    """False for a function's plumbing, and for ops that are judged by the functions they call."""
    calls = any("func" in attr.type for attr in definition.attr)
    return not calls and not definition.name.startswith("_")


def bridge_error(graph_def: Any) -> str:
    """What the bridge says against a graph; empty when it accepts it."""
    try:
        module = tf.mlir.experimental.convert_graph_def(graph_def, pass_pipeline="")
        tf.mlir.experimental.run_pass_pipeline(module, "tf-replicated-clustering-bridge-v2")
    except tf.errors.OpError as error:
        return str(error.message)
    return ""


def sample_node(definition: Any, kernel: Kernel) -> Any:
    """A node without inputs whose attributes are plausible for the op."""
    node = tf.compat.v1.NodeDef(name="probe", op=definition.name)
    for attr in definition.attr:
        value = node.attr[attr.name]
        if attr.type in ("type", "list(type)"):
            allowed = kernel.get(attr.name) or attr.allowed_values.list.type or PREFERRED_TYPES
            choices = (attr.default_value.type, *PREFERRED_TYPES, *allowed)
            dtype = next(choice for choice in choices if choice in allowed)
            if attr.type == "type":
                value.type = dtype
            else:
                value.list.type.append(dtype)
        elif attr.HasField("default_value"):
            value.CopyFrom(attr.default_value)
        else:
            fill_required(attr, value, definition.name)
    return node


def fill_required(attr: Any, value: Any, op: str) -> None:
    if attr.type == "int":
        value.i = max(attr.minimum, 2)
    elif attr.type == "float":
        value.f = 1.0
    elif attr.type == "bool":
        value.b = False
    elif attr.type == "string":
        spelled = b"ab,bc->ac" if attr.name == "equation" else b""
        value.s = next(iter(attr.allowed_values.list.s), spelled)
    elif attr.type == "shape":
        value.shape.dim.add(size=2)
    elif attr.type == "tensor":
        value.tensor.CopyFrom(tf.make_tensor_proto(1.0))
    elif attr.type == "list(int)":
        length = LIST_LENGTHS.get(attr.name, 0) + ("3D" in op)
        value.list.i.extend([1] * max(attr.minimum, length))
    elif attr.type == "list(shape)":
        value.list.shape.add().dim.add(size=2)
    else:
        value.list.SetInParent()


def argument_types(node: Any, arguments: Sequence[Any]) -> list[int]:
    types: list[int] = []
    for argument in arguments:
        if argument.type_list_attr:
            types += node.attr[argument.type_list_attr].list.type
        else:
            count = node.attr[argument.number_attr].i if argument.number_attr else 1
            types += [argument.type or node.attr[argument.type_attr].type] * count
    return types


def lone_cluster(probe: Any, definition: Any) -> Any:
    """A one-replica cluster around a node, fed by tensors of unknown shape."""
    graph_def = tf.compat.v1.GraphDef()
    graph_def.versions.producer = tf.version.GRAPH_DEF_VERSION

    def add(name: str, op: str, *inputs: str, **types: int) -> Any:
        node = graph_def.node.add(name=name, op=op, input=inputs)
        for attr, dtype in types.items():
            node.attr[attr].type = dtype
        return node

    inside = [add("metadata", "TPUReplicateMetadata"), probe]
    inside[0].attr["num_replicas"].i = 1
    for index, dtype in enumerate(argument_types(probe, definition.input_arg)):
        if dtype == tf.resource.as_datatype_enum:
            # The bridge takes variable updates apart only when it knows the variable's type.
            source = add(f"in{index}", "VarHandleOp", dtype=PREFERRED_TYPES[0])
            source.attr["shape"].shape.unknown_rank = True
            source.attr["shared_name"].s = source.name.encode()
        else:
            source = add(f"in{index}", "Placeholder", dtype=dtype)
        probe.input.append(source.name)
    probe.input.append("^metadata")
    for index, dtype in enumerate(argument_types(probe, definition.output_arg)):
        inside.append(add(f"result{index}", "Identity", f"probe:{index}", T=dtype))
        output = add(f"out{index}", "TPUReplicatedOutput", f"result{index}", T=dtype)
        output.attr["num_replicas"].i = 1
    for node in inside:
        node.attr["_tpu_replicate"].s = b"cluster"
    graph_def.node.append(probe)
    return graph_def

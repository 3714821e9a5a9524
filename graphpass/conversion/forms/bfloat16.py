"""Make the chosen nodes of a cluster compute in bfloat16."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from graphpass.conversion.mirrored_weights import MirroredWeights
from graphpass.conversion.outline import Call, Caller, CallSite
from graphpass.devices.clusters import CLUSTER_ATTR
from graphpass.ir import Graph, MetaGraph, Node, Ref, make_node
from graphpass.ir.bfloat16 import bfloat16_bits
from graphpass.ir.edit import Names, with_functions_renamed
from graphpass.ir.marks import COMPILED_ATTR
from graphpass.ir.tensors import constant_tensor
from graphpass.messages.errors import ModelError
from graphpass.messages.wording import printable
from graphpass.planning.precision import Bfloat16Choice, retyped
from graphpass.schema.dtypes import BFLOAT16, FLOAT32
from graphpass.schema.messages import TensorProto

_LARGEST_FINITE = float.fromhex("0x1.fep127")
_INHERITED = (CLUSTER_ATTR, COMPILED_ATTR)


def call_in_bfloat16(
    meta: MetaGraph, bfloat16: Bfloat16Choice, caller: Caller, at: CallSite
) -> Call:
    """What `caller` builds, with the cluster's function and copies of its callees narrowed."""
    call = caller(at)
    names = {name: f"{at.name}_{name.lstrip('_')}" for name in bfloat16.functions}
    functions = [
        _narrowed(function, bfloat16.nodes, names) if function.name == at.name else function
        for function in call.functions
    ]
    functions += (
        replace(_narrowed(meta.functions[name], nodes, names), name=names[name])
        for name, nodes in bfloat16.functions.items()
    )
    return call._replace(functions=functions)


def call_with_copies(mirrors: MirroredWeights, caller: Caller, at: CallSite) -> Call:
    """What `caller` builds, given bfloat16 copies of the variables, made by the first request."""
    builder = at.builder.within("weights")
    ready, functions = mirrors.ensure(builder, at.controls)
    copies = {weight: mirrors.read(builder, weight) for weight in mirrors.weights}
    call = caller(
        at._replace(
            resolve=lambda ref: copies.get(ref) or at.resolve(ref), controls=[*at.controls, ready]
        )
    )
    return call._replace(functions=[*call.functions, *functions])


def _narrowed(function: Graph, chosen: Collection[str], callees: Mapping[str, str]) -> Graph:
    nodes = (_in_bfloat16(n) if n.name in chosen else n for n in function.nodes.values())
    if callees:
        nodes = (with_functions_renamed(node, callees) for node in nodes)
    return with_casts(function.with_nodes(nodes))


def with_casts(graph: Graph) -> Graph:
    """`graph` with a Cast wherever a float32 meets a bfloat16."""
    names = Names([*graph.nodes, *(result.name for result in graph.results)])
    casts: dict[Ref, Node] = {}

    def fitted(ref: Ref, wanted: int) -> Ref:
        given = graph.dtype(ref)
        if {given, wanted} != {FLOAT32, BFLOAT16}:
            return ref
        if ref not in casts:
            name = names.fresh(f"{ref.node}/{'bfloat16' if wanted == BFLOAT16 else 'float32'}")
            marks = {k: v for k, v in graph.nodes[ref.node].attrs.items() if k in _INHERITED}
            casts[ref] = make_node(name, "Cast", [ref], SrcT=given, DstT=wanted).with_attrs(**marks)
        return Ref(casts[ref].name)

    nodes = []
    for node in graph.nodes.values():
        takes = node.input_dtypes()
        inputs = tuple(map(fitted, node.inputs, takes)) if takes else node.inputs
        nodes.append(node if inputs == node.inputs else replace(node, inputs=inputs))
    results = tuple(r._replace(ref=fitted(r.ref, r.dtype)) for r in graph.results)
    return replace(graph.with_nodes([*nodes, *casts.values()]), results=results)


def _in_bfloat16(node: Node) -> Node:
    import numpy as np

    from graphpass.io.tensor_data import constant_array

    node = retyped(node, FLOAT32, BFLOAT16)
    tensor = constant_tensor(node)
    if tensor is None:
        return node
    # Listed values may be fewer than the shape holds, as the last one repeats. They stay so.
    is_listed = not tensor.tensor_content
    values = np.array(tensor.float_val, np.float32) if is_listed else constant_array(tensor)
    if values is None:
        raise ModelError(f"constant {printable(node.name)} is malformed; export the model again")
    # The lowest float32, a common mask, would round to minus infinity and turn 0 * mask into NaN.
    finite = np.where(np.isinf(values), values, np.clip(values, -_LARGEST_FINITE, _LARGEST_FINITE))
    content = bfloat16_bits(finite)
    value = TensorProto(dtype=BFLOAT16, tensor_shape=tensor.tensor_shape)
    if is_listed:
        value.half_val.extend(content.tolist())
    else:
        value.tensor_content = content.tobytes()
    return replace(node.with_attrs(value=value), source=None)

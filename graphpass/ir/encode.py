"""From the IR to TensorFlow's messages, by patching copies of what was read.

Only what changed is overwritten, so unknown fields and the order of everything else survive.
"""

from collections.abc import Callable, Mapping

from google.protobuf.unknown_fields import UnknownFieldSet

from graphpass.ir.attrs import BorrowedAttrs
from graphpass.ir.decode import origin_of
from graphpass.ir.graph import Graph
from graphpass.ir.metagraph import MetaGraph
from graphpass.ir.model import Model
from graphpass.ir.node import Node, Ref
from graphpass.messages.errors import InternalError
from graphpass.schema.messages import FunctionDef, GraphDef, Message
from graphpass.schema.ops import op_defs


def encode_model(model: Model) -> Message:
    """The GraphDef, MetaGraphDef or SavedModel message of a model, as its kind says."""
    if model.kind == "graphdef" or model.source is None:
        return encode_graph_def(model.metagraphs[0])
    proto = type(model.source)()
    proto.CopyFrom(model.source)
    targets = proto.meta_graphs if model.kind == "savedmodel" else [proto]
    for meta, target in zip(model.metagraphs, targets, strict=True):
        _patch_metagraph(meta, target)
    return proto


def encode_graph_def(meta: MetaGraph) -> Message:
    proto, source = GraphDef(), meta.graph_source
    if meta.graph.edited and not UnknownFieldSet(source):
        # A message never lets go of memory, so the nodes that are written anew are not copied.
        kept = {field.name: value for field, value in source.ListFields() if field.name != "node"}
        proto = GraphDef(**kept)
    else:
        proto.CopyFrom(source)
    _patch_graph_def(meta, proto)
    return proto


def _patch_metagraph(meta: MetaGraph, proto: Message) -> None:
    _patch_graph_def(meta, proto.graph_def)
    info = proto.meta_info_def
    if tuple(info.tags) != meta.tags:
        info.tags[:] = meta.tags
    for name in [name for name in info.function_aliases if name not in meta.functions]:
        if any(f.signature.name == name for f in meta.graph_source.library.function):
            del info.function_aliases[name]
    if info.stripped_op_list.op:
        nodes = (node for graph in meta.graphs() if graph.edited for node in graph.nodes.values())
        used = {node.op for node in nodes if node.op != getattr(node.source, "op", None)}
        missing = used - {op.name for op in info.stripped_op_list.op}
        stock = op_defs()
        info.stripped_op_list.op.extend(
            stock[op] for op in sorted(missing) if op in stock and not op.startswith("_")
        )


def _patch_graph_def(meta: MetaGraph, proto: Message) -> None:
    if meta.graph.edited:
        del proto.node[:]
        for node in meta.graph.nodes.values():
            _encode_node(node, proto.node.add(), _top_level_spelling, _respell_top_level)
    library = proto.library.function
    present = set()
    for index in reversed(range(len(library))):
        name = library[index].signature.name
        present.add(name)
        if name not in meta.functions:
            del library[index]
        elif meta.functions[name].edited:
            encode_function(meta.functions[name], library[index])
    for name, function in meta.functions.items():
        if name not in present:
            encode_function(function, library.add())
    gradients = proto.library.gradient
    for index in reversed(range(len(gradients))):
        names = {gradients[index].function_name, gradients[index].gradient_func}
        if any(name in present and name not in meta.functions for name in names):
            del gradients[index]


def encode_function(graph: Graph, into: Message | None = None) -> Message:
    if not graph.edited and into is None:
        return graph.source
    proto = FunctionDef() if into is None else into
    proto.CopyFrom(FunctionDef() if graph.source is None else graph.source)
    if not graph.edited:
        return proto
    signature = proto.signature
    signature.name = graph.name
    _set_attrs(graph.attrs, proto.attr)
    _encode_arguments(graph, proto)
    args = frozenset(graph.args)

    def spell(ref: Ref) -> str:
        if ref.spelling:
            return str(ref)
        if ref.node in args:
            return ref.node
        names = graph.nodes[ref.node].types.output_names if ref.node in graph.nodes else ()
        if ref.port >= len(names):
            raise InternalError(f"function {graph.name} uses {ref}, which does not exist")
        return f"{ref.node}:{names[ref.port]}"

    del proto.node_def[:]
    for node in graph.nodes.values():
        if node.name not in args:
            _encode_node(node, proto.node_def.add(), spell, str)
            if node.spec is not None and node.spec.stateful:
                signature.is_stateful = True

    if [(a.name, a.type) for a in signature.output_arg] != [r[:2] for r in graph.results]:
        del signature.output_arg[:]
        for result in graph.results:
            signature.output_arg.add(name=result.name, type=result.dtype)
    proto.ret.clear()
    proto.ret.update({result.name: spell(result.ref) for result in graph.results})
    if set(signature.control_output) != set(graph.control_results):
        signature.control_output[:] = graph.control_results
    proto.control_ret.clear()
    proto.control_ret.update(graph.control_results)
    return proto


def _encode_arguments(graph: Graph, proto: Message) -> None:
    nodes = [graph.nodes[name] for name in graph.args]
    wanted = [(node.name, node.attr("T")) for node in nodes]
    if [(arg.name, arg.type) for arg in proto.signature.input_arg] == wanted:
        for index in proto.arg_attr.keys() & range(len(nodes)):
            kept, stored = nodes[index].attrs, proto.arg_attr[index].attr
            _set_attrs({key: kept[key] for key in stored if key in kept}, stored)
        return
    del proto.signature.input_arg[:]
    proto.arg_attr.clear()
    proto.resource_arg_unique_id.clear()
    if "_input_shapes" in proto.attr:
        del proto.attr["_input_shapes"]
    for index, node in enumerate(nodes):
        proto.signature.input_arg.add(name=node.name, type=node.attr("T"))
        for key, value in node.attrs.items():
            if key.startswith("_"):
                proto.arg_attr[index].attr[key].CopyFrom(value)


def _encode_node(
    node: Node, proto: Message, spell: Callable[[Ref], str], respell: Callable[[str], str]
) -> None:
    if node.source is not None:
        proto.CopyFrom(node.source)
    if proto.op != node.op:
        proto.ClearField("experimental_type")
        proto.op = node.op
    proto.name, proto.device = node.name, node.device
    inputs, stored = list(map(spell, node.inputs)), proto.input
    inputs += map("^".__add__, node.controls)
    if list(map(respell, stored[:])) != inputs:
        stored[:] = inputs
    if node.source is None or not isinstance(node.attrs, BorrowedAttrs):
        _set_attrs(node.attrs, proto.attr)
    else:
        for key, value in node.attrs.extra.items():
            proto.attr[key].CopyFrom(value)
    if node.origin is not None and node.origin != origin_of(proto):
        info = proto.experimental_debug_info
        info.original_func_names[:] = node.origin[:1]
        info.original_node_names[:] = node.origin[1:]


def _set_attrs(attrs: Mapping[str, Message], proto_map: Message) -> None:
    for key in [key for key in proto_map if key not in attrs]:
        del proto_map[key]
    for key, value in attrs.items():
        if key not in proto_map or proto_map[key] != value:
            proto_map[key].CopyFrom(value)


def _top_level_spelling(ref: Ref) -> str:
    return str(ref) if ref.port else ref.node


def _respell_top_level(text: str) -> str:
    return text.removesuffix(":0")

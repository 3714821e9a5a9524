"""What stands around a graph and refers into it: signatures, saver, collections and objects."""

from collections.abc import Hashable, Sequence

from google.protobuf.unknown_fields import UnknownFieldSet

from graphpass.diffing.labelled_graph import LabelledGraph, Vertex
from graphpass.diffing.values import message_text, tensor_type, unknown_fields, wire_fields
from graphpass.io.checkpoint_objects import restored_keys
from graphpass.ir import Ref, TensorInfo
from graphpass.ir.objects import object_paths, unordered_lists
from graphpass.ir.signature import decode_signature
from graphpass.schema.messages import Message

_MOST_NESTING = 64
_LONGEST_PATH = 120


def add_surroundings(labelled: LabelledGraph, stored: Sequence[Message] | None) -> None:
    source = labelled.meta.source
    for name in sorted(source.signature_def):
        _add_signature(labelled, name, source.signature_def[name])
    if source.HasField("saver_def"):
        _add_saver(labelled, source.saver_def)
    for name in sorted(source.collection_def):
        _add_collection(labelled, name, source.collection_def[name])
    assets = []
    for asset in source.asset_file_def:
        assets.append(
            labelled.add(vertex := Vertex("asset", asset.filename, {"file": asset.filename}))
        )
        labelled.link_tensor(vertex, "tensor", Ref.parse(asset.tensor_info.name))
    _add_objects(labelled, source.object_graph_def, stored or (), assets)
    rest = {
        "any_info": message_text(source.meta_info_def.any_info),
        "version": source.meta_info_def.meta_graph_version,
        "unknown fields": unknown_fields(source),
        "unknown fields of the graph": unknown_fields(labelled.meta.graph_source),
    }
    labelled.add(Vertex("metagraph", "", {key: text for key, text in rest.items() if text}))


def _add_signature(labelled: LabelledGraph, name: str, proto: Message) -> None:
    signature = decode_signature(name, proto)
    ports = {f"input {key}": info for key, info in signature.inputs.items()}
    ports |= {f"output {key}": info for key, info in signature.outputs.items()}
    fields: dict[str, Hashable] = {"name": name, "method": signature.method}
    fields |= {f"type of {slot}": _declared(info) for slot, info in ports.items()}
    fields |= {f"default of {key}": message_text(proto.defaults[key]) for key in proto.defaults}
    labelled.add(vertex := Vertex("signature", name, fields))
    for slot, info in ports.items():
        for index, ref in enumerate(info.refs):
            labelled.link_tensor(vertex, f"{slot}, part {index}" if index else slot, ref)


def _declared(info: TensorInfo) -> str:
    if info.encoding == "composite" and info.source is not None:
        parts = ", ".join(map(_declared, info.components))
        return f"{message_text(info.source.composite_tensor.type_spec)} of {parts}"
    return ("sparse " if info.encoding == "sparse" else "") + tensor_type(info.dtype, info.shape)


def _add_saver(labelled: LabelledGraph, proto: Message) -> None:
    rest = _copy(proto)
    labelled.add(vertex := Vertex("saver", ""))
    for slot in ("filename_tensor_name", "save_tensor_name", "restore_op_name"):
        labelled.link_tensor(vertex, slot, Ref.parse(getattr(proto, slot)))
        rest.ClearField(slot)
    vertex.fields = {**vertex.fields, "options": message_text(rest)}


def _add_collection(labelled: LabelledGraph, name: str, proto: Message) -> None:
    fields: dict[str, Hashable] = {"name": name}
    labelled.add(vertex := Vertex("collection", name))
    kind = proto.WhichOneof("kind")
    if kind == "node_list":
        for index, text in enumerate(proto.node_list.value):
            labelled.link_tensor(vertex, f"item {index}", Ref.parse(text))
    elif kind in ("bytes_list", "any_list"):
        for index, item in enumerate(getattr(proto, kind).value):
            blob = item if kind == "bytes_list" else item.SerializeToString()
            if rest := _link_names_in(labelled, vertex, f"item {index}", blob):
                fields[f"item {index}"] = rest
    else:
        fields["items"] = message_text(proto)
    vertex.fields = {**vertex.fields, **fields}


def _link_names_in(labelled: LabelledGraph, vertex: Vertex, slot: str, blob: bytes) -> str:
    """Link each node that a serialised message of any type names, and return the rest as text."""
    rest = []
    pending = [(slot, blob, 0)]
    for path, content, depth in pending:
        ref = Ref.parse(content.decode(errors="replace"))
        if ref.node in labelled.nodes[""]:
            labelled.link_tensor(vertex, path, ref)
            continue
        fields = wire_fields(content) if depth < _MOST_NESTING else None
        if not fields or any(isinstance(data, UnknownFieldSet) for _, data in fields):
            rest.append(f"{path.removeprefix(slot)}={content!r}")
            continue
        seen: dict[int, int] = {}
        for number, data in fields:
            seen[number] = seen.get(number, -1) + 1
            inner = f"{path}.{number}" + (f"[{seen[number]}]" if seen[number] else "")
            if isinstance(data, bytes):
                pending.append((inner, data, depth + 1))
            else:
                rest.append(f"{inner.removeprefix(slot)}={data}")
    return " ".join(rest)


def _add_objects(
    labelled: LabelledGraph, graph: Message, stored: Sequence[Message], assets: list[int]
) -> None:
    """The object graph, which is what `tf.saved_model.load` rebuilds."""
    names = object_paths(graph.nodes, _LONGEST_PATH) | {0: "root"}
    objects = {
        i: labelled.add(Vertex("object", names.get(i, f"#{i}"))) for i in range(len(graph.nodes))
    }
    traces = {}
    for name in sorted(graph.concrete_functions):
        trace = graph.concrete_functions[name]
        takes, gives = map(
            message_text, (trace.canonicalized_input_signature, trace.output_signature)
        )
        traces[name] = labelled.add(
            vertex := Vertex("object", name, {"takes": takes, "gives": gives})
        )
        labelled.link(vertex, "function", labelled.functions.get(name), name)
        for index, bound in enumerate(trace.bound_inputs):
            labelled.link(vertex, f"capture {index}", objects.get(bound), bound)
    keys, unordered = restored_keys(graph.nodes, stored), unordered_lists(graph.nodes)
    for index, proto in enumerate(graph.nodes):
        vertex = labelled.vertices[objects[index]]
        for child in proto.children:
            slot = "children" if index in unordered else f"child {child.local_name}"
            labelled.link(vertex, slot, objects.get(child.node_id), child.node_id)
        _link_objects(labelled, vertex, proto, objects)
        rest = _link_content(labelled, vertex, proto, traces, assets)
        fields = {
            "content": rest,
            "checkpoint key": keys.get(index),
            "root": "" if index else "true",
        }
        vertex.fields = {**vertex.fields, **{key: text for key, text in fields.items() if text}}


def _link_objects(
    labelled: LabelledGraph, vertex: Vertex, proto: Message, objects: dict[int, int]
) -> None:
    for needed in proto.dependencies:
        labelled.link(vertex, "dependencies", objects.get(needed.node_id), needed.node_id)
    for name in sorted(proto.saveable_objects):
        for role in ("save_function", "restore_function"):
            number = getattr(proto.saveable_objects[name], role)
            labelled.link(vertex, f"{role} of {name}", objects.get(number), number)
    for slot in proto.slot_variables:
        entry = Vertex("object", f"{vertex.name}.{slot.slot_name}", {"slot": slot.slot_name})
        for role in ("original_variable_node_id", "slot_variable_node_id"):
            labelled.link(entry, role, objects.get(getattr(slot, role)), getattr(slot, role))
        labelled.link(vertex, "slots", labelled.add(entry), "")


def _link_content(
    labelled: LabelledGraph,
    vertex: Vertex,
    proto: Message,
    traces: dict[str, int],
    assets: Sequence[int],
) -> str:
    """Link the functions, nodes and assets of one object, and return the rest of it as text."""
    rest = _copy(proto)
    for name in ("children", "dependencies", "saveable_objects", "slot_variables"):
        rest.ClearField(name)
    kind = proto.WhichOneof("kind")
    if kind == "function":
        for index, name in enumerate(proto.function.concrete_functions):
            labelled.link(vertex, f"trace {index}", traces.get(name), name)
        rest.function.ClearField("concrete_functions")
    elif kind == "bare_concrete_function":
        name = proto.bare_concrete_function.concrete_function_name
        labelled.link(vertex, "trace", traces.get(name), name)
        rest.bare_concrete_function.ClearField("concrete_function_name")
    elif kind == "constant":
        labelled.link_tensor(vertex, "constant", Ref(proto.constant.operation))
        rest.constant.Clear()
    elif kind == "asset":
        index = proto.asset.asset_file_def_index
        labelled.link(vertex, "asset", assets[index] if 0 <= index < len(assets) else None, index)
        rest.asset.Clear()
    elif kind == "captured_tensor" and proto.captured_tensor.concrete_function in labelled.nodes:
        captured = proto.captured_tensor
        labelled.link_tensor(vertex, "tensor", Ref.parse(captured.name), captured.concrete_function)
        rest.captured_tensor.Clear()
    elif kind == "variable":
        for variable in (
            rest.variable,
            *rest.variable.experimental_distributed_variable_components,
        ):
            variable.ClearField("name")
    return message_text(rest)


def _copy(message: Message) -> Message:
    copy = type(message)()
    copy.CopyFrom(message)
    return copy

"""What Python's import of a MetaGraph trips over, whether or not it has objects."""

from collections.abc import Iterator
from pathlib import Path

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from graphpass.io.read import stored_file
from graphpass.ir import MetaGraph, Model, Ref, Signature
from graphpass.ir.walks import topological_order
from graphpass.schema import dtypes
from graphpass.schema.messages import Message

DEBUG_INFO = Path("debug/saved_model_debug_info.pb")
_VARIABLE_LISTS = frozenset(
    {"variables", "local_variables", "metric_variables", "model_variables", "trainable_variables"}
    | {"moving_average_variables", "concatenated_variables", "trainable_resource_variables"}
    | {"global_step"}
)
# The fields of a VariableDef that name the variable, its initialiser, its read and its first value.
_NAMING_FIELDS = (1, 2, 3, 6)


def recursive_functions(meta: MetaGraph) -> list[str]:
    """Those that may call themselves, at any depth."""
    calls = {name: meta.called_in(function) for name, function in meta.functions.items()}
    suspects = topological_order(calls)[1]
    if not suspects:
        return []
    import networkx

    graph: networkx.DiGraph[str] = networkx.DiGraph()
    graph.add_edges_from((name, callee) for name in suspects for callee in calls[name])
    groups = networkx.strongly_connected_components(graph)
    return sorted(n for group in groups for n in group if len(group) > 1 or n in calls[n])


def reference_outputs(meta: MetaGraph, signature: Signature) -> list[Ref]:
    return [ref for ref in signature.fetched if dtypes.is_reference(meta.graph.dtype(ref))]


def lost_in_collections(meta: MetaGraph) -> Iterator[tuple[str, int, str]]:
    """The collection, the position in it, and the node that this entry names in vain."""
    for key, collection in sorted(meta.source.collection_def.items()):
        entries = [[name] for name in collection.node_list.value]
        if key in _VARIABLE_LISTS:
            entries += map(_names_in, collection.bytes_list.value)
        for position, names in enumerate(entries):
            lost = (name for name in names if Ref.parse(name).node not in meta.graph.nodes)
            if (name := next(lost, None)) is not None:
                yield key, position, name


def has_bad_debug_info(model: Model) -> bool:
    try:
        Empty.FromString(stored_file(model, DEBUG_INFO) or b"")
    except (DecodeError, OSError):
        return True
    return False


def _names_in(variable: bytes) -> list[str]:
    try:
        fields: Message = UnknownFieldSet(Empty.FromString(variable))
    except DecodeError:
        return ["nothing readable"]
    named = (item.data for item in fields if item.field_number in _NAMING_FIELDS)
    return [name.decode(errors="replace") for name in named if isinstance(name, bytes) and name]

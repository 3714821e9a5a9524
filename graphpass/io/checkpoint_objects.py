"""The object graph inside a TF2 checkpoint, which says which key restores which variable."""

from collections.abc import Sequence

from google.protobuf.message import DecodeError

from graphpass.io.checkpoint import CheckpointIndex
from graphpass.io.tensor_data import OBJECT_GRAPH_KEY, read_tensor
from graphpass.ir.objects import object_paths, unordered_lists
from graphpass.schema.messages import Message, message_class


def parse_objects(content: bytes) -> Sequence[Message] | None:
    """The objects of a serialised TrackableObjectGraph; None for anything else."""
    try:
        return message_class("tensorflow.TrackableObjectGraph").FromString(content).nodes or None
    except DecodeError:
        return None


def read_objects(index: CheckpointIndex | None) -> Sequence[Message] | None:
    if index is None or OBJECT_GRAPH_KEY not in index.entries:
        return None
    tensor = read_tensor(index, OBJECT_GRAPH_KEY)
    content = tensor.item() if tensor is not None and tensor.size == 1 else None
    return parse_objects(content) if isinstance(content, bytes) else None


def spelled_out(objects: Sequence[Message]) -> list[object]:
    """The objects without their numbering and without the generated names of variables."""
    reached = dict.fromkeys([*object_paths(objects, 1), *range(len(objects))])
    numbers = {old: new for new, old in enumerate(reached)}
    unordered = unordered_lists(objects)
    return [
        (
            sorted(
                ("" if old in unordered else child.local_name, numbers.get(child.node_id, -1))
                for child in objects[old].children
            ),
            sorted((a.name, a.checkpoint_key) for a in objects[old].attributes),
            sorted(
                (
                    slot.slot_name,
                    numbers.get(slot.original_variable_node_id, -1),
                    numbers.get(slot.slot_variable_node_id, -1),
                )
                for slot in objects[old].slot_variables
            ),
            objects[old].registered_saver.SerializeToString(),
        )
        for old in reached
    ]


def restored_keys(saved: Sequence[Message], stored: Sequence[Message]) -> dict[int, str]:
    """The keys that each object of a SavedModel gets."""
    return {
        own: ", ".join(sorted(a.checkpoint_key for a in stored[other].attributes))
        for own, other in matched_objects(saved, stored).items()
    }


def matched_objects(saved: Sequence[Message], stored: Sequence[Message]) -> dict[int, int]:
    """The checkpoint's object for each of a SavedModel. The loader walks both graphs in step."""
    found = {0: 0} if saved and stored else {}
    pending = list(found)
    for at in pending:
        children = {child.local_name: child.node_id for child in saved[at].children}
        for child in stored[found[at]].children:
            own = children.get(child.local_name, 0)
            if own not in found and 0 <= own < len(saved) and 0 <= child.node_id < len(stored):
                found[own] = child.node_id
                pending.append(own)
    return found

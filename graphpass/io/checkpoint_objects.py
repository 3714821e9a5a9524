"""The object graph inside a TF2 checkpoint, which says which key restores which variable."""

from collections.abc import Sequence

from google.protobuf.message import DecodeError

from graphpass.io.checkpoint import OBJECT_GRAPH_KEY, CheckpointIndex
from graphpass.io.varint import read_varints
from graphpass.ir.objects import object_paths, unordered_lists
from graphpass.schema.messages import Message, message_class


def parse_objects(content: bytes) -> Sequence[Message] | None:
    """The objects of a serialised TrackableObjectGraph; None for anything else."""
    try:
        return message_class("tensorflow.TrackableObjectGraph").FromString(content).nodes or None
    except DecodeError:
        return None


def read_objects(index: CheckpointIndex | None) -> Sequence[Message] | None:
    """None if there are none, or they are damaged. Unlike `read_tensor`, this loads no NumPy."""
    if index is None or (entry := index.entries.get(OBJECT_GRAPH_KEY)) is None:
        return None
    try:
        path = index.shard(entry.shard_id)
        if not 0 <= entry.offset <= entry.offset + entry.size <= path.stat().st_size:
            return None
        with path.open("rb") as shard:
            shard.seek(entry.offset)
            content = shard.read(entry.size)
        # One string: its length, a checksum of that, and its bytes.
        (length,), at = read_varints(content, 0, 1)
    except (OSError, IndexError, DecodeError):
        return None
    return parse_objects(content[at + 4 :]) if at + 4 + length == len(content) else None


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
        if not (theirs := stored[found[at]].children):
            continue
        children = {child.local_name: child.node_id for child in saved[at].children}
        for child in theirs:
            own = children.get(child.local_name, 0)
            if own not in found and 0 <= own < len(saved) and 0 <= child.node_id < len(stored):
                found[own] = child.node_id
                pending.append(own)
    for at in (at for at in pending if saved[at].slot_variables):
        slots = stored[found[at]].slot_variables
        known = {(s.original_variable_node_id, s.slot_name): s.slot_variable_node_id for s in slots}
        for slot in saved[at].slot_variables:
            other = known.get((found.get(slot.original_variable_node_id), slot.slot_name), -1)
            if 0 <= slot.slot_variable_node_id < len(saved) and 0 <= other < len(stored):
                found.setdefault(slot.slot_variable_node_id, other)
    return found

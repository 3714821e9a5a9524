"""A TF2 model's objects, less those that keep `tf.saved_model.load` from rebuilding the rest."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from graphpass.auditing.object_graph import METHODS, ObjectGraph, Obstacle
from graphpass.edit import objects
from graphpass.io.checkpoint import CheckpointIndex
from graphpass.io.checkpoint_objects import read_objects
from graphpass.ir import MetaGraph
from graphpass.ir.edit import Names
from graphpass.ir.objects import traces_of
from graphpass.messages.wording import counted
from graphpass.schema.messages import Message, message_class

_Stored = message_class("tensorflow.TrackableObjectGraph")


@dataclass
class Mended:
    """The model's object graph, and the checkpoint's if that changes. Objects keep their numbers.

    `done` has a phrase for each step, and `lost` the path of each attribute that is gone.
    """

    saved: Message
    stored: Any
    done: list[str] = field(default_factory=list)
    lost: list[str] = field(default_factory=list)


def with_loadable_objects(
    meta: MetaGraph, index: CheckpointIndex | None, unusable: Iterable[str]
) -> Mended | None:
    """None if a signature would be lost. The `unusable` functions go in any case."""
    original = read_objects(index)
    mended = Mended(objects.copy_of(meta), _Stored(nodes=original or [{}]))
    if original is None:
        mended.done.append("gave the checkpoint an object graph")
    index = index or CheckpointIndex("", 0, {})
    records = mended.saved.concrete_functions
    found = [Obstacle("function", "", None, name) for name in sorted(unusable) if name in records]
    # One obstacle can hide another, and each round removes something.
    while True:
        graph = ObjectGraph(meta, mended.saved, index, mended.stored.nodes)
        if not (found := [*found, *graph.obstacles()]):
            break
        before = mended.saved.SerializeToString(deterministic=True), mended.stored.ByteSize()
        if not graph.nodes or not _remove(graph, found, mended):
            return None
        if before == (mended.saved.SerializeToString(deterministic=True), mended.stored.ByteSize()):
            return None
        found = []
    if original is not None and list(original) == list(mended.stored.nodes):
        mended.stored = None
    return mended


def _remove(graph: ObjectGraph, found: list[Obstacle], mended: Mended) -> bool:
    """False if that would take a signature away."""
    doomed = set[int]()
    for kind, _, at, _ in found:
        if at is not None and kind == "slots":
            doomed |= _without_slots(graph, at, mended)
        elif at is not None:
            doomed.add(at)
    traces = {one.function for one in found if one.function}
    _spread(graph, doomed, traces)
    if 0 in doomed or not doomed.isdisjoint(graph.signatures.values()):
        return False
    named = [at for at in sorted(doomed) if not graph.label(at).startswith("object ")]
    labels = [*map(graph.label, named)]
    for at, node in enumerate(graph.nodes):
        if at not in doomed and not traces.isdisjoint(traces_of(node)):
            labels.append(f"a trace of {graph.label(at)}")
            left = [name for name in traces_of(node) if name not in traces]
            node.function.concrete_functions[:] = left
    edges = 0
    for at, node in enumerate(graph.nodes):
        if at in doomed:
            objects.make_plain(node)
            # TensorFlow complains of each value that no object takes.
            if at in graph.matched:
                mended.stored.nodes[graph.matched[at]].ClearField("attributes")
        for links in (node.children, node.dependencies):
            for position in reversed(range(len(links))):
                is_sound = links is not node.children or graph.is_sound_edge(node, links[position])
                if links[position].node_id in doomed or not is_sound:
                    edges += not is_sound
                    del links[position]
    for name in traces:
        mended.saved.concrete_functions.pop(name, None)
    mended.lost += labels
    if count := len(labels) + edges or len(traces):
        mended.done.append(f"dropped {counted(count, 'object')} that could not be rebuilt")
    return True


def _spread(graph: ObjectGraph, doomed: set[int], traces: set[str]) -> None:
    """Add the traces and the objects that cannot be without these."""
    sizes = None
    while sizes != (sizes := (len(doomed), len(traces))):
        records = graph.saved.concrete_functions.items()
        traces.update(name for name, one in records if not doomed.isdisjoint(one.bound_inputs))
        for at, node in enumerate(graph.nodes):
            needs = [c.node_id for c in node.children if c.local_name in METHODS[:2]]
            needs += (one.restore_function for one in node.saveable_objects.values())
            own = traces_of(node)
            if (own and traces.issuperset(own)) or not doomed.isdisjoint(needs):
                doomed.add(at)
    held = {n for at, node in enumerate(graph.nodes) if at not in doomed for n in traces_of(node)}
    traces.update(n for at in doomed for n in traces_of(graph.nodes[at]) if n not in held)


def _without_slots(graph: ObjectGraph, at: int, mended: Mended) -> set[int]:
    """Slots that a function uses become attributes of the optimiser. The others are returned."""
    optimiser, spare, kept = graph.nodes[at], set[int](), 0
    stored = mended.stored.nodes[graph.matched[at]] if at in graph.matched else None
    names = Names(child.local_name for child in optimiser.children)
    for slot in optimiser.slot_variables:
        own = slot.slot_variable_node_id
        if own in graph.captured and own in graph.matched and stored is not None:
            name, kept = names.fresh(f"slot_{slot.slot_name}"), kept + 1
            optimiser.children.add(node_id=own, local_name=name)
            stored.children.add(node_id=graph.matched[own], local_name=name)
        elif 0 < own < len(graph.nodes) and graph.label(own).startswith("object "):
            spare.add(own)
    for holder in filter(None, (optimiser, stored)):
        holder.ClearField("slot_variables")
    used = f", and kept {kept:,} that functions use as its attributes" * bool(kept)
    mended.done.append(f"dropped {counted(len(spare), 'slot')} of {graph.label(at)}{used}")
    return spare

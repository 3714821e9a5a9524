"""Compare paired graphs exactly. No finding means that the pairing is an isomorphism."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from graphpass.devices.clusters import CLUSTER_ATTR, REPLICATION_ATTR
from graphpass.diffing.changes import Change, Detail, Place
from graphpass.diffing.keys import Keys
from graphpass.diffing.labelled_graph import (
    COLOCATION,
    CONTROL,
    MEMBER,
    Edge,
    LabelledGraph,
    carries_data,
)
from graphpass.diffing.pass_through import PassThrough, Tensor
from graphpass.diffing.values import attr_text, contrasted
from graphpass.ir.marks import COMPILED_ATTR
from graphpass.messages.wording import listed

UNUSED = Detail("unused", "true", None)
_PLACEMENT = frozenset(
    {"device", "name", CONTROL, COLOCATION, CLUSTER_ATTR, REPLICATION_ATTR, COMPILED_ATTR}
)


class Finding(NamedTuple):
    """A change with its vertices in both graphs; -1 where it has none."""

    old: int
    new: int
    change: Change


def compare(
    before: Keys, after: Keys, forward: Sequence[int], backward: Sequence[int]
) -> tuple[Finding, ...]:
    return tuple(_Comparison(before, after, forward, backward).findings())


def place_of(labelled: LabelledGraph, index: int) -> Place:
    vertex = labelled.vertices[index]
    op = vertex.node.op if vertex.node else ""
    return Place(vertex.name, labelled.function_of(index), op, labelled.clusters.get(index, ""))


class _Comparison:
    def __init__(
        self, before: Keys, after: Keys, forward: Sequence[int], backward: Sequence[int]
    ) -> None:
        self.before, self.after, self.forward, self.backward = (
            before.labelled,
            after.labelled,
            forward,
            backward,
        )
        self.needed: dict[str, set[str]] = {}
        self.old_pipes = PassThrough(before, lambda v: forward[v] < 0)
        self.new_pipes = PassThrough(after, lambda v: backward[v] < 0)

    def findings(self) -> Iterator[Finding]:
        for new, old in enumerate(self.backward):
            if old >= 0:
                yield from self.pair(old, new)
            # A shared name that comes or goes shows in the nodes that have it.
            elif (kind := self.after.vertices[new].kind) != "name":
                yield Finding(-1, new, Change("added", kind, None, place_of(self.after, new)))
        for old, new in enumerate(self.forward):
            if new >= 0 and self.backward[new] != old:
                yield from self.pair(old, new)
            elif new < 0 and (kind := self.before.vertices[old].kind) != "name":
                details = (UNUSED,) if self.was_unused(old) else ()
                place = place_of(self.before, old)
                yield Finding(old, -1, Change("removed", kind, place, None, details))

    def was_unused(self, old: int) -> bool:
        """Whether a node of a function has no effect, and no result depends on it."""
        vertex, function = self.before.vertices[old], self.before.function_of(old)
        if not function or self.forward[vertex.owner] < 0:
            return False
        if function not in self.needed:
            graph = self.before.meta.functions[function]
            stateful = (k for k, n in graph.nodes.items() if n.is_stateful)
            roots = [
                name
                for name in (*graph.control_results.values(), *stateful)
                if graph.nodes[name].op not in ("ReadVariableOp", "NoOp")
            ]
            roots += (*graph.args, *(result.ref.node for result in graph.results))
            self.needed[function] = needed = set(roots)
            for name in roots:
                # Waiting for a read, as every traced output does, is no use of it.
                fresh = {ref.node for ref in graph.nodes[name].inputs} - needed
                needed |= fresh
                roots += fresh
        node, nodes = self.before.node(old), self.before.meta.functions[function].nodes
        idle = all(nodes[name].op in ("ReadVariableOp", "NoOp") for name in node.controls)
        return idle and vertex.name not in self.needed[function]

    def pair(self, old: int, new: int) -> Iterator[Finding]:
        first, second = self.before.vertices[old], self.after.vertices[new]
        moved = first.owner >= 0 and (
            self.forward[first.owner] != second.owner
            or (old in self.before.clusters) != (new in self.after.clusters)
        )
        if not moved and first.fields == second.fields and self.are_kept(first.edges, second.edges):
            return
        details: list[tuple[Detail, bool]] = []
        if first.fields != second.fields:
            for key in dict.fromkeys(["op", *first.fields, *second.fields]):
                if first.fields.get(key) != second.fields.get(key):
                    texts = _field_text(self.before, old, key), _field_text(self.after, new, key)
                    # One op states an attribute that the other has by default.
                    if texts[0] != texts[1] or first.fields.get("op") == second.fields.get("op"):
                        details.append((Detail(key, *contrasted(*texts)), key in _PLACEMENT))
        details += self.edges(first.edges, second.edges, moved)
        if not moved and not details:
            return
        places = place_of(self.before, old), place_of(self.after, new)
        if moved:
            entailed = tuple(detail for detail, by_moving in details if by_moving)
            yield Finding(old, new, Change("moved", "node", *places, entailed))
        if rest := tuple(detail for detail, by_moving in details if not (moved and by_moving)):
            yield Finding(old, new, Change("changed", first.kind, *places, rest))

    def are_kept(self, olds: list[Edge], news: list[Edge]) -> bool:
        return [(slot, self.forward[target], port) for slot, target, port in olds] == news

    def edges(
        self, olds: list[Edge], news: list[Edge], moved: bool
    ) -> Iterator[tuple[Detail, bool]]:
        """Each slot that differs, and whether a move would account for that."""
        olds = [edge for edge in olds if edge.slot != MEMBER]
        news = [edge for edge in news if edge.slot != MEMBER]
        if self.are_kept(olds, news):
            return
        slots: dict[str, tuple[list[Edge], list[Edge]]] = {}
        for side, edges in enumerate((olds, news)):
            for edge in edges:
                slots.setdefault(edge.slot, ([], []))[side].append(edge)
        for slot, (old, new) in slots.items():
            if len(old) == 1 == len(new) and carries_data(slot):
                yield from self.tensor(old[0], new[0], moved)
                continue
            was = [self.identity(e.target, e.port) for e in old]
            now = [self.identity(self.backward[e.target], e.port) for e in new]
            lost, gained = Counter(was) - Counter(now), Counter(now) - Counter(was)
            if lost or gained:
                texts = (
                    _edges_text(
                        self.before, [e for e, k in zip(old, was, strict=True) if k in lost]
                    ),
                    _edges_text(
                        self.after, [e for e, k in zip(new, now, strict=True) if k in gained]
                    ),
                )
                yield Detail(slot, *texts), slot in _PLACEMENT

    def identity(self, old: int, port: int | str) -> Hashable:
        """One value for a tensor of BEFORE and all its copies."""
        copied = old >= 0 and self.forward[old] >= 0
        return (self.backward[self.forward[old]] if copied else old), port

    def same(self, old: Tensor, new: Tensor) -> bool:
        return old[1] == new[1] and (
            self.forward[old[0]] == new[0] or self.backward[new[0]] == old[0]
        )

    def tensor(self, old: Edge, new: Edge, moved: bool) -> Iterator[tuple[Detail, bool]]:
        if self.same(old[1:], new[1:]):
            return
        # Whatever is looked through has no partner, so it is reported in its own right.
        was, now = self.old_pipes.source(old), self.new_pipes.source(new)
        if not self.same(was, now):
            texts = (
                _edges_text(self.before, [Edge("", *was) if moved else old]),
                _edges_text(self.after, [Edge("", *now) if moved else new]),
            )
            if texts[0] == texts[1]:
                texts = (texts[0], f"another {texts[1]}")
            inserted = self.backward[now[0]] < 0 or self.forward[was[0]] < 0
            yield Detail(old.slot, *texts), inserted


def _edges_text(labelled: LabelledGraph, edges: Sequence[Edge]) -> str | None:
    names = (labelled.vertices[e.target].name + (f":{e.port}" if e.port else "") for e in edges)
    return listed(names) if edges else None


def _field_text(labelled: LabelledGraph, index: int, key: str) -> str | None:
    vertex = labelled.vertices[index]
    node, attr = vertex.node, key.removeprefix("attribute ")
    if node is not None and key in ("op", "device"):
        return getattr(node, key) or None
    value = node.attrs.get(attr) if node and key != "name" else None
    if node and value is None and node.spec and key != "name":
        value = node.spec.defaults.get(attr)
    if vertex.kind == "function" and vertex.name:
        value = labelled.meta.functions[vertex.name].attrs.get(attr)
    if value is not None:
        return attr_text(value, whole=True)
    return str(vertex.fields[key]) if key in vertex.fields else None

"""Align two MetaGraphs: pair them as they are, and look through calls only where that fails."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import TypeAlias

from graphpass.analysis.control_flow import inside_control_flow
from graphpass.analysis.sites import named_nodes
from graphpass.diffing.changes import Change, Detail, Place
from graphpass.diffing.compare import Finding, compare
from graphpass.diffing.keys import Keys, Numbering
from graphpass.diffing.labelled_graph import LabelledGraph
from graphpass.diffing.labelling import labelled_graph_of
from graphpass.diffing.moves import pair_across_functions, recorded_moves, seed_by_names
from graphpass.diffing.pairing import Pairing
from graphpass.diffing.refinement import exact_pairing
from graphpass.ir import Graph, MetaGraph, Node
from graphpass.ir.edit import without_orphans
from graphpass.ir.inline import inline_calls
from graphpass.messages.errors import ModelError
from graphpass.schema.families import PLACEHOLDER_OPS
from graphpass.schema.messages import Message

Stored: TypeAlias = Sequence[Message] | None


@dataclass(frozen=True, eq=False)
class Alignment:
    """Two graphs and what differs between them.

    `forward` has the vertex of `after` for each vertex of `before`, or -1, and `backward` the
    reverse. A node that was copied into a cluster has its original there too.
    """

    before: LabelledGraph
    after: LabelledGraph
    forward: Sequence[int]
    backward: Sequence[int]
    findings: tuple[Finding, ...]


def align(before: MetaGraph, after: MetaGraph, stored: tuple[Stored, Stored]) -> Alignment:
    named = [
        name
        for old, new in zip(interface(before), interface(after), strict=True)
        if set(old) == set(new)
        for name in old
    ]
    first, keys = _align(
        labelled_graph_of(before, stored[0], named), labelled_graph_of(after, stored[1], named)
    )
    calls = (
        _dissolved(keys[0], first.forward, keys[1], first.backward),
        _dissolved(keys[1], first.backward, keys[0], first.forward),
    )
    if not any(calls):
        return first
    # The models are now known to differ. Inlining only makes the account of it shorter.
    try:
        old, old_changes = _inline(before, calls[0], 0)
        new, new_changes = _inline(after, calls[1], 1)
    except ModelError:
        return first  # The calls are too many or too deep to inline.
    if not old_changes and not new_changes:
        return first
    graphs = (
        labelled_graph_of(old, stored[0], named) if old_changes else first.before,
        labelled_graph_of(new, stored[1], named) if new_changes else first.after,
    )
    del keys
    second, _ = _align(*graphs)
    # What a function lost counts once for each call that is inlined, so fewer orphans count too.
    if len(second.findings) > len(first.findings) and _orphans(second) * 2 >= _orphans(first):
        return first
    inlined = (Finding(-1, -1, change) for change in (*old_changes, *new_changes))
    return replace(second, findings=(*second.findings, *inlined))


def _orphans(alignment: Alignment) -> int:
    """The vertices without a partner, on the side that has fewer."""
    return min(alignment.forward.count(-1), alignment.backward.count(-1))


def interface(meta: MetaGraph) -> tuple[list[str], list[str]]:
    """The inputs and outputs of a model that has no signatures, which callers know by name."""
    if meta.signatures:
        return [], []
    nodes = meta.graph.nodes
    used = set(chain.from_iterable(map(Node.predecessors, nodes.values())))
    return (
        [node.name for node in meta.graph.nodes_of(PLACEHOLDER_OPS.__contains__)],
        [name for name, node in nodes.items() if node.inputs and name not in used],
    )


def _align(before: LabelledGraph, after: LabelledGraph) -> tuple[Alignment, tuple[Keys, Keys]]:
    number = Numbering()
    keys = Keys(before, number), Keys(after, number)
    del number
    pairing = Pairing(*keys)
    moved_in, moved_out = recorded_moves(keys[1], before), recorded_moves(keys[0], after)
    if moved_in or moved_out:
        seed_by_names(pairing, moved_in or moved_out, backwards=not moved_in)
    pairing.run()
    pair_across_functions(pairing)
    forward, backward = pairing.forward, pairing.backward
    for partners, copies in ((backward, moved_in), (forward, moved_out)):
        for copy, original in copies.items():
            partners[copy] = original if partners[copy] < 0 else partners[copy]
    findings = compare(*keys, forward, backward)
    doubtful = findings or any(
        vertex.weight != after.vertices[forward[index]].weight
        for index, vertex in enumerate(before.vertices)
        if vertex.weight is not None
    )
    if doubtful and (exact := exact_pairing(*keys)):
        forward, backward = exact, sorted(range(len(exact)), key=exact.__getitem__)
        findings = compare(*keys, forward, backward)
    return Alignment(before, after, forward, backward, findings), keys


def _dissolved(
    keys: Keys, partners: Sequence[int], other: Keys, others: Sequence[int]
) -> dict[str, set[str]]:
    """By function, the calls without a partner whose work the other model may do in their place."""
    labelled = keys.labelled
    gained = {
        vertex.owner
        for index, vertex in enumerate(other.labelled.vertices)
        if others[index] < 0 and other.family[index] in ("node", "cluster call")
    }
    spare = [index for index, partner in enumerate(partners) if partner < 0]
    # Beside a new cluster, a new call is part of the rewrite.
    rewritten = {labelled.vertices[v].owner for v in spare if keys.family[v] == "cluster call"}
    found: dict[str, set[str]] = {}
    for index in spare:
        vertex = labelled.vertices[index]
        plain = keys.family[index] == "call" and vertex.owner not in rewritten
        if plain and partners[vertex.owner] in gained:
            found.setdefault(labelled.function_of(index), set()).add(vertex.name)
    return found


def _inline(
    meta: MetaGraph, calls: Mapping[str, Collection[str]], side: int
) -> tuple[MetaGraph, list[Change]]:
    """`meta` with those calls inlined, and a change for each function that lost some."""
    graphs: list[Graph] = []
    changes = []
    for name, chosen in calls.items():
        graph = meta.functions[name] if name else meta.graph
        wanted = set(chosen) - inside_control_flow(graph)
        keep = () if name else named_nodes(meta, list(meta.signatures.values()))
        inlined, stacks = inline_calls(meta, graph, lambda call: call.name in wanted, keep)  # noqa: B023
        if inlined is not graph:
            graphs.append(inlined)
            callees = dict.fromkeys(callee for stack in stacks.values() for callee in stack)
            details = (Detail("call", *((None, c) if side else (c, None))) for c in callees)
            changes.append(Change("inlined", "function", Place(name), Place(name), tuple(details)))
    return (without_orphans(meta, meta.with_graphs(graphs)) if graphs else meta), changes

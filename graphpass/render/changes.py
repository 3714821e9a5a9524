"""A diff told in few words: a headline, and entries that each stand for changes of one kind."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from graphpass.errors import listed
from graphpass.matching import Change, Detail, Diff, WeightChange
from graphpass.matching.compare import UNUSED
from graphpass.matching.web import COLOCATION, CONTROL, CONTROL_RESULTS
from graphpass.render.words import counted, tally

MARKS = {"added": "+", "removed": "-", "changed": "~", "moved": ">", "inlined": "="}

_MOST_NAMED_SINGLY = 4
# What tells most about a group of nodes comes first, and what tells least comes last.
_TELLING = (
    "CollectiveGather",
    "CollectiveReduce",
    "TPUPartitionedCall",
    "BatchFunction",
    "AllReduce",
    "CrossReplica",
    "Conv",
    "MatMul",
    "Einsum",
    "While",
    "Lookup",
)
_DULL = frozenset(
    {
        "Const",
        "Identity",
        "NoOp",
        "ReadVariableOp",
        "VarHandleOp",
        "_Arg",
        "Cast",
        "Reshape",
        "Pack",
    }
)
_ORDER = ("moved", "changed", "added", "removed", "inlined")


class Entry(NamedTuple):
    """`changes` are the changes that the entry stands for."""

    kind: str
    title: str
    lines: tuple[str, ...]
    changes: Sequence[Change]


def headline(diff: Diff) -> str:
    if diff.equal:
        return f"no differences in {counted(diff.counts['same'], 'node')}"
    parts = [f"{diff.counts[kind]:,} {kind}" for kind in _ORDER if diff.counts.get(kind)]
    nodes = f"nodes: {', '.join(parts)}, {diff.counts['same']:,} the same" if parts else ""
    others = sum(change.subject != "node" for change in diff.changes)
    told = [nodes or "the nodes are the same", counted(others, "other change") if others else ""]
    weights = f"{counted(len(diff.weights), 'weight')} changed" if diff.weights else "weights equal"
    return "; ".join(filter(None, [*told, weights]))


def op_tally(ops: Iterable[str], most: int = 5) -> str:
    counts = Counter(ops)

    def rank(op: str) -> tuple[int, bool, int]:
        telling = next((at for at, word in enumerate(_TELLING) if word in op), len(_TELLING))
        return telling, op in _DULL, -counts[op]

    return tally({op: counts[op] for op in sorted(counts, key=rank)}, most)


def is_only_waiting(change: Change) -> bool:
    """Whether a change is to control edges alone."""
    fields = {detail.field for detail in change.details}
    return change.kind == "changed" and fields <= {CONTROL, CONTROL_RESULTS, COLOCATION}


def detail_line(detail: Detail) -> str:
    if detail.before is None:
        return f"{detail.field}: gained {detail.after}"
    if detail.after is None:
        return f"{detail.field}: lost {detail.before}"
    return f"{detail.field}: {detail.before} -> {detail.after}"


def weight_line(weight: WeightChange) -> str:
    if weight.before is None or weight.after is None:
        return f"{'added' if weight.after else 'removed'}, {weight.after or weight.before}"
    parts = [
        weight.after if weight.before == weight.after else f"{weight.before} -> {weight.after}"
    ]
    if weight.differing is not None:
        parts.append(f"{weight.differing:,} of {weight.elements:,} differ")
    elif weight.before == weight.after:
        parts.append("differs")
    if weight.max_abs is not None:
        parts.append(f"by up to {weight.max_abs:.3g}")
    if weight.relative is not None:
        parts.append(f"{weight.relative * 100:.3g}% in norm")
    return ", ".join(parts)


def largest_first(weights: Iterable[WeightChange]) -> list[WeightChange]:
    """Those that cannot be measured lead."""
    return sorted(weights, key=lambda w: -w.relative if w.relative and w.relative > 0 else -1e300)


def entries(diff: Diff) -> list[Entry]:
    """Every change, in as few entries as tell it. Nodes come before what surrounds them."""
    whole: set[tuple[str, str]] = {
        (change.kind, change.place.name)
        for change in diff.changes
        if change.subject == "function" and change.kind in ("added", "removed")
    }
    rewritten = any(change.kind == "moved" and change.place.cluster for change in diff.changes)
    groups: dict[tuple[tuple[str, ...], str, str, Hashable], list[Change]] = {}
    for number, change in enumerate(diff.changes):
        how, key = _grouping(change, whole, rewritten)
        groups.setdefault(
            (change.tags, change.kind, how, number if how == "alone" else key), []
        ).append(change)
    several = len({change.tags for change in diff.changes} - {()}) > 1
    found = []
    for (tags, _, how, _), changes in groups.items():
        for entry in _told(how, changes, rewritten):
            title = f"{entry.title} [{','.join(tags)}]" if several and tags else entry.title
            found.append(
                (how == "waiting", changes[-1].subject != "node", entry._replace(title=title))
            )
    found.sort(key=lambda item: (item[0], item[1], _ORDER.index(item[2].kind)))
    return [entry for _, _, entry in found]


def _grouping(change: Change, whole: set[tuple[str, str]], rewritten: bool) -> tuple[str, Hashable]:
    place = change.place
    function = place.name if change.subject == "function" else place.function
    if change.kind == "moved" and change.before:
        return "moved", (
            change.before.function,
            change.before.cluster,
            place.function,
            place.cluster,
        )
    if change.subject in ("node", "function") and (change.kind, function) in whole:
        if place.cluster or len(whole) <= _MOST_NAMED_SINGLY:
            return "function", function
        return "functions", None
    if is_only_waiting(change) and rewritten:
        return "waiting", None
    if change.kind == "changed" and change.subject == "node":
        return "alike", change.details
    if change.kind in ("changed", "inlined"):
        return "alone", None
    if change.subject != "node":
        return "others", change.subject
    return ("unused" if UNUSED in change.details else "nodes"), function


def _told(how: str, changes: list[Change], rewritten: bool) -> Iterator[Entry]:
    kind, place = changes[0].kind, changes[0].place
    ops = [change.place.op for change in changes if change.subject == "node"]
    nodes, lines = counted(len(ops), "node"), (op_tally(ops),) if ops else ()
    verb = "inserted" if rewritten and kind == "added" else kind
    if how == "moved" and (was := changes[0].before):
        goal = f"into cluster {place.cluster}" if place.cluster else f"to {_graph(place.function)}"
        source = f"cluster {was.cluster}" if was.cluster else _graph(was.function)
        yield Entry(kind, f"{nodes} moved {goal}", (*lines, f"from {source}"), changes)
    elif how == "function":
        name = place.function or place.name
        title = f"{nodes} {verb} in cluster {place.cluster}"
        yield Entry(
            kind,
            title if place.cluster else f"function {name} {kind}, with {nodes}",
            lines,
            changes,
        )
    elif how == "functions":
        functions = [change.place.name for change in changes if change.subject == "function"]
        title = f"{counted(len(functions), 'function')} {verb}, with {nodes}"
        yield Entry(kind, title, (listed(functions, 3),), changes)
    elif how == "waiting":
        names = listed((change.place.name for change in changes), 3)
        yield Entry(
            kind, f"control edges changed in {counted(len(changes), 'place')}", (names,), changes
        )
    elif how == "alone" or (
        len(changes) <= _MOST_NAMED_SINGLY and (how == "alike" or not (rewritten and ops))
    ):
        yield from map(_single, changes)
    elif how == "alike":
        told = map(detail_line, changes[0].details)
        yield Entry(kind, f"{nodes} changed alike", (*told, *lines), changes)
    elif how == "others":
        names = listed((change.place.name for change in changes), 4)
        yield Entry(kind, f"{counted(len(changes), changes[0].subject)} {kind}", (names,), changes)
    else:
        nodes = counted(len(ops), "unused node") if how == "unused" else nodes
        yield Entry(kind, f"{nodes} {verb} in {_graph(place.function)}", lines, changes)


def _single(change: Change) -> Entry:
    place = change.place
    if change.kind == "inlined":
        callees = listed((str(detail.before or detail.after) for detail in change.details), 3)
        how = "inlined" if any(detail.before for detail in change.details) else "made of nodes"
        return Entry(change.kind, f"calls {how} in {_graph(place.name)}", (callees,), [change])
    lines = [detail_line(detail) for detail in change.details if detail != UNUSED]
    if change.subject == "tags":
        return Entry(change.kind, lines[0], (), [change])
    title = f"{change.subject} {place.name}".rstrip() + (f" ({place.op})" if place.op else "")
    if place.function:
        lines.append(f"in {place.function}")
    return Entry(change.kind, f"{title} {change.kind}", tuple(lines), [change])


def _graph(function: str) -> str:
    return function or "the top-level graph"

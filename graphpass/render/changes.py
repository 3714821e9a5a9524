"""A diff told in few words: a headline, and entries that each stand for changes of one kind."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from graphpass.diffing import Change, Detail, Diff, WeightChange
from graphpass.diffing.compare import UNUSED
from graphpass.diffing.grouping import MOST_NAMED_SINGLY, Group, Grouper
from graphpass.diffing.minor_changes import ARGUMENTS, UNSERVED
from graphpass.messages.wording import counted, listed
from graphpass.render.op_tally import op_tally

MARKS = {"added": "+", "removed": "-", "changed": "~", "moved": ">", "inlined": "="}
_ORDER = ("moved", "changed", "added", "removed", "inlined")
_LAST = ("waiting", ARGUMENTS, UNSERVED)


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
    return "; ".join(filter(None, [*told, weight_counts(diff.weights)]))


def weight_kind(weight: WeightChange) -> str:
    return f"weight {'added' if not weight.before else 'changed' if weight.after else 'removed'}"


def weight_counts(weights: Sequence[WeightChange]) -> str:
    """Such as "1 weight removed, 1 added"."""
    kinds = Counter(weight_kind(weight).removeprefix("weight ") for weight in weights)
    found = [kind for kind in ("changed", "removed", "added") if kinds[kind]]
    first = [f"{counted(kinds[kind], 'weight')} {kind}" for kind in found[:1]]
    return (
        ", ".join([*first, *(f"{kinds[kind]:,} {kind}" for kind in found[1:])]) or "weights equal"
    )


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
    """Changes that cannot be measured lead, and weights that only came or went are last."""

    def rank(one: WeightChange) -> tuple[bool, float]:
        size = one.relative if one.relative and one.relative > 0 else 1e300
        return not (one.before and one.after), -size

    return sorted(weights, key=rank)


def entries(diff: Diff) -> list[Entry]:
    """Every change, in as few entries as tell it. Nodes come before what surrounds them."""
    grouper = Grouper(diff)
    several = len({change.tags for change in diff.changes} - {()}) > 1
    found = []
    for group, changes in grouper.groups().items():
        late = _LAST.index(group.how) if group.how in _LAST else -1
        tags = f" [{','.join(group.tags)}]" if several and group.tags else ""
        for entry in _told(group, changes, grouper.rewritten):
            order = late, changes[-1].subject != "node", _ORDER.index(entry.kind)
            found.append((order, entry._replace(title=entry.title + tags)))
    return [entry for _, entry in sorted(found, key=lambda item: item[0])]


def _told(group: Group, changes: list[Change], rewritten: bool) -> Iterator[Entry]:
    how, kind, place = group.how, group.kind, changes[0].place
    ops = [change.place.op for change in changes if change.subject == "node"]
    nodes, lines = counted(len(ops), "node"), (op_tally(ops),) if ops else ()
    if how == "moved" and (was := changes[0].before):
        goal = f"into cluster {place.cluster}" if place.cluster else f"to {_graph(place.function)}"
        source = f"cluster {was.cluster}" if was.cluster else _graph(was.function)
        yield Entry(kind, f"{nodes} moved {goal}", (*lines, f"from {source}"), changes)
    elif how == "function":
        name = place.function or place.name
        title = f"{nodes} {kind} in cluster {place.cluster}"
        yield Entry(
            kind,
            title if place.cluster else f"function {name} {kind}, with {nodes}",
            lines,
            changes,
        )
    elif how == "functions":
        functions = [change.place.name for change in changes if change.subject == "function"]
        title = f"{counted(len(functions), 'function')} {kind}, with {nodes}"
        yield Entry(kind, title, (listed(functions, 3),), changes)
    elif how == "waiting":
        names = listed((change.place.name for change in changes), 3)
        yield Entry(
            kind, f"control edges changed in {counted(len(changes), 'place')}", (names,), changes
        )
    elif how == "rewired" and len(changes) > 1:
        yield Entry(kind, f"{nodes} now read from new nodes", lines, changes)
    elif how in (ARGUMENTS, UNSERVED):
        yield _aside(how, changes)
    elif how in ("alone", "rewired") or (
        len(changes) <= MOST_NAMED_SINGLY
        and (how in ("alike", "retyped") or not (rewritten and ops))
    ):
        yield from map(_single, changes)
    elif how == "alike":
        told = map(detail_line, changes[0].details)
        yield Entry(kind, f"{nodes} changed alike", (*told, *lines), changes)
    elif how == "retyped":
        yield Entry(kind, f"{nodes} changed from {group.key}", lines, changes)
    elif how == "others":
        names = listed((change.place.name for change in changes), 4)
        yield Entry(kind, f"{counted(len(changes), changes[0].subject)} {kind}", (names,), changes)
    else:
        nodes = counted(len(ops), "unused node") if how == "unused" else nodes
        yield Entry(kind, f"{nodes} {kind} in {_graph(place.function)}", lines, changes)


def _aside(how: str, changes: list[Change]) -> Entry:
    what = "the arguments of calls" if how == ARGUMENTS else "what no request runs"
    homes = Counter(
        _graph(c.place.function if c.place.op else c.place.name)
        if c.subject in ("node", "function")
        else f"{c.subject}s"
        for c in changes
    )
    where = listed((home for home, _ in homes.most_common()), 4)
    return Entry(
        "changed", f"{counted(len(changes), 'change')} to {what}", (f"in {where}",), changes
    )


def _single(change: Change) -> Entry:
    place = change.place
    if change.kind == "inlined":
        callees = listed((str(detail.before or detail.after) for detail in change.details), 3)
        how = "inlined" if any(detail.before for detail in change.details) else "put around nodes"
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

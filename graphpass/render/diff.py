"""A diff as text."""

from collections import Counter

from graphpass.diffing import Diff
from graphpass.render.changes import MARKS, entries, headline, largest_first, weight_line
from graphpass.render.text import first, joined, wrapped

_MOST_ENTRIES = 20
_MOST_WEIGHTS = 10


def interface_lines(diff: Diff) -> list[str]:
    """Nothing where clients see no change."""
    if not diff.interface:
        return []
    lines = [
        f"  {'!' if one.breaks else ' '} {one.signature or 'graph'}: {one.change}"
        for one in diff.interface
    ]
    fit = "still fit" if diff.clients_fit else "no longer fit (!)"
    return [f"interface: old clients {fit}", *first(lines, _MOST_ENTRIES, ""), ""]


def diff_text(diff: Diff) -> str:
    lines = [f"{diff.before} -> {diff.after}", *interface_lines(diff), headline(diff)]
    found = entries(diff)
    lines += [""] if found else []
    for entry in found[:_MOST_ENTRIES]:
        told = wrapped(first(list(entry.lines), 5, "    "))
        lines += [f"{MARKS[entry.kind]} {entry.title}", *told.splitlines()]
    if rest := sum(len(entry.changes) for entry in found[_MOST_ENTRIES:]):
        lines.append(f"and {rest:,} more; --format json lists them all")
    if diff.weights:
        namesakes = Counter(weight.name for weight in diff.weights)
        weights = [
            f"{w.key if w.key and namesakes[w.name] > 1 else w.name}: {weight_line(w)}"
            for w in largest_first(diff.weights)
        ]
        lines += ["", "weights", *first(weights, _MOST_WEIGHTS, "  ")]
    if diff.notes:
        lines += ["", *(f"note: {note}" for note in diff.notes)]
    return joined(lines)

"""What a built-in pass gives back."""

from collections.abc import Iterable
from typing import NamedTuple

from graphpass.ir import Model
from graphpass.messages.wording import counted, listed

_MOST_NAMED = 12


class Outcome(NamedTuple):
    """A pass that finds nothing to do returns the very model that it was given.

    Four facts steer verification. With `makes_runnable`, a CPU may run only the new model. With
    `adds_precision`, the two differ by the rounding of the old one. With `drops_checks`, the new
    one answers requests that the old one refuses. With `mends_fusion`, it answers as the old one
    does with fusion off. `bound` names the inputs that became constants.
    """

    model: Model
    summary: str
    notes: tuple[str, ...] = ()
    makes_runnable: bool = False
    adds_precision: bool = False
    drops_checks: bool = False
    mends_fusion: bool = False
    bound: tuple[str, ...] = ()
    objects: Model | None = None
    """The model whose object graph was dropped. What still holds of that is put back later."""


def left_alone(candidates: Iterable[tuple[str, str]], noun: str = "node") -> tuple[str, ...]:
    """A note for each reason, which names the nodes that it holds for."""
    by_reason: dict[str, list[str]] = {}
    for where, reason in candidates:
        by_reason.setdefault(reason, []).append(where.removeprefix("node "))
    return tuple(
        f"left {counted(len(nodes), noun)}, as {why}: {listed(nodes, _MOST_NAMED)}"
        for why, nodes in by_reason.items()
    )


def counts_text(*counts: tuple[int, str]) -> str:
    """Such as "2 functions and 1 node". What there is none of is left out."""
    *first, last = [counted(*pair) for pair in counts if pair[0]] or ["no node"]
    return f"{', '.join(first)} and {last}" if first else last

"""What a requirement is, and those that many ops share."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeAlias, TypeVar

from graphpass.analysis.shapes import Dim, Dims
from graphpass.ops.shape_rule import ShapeContext

T = TypeVar("T")


class Same(NamedTuple):
    """Two sizes that must be equal, or with `broadcasts` of which one may be 1 instead."""

    what: str
    first: Dim
    second: Dim
    broadcasts: bool = False


# A text is a requirement that is seen to fail. A rule may give up as a shape rule does.
Found: TypeAlias = Iterator[Same | str]
Requirement: TypeAlias = Callable[[ShapeContext], Found]


def by_op(table: Mapping[str, T]) -> dict[str, T]:
    """Each key lists ops, separated by white space."""
    return {op: entry for ops, entry in table.items() for op in ops.split()}


def alike(first: Dims, second: Dims, skipped: int | None = None) -> Found:
    yield Same("ranks", len(first), len(second))
    for axis, pair in enumerate(zip(first, second, strict=False)):
        if axis != skipped and len(first) == len(second):
            yield Same(f"sizes on axis {axis}", *pair)


def in_rank(axes: tuple[int, ...], rank: int) -> Found:
    yield from (
        f"has no axis {a} in a tensor of rank {rank}" for a in axes if not -rank <= a < rank
    )


def known(ctx: ShapeContext, count: int | None = None) -> list[Dims]:
    return [fact.shape for fact in ctx.inputs[:count] if fact.shape is not None]


def broadcasting(first: Dims, second: Dims) -> Found:
    for pair in zip(reversed(first), reversed(second), strict=False) if first != second else ():
        if 1 not in pair:
            yield Same("sizes that broadcast", *pair, broadcasts=True)


def at_least(what: str, numbers: Dims, least: int = 0) -> Found:
    for number in numbers:
        if isinstance(number, int) and number < least:
            yield f"gets {number} for {what}, which must be at least {least}"


def divides(what: str, size: Dim, parts: Dim) -> Found:
    if isinstance(size, int) and isinstance(parts, int) and size % parts:
        yield f"cannot cut {what} of {size} into {parts} parts"


def least_rank(rank: int, slot: int = 0) -> Requirement:
    def requirement(ctx: ShapeContext) -> Found:
        if len(ctx.shape(slot)) < rank:
            yield f"needs a rank of {rank} or more, and gets {len(ctx.shape(slot))}"

    return requirement

"""Recognising, in the written file, how a batch is dealt to replicas and put together again.

Each pattern is a small program on the request's sizes. That it does what its name says, for every
batch, is checked by brute force in the tests. A batch that cannot be split counts as one example,
which every replica gets whole.
"""

from collections.abc import Sequence
from typing import NamedTuple

from graphpass.proof.patterns import (
    Op,
    Pattern,
    all_equal,
    dimension,
    integer,
    integers,
    match,
    op,
    operands,
    reshaped,
    take,
    up_to,
)
from graphpass.proof.terms import Terms


class Source(NamedTuple):
    """A tensor that the request is checked to have `factor` entries of for each example.

    `sizes` are the other dimensions that are checked, by axis.
    """

    term: int
    axis: int
    factor: int
    sizes: tuple[tuple[int, int], ...]


class Layout(NamedTuple):
    """Along `axis` a tensor reads as [outer, examples, inner]. `total` counts the examples."""

    total: int
    replicas: int
    axis: int
    outer: int


class Share(NamedTuple):
    """One replica's part of `whole`; or, for a mask, the tensor whose padding it hides."""

    whole: int
    replica: int
    layout: Layout


def sources_of(terms: Terms, total: int) -> list[Source] | None:
    """The tensors whose shapes decide the number of examples."""
    found = match(terms, total, op("SelectV2", "splits", "batch", 1))
    return checked_sources(terms, found["splits"], found["batch"]) if found else None


def checked_sources(terms: Terms, fits: int, batch: int) -> list[Source] | None:
    """The tensors that have `batch` examples, which is above 0, where `fits` holds."""
    if not (counted := match(terms, batch, op("FloorDiv", dimension("first", "axis"), "factor"))):
        return None
    checks, rest = [], fits
    while both := match(terms, rest, op("LogicalAnd", "rest", "last")):
        checks.append(both["last"])
        rest = both["rest"]
    if not match(terms, rest, op("Greater", "batch", 0), batch=batch):
        return None
    sources = [_source(terms, check, batch) for check in reversed(checks)]
    checked = [source for source in sources if source]
    leading = counted["first"], integer(terms, counted["axis"]), integer(terms, counted["factor"])
    return checked if all(sources) and any(source[:3] == leading for source in checked) else None


def _source(terms: Terms, check: int, batch: int) -> Source | None:
    found = match(terms, check, all_equal(dimension("x", "axes"), "wanted"))
    if (
        not found
        or terms[found["wanted"]].op != "Pack"
        or terms.nodes[found["wanted"]].attr("axis")
    ):
        return None
    axes, (rows, *sizes) = integers(terms, found["axes"]), operands(terms, found["wanted"])
    scaled = match(terms, rows, op("Mul", "batch", "factor"), batch=batch)
    factor, known = scaled and integer(terms, scaled["factor"]), [integer(terms, s) for s in sizes]
    if not axes or not factor or factor < 1 or len(axes) != len(known) + 1 or min(axes) < 0:
        return None
    pairs = tuple(
        (axis, size) for axis, size in zip(axes[1:], known, strict=True) if size is not None
    )
    return Source(found["x"], axes[0], factor, pairs) if len(pairs) == len(known) else None


def share_of(terms: Terms, term: int) -> Share | None:
    """The tensor that `term` is a replica's part of."""
    found = match(terms, term, take("x", reshaped("own", -1), "axis"))
    if not found:
        return None
    every, replica = terms.split(found["own"])
    if terms[every].op != "Unpack":
        return None
    replicas = terms.nodes[every].attr("num")
    size, each = dimension("x", "axis"), _each(replicas)
    slots = op("Minimum", up_to(op("Mul", each, replicas)), op("Sub", "total", 1))
    inner = op("FloorDiv", size, op("Mul", "outer", "total"))
    positions = take(
        reshaped(up_to(size), "outer", "total", inner), reshaped(slots, replicas, each), 1
    )
    found = match(terms, every, op("Unpack", positions, axis=1, num=...), **found)
    layout = found and _layout(terms, found, replicas)
    return Share(found["x"], replica, layout) if found and layout else None


def parts_of(terms: Terms, term: int) -> tuple[Sequence[int], Layout] | None:
    """The replicas' tensors that `term` puts in order and cuts the padding from."""
    found = match(terms, term, take("joined", reshaped("real", -1), "axis"))
    if not found or terms[found["joined"]].op != "ConcatV2":
        return None
    *parts, along = operands(terms, found["joined"])
    size, each = dimension("joined", "axis"), _each(len(parts))
    padded = op("Mul", each, len(parts))
    inner = op("FloorDiv", size, op("Mul", "outer", padded))
    by_replica = reshaped(up_to(size), len(parts), "outer", each, inner)
    in_order = reshaped(op("Transpose", by_replica, [1, 0, 2, 3]), "outer", padded, inner)
    found = match(terms, found["real"], take(in_order, up_to("total"), 1), **found)
    layout = found and along == found["axis"] and _layout(terms, found, len(parts))
    return (parts, layout) if layout else None


def masked(terms: Terms, term: int) -> tuple[Share, int, int] | None:
    """For a replica's tensor with its padding hidden: that tensor, its rank, and what hides it."""
    found = match(terms, term, op("SelectV2", op("Reshape", "real", "shape"), "x", "neutral"))
    if not found or terms[found["shape"]].op != "Pack":
        return None
    size, ones = dimension("x", "axis"), [1] * (len(operands(terms, found["shape"])) - 1)
    inner = op("Maximum", op("FloorDiv", size, op("Mul", "each", "rows")), 1)
    example = op("FloorMod", op("FloorDiv", up_to(size), inner), "each")
    real = op("Less", example, op("Sub", "total", op("Mul", "each", "replica")))
    found = match(terms, found["real"], real, **found)
    found = found and match(terms, found["shape"], op("Pack", size, *ones), **found)
    found = found and match(terms, found["each"], op("FloorDiv", "rounded", "replicas"), **found)
    if not found:
        return None
    replica, replicas, axis, outer = (
        integer(terms, found[name]) for name in ("replica", "replicas", "axis", "rows")
    )
    if replica is None or axis is None or not replicas or not outer or axis < 0:
        return None
    if not match(terms, found["each"], _each(replicas), total=found["total"]):
        return None
    share = Share(found["x"], replica, Layout(found["total"], replicas, axis, outer))
    return share, axis + 1 + len(ones), found["neutral"]


def mean_axes(terms: Terms, count: int, share: Share) -> Sequence[int] | None:
    """The axes of the whole tensor whose elements `count` counts."""
    local = op("Prod", take(op("Shape", "x"), "axes"), 0)
    factors = op("FloorDiv", local, _each(share.layout.replicas)), "total"
    pattern = op("Mul", *(op("Cast", factor) for factor in factors))
    found = match(terms, count, pattern, x=share.whole, total=share.layout.total)
    return integers(terms, found["axes"]) if found else None


def whole_count(terms: Terms, term: int) -> tuple[int, int, int] | None:
    """For a Cast of a replica's count that is scaled to the whole batch: that count, the number of
    examples, and the number of replicas."""
    scaled = op("Mul", op("FloorDiv", "count", op("FloorDiv", "rounded", "replicas")), "total")
    found = match(terms, term, op("Cast", scaled))
    replicas = found and integer(terms, found["replicas"])
    if not found or not replicas:
        return None
    rounded = op("AddV2", "total", replicas - 1)
    fits = match(terms, found["rounded"], rounded, total=found["total"])
    return (found["count"], found["total"], replicas) if fits else None


def _each(replicas: int) -> Op:
    return op("FloorDiv", op("AddV2", "total", replicas - 1), replicas)


def _layout(terms: Terms, found: dict[str, int], replicas: int) -> Layout | None:
    """An `outer` above 1 holds only where the batch can be split."""
    total, outer = found["total"], integer(terms, found["outer"])
    if outer != 1:
        splits: Pattern = op("SelectV2", "splits", "number", 1)
        chosen = match(terms, total, splits)
        chosen = chosen and match(terms, found["outer"], splits, splits=chosen["splits"])
        outer = integer(terms, chosen["number"]) if chosen else None
    axis = integer(terms, found["axis"])
    return (
        Layout(total, replicas, axis, outer) if outer and axis is not None and axis >= 0 else None
    )

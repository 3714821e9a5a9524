"""What is known of a tensor that has added positions, and what a rule sees of one node."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from graphpass.analysis.padding.mends import Align, Length, Mend, Neutral, NotPaddable, Place, Rows
from graphpass.analysis.shapes import Dim, Dims, Fact, Symbolic, symbol
from graphpass.ir import Graph, MetaGraph, Node, Ref
from graphpass.ops import Trait, describe, has
from graphpass.ops.shape_rule import ShapeContext, like, replaced
from graphpass.schema import dtypes

BATCH = symbol("<batch>")
# In the place of an axis: the elements of a tensor list.
LIST = -1
NUMBERS = dtypes.FLOATS | dtypes.INTEGERS | {dtypes.BOOL}
_LENGTH = "<length "
_MERGED = "it takes the positions merged with another axis"
# The kernel of ReverseSequence has no others.
_ALIGNED_RANKS = range(2, 6)


class LengthsMeet(Exception):
    """An op takes the lengths of two inputs to be one."""


class Axis(NamedTuple):
    """An axis that reads as [outer, length, inner].

    With a `first`, each element of the tensor is its position plus that.
    """

    length: Length
    inner: Dim = 1
    first: int | None = None


Axes: TypeAlias = Mapping[int, Axis]


def size_of(length: Length) -> Symbolic:
    return symbol(f"{_LENGTH}{' '.join(map(str, length))}>")


def is_length(name: str) -> bool:
    return name.startswith(_LENGTH)


def lengths_in(dim: Dim) -> list[Length]:
    """The lengths that are factors of a size."""
    names = filter(is_length, dim.symbols if isinstance(dim, Symbolic) else ())
    return [Length(*map(int, name[len(_LENGTH) : -1].split())) for name in names]


def plain_length(dim: Dim) -> Length | None:
    """The length that a size is, with no other factor."""
    return next((length for length in lengths_in(dim) if dim == size_of(length)), None)


def computed(axes: Axes) -> dict[int, Axis]:
    """These axes of a result of whose values nothing is known."""
    return {at: axis._replace(first=None) for at, axis in axes.items()}


def rows_in(shape: Dims) -> Rows | None:
    for at, dim in enumerate(shape):
        if isinstance(dim, Symbolic) and dim.symbols == BATCH.symbols:
            return Rows(at, dim.factor)
    return None


def one_axis(axes: Sequence[Axis]) -> Axis:
    """The axis on which several operands meet."""
    length, inner, _ = axes[0]
    for other in axes:
        if other.length.base != length.base:
            raise LengthsMeet(length.base, other.length.base)
        if other[:2] != (length, inner):
            raise NotPaddable("its operands have their positions in different places")
    return Axis(length, inner)


@dataclass
class Known:
    """What a sweep has found so far."""

    meta: MetaGraph
    graph: Graph
    buckets: Sequence[int]
    facts: dict[Ref, Fact] = field(default_factory=dict)
    axes: dict[Ref, Axes] = field(default_factory=dict)
    mended: set[str] = field(default_factory=set)


@dataclass
class Step:
    """One node. A rule may correct `outputs`, and says here what it needs.

    `at_least` and `at_most` bound lengths. `spoilt` are the ports that nothing may read.
    """

    known: Known
    node: Node
    inputs: Sequence[Fact]
    outputs: list[Fact]
    mends: list[Mend] = field(default_factory=list)
    at_least: list[tuple[Length, int]] = field(default_factory=list)
    at_most: list[tuple[Length, int]] = field(default_factory=list)
    spoilt: list[int] = field(default_factory=list)

    @property
    def padded(self) -> list[int]:
        """The slots with added positions."""
        return [slot for slot in range(len(self.inputs)) if self.axes(slot)]

    def axes(self, slot: int = 0) -> Axes:
        return self.known.axes.get(self.node.inputs[slot], {})

    def dtype(self, slot: int = 0) -> int:
        return dtypes.base(self.node.input_dtypes()[slot])

    def shape(self, slot: int = 0) -> Dims:
        return _ranked(self.inputs[slot])

    def result(self) -> Dims:
        return _ranked(self.outputs[0])

    def ints(self, slot: int) -> list[int]:
        values = self.inputs[slot].value
        if values is None or not all(isinstance(value, int) for value in values):
            raise NotPaddable(f"its operand {slot} is not a constant")
        return [value for value in values if isinstance(value, int)]

    def inferred(self, inputs: Sequence[Fact]) -> list[Fact]:
        """The outputs for other operands."""
        rule, meta = describe(self.node.op).shape or like(0), self.known.meta
        found = rule(ShapeContext(self.node, inputs, "", meta.graph_source.versions.producer))
        facts = [found] if isinstance(found, Fact) else list(found)
        return facts + [Fact()] * (len(self.outputs) - len(facts))

    def takes(self, *padded: int) -> None:
        if not set(padded).issuperset(self.padded):
            raise NotPaddable("it takes all positions of an operand at once")

    def place(self, at: int, slot: int = 0) -> Place:
        """An axis that holds the positions and nothing else."""
        shape = self.shape(slot)
        if (length := plain_length(shape[at])) is None:
            raise NotPaddable(_MERGED)
        return Place(length, at, len(shape), rows_in(shape))

    def resized(self, at: int, length: Length, first: int | None = None) -> Axis:
        """Give an axis of the result this length."""
        self.outputs[0] = Fact(replaced(self.result(), at, size_of(length)))
        self.at_least.append((length, 1))
        return Axis(length, 1, first)

    def neutral(self, slot: int, at: int, value: float) -> None:
        """Ask for `value` at the added positions; an infinity stands for the dtype's extreme.

        Where a Reshape has merged the axis with another, that gets the value.
        """
        node, length, known = self.node, self.axes(slot)[at].length, self.known
        value, ref, along = _typed(value, self.dtype(slot)), node.inputs[slot], [at]
        while not all(plain_length(_ranked(known.facts[ref])[at]) for at in along):
            node, slot = known.graph.nodes[ref.node], 0
            if not has(node.op, Trait.COPY | Trait.RESHAPES) or len(node.outputs()) > 1:
                raise NotPaddable(_MERGED)
            ref = node.inputs[0]
            along = [at for at, axis in known.axes[ref].items() if axis.length == length]
            if len(along) > 1:
                raise NotPaddable(_MERGED)
        shape = _ranked(known.facts[ref])
        place = Place(length, along[0], len(shape), rows_in(shape))
        self.mends.append(Neutral(node.name, slot, place, value))

    def harmless(self, slot: int, value: float) -> None:
        """Ask for `value` at every added position of an operand."""
        for at in self.axes(slot):
            self.neutral(slot, at, value)

    def from_the_end(self, at: int) -> None:
        place = self.place(at)
        if place.rank not in _ALIGNED_RANKS or self.dtype() not in NUMBERS:
            place = place._replace(rows=None)
        self.mends.append(Align(self.node.name, 0, place))


def _ranked(fact: Fact) -> Dims:
    if fact.shape is None:
        raise NotPaddable("the rank of a tensor is unknown")
    return fact.shape


def _typed(value: float, dtype: int) -> float:
    if dtype not in NUMBERS:
        raise NotPaddable(f"there is no rule for it on {dtypes.name(dtype)}")
    if dtype in dtypes.FLOATS:
        return float(value)
    if dtype == dtypes.BOOL:
        return value > 0
    if not math.isinf(value):
        return int(value)
    is_signed = not dtypes.name(dtype).startswith("u")
    above: int = 2 ** (8 * dtypes.size(dtype) - is_signed)
    return above - 1 if value > 0 else -above * is_signed

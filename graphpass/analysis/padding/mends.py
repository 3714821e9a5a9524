"""What the analysis finds: the inputs to pad, the nodes to mend and the results to cut back."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from graphpass.ir import Node, Ref
from graphpass.ir.attrs import Shape


class NotPaddable(Exception):
    """No mend is known that keeps what `node` computes."""

    node: Node | None = None


class PadOptions(NamedTuple):
    """The user's word. `values` and `batch_axes` are by an input's key or tensor name."""

    buckets: tuple[int, ...]
    values: Mapping[str, Any]
    batch_axes: Mapping[str, int | None]


class Length(NamedTuple):
    """The size `(n + offset) // stride`, where n is the inputs' length with the number `base`."""

    base: int
    offset: int = 0
    stride: int = 1

    def moved(self, offset: int, stride: int = 1) -> "Length":
        """`(self + offset) // stride`."""
        return Length(self.base, self.offset + offset * self.stride, self.stride * stride)

    def reaches(self, size: int) -> int:
        """The least n for which this length is `size`."""
        return size * self.stride - self.offset


class Rows(NamedTuple):
    """The axis on which a tensor has `each` entries for each row of the batch."""

    axis: int
    each: int


class Place(NamedTuple):
    """A padded axis. With `rows` each row has its own true length, as a shared batch needs."""

    length: Length
    axis: int
    rank: int
    rows: Rows | None


class Neutral(NamedTuple):
    """The operand must hold `value` at the added positions."""

    node: str
    slot: int
    place: Place
    value: float


class Align(NamedTuple):
    """The operand's real positions must come last, as the op counts from the end."""

    node: str
    slot: int
    place: Place


class TrueCount(NamedTuple):
    """The operand is used as a number, and its elements with a 1 in `where` are multiples of the
    length. They must be that multiple of the true one."""

    node: str
    slot: int
    length: Length
    where: tuple[int, ...]


class Rescale(NamedTuple):
    """A Mean has divided by the padded size. `place` has its operand's axis, and the rank and the
    rows of its result."""

    node: str
    place: Place


class Freeze(NamedTuple):
    """A loop takes a step for each position, and its state must stay as it is at the added ones.

    `counter` and `bound` are slots. `states` has the rank of each state, and its batch axis if
    every state has one. `items` are the nodes of the body that put a state into a list.
    """

    node: str
    length: Length
    counter: int
    bound: int
    states: Mapping[int, tuple[int, int | None]]
    items: Mapping[str, int]


Mend: TypeAlias = Neutral | Align | TrueCount | Rescale | Freeze


class PaddedInput(NamedTuple):
    """`lengths` numbers the length of each open axis; axes of one number must be equally long."""

    ref: Ref
    dtype: int
    shape: tuple[int | None, ...]
    batch_axis: int | None
    lengths: Mapping[int, int]
    value: Any


class Padding(NamedTuple):
    """It holds for a request with rows, whose inputs agree in their batch size and their lengths,
    and whose lengths lie between their `shortest` and the last of the `buckets`. Any other request
    must get no added position, and each mend then changes nothing.

    `mends` are in the order of the graph, and `lengths` are all that they and the `cuts` name.
    `cuts` has, for a fetched tensor, its shape and the length of each axis to cut back.
    """

    pad_options: PadOptions
    buckets: tuple[int, ...]
    shortest: Mapping[int, int]
    inputs: Sequence[PaddedInput]
    lengths: Sequence[Length]
    mends: Sequence[Mend]
    cuts: Mapping[Ref, tuple[Shape, Mapping[int, Length]]]

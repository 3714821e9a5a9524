"""The host nodes that deal a batch out to replicas and put their results back in order.

Each replica gets ceil(batch / replicas) examples; the last real example fills what is left over,
so padding is always valid input. When a request's tensors do not share one batch size, or the
batch is empty, the whole request counts as a single example. Every replica then computes just
what the original would, and only the first one's result is used.
"""

from collections.abc import Sequence
from functools import cached_property

from graphpass.analysis.batch import Rows, Source
from graphpass.conversion.indexing import (
    all_equal,
    arithmetic,
    dimension,
    reshaped,
    take,
    up_to,
    vector,
)
from graphpass.ir import Ref
from graphpass.ir.edit import Builder
from graphpass.schema.dtypes import INT32, base


def count_examples(builder: Builder, sources: Sequence[tuple[Source, int]]) -> tuple[Ref, Ref]:
    """The number of examples, and whether there are any and each source, given with its dtype,
    has the shape that the analysis took it to have."""
    shapes = [builder.add("Shape", source.ref, T=base(dtype)) for source, dtype in sources]
    first = sources[0][0]
    rows = take(builder, shapes[0], INT32, first.axis)
    batch = arithmetic(builder, "FloorDiv", rows, first.factor)
    fits = arithmetic(builder, "Greater", batch, 0)
    for (source, _), shape in zip(sources, shapes, strict=True):
        known = {axis: size for axis, size in enumerate(source.sizes) if size is not None}
        wanted = vector(builder, arithmetic(builder, "Mul", batch, source.factor), *known.values())
        found = take(builder, shape, INT32, builder.constant([source.axis, *known]))
        fits = builder.add("LogicalAnd", fits, all_equal(builder, found, wanted))
    return batch, fits


class BatchShares:
    """How one request is shared among the replicas of one cluster.

    `total` is the number of examples, and `each` the number that a replica gets.
    """

    def __init__(
        self, builder: Builder, replicas: int, sources: Sequence[tuple[Source, int]]
    ) -> None:
        """`sources` come with their dtypes."""
        self._builder, self._replicas = builder, replicas
        batch, self._splits = count_examples(builder, sources)
        self.total = self._if_split(batch)
        self.each = self._int("FloorDiv", self._int("AddV2", self.total, replicas - 1), replicas)

    def real(self, replica: int) -> Ref:
        """How many of a replica's examples are not padding; it may be above `each`, or negative."""
        return self._int("Sub", self.total, self._int("Mul", self.each, replica))

    def deal(self, tensor: Ref, dtype: int, rows: Rows) -> list[Ref]:
        """Each replica's share of a tensor."""
        builder = self._builder
        size, outer = dimension(builder, tensor, dtype, rows.axis), self._outer(rows)
        inner = self._int("FloorDiv", size, self._int("Mul", outer, self.total))
        positions = reshaped(builder, up_to(builder, size), INT32, outer, self.total, inner)
        shares = take(builder, positions, INT32, self._examples, 1)
        shares = builder.add("Unpack", shares, num=self._replicas, axis=1, T=INT32)
        return [
            take(
                builder, tensor, dtype, reshaped(builder, Ref(shares.node, i), INT32, -1), rows.axis
            )
            for i in range(self._replicas)
        ]

    def collect(self, joined: Ref, dtype: int, rows: Rows) -> Ref:
        """The original's tensor, from the replicas' shares end to end along the batch axis."""
        builder, outer = self._builder, self._outer(rows)
        size = dimension(builder, joined, dtype, rows.axis)
        padded = self._int("Mul", self.each, self._replicas)
        inner = self._int("FloorDiv", size, self._int("Mul", outer, padded))
        positions = reshaped(
            builder, up_to(builder, size), INT32, self._replicas, outer, self.each, inner
        )
        positions = builder.add("Transpose", positions, builder.constant([1, 0, 2, 3]), T=INT32)
        positions = reshaped(builder, positions, INT32, outer, padded, inner)
        real = take(builder, positions, INT32, up_to(builder, self.total), 1)
        return take(builder, joined, dtype, reshaped(builder, real, INT32, -1), rows.axis)

    @cached_property
    def _examples(self) -> Ref:
        """The example in each slot of each replica, as [replicas, each]."""
        slots = up_to(self._builder, self._int("Mul", self.each, self._replicas))
        examples = self._int("Minimum", slots, self._int("Sub", self.total, 1))
        return reshaped(self._builder, examples, INT32, self._replicas, self.each)

    def _outer(self, rows: Rows) -> Ref | int:
        return 1 if rows.outer == 1 else self._if_split(self._builder.constant(rows.outer))

    def _if_split(self, value: Ref) -> Ref:
        return self._builder.add(
            "SelectV2", self._splits, value, self._builder.constant(1), T=INT32
        )

    def _int(self, op: str, *operands: Ref | int) -> Ref:
        return arithmetic(self._builder, op, *operands)

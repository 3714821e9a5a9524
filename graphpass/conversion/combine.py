"""Reduce the replicas' tensors to one with plain ops."""

from collections.abc import Sequence
from functools import reduce

from graphpass.ir import Ref
from graphpass.ir.edit import Builder
from graphpass.schema import dtypes

_BINARY = {"Add": "AddV2", "Mul": "Mul", "Max": "Maximum", "Min": "Minimum"}
_LOGICAL = {"Add": "LogicalOr", "Mul": "LogicalAnd", "Max": "LogicalOr", "Min": "LogicalAnd"}


def combine(builder: Builder, how: str, values: Sequence[Ref], dtype: int) -> Ref:
    """`values` joined elementwise, where `how` is Add, Mul, Max or Min."""
    if dtype == dtypes.BOOL:
        return reduce(lambda a, b: builder.add(_LOGICAL[how], a, b), values)
    return reduce(lambda a, b: builder.add(_BINARY[how], a, b, T=dtype), values)

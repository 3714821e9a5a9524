"""Short forms for the nodes that compute sizes and positions while a request runs."""

from graphpass.ir import Ref
from graphpass.ir.edit import Builder
from graphpass.schema.dtypes import INT32


def arithmetic(builder: Builder, op: str, *operands: Ref | int) -> Ref:
    """An op on int32 tensors or numbers."""
    refs = (o if isinstance(o, Ref) else builder.constant(o) for o in operands)
    return builder.add(op, *refs, T=INT32)


def all_equal(builder: Builder, one: Ref, other: Ref | int) -> Ref:
    return builder.add("All", arithmetic(builder, "Equal", one, other), builder.constant(0))


def vector(builder: Builder, *items: Ref | int) -> Ref:
    refs = (item if isinstance(item, Ref) else builder.constant(item) for item in items)
    return builder.add("Pack", *refs, N=len(items), T=INT32)


def take(builder: Builder, tensor: Ref, dtype: int, indices: Ref | int, axis: int = 0) -> Ref:
    picks = indices if isinstance(indices, Ref) else builder.constant(indices)
    along = builder.constant(axis)
    return builder.add("GatherV2", tensor, picks, along, Tparams=dtype, Tindices=INT32, Taxis=INT32)


def dimension(builder: Builder, tensor: Ref, dtype: int, axis: int) -> Ref:
    return take(builder, builder.add("Shape", tensor, T=dtype), INT32, axis)


def up_to(builder: Builder, limit: Ref) -> Ref:
    return builder.add("Range", builder.constant(0), limit, builder.constant(1))


def reshaped(builder: Builder, tensor: Ref, dtype: int, *shape: Ref | int) -> Ref:
    return builder.add("Reshape", tensor, vector(builder, *shape), T=dtype)

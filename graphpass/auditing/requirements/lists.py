"""What the ops on a TensorList require of its length, and of the shape of its items."""

from graphpass.auditing.requirements.basics import Found, Requirement, Same, alike, at_least, by_op
from graphpass.ops.shape_rule import ShapeContext


def _item_shape(ctx: ShapeContext) -> Found:
    """It is given as sizes, of which -1 is an open one, or as the number -1 for any shape."""
    slot = ctx.node.types.input_names.index("element_shape")
    yield from at_least("a size", ctx.elements(slot), -1)
    if ctx.shape(slot) == () and ctx.scalar(slot) >= 0:
        yield f"gets the number {ctx.scalar(slot)} for a shape"
    elif ctx.shape(slot) and ctx.op != "TensorListReserve":
        held = ctx.shape(0)[1:] if ctx.op == "TensorListFromTensor" else ctx.held(0).shape
        wanted = tuple(None if size == -1 else size for size in ctx.elements(slot))
        yield from () if held is None else alike(held, wanted)


def _stack(ctx: ShapeContext) -> Found:
    count = ctx.number("num_elements")
    yield from at_least("the length", (count,), -1)
    if count >= 0:
        yield Same("lengths", ctx.inputs[0].length, count)
    yield from _item_shape(ctx)


REQUIREMENTS: dict[str, Requirement] = by_op(
    {
        "TensorListFromTensor TensorListGetItem TensorListReserve": _item_shape,
        "TensorListStack": _stack,
    }
)

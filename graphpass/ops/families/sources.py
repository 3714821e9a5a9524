"""Constants, placeholders, and ops that make a tensor of a requested shape."""

from graphpass.ir import Node
from graphpass.ops.batch_rule import fill_batch
from graphpass.ops.cost_rule import free
from graphpass.ops.entry import Op, Trait
from graphpass.ops.families.layout import repeated
from graphpass.ops.shape_rule import ShapeContext, sized_by
from graphpass.ops.symbolic.constants import constant_fact
from graphpass.ops.symbolic.dims import divide_up, subtract
from graphpass.ops.symbolic.facts import MAX_ELEMENTS, SCALAR, Fact, shaped, vector

# Up to this GraphDef version a placeholder's scalar shape meant an unknown one (array_ops.cc).
LAST_AMBIGUOUS_PRODUCER = 21


def declared(ctx: ShapeContext) -> Fact:
    return Fact(ctx.declared("shape"))


def placeholder_shape(ctx: ShapeContext) -> Fact:
    fact = declared(ctx)
    return Fact() if fact == SCALAR and ctx.producer <= LAST_AMBIGUOUS_PRODUCER else fact


def number_range_shape(ctx: ShapeContext) -> Fact:
    start, limit, delta = ((fact.value or (None,))[0] for fact in ctx.inputs)
    if not isinstance(delta, int):
        return shaped(None)
    if isinstance(start, int) and isinstance(limit, int):
        numbers = range(start, limit, delta)
        return vector(tuple(numbers)) if len(numbers) <= MAX_ELEMENTS else shaped(len(numbers))
    return shaped(divide_up(subtract(limit, start), delta) if delta > 0 else None)


def _value_fact(node: Node) -> Fact:
    return constant_fact(node.attr("value"))


ENTRIES = (
    Op("Const HostConst", shape=lambda ctx: ctx.node.derived(_value_fact), cost=free),
    Op("Placeholder", Trait.INPUT, placeholder_shape),
    Op("PlaceholderV2 PlaceholderWithDefault", Trait.INPUT, declared),
    Op("Fill", shape=lambda ctx: repeated(ctx.sizes(0), ctx.inputs[1]), batch=fill_batch),
    Op("Empty", shape=sized_by(0)),
    Op("Range", shape=number_range_shape),
    Op("LinSpace", shape=lambda ctx: shaped(ctx.size(2))),
)

"""XlaCallModule, whose rules come from its StableHLO."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from graphpass.ir import Node
from graphpass.ops.batch_rule import BatchContext, Outcome, Unsplittable
from graphpass.ops.cost_rule import unknown_cost
from graphpass.ops.entry import Op
from graphpass.ops.shape_rule import ShapeContext
from graphpass.ops.stablehlo.call import effect_of
from graphpass.ops.stablehlo.module import CALL_MODULE, module_of
from graphpass.ops.symbolic.facts import Fact

if TYPE_CHECKING:
    from graphpass.ops.stablehlo.follow import Followed


def _followed(node: Node, inputs: Sequence[Fact]) -> "Followed":
    # Few models hold a module, so its rules are loaded only for those.
    from graphpass.ops.stablehlo.follow import follow

    found = follow(module_of(node), tuple(fact.shape for fact in inputs))
    if len(found.shapes) != len(node.output_dtypes()):
        raise ValueError("the module has other results than the node")
    return found


def module_shape(ctx: ShapeContext) -> list[Fact]:
    return [Fact(shape) for shape in _followed(ctx.node, ctx.inputs).shapes]


def module_batch(ctx: BatchContext) -> Outcome:
    ctx.takes(range(len(ctx.inputs)))
    if effect := effect_of(ctx.node):
        raise Unsplittable(f"its module {effect}")
    if any(rows and rows.outer != 1 for rows in ctx.rows):
        raise Unsplittable("it takes several batches end to end")
    if refusal := _followed(ctx.node, ctx.inputs).refusal:
        raise type(refusal)(*refusal.args)
    return 1


def module_cost(node: Node, inputs: Sequence[Fact], result: Fact) -> int:
    try:
        return _followed(node, inputs).work
    except (LookupError, ValueError):
        return unknown_cost(node, inputs, result)


ENTRIES = (Op(CALL_MODULE, shape=module_shape, batch=module_batch, cost=module_cost),)

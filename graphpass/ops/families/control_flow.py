"""TF1 control flow. Merge, calls and functional loops are followed by the analyses themselves."""

from graphpass.ops.cost_rule import free
from graphpass.ops.entry import Op, Trait
from graphpass.ops.shape_rule import identity

ENTRIES = (
    Op(
        "Enter Exit NextIteration RefEnter RefExit RefNextIteration",
        Trait.GATE | Trait.TF1_FLOW,
        identity,
        cost=free,
    ),
    Op("RefSwitch Switch", Trait.GATE | Trait.TF1_FLOW, lambda ctx: [ctx.inputs[0]] * 2, cost=free),
    Op("Merge RefMerge _SwitchN", Trait.GATE | Trait.TF1_FLOW, cost=free),
    Op("LoopCond", Trait.TF1_FLOW, identity, cost=free),
    Op("ControlTrigger Stack*", Trait.TF1_FLOW),
)

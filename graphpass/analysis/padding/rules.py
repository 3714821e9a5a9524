"""Which padding rule an op has."""

from collections.abc import Callable, Sequence

from graphpass.analysis.padding import apart, combining, loops, resizing
from graphpass.analysis.padding.mends import NotPaddable
from graphpass.analysis.padding.step import LIST, Axes, Step
from graphpass.ir import Node
from graphpass.ops import Trait, has
from graphpass.schema.families import WHILE_OPS

_RULES: dict[str, Callable[[Step], Axes]] = {
    name: rule
    for names, rule in (
        ("Select", apart.elementwise),
        ("Reshape", apart.reshape),
        ("BroadcastTo Fill Tile", apart.repeat),
        ("MatrixBandPart", apart.band),
        ("CheckNumerics CheckNumericsV2", apart.numeric_check),
        ("AsString StaticRegexReplace StringLength StringLower StringStrip", apart.on_each),
        (" ".join(combining.REDUCTIONS), combining.reduction),
        (" ".join(combining.CUMULATIVE), combining.cumulative),
        ("LogSoftmax Softmax", combining.softmax),
        ("BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum MatMul", combining.contraction),
        (" ".join(apart.POOLING), combining.window),
        ("Conv Conv2D Conv3D DepthwiseConv2dNative", combining.window),
        ("Range", resizing.counted),
        ("Slice StridedSlice", resizing.sliced),
        ("GatherV2", resizing.gathered),
        ("ReverseV2", resizing.reversed_axes),
        ("Pad PadV2", resizing.padded),
        ("ConcatV2", resizing.joined),
        ("TensorListFromTensor", loops.to_list),
        ("TensorListReserve", loops.new_list),
        ("TensorListStack", loops.from_list),
    )
    for name in names.split()
}
_SIZES = {
    "Fill": 0,
    **dict.fromkeys(("BroadcastTo", "Range", "Reshape", "TensorListReserve", "Tile"), 1),
    **dict.fromkeys(("Slice", "StridedSlice"), 2),
}


def is_size(node: Node, slot: int) -> bool:
    """Whether this operand sizes the result, and so takes the padded length, not the true one."""
    return _SIZES.get(node.op) == slot or node.op in WHILE_OPS


def apply_rule(step: Step) -> Sequence[Axes]:
    """The padded axes of each output. Raises `NotPaddable`."""
    op = step.node.op
    if op in ("Identity", "IdentityN"):
        return [step.axes(slot) for slot in range(len(step.inputs))]
    if op in WHILE_OPS:
        return loops.loop(step)
    if op != "TensorListStack" and any(LIST in step.axes(slot) for slot in step.padded):
        raise NotPaddable(f"there is no rule for {op} on a list of positions")
    if op in _RULES:
        return [_RULES[op](step)]
    if has(op, Trait.ELEMENTWISE):
        return [apart.elementwise(step)]
    if has(op, Trait.LOOKS_UP | Trait.HASHES):
        return [apart.on_each(step)]
    return apart.position_by_position(step)

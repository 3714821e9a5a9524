"""The padding rules of the ops that treat positions apart. Some could fail at an added one."""

from graphpass.analysis.batch.judge import Judge
from graphpass.analysis.padding.mends import NotPaddable
from graphpass.analysis.padding.positions import stays_below
from graphpass.analysis.padding.step import (
    Axes,
    Axis,
    Step,
    computed,
    lengths_in,
    one_axis,
    size_of,
)
from graphpass.analysis.shapes import Fact, divide, multiply, product
from graphpass.ir import Node
from graphpass.ops import Trait, describe, has
from graphpass.ops.batch_rule import EXAMPLES, Rows, Unsplittable
from graphpass.ops.families.elementwise import same_shapes_batch
from graphpass.ops.shape_rule import replaced
from graphpass.schema import dtypes

POOLING = ("AvgPool", "AvgPool3D", "MaxPool", "MaxPool3D")
_MOVING = Trait.COPY | Trait.RESHAPES | Trait.MOVES
_NEVER_FAILING = _MOVING | Trait.ELEMENTWISE | Trait.CONTRACTION | Trait.KEEPS_RANK | Trait.CONVERTS
_ALSO_NEVER_FAILING = frozenset(
    {
        *POOLING,
        *("All", "Any", "ArgMax", "ArgMin", "Bitcast", "BroadcastTo", "Cumprod", "Cumsum", "Fill"),
        *("FFT", "IFFT", "IRFFT", "LRN", "LogSoftmax", "Max", "Mean", "Min", "OneHot", "Prod"),
        *("RFFT", "Select", "Softmax", "SoftmaxCrossEntropyWithLogits", "Sum"),
    }
)
_DIVISIONS = ("Div", "FloorDiv", "FloorMod", "Mod", "RealDiv", "TruncateDiv", "TruncateMod")
# The operand on whose values an op may fail, and a value that is safe. Sorting needs no NaN.
_RISKS = {"GatherNd": (1, 0), "SparseSoftmaxCrossEntropyWithLogits": (1, 0), "TopKV2": (0, 0)}
_RISKS_OF_INTEGERS = dict.fromkeys((*_DIVISIONS, "Pow"), (1, 1))
_RISKS_OF_INTEGERS |= dict.fromkeys(("Inv", "Reciprocal"), (0, 1))


def risk(node: Node) -> tuple[int, int] | None:
    """The slot whose data can make the node fail, and a value that cannot."""
    if has(node.op, Trait.GATHERS):
        return 1, 0
    if node.op in _RISKS_OF_INTEGERS and node.attr("T") in dtypes.INTEGERS:
        return _RISKS_OF_INTEGERS[node.op]
    return _RISKS.get(node.op)


def is_understood(node: Node) -> bool:
    """Whether no data but that of its `risk` can make the node fail."""
    return has(node.op, _NEVER_FAILING) or node.op in _ALSO_NEVER_FAILING or bool(risk(node))


def elementwise(step: Step) -> Axes:
    op, rank, slots = step.node.op, len(step.result()), range(len(step.inputs))
    if op == "Select" and len(step.shape()) not in (0, rank):
        raise NotPaddable("its condition picks whole rows")
    broadcasts = op != "Select" and describe(op).batch is not same_shapes_batch
    axes = {}
    for back in {len(step.shape(s)) - at for s in slots for at in step.axes(s)}:
        meeting = []
        for slot in (slot for slot in slots if len(step.shape(slot)) >= back):
            at = len(step.shape(slot)) - back
            if at in step.axes(slot):
                meeting.append((step.axes(slot)[at], step.shape(slot)[at]))
            elif step.shape(slot)[at] != 1 or not broadcasts:
                raise NotPaddable(f"its operand {slot} has a size of its own for the length")
        axis = one_axis([axis for axis, _ in meeting])
        if len({dim for _, dim in meeting}) > 1:
            raise NotPaddable("its operands have their positions in different places")
        axes[rank - back] = axis._replace(first=_first(step, meeting[0][0].first))
    _make_safe(step)
    return axes


def _first(step: Step, first: int | None) -> int | None:
    """Positions stay so in a wider dtype, or with a number added."""
    op, (slot, *others) = step.node.op, step.padded
    if op == "Cast":
        return first if step.node.attr("DstT") in (dtypes.INT32, dtypes.INT64) else None
    if first is None or others or op not in ("Add", "AddV2", *["Sub"][slot:]):
        return None
    amount, *more = step.inputs[1 - slot].value or (None,)
    if more or not isinstance(amount, int):
        return None
    return first - amount if op == "Sub" else first + amount


def _make_safe(step: Step) -> None:
    if (found := risk(step.node)) and not (has(step.node.op, Trait.GATHERS) and _fits_table(step)):
        step.harmless(*found)


def _fits_table(step: Step) -> bool:
    """Positions that index a table stay within it, if no bucket is longer than the table."""
    table = (step.inputs[0].element or step.inputs[0]).shape or (None,)
    along = step.inputs[2].value if step.node.op == "GatherV2" else (0,)
    if along != (0,) or step.node.attr("batch_dims") or not isinstance(size := table[0], int):
        return False
    for axis in step.axes(1).values():
        if axis.first is not None and axis.first >= 0:
            step.at_most.append((axis.length, size - axis.first))
            return True
    return stays_below(step, 1, size)


def position_by_position(step: Step) -> list[Axes]:
    """An op that would treat the rows of a batch apart along an axis does so with positions."""
    op, slots = step.node.op, step.padded
    if not slots or not is_understood(step.node):
        raise NotPaddable(f"there is no rule for padding through {op}")
    if len(slots) > 1 and any(len(step.axes(slot)) > 1 for slot in slots):
        raise NotPaddable(f"there is no rule for {op} on several lengths")
    is_moved = slots == [op == "Split"] and has(op, _MOVING)
    is_moved &= not has(op, Trait.JOINS) and "Pad" not in op
    found: list[dict[int, Axis]] = [{} for _ in step.outputs]
    for turn in zip(*(step.axes(slot).items() for slot in slots), strict=True):
        axis = turn[0][1] if is_moved else one_axis([axis for _, axis in turn])
        places = _places(step, {slot: at for slot, (at, _) in zip(slots, turn, strict=True)})
        for own, at in zip(found, places, strict=True):
            own |= {} if at is None else {at: axis}
    _make_safe(step)
    return [*found]


def _places(step: Step, axes: dict[int, int]) -> list[int | None]:
    """Where these axes of the operands are in each output."""
    facts, rows = list(step.inputs), list[Rows | None]([None] * len(step.inputs))
    for slot, at in axes.items():
        facts[slot] = Fact(replaced(step.shape(slot), at, EXAMPLES))
        rows[slot] = Rows(at, 1, len(step.shape(slot)))
    try:
        verdict = Judge(step.known.meta, None).node(step.node, facts, rows, step.inferred(facts))
    except Unsplittable as error:
        raise NotPaddable("it is not seen to treat the positions apart") from error
    places = [
        one.axis if one and one.outer == 1 and (fact.shape or ())[one.axis] == EXAMPLES else None
        for one, fact in zip(verdict.rows, verdict.facts, strict=False)
    ]
    # The further outputs of a batch norm may be its own statistics, and scratch.
    wanted = places[:1] if has(step.node.op, Trait.BATCH_NORM) else places
    if verdict.outcome is not None or None in wanted or len(places) < len(step.outputs):
        raise NotPaddable("it combines or repeats positions")
    return places


def on_each(step: Step) -> Axes:
    """A lookup, a hash or a function of a string."""
    slot = int(has(step.node.op, Trait.LOOKS_UP))
    step.takes(slot)
    if step.outputs[0].shape is None or len(step.result()) == len(step.shape(slot)):
        step.outputs[0] = Fact(step.shape(slot))
    return computed(step.axes(slot))


def numeric_check(step: Step) -> Axes:
    step.harmless(0, 0)
    return step.axes()


def reshape(step: Step) -> Axes:
    """The elements keep their order, so a length is found again by the distance of its steps."""
    step.takes(0)
    shape, axes = step.result(), dict[int, Axis]()
    for at, axis in step.axes().items():
        stride = multiply(axis.inner, product(step.shape()[at + 1 :]))
        for place, dim in enumerate(shape):
            inner = divide(stride, product(shape[place + 1 :]))
            whole = multiply(inner, size_of(axis.length))
            if place not in axes and divide(dim, whole) is not None:
                axes[place] = axis._replace(inner=inner)
                break
        else:
            raise NotPaddable("its shape is not seen to keep the positions apart")
    return axes


def repeat(step: Step) -> Axes:
    """Fill, BroadcastTo and Tile, which may repeat a single entry for each position."""
    source = int(step.node.op == "Fill")
    step.takes(source)
    shape, own = step.result(), step.shape(source)
    before = (1,) * (len(shape) - len(own)) + own
    axes = {at + len(shape) - len(own): axis for at, axis in step.axes(source).items()}
    sizes = step.inputs[1 - source].value or ()
    for at, (old, new) in enumerate(zip(before, shape, strict=True)):
        asked = sizes[at] if sizes else None
        if at in axes and (old != new or asked not in (old, *[1] * (step.node.op == "Tile"))):
            raise NotPaddable("it repeats positions")
        if at not in axes and lengths_in(asked):
            if old != 1:
                raise NotPaddable("it repeats positions")
            axes[at] = Axis(lengths_in(asked)[0])
    return axes


def band(step: Step) -> Axes:
    step.takes(0)
    for at in (at for at in step.axes() if at >= len(step.shape()) - 2):
        # The kernel refuses a band that is wider than the matrix.
        step.at_least.append((step.place(at).length, max(*step.ints(1), *step.ints(2))))
    return computed(step.axes())

"""Rules for ops that move elements: reshapes, slices, joins, gathers and tensor lists."""

import math
from collections.abc import Iterable

from graphpass.analysis.batch.step import (
    EXAMPLES,
    Outcome,
    Resized,
    Rule,
    Step,
    Unsplittable,
    each,
    has_examples,
    is_count,
    per_example,
)
from graphpass.analysis.shapes import Dim, Fact, divide, multiply, product

_CUTS = "it takes or moves only some rows of the batch"


def rearranging(step: Step) -> Outcome:
    """For ops that keep every axis whole; the propagated shape shows where the batch went."""
    step.takes([0])
    axis, shape = step.result()
    if shape[axis] != step.extent(0):
        raise Unsplittable(_CUTS, mixes=True)
    return step.split(0).outer


def reshape(step: Step) -> Outcome:
    step.takes([0], counts=[1])
    rows, target = step.split(0), step.inputs[1].value
    if step.fixed and target and all(isinstance(size, int) for size in target):
        return _with_open_batch(step, step.ints(1))
    axis, shape = step.result()
    # Any other operand that resolves to the batch size is the whole batch's, not a replica's.
    if target is None or not (target[axis] == -1 or has_examples(target[axis])):
        raise Unsplittable("the size it is given for the batch is not seen to be the batch's")
    # The examples stay apart if what precedes them in memory is only regrouped.
    before = multiply(product(step.shape(0)[: rows.axis]), rows.outer)
    outer = divide(before, product(shape[:axis]))
    if not isinstance(outer, int) or outer < 1 or divide(shape[axis], outer) is None:
        raise Unsplittable("its shape is not seen to keep the examples apart")
    return outer


def _with_open_batch(step: Step, target: tuple[int, ...]) -> Resized:
    """A constant shape written for one batch size, with a -1 in the place of that size."""
    rows, fixed = step.split(0), step.fixed or 1
    sizes = [_at_batch_size(dim, fixed) for dim in step.shape(0)]
    given = math.prod(size for size in target if size != -1)
    shape = [math.prod(sizes) // max(given, 1) if size == -1 else size for size in target]
    before = math.prod(sizes[: rows.axis]) * rows.outer
    for axis, size in enumerate(shape if 0 < math.prod(shape) == math.prod(sizes) else ()):
        outer, rest = divmod(before, math.prod(shape[:axis]))
        if outer and not rest and not size % (outer * fixed):
            dims = (*shape[:axis], multiply(EXAMPLES, size // fixed), *shape[axis + 1 :])
            return Resized((*shape[:axis], -1, *shape[axis + 1 :]), Fact(dims), outer)
    raise Unsplittable("its shape does not keep the examples apart", mixes=True)


def _at_batch_size(dim: Dim, size: int) -> int:
    if isinstance(dim, int):
        return dim
    if (factor := per_example(dim)) is None:
        raise Unsplittable("its shape is fixed, and that of its input is not")
    return factor * size


def ensure_shape(step: Step) -> Outcome:
    shape = step.shape(0)
    if step.fixed and step.rows[0] and step.node.attr("shape"):
        sizes = tuple(_at_batch_size(dim, step.fixed) for dim in shape)
        if all(
            wanted in (None, size)
            for wanted, size in zip(step.node.attr("shape"), sizes, strict=True)
        ):
            return _with_open_batch(step, sizes)
    return rearranging(step)


def plain_slice(step: Step) -> Outcome:
    axis = step.split(0).axis
    step.takes([0], counts=[2])
    _count_only_at(step, [2], axis)
    if step.values(1)[axis] != 0 or step.values(2)[axis] not in (-1, step.extent(0)):
        raise Unsplittable(_CUTS, mixes=True)
    return step.split(0).outer


def strided_slice(step: Step) -> Outcome:
    step.takes([0], counts=[2])
    node, strides = step.node, step.ints(3)
    ellipsis = node.attr("ellipsis_mask")
    new_axis = node.attr("new_axis_mask") & ~ellipsis
    indexed = sum(not (ellipsis | new_axis) >> i & 1 for i in range(len(strides)))
    # For each axis of the input, the entry of the slice that applies to it.
    entries: list[int | None] = []
    for i in range(len(strides)):
        if ellipsis >> i & 1:
            entries += [None] * (len(step.shape(0)) - indexed)
        elif not new_axis >> i & 1:
            entries.append(i)
    entry = dict(enumerate(entries)).get(step.split(0).axis)
    _count_only_at(step, [2], entry)
    if entry is not None:
        from_start = node.attr("begin_mask") >> entry & 1 or step.values(1)[entry] == 0
        to_end = node.attr("end_mask") >> entry & 1 or step.values(2)[entry] == step.extent(0)
        if (
            strides[entry] != 1
            or node.attr("shrink_axis_mask") >> entry & 1
            or not (from_start and to_end)
        ):
            raise Unsplittable(_CUTS, mixes=True)
    return step.split(0).outer


def _count_only_at(step: Step, slots: Iterable[int], position: int | None) -> None:
    for slot in slots:
        value = step.inputs[slot].value or ()
        if any(has_examples(item) for i, item in enumerate(value) if i != position):
            raise Unsplittable("it uses the batch size as a number")


def concat(step: Step) -> Outcome:
    where = 0 if step.node.op == "Concat" else len(step.inputs) - 1
    slots = [slot for slot in range(len(step.inputs)) if slot != where]
    step.takes(slots)
    first = next(slot for slot in slots if step.rows[slot])
    axis = step.split(first).axis
    if axis not in step.axes(where, first):
        return step.align(dict.fromkeys(slots, axis), broadcasts=False)
    # Batches end to end: each replica puts its own shares end to end.
    parts = [(step.rows[slot], step.shape(slot)[axis]) for slot in slots]
    inner = {divide(dim, rows.outer) if rows and rows.axis == axis else None for rows, dim in parts}
    if len(inner) > 1 or None in inner:
        raise Unsplittable("it adds rows to the batch", mixes=True)
    return sum(step.split(slot).outer for slot in slots)


def pack(step: Step) -> Outcome:
    slots = range(len(step.inputs))
    step.takes(slots)
    axis = next(rows.axis for rows in step.rows if rows)
    return step.align(dict.fromkeys(slots, axis), broadcasts=False)


def split(step: Step) -> Outcome:
    value, where = (1, 0) if step.node.op == "Split" else (0, 2)
    step.takes([value])
    rows, ways = step.split(value), len(step.outputs)
    if rows.axis not in step.axes(where, value):
        return rows.outer
    if step.node.op != "Split" or rows.outer % ways:
        raise Unsplittable(_CUTS, mixes=True)
    return rows.outer // ways


def tile(step: Step) -> Outcome:
    if step.rows[0] is None:
        return fill(step, 1)
    step.takes([0])
    times = step.values(1)[step.split(0).axis]
    if not isinstance(times, int) or times < 1:
        raise Unsplittable("how often it repeats the batch is not a constant")
    return step.split(0).outer * times


def fill(step: Step, sizes: int = 0) -> Outcome:
    """The result repeats one block for each example, so any share of it is like any other."""
    step.takes(counts=[sizes])
    return 1


def broadcast_to(step: Step) -> Outcome:
    step.takes([0], counts=[1])
    axis, shape = step.result()
    own = axis - len(shape) + len(step.shape(0))
    if step.rows[0] is None and (own < 0 or step.shape(0)[own] == 1):
        return 1
    if step.split(0).axis != own or step.values(1)[axis] != step.extent(0):
        raise Unsplittable("the size it is given for the batch is not seen to be the batch's")
    return step.split(0).outer


def space_and_batch(step: Step) -> Outcome:
    """A dilated convolution's blocks go before the examples, and come back from there."""
    step.takes([0])
    rows, op = step.split(0), step.node.op
    blocks = math.prod(step.ints(1)) if op.endswith("ND") else step.node.attr("block_size") ** 2
    if rows.axis or (op.startswith("Batch") and rows.outer % blocks):
        raise Unsplittable(_CUTS, mixes=True)
    return int(rows.outer // blocks if op.startswith("Batch") else rows.outer * blocks)


def gather(step: Step) -> Outcome:
    step.takes([0, 1])
    shared = step.node.attr("batch_dims", 0)
    shared += len(step.shape(1)) if shared < 0 else 0
    axis = next(rows.axis for rows in step.rows if rows)
    if axis < shared:
        return step.align({0: axis, 1: axis}, broadcasts=False)
    if step.rows[0] is None:
        return step.split(1).outer
    picked = step.axes(2) if step.node.op == "GatherV2" else {shared}
    if step.rows[1] is not None or axis in picked:
        raise Unsplittable("it picks rows from across the batch", mixes=True)
    return step.split(0).outer


def gather_nd(step: Step) -> Outcome:
    step.takes([1])
    if step.split(1).axis == len(step.shape(1)) - 1:
        raise Unsplittable("its indices lie along the batch axis", mixes=True)
    return step.split(1).outer


def reverse_sequence(step: Step) -> Outcome:
    step.takes([0, 1])
    return step.align({0: step.node.attr("batch_dim"), 1: 0}, broadcasts=False)


def tensor_list(step: Step) -> Outcome:
    """A list is split when each of its elements is; its length never is."""
    names = step.node.types.input_names
    data = [slot for slot, name in enumerate(names) if name in ("input_handle", "tensor", "item")]
    shapes = [slot for slot, name in enumerate(names) if name == "element_shape"]
    step.takes(data, counts=shapes)
    if any(rows and rows.outer != 1 for rows in step.rows) or has_examples(step.outputs[0].length):
        raise Unsplittable("it takes the batch apart into a list", mixes=True)
    axis, shape = step.result()
    # A stacked result has one axis more than the elements that `element_shape` describes.
    position = axis - (step.node.op in ("TensorListStack", "TensorListGather"))
    for slot in shapes:
        if step.shape(slot) and step.values(slot)[position] not in (-1, shape[axis]):
            raise Unsplittable("its element shape is for the whole batch")
    for slot in data:
        if step.rows[slot] is None and not is_open_list(step.inputs[slot], axis):
            raise Unsplittable("it puts split and whole tensors in one list")
    return 1


def is_open_list(fact: Fact, axis: int) -> bool:
    """Whether this is a new list that leaves the size of `axis` to the first element written."""
    shape = fact.element.shape if fact.element else None
    return fact.blank and (shape is None or shape[axis] is None)


def counting(step: Step) -> Outcome:
    """The rule of shape arithmetic. An unknown element must not hide a replica's own count."""
    picks = step.node.op in _PICKING
    known = all(
        fact.value is not None and None not in fact.value
        for slot, fact in enumerate(step.inputs)
        if not is_count(fact) and (slot or step.node.op == "Split") and step.node.op not in _JOINING
    )
    for fact in step.outputs:
        if fact.value is None or (None in fact.value and not (picks and known)):
            raise Unsplittable("it uses the batch size as a number")
        if any(map(has_examples, fact.shape or ())):
            raise Unsplittable("it uses the batch size as a number")
    return 1


_JOINING = frozenset({"Pack", "ConcatV2", "Concat"})
_PICKING = _JOINING | frozenset(
    {"Identity", "StridedSlice", "Slice", "Gather", "GatherV2", "Unpack", "Reshape", "ExpandDims"}
)

RULES: dict[str, Rule] = {
    **each(
        "ConjugateTranspose ExpandDims MirrorPad OneHot Pad PadV2 Squeeze Transpose Unpack",
        rearranging,
    ),
    "Reshape": reshape,
    "EnsureShape": ensure_shape,
    "Slice": plain_slice,
    "StridedSlice": strided_slice,
    **each("Concat ConcatV2", concat),
    "Pack": pack,
    **each("Split SplitV", split),
    "Tile": tile,
    "Fill": fill,
    "BroadcastTo": broadcast_to,
    **each("BatchToSpace BatchToSpaceND SpaceToBatch SpaceToBatchND", space_and_batch),
    **each("Gather GatherV2 ResourceGather", gather),
    "GatherNd": gather_nd,
    "ReverseSequence": reverse_sequence,
    **each(
        """EmptyTensorList TensorListFromTensor TensorListGather TensorListGetItem
        TensorListPushBack TensorListReserve TensorListSetItem TensorListStack""",
        tensor_list,
    ),
}

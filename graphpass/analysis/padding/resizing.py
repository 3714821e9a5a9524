"""The padding rules of the ops that make positions, pick some of them, or add their own."""

from collections.abc import Iterator
from typing import NamedTuple

from graphpass.analysis.padding.apart import position_by_position
from graphpass.analysis.padding.mends import Length, NotPaddable
from graphpass.analysis.padding.step import (
    Axes,
    Axis,
    Step,
    computed,
    lengths_in,
    plain_length,
)
from graphpass.analysis.shapes import Dim, Dims, Fact
from graphpass.ir import Node
from graphpass.ir.tensors import constant_values
from graphpass.ops.families.slicing import slice_masks
from graphpass.ops.shape_rule import replaced
from graphpass.ops.symbolic.dims import add
from graphpass.ops.symbolic.facts import elements_of

_UNKNOWN_PART = "it takes a part of the positions that is not seen to follow from the length"
OPEN = "open"


class Span(NamedTuple):
    """What a slice takes of one axis, and the axis `to` which that goes; None for one position."""

    to: int | None
    begin: Dim | str = OPEN
    end: Dim | str = OPEN
    stride: Dim = 1


def strided_spans(node: Node, rank: int, bounds: list[Fact]) -> Iterator[Span]:
    """One for each axis of a StridedSlice's operand."""
    entries = list(zip(*(elements_of(fact) or () for fact in bounds), strict=True))
    ellipsis, new_axis, indexed = slice_masks(node, len(entries))
    to = 0
    for i, (begin, end, stride) in enumerate([*entries, *[(0, 0, 1)] * (not ellipsis)]):
        if ellipsis >> i & 1 or i == len(entries):
            yield from map(Span, range(to, to + rank - indexed))
            to += rank - indexed
            continue
        first, last = (node.attr(mask) >> i & 1 for mask in ("begin_mask", "end_mask"))
        is_single = node.attr("shrink_axis_mask") >> i & 1 and not new_axis >> i & 1
        if is_single:
            yield Span(None, None if first else begin, OPEN, stride)
        elif not new_axis >> i & 1:
            yield Span(to, OPEN if first else begin, OPEN if last else end, stride)
        to += not is_single


def _plain_spans(step: Step) -> Iterator[Span]:
    begins, sizes = (elements_of(fact) or (None,) * len(step.shape()) for fact in step.inputs[1:])
    for at, (begin, size) in enumerate(zip(begins, sizes, strict=True)):
        if lengths_in(size) and begin != 0:
            raise NotPaddable(_UNKNOWN_PART)
        yield Span(at, begin, OPEN if size == -1 else add(begin, size))


def sliced(step: Step) -> Axes:
    step.takes(0)
    shape, node, axes = step.shape(), step.node, {}
    is_plain = node.op == "Slice"
    spans = _plain_spans(step) if is_plain else strided_spans(node, len(shape), [*step.inputs[1:]])
    for at, (dim, span) in enumerate(zip(shape, spans, strict=True)):
        from_start = span.begin in (OPEN, 0) and span.stride == 1
        end = None if isinstance(span.end, str) else span.end
        if at in step.axes() and span.to is not None and from_start and span.end in (OPEN, dim):
            axes[span.to] = step.axes()[at]
        elif at in step.axes():
            axes |= _part(step, at, span)
        elif lengths_in(end):
            # `table[:length]`, as of position embeddings.
            length = plain_length(end)
            if not (length and from_start and isinstance(dim, int)) or span.to is None:
                raise NotPaddable(_UNKNOWN_PART)
            step.at_most.append((length, dim))
            axes[span.to] = step.resized(span.to, length)
    return axes


def _part(step: Step, at: int, span: Span) -> Axes:
    length, (to, begin, end, stride) = step.place(at).length, span
    if to is not None and (begin, end, stride) == (OPEN, OPEN, -1):
        step.from_the_end(at)
        return {to: step.resized(to, length)}
    begin = 0 if begin == OPEN else begin
    if not isinstance(begin, int) or not isinstance(stride, int) or stride < 1:
        raise NotPaddable(_UNKNOWN_PART)
    last = None if isinstance(end, str) else plain_length(end)
    if last and last in (length, length.moved(-1)):
        end = OPEN if last == length else -1
    elif isinstance(end, int) and end > step.known.buckets[0] and step.node.op != "Slice":
        # It truncates, which does nothing to what is no longer.
        step.at_most.append((length, end))
        end = OPEN
    if not (isinstance(end, int) or end == OPEN):
        raise NotPaddable(_UNKNOWN_PART)
    stop = end if isinstance(end, int) else 0
    is_relative = end == OPEN or stop < 0
    if begin < 0 and not is_relative:
        raise NotPaddable(_UNKNOWN_PART)
    if begin >= 0 and is_relative and to is not None:
        return {to: step.resized(to, length.moved(stop - begin + stride - 1, stride))}
    if begin < 0:
        step.from_the_end(at)
    step.at_least.append((length, max(begin + 1, -begin, abs(stop))))
    if to is not None:
        step.outputs[0] = Fact(replaced(step.result(), to, len(range(begin, stop, stride))))
    return {}


def gathered(step: Step) -> Axes:
    """Constant positions may be gathered, from a request that has them."""
    along = step.ints(2)[0] % len(step.shape()) if step.axes() else None
    if along is None or along not in step.axes():
        return position_by_position(step)[0]
    step.takes(0)
    if step.inputs[1].value is None or step.node.attr("batch_dims"):
        raise NotPaddable("it could take an added position, where the original fails")
    step.at_least.append((step.place(along).length, max(step.ints(1), default=0) + 1))
    shift = len(step.shape(1)) - 1
    return {at + shift * (at > along): one for at, one in step.axes().items() if at != along}


def reversed_axes(step: Step) -> Axes:
    step.takes(0)
    for at in sorted({at % len(step.shape()) for at in step.ints(1)} & step.axes().keys()):
        step.from_the_end(at)
    return computed(step.axes())


def counted(step: Step) -> Axes:
    """Range."""
    (start,), limit = step.ints(0), _only(step.inputs[1].value)
    if step.ints(2) != [1] or limit is None:
        raise NotPaddable("it uses the length as a number")
    return {0: step.resized(0, limit.moved(-start), start)}


def _only(value: Dims | None) -> Length | None:
    return plain_length(value[0]) if value and len(value) == 1 else None


def padded(step: Step) -> Axes:
    """The model's own Pad. What it appends must follow the real positions at once."""
    step.takes(0)
    axes, sides = computed(step.axes()), elements_of(step.inputs[1]) or ()
    for at in step.axes():
        front, back = sides[2 * at : 2 * at + 2]
        if not isinstance(front, int) or not isinstance(back, int):
            raise NotPaddable("how much it pads is not a constant")
        if back:
            graph, given = step.known.graph, step.node.inputs[2:]
            value = constant_values(graph.nodes[graph.copied_from(given[0]).node]) if given else [0]
            if not value:
                raise NotPaddable("what it pads with is not a constant")
            step.neutral(0, at, value[0])
        if front or back:
            axes[at] = step.resized(at, step.place(at).length.moved(front + back))
    return axes


def joined(step: Step) -> Axes:
    """Positions may be put in front, as a class token is."""
    last = len(step.inputs) - 2
    along = step.ints(last + 1)[0] % len(step.result())
    if not any(along in step.axes(slot) for slot in step.padded):
        return position_by_position(step)[0]
    sizes = [step.shape(slot)[along] for slot in range(last)]
    fixed = [size for size in sizes if isinstance(size, int)]
    if step.padded != [last] or len(step.axes(last)) > 1 or fixed != sizes:
        raise NotPaddable("it puts something behind the last position")
    axis: Axis = step.resized(along, step.place(along, last).length.moved(sum(fixed)))
    return {along: axis}

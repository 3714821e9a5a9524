"""The padding rules of the ops that combine positions: each gets its neutral value."""

from math import inf

from graphpass.analysis.padding.apart import POOLING, position_by_position
from graphpass.analysis.padding.mends import NotPaddable, Rescale
from graphpass.analysis.padding.step import Axes, Step, computed, one_axis, rows_in
from graphpass.ops.families.products import axis_labels, product_terms
from graphpass.schema import dtypes

REDUCTIONS = {
    **dict.fromkeys(("Any", "EuclideanNorm", "Mean", "Sum"), 0.0),
    **dict.fromkeys(("All", "Prod"), 1.0),
    # Of equal elements the first is taken, and so a real one.
    **dict.fromkeys(("ArgMax", "Max"), -inf),
    **dict.fromkeys(("ArgMin", "Min"), inf),
}
CUMULATIVE = {"Cumprod": 1.0, "Cumsum": 0.0, "CumulativeLogsumexp": -inf}


def reduction(step: Step) -> Axes:
    step.takes(0)
    op, reduced = step.node.op, {at % len(step.shape()) for at in step.ints(1)}
    for at in sorted(reduced & step.axes().keys()):
        step.neutral(0, at, REDUCTIONS[op])
        if op.startswith("Arg"):
            step.place(at)
        if op == "Mean":
            if step.dtype() not in dtypes.FLOATS:
                raise NotPaddable("a mean of integers rounds, so it cannot be corrected")
            place = step.place(at)._replace(rank=len(step.result()), rows=rows_in(step.result()))
            step.mends.append(Rescale(step.node.name, place))
    dropped = () if step.node.attr("keep_dims") else reduced
    kept = ((at, axis) for at, axis in computed(step.axes()).items() if at not in reduced)
    return {at - sum(other < at for other in dropped): axis for at, axis in kept}


def softmax(step: Step) -> Axes:
    if (last := len(step.shape()) - 1) in step.axes():
        step.neutral(0, last, -inf)
    return computed(step.axes())


def cumulative(step: Step) -> Axes:
    step.takes(0)
    node, axes, along = step.node, computed(step.axes()), step.ints(1)[0] % len(step.shape())
    if along in axes:
        step.place(along)
        if node.attr("reverse"):
            step.neutral(0, along, CUMULATIVE[node.op])
        elif node.op == "Cumsum" and _is_ones(step):
            axes[along] = axes[along]._replace(first=int(not node.attr("exclusive")))
    return axes


def _is_ones(step: Step) -> bool:
    source = step.known.graph.nodes[step.node.inputs[0].node]
    value = step.known.facts[source.inputs[1]].value if source.op == "Fill" else None
    return source.op == "OnesLike" or value == (1,)


def contraction(step: Step) -> Axes:
    """Both operands get zeros, since 0 times a NaN is NaN."""
    terms, result = product_terms(step.node)
    labels = [axis_labels(term, len(step.shape(slot))) for slot, term in enumerate(terms)]
    kept, axes = axis_labels(result, len(step.result())), {}
    for label in dict.fromkeys(labels[slot][at] for slot in step.padded for at in step.axes(slot)):
        meeting = []
        for slot, own in enumerate(labels):
            for at in (at for at, name in enumerate(own) if name == label):
                if at in step.axes(slot):
                    meeting.append((slot, at))
                elif step.shape(slot)[at] != 1 or not isinstance(label, int):
                    raise NotPaddable(f"its operand {slot} has a size of its own for the length")
        axis = one_axis([step.axes(slot)[at] for slot, at in meeting])
        if len({step.shape(slot)[at] for slot, at in meeting}) > 1:
            raise NotPaddable("its operands have their positions in different places")
        if label in kept:
            axes[kept.index(label)] = axis
        else:
            for slot, at in meeting:
                step.neutral(slot, at, 0)
    return axes


def window(step: Step) -> Axes:
    """A convolution or a pooling. Past its end the original sees the neutral value, or nothing."""
    node, axes, rank = step.node, computed(step.axes()), len(step.shape())
    if set(axes) == {0}:
        return position_by_position(step)[0]
    step.takes(0)
    start = 2 if str(node.attr("data_format", "")).startswith(("NC", "CHANNELS_FIRST")) else 1
    is_pool, padding = node.op in POOLING, node.attr("padding")
    for at in filter(None, step.axes()):
        size = node.attr("ksize")[at] if is_pool else step.shape(1)[at - start]
        is_spatial = start <= at < start + rank - 2 and len(node.attr("strides")) == rank
        if not is_spatial or not isinstance(size, int) or padding not in ("SAME", "VALID"):
            raise NotPaddable("it is not seen to slide along the positions")
        size = (size - 1) * (node.attr("dilations") or (1,) * rank)[at] + 1
        stride, length = node.attr("strides")[at], step.place(at).length
        if padding == "SAME" and (size - 1) // 2 != max(size - stride, 0) // 2:
            raise NotPaddable("where its windows start depends on the length; use VALID padding")
        if padding == "SAME" and size > 1 and node.op.startswith("Avg"):
            raise NotPaddable("its last windows divide by how many positions they hold")
        # Some ways to convolve transform whole tiles, through which a NaN would spread.
        if size > 1 and (padding == "SAME" or not is_pool):
            step.neutral(0, at, -inf if is_pool else 0)
        reach = size if padding == "VALID" else 1
        axes[at] = step.resized(at, length.moved(stride - reach, stride))
    return axes

"""Ops that select, scatter or group by index."""

from graphpass.analysis.shapes.dims import Dims, as_size, best
from graphpass.analysis.shapes.facts import SCALAR, Fact, elements_of, shaped, valued, vector
from graphpass.analysis.shapes.rules.slicing import pick, whole
from graphpass.analysis.shapes.step import Rule, Step, Unknowable, axis_in, each, like


def gather(step: Step) -> Fact:
    source = step.held(0) if step.op == "ResourceGather" else step.inputs[0]
    if source.shape is None:
        raise Unknowable
    indices = step.shape(1)
    batch = 0 if step.op == "Gather" else step.number("batch_dims")
    batch += len(indices) if batch < 0 else 0
    axis = axis_in(step.scalar(2), len(source.shape)) if step.op == "GatherV2" else batch
    if axis < batch:
        raise Unknowable
    # ResourceGather does not check that the batch dimensions agree.
    if batch and step.op == "ResourceGather" and source.shape[:batch] != indices[:batch]:
        raise Unknowable
    leading = (*map(best, indices[:batch], source.shape), *source.shape[batch:axis])
    shape = (*leading, *indices[batch:], *source.shape[axis + 1 :])
    wanted = step.inputs[1].value
    if source.value is None or wanted is None or batch or elements_of(Fact(shape)) is None:
        return Fact(shape)
    picks = list(map(whole, source.shape))
    picks[axis] = [index if isinstance(index, int) else -1 for index in wanted]
    return valued(shape, pick(source, picks))


def gather_nd(step: Step) -> Fact:
    source = (step.held(0) if step.op == "ResourceGatherNd" else step.inputs[0]).shape
    *leading, depth = step.shape(1)
    if source is None or not isinstance(depth, int):
        raise Unknowable
    return shaped(*leading, *source[depth:])


def one_hot(step: Step) -> Fact:
    shape = step.shape(0)
    axis = axis_in(step.number("axis"), len(shape) + 1)
    return shaped(*shape[:axis], step.size(1), *shape[axis:])


def where(step: Step) -> Fact:
    shape = step.inputs[0].shape
    return shaped(None, None if shape is None else len(shape))


def unique(step: Step) -> list[Fact]:
    found = shaped(step.fresh())
    return [found, Fact(step.ranked(0, 1)), found]


def list_difference(step: Step) -> list[Fact]:
    xs, ys = step.inputs[0].value, step.inputs[1].value
    if xs is None or ys is None or not all(isinstance(x, int) for x in xs + ys):
        return [shaped(step.fresh())] * 2
    kept = tuple(index for index, x in enumerate(xs) if x not in ys)
    return [vector(tuple(xs[index] for index in kept)), vector(kept)]


def unsorted_segments(step: Step) -> Fact:
    return shaped(step.size(2), *step.shape(0)[len(step.shape(1)) :])


def segments(step: Step) -> Fact:
    count = step.size(3) if step.op.endswith("WithNumSegments") else None
    return shaped(count, *step.shape(0)[1:])


def bincount(step: Step) -> Fact:
    rows = step.shape(0)[:-1] if step.op == "DenseBincount" else ()
    return shaped(*rows, step.size(1))


def suppression(step: Step) -> list[Fact]:
    padded = step.op[-1] in "45" and step.flag("pad_to_max_output_size")
    kept = shaped(step.size(2) if padded else step.fresh())
    return [kept, kept, SCALAR] if step.op.endswith("5") else [kept, SCALAR]


def sparse_reshape(step: Step) -> list[Fact]:
    (rank,) = step.ranked(2, 1)
    wanted: Dims | None = step.inputs[2].value
    return [shaped(step.ranked(0, 2)[0], rank), valued((rank,), wanted and map(as_size, wanted))]


def fill_empty_rows(step: Step) -> list[Fact]:
    (before, rank), after = step.ranked(0, 2), step.fresh()
    rows = (elements_of(step.inputs[2]) or (None,))[0]
    return [shaped(after, rank), shaped(after), shaped(rows), shaped(before)]


RULES: dict[str, Rule] = {
    **each("Gather GatherV2 ResourceGather", gather),
    **each("GatherNd ResourceGatherNd", gather_nd),
    "OneHot": one_hot,
    "Where": where,
    **each("Unique UniqueWithCounts", unique),
    "ListDiff": list_difference,
    "ScatterNd": lambda step: Fact(step.sizes(2)),
    "SparseToDense": lambda step: Fact(step.sizes(1)),
    **each("LowerBound UpperBound", like(1)),
    **each("InTopK InTopKV2", like(1)),
    **each(
        "UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd UnsortedSegmentSum",
        unsorted_segments,
    ),
    **each(
        """SegmentMax SegmentMean SegmentMin SegmentProd SegmentSum SparseSegmentMean
        SparseSegmentMeanWithNumSegments SparseSegmentSqrtN SparseSegmentSqrtNWithNumSegments
        SparseSegmentSum SparseSegmentSumWithNumSegments""",
        segments,
    ),
    **each("Bincount DenseBincount", bincount),
    **each(
        """NonMaxSuppression NonMaxSuppressionV2 NonMaxSuppressionV3 NonMaxSuppressionV4
        NonMaxSuppressionV5""",
        suppression,
    ),
    "SparseReshape": sparse_reshape,
    "SparseFillEmptyRows": fill_empty_rows,
    "SparseReorder": lambda step: [Fact(fact.shape) for fact in step.inputs[:2]],
}

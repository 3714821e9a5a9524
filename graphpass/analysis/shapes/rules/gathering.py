"""Ops that select, scatter or group by index."""

from graphpass.analysis.shapes.dims import Dims, as_size, best
from graphpass.analysis.shapes.facts import SCALAR, Fact, elements_of, shaped, valued, vector
from graphpass.analysis.shapes.rules.slicing import pick, whole
from graphpass.analysis.shapes.site import Rule, Site, Unknowable, axis_in, each, like


def gather(site: Site) -> Fact:
    source = site.held(0) if site.op == "ResourceGather" else site.inputs[0]
    if source.shape is None:
        raise Unknowable
    indices = site.shape(1)
    batch = 0 if site.op == "Gather" else site.number("batch_dims")
    batch += len(indices) if batch < 0 else 0
    axis = axis_in(site.scalar(2), len(source.shape)) if site.op == "GatherV2" else batch
    if axis < batch:
        raise Unknowable
    # ResourceGather does not check that the batch dimensions agree.
    if batch and site.op == "ResourceGather" and source.shape[:batch] != indices[:batch]:
        raise Unknowable
    leading = (*map(best, indices[:batch], source.shape), *source.shape[batch:axis])
    shape = (*leading, *indices[batch:], *source.shape[axis + 1 :])
    wanted = site.inputs[1].value
    if source.value is None or wanted is None or batch or elements_of(Fact(shape)) is None:
        return Fact(shape)
    picks = list(map(whole, source.shape))
    picks[axis] = [index if isinstance(index, int) else -1 for index in wanted]
    return valued(shape, pick(source, picks))


def gather_nd(site: Site) -> Fact:
    source = (site.held(0) if site.op == "ResourceGatherNd" else site.inputs[0]).shape
    *leading, depth = site.shape(1)
    if source is None or not isinstance(depth, int):
        raise Unknowable
    return shaped(*leading, *source[depth:])


def one_hot(site: Site) -> Fact:
    shape = site.shape(0)
    axis = axis_in(site.number("axis"), len(shape) + 1)
    return shaped(*shape[:axis], site.size(1), *shape[axis:])


def where(site: Site) -> Fact:
    shape = site.inputs[0].shape
    return shaped(None, None if shape is None else len(shape))


def unique(site: Site) -> list[Fact]:
    found = shaped(site.fresh())
    return [found, Fact(site.ranked(0, 1)), found]


def list_difference(site: Site) -> list[Fact]:
    xs, ys = site.inputs[0].value, site.inputs[1].value
    if xs is None or ys is None or not all(isinstance(x, int) for x in xs + ys):
        return [shaped(site.fresh())] * 2
    kept = tuple(index for index, x in enumerate(xs) if x not in ys)
    return [vector(tuple(xs[index] for index in kept)), vector(kept)]


def unsorted_segments(site: Site) -> Fact:
    return shaped(site.size(2), *site.shape(0)[len(site.shape(1)) :])


def segments(site: Site) -> Fact:
    count = site.size(3) if site.op.endswith("WithNumSegments") else None
    return shaped(count, *site.shape(0)[1:])


def bincount(site: Site) -> Fact:
    rows = site.shape(0)[:-1] if site.op == "DenseBincount" else ()
    return shaped(*rows, site.size(1))


def suppression(site: Site) -> list[Fact]:
    padded = site.op[-1] in "45" and site.flag("pad_to_max_output_size")
    kept = shaped(site.size(2) if padded else site.fresh())
    return [kept, kept, SCALAR] if site.op.endswith("5") else [kept, SCALAR]


def sparse_reshape(site: Site) -> list[Fact]:
    (rank,) = site.ranked(2, 1)
    wanted: Dims | None = site.inputs[2].value
    return [shaped(site.ranked(0, 2)[0], rank), valued((rank,), wanted and map(as_size, wanted))]


def fill_empty_rows(site: Site) -> list[Fact]:
    (before, rank), after = site.ranked(0, 2), site.fresh()
    rows = (elements_of(site.inputs[2]) or (None,))[0]
    return [shaped(after, rank), shaped(after), shaped(rows), shaped(before)]


RULES: dict[str, Rule] = {
    **each("Gather GatherV2 ResourceGather", gather),
    **each("GatherNd ResourceGatherNd", gather_nd),
    "OneHot": one_hot,
    "Where": where,
    **each("Unique UniqueWithCounts", unique),
    "ListDiff": list_difference,
    "ScatterNd": lambda site: Fact(site.sizes(2)),
    "SparseToDense": lambda site: Fact(site.sizes(1)),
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
    "SparseReorder": lambda site: [Fact(fact.shape) for fact in site.inputs[:2]],
}

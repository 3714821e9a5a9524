"""Length buckets change nothing, if AFTER is BEFORE with just what the padding analysis asks for.

This file says, apart from the writer, what a pad, a mend and a cut must compute. The rest of the
proof then holds the nodes that were written against that, wherever they have moved.
"""

import json
from collections.abc import Mapping, Sequence
from functools import partial, reduce

from graphpass.analysis import padding as due
from graphpass.analysis.sites import Site, find_sites
from graphpass.ir import Graph, MetaGraph, Node, Ref, Signature
from graphpass.ir.edit import Names
from graphpass.ir.marks import OWN_INDICES_ATTR, PADS_ATTR
from graphpass.ir.splice import Splice
from graphpass.messages.errors import OptionError
from graphpass.proof.trace import UndecidedError
from graphpass.schema import dtypes

ASSUMED = "a sum or a mean over added zeros may round apart"
_OWN = {OWN_INDICES_ATTR: True}


def padding_calls(meta: MetaGraph) -> dict[str, Node]:
    """By the name of its graph, each call that pads a request."""
    calls = (pair for callers in meta.callers.values() for pair in callers)
    return {graph.name: node for graph, node in calls if PADS_ATTR in node.attrs}


def stated_pad_options(pad: Node) -> tuple[list[str], due.PadOptions]:
    """The signatures and the options for which a padding call says that it was made."""
    signatures, buckets, values, batch_axes = json.loads(pad.attr(PADS_ATTR))
    return signatures, due.PadOptions(tuple(sorted(map(int, buckets))), values, batch_axes)


def as_padded(
    before: MetaGraph, chosen: Sequence[Signature], after: MetaGraph
) -> tuple[MetaGraph, MetaGraph]:
    """`before` with the calls inlined that `after` pads, and that with the padding that is due."""
    flat, padded, names = before, before, Names(before.functions)
    for name, pad in padding_calls(after).items():
        try:
            stated, pad_options = stated_pad_options(pad)
            signatures = [before.signatures[n] for n in stated] if all(stated) else chosen
            (site,) = (s for s in find_sites(before, signatures) if s.graph.name == name)
            (padding,) = filter(None, [due.analyse_padding(before, site, pad_options)])
            if len(pad.outputs()) != len(padding.inputs) + 3 * len(padding.lengths):
                raise ValueError(name)
            padded = padded.with_graphs(_padded(before, site, padding, names))
            flat = flat.with_graphs([site.graph])
        except due.NotPaddable as fault:
            raise UndecidedError(f"AFTER pads its inputs, and in BEFORE {fault}") from fault
        except (ValueError, TypeError, AttributeError, OptionError) as error:
            raise UndecidedError("AFTER pads its inputs in a way of its own") from error
    return flat, padded


def _padded(meta: MetaGraph, site: Site, padding: due.Padding, names: Names) -> list[Graph]:
    op, fed = Splice(site.graph, names, "due/"), [one.ref for one in padding.inputs]
    given = op.call("pad", partial(_pad, padding), fed)
    for old, new in zip(fed, given, strict=False):
        op.set_tensor(old, new)
    size, added, by_row = (
        dict(zip(padding.lengths, given[len(fed) + at :: 3], strict=True)) for at in range(3)
    )

    def real(x: Ref, n: Ref, place: due.Place) -> Ref:
        if place.rows is None:
            return op("Sub", n, added[place.length])
        at, each = place.rows
        whole = op("Fill", [op("FloorDiv", op.size(x, at), each), each], n)
        return _on(op, op("Sub", whole, by_row[place.length]), place.rank, at)

    for mend in padding.mends:
        if isinstance(mend, due.Freeze):
            has_rows = None not in (at for _, at in mend.states.values())
            surplus = (by_row if has_rows else added)[mend.length]
            steps = op("Sub", op.operand(mend.node, mend.bound), surplus)
            op.into_loop(mend.node, meta.functions, steps, partial(_frozen, mend))
            continue
        x = op.operand(mend.node, 0 if isinstance(mend, due.Rescale) else mend.slot)
        if isinstance(mend, due.TrueCount):
            where = op("Mul", op("Reshape", [*mend.where], op("Shape", x)), added[mend.length])
            times = op("FloorDiv", x, op("Cast", size[mend.length], DstT=op.dtype(x)))
            x = op("Sub", x, op("Mul", times, op("Cast", where, DstT=op.dtype(x))))
            op.set_operand(mend.node, mend.slot, x)
            continue
        (length, at, rank, rows), n = mend.place, op.size(x, mend.place.axis)
        if isinstance(mend, due.Rescale):
            y = op.now(Ref(mend.node))
            wide = dtypes.FLOAT64 if op.dtype(y) == dtypes.FLOAT64 else dtypes.FLOAT32
            ratio = op("RealDiv", *(op("Cast", k, DstT=wide) for k in (n, real(y, n, mend.place))))
            op.set_tensor(Ref(mend.node), op("Mul", y, op("Cast", ratio, DstT=op.dtype(y))))
            continue
        if isinstance(mend, due.Neutral):
            kept = op("Less", _on(op, op("Range", 0, n, 1), rank, at), real(x, n, mend.place))
            x = op("SelectV2", kept, x, op.constant(mend.value, op.dtype(x)))
        elif rows:
            lengths = op("Reshape", real(x, n, mend.place), [-1])
            x = op("ReverseSequence", x, lengths, seq_dim=at, batch_dim=rows.axis, **_OWN)
            x = op("ReverseV2", x, [at])
        else:
            shifted = op("Sub", op("Range", 0, n, 1), added[length])
            x = op("GatherV2", x, op("Maximum", shifted, 0), at, **_OWN)
        op.set_operand(mend.node, mend.slot, x)
    for ref, (shape, axes) in padding.cuts.items():
        x, ends = op.now(ref), [added[axes[a]] if a in axes else 0 for a in range(len(shape or ()))]
        op.set_result(ref, op("Slice", x, [0] * len(ends), op("Sub", op("Shape", x), ends)))
    return [op.finished(site.fetched), *op.functions]


def _on(op: Splice, x: Ref, rank: int, at: int | None) -> Ref:
    return x if at is None else op("Reshape", x, [1] * at + [-1] + [1] * (rank - at - 1))


def _frozen(mend: due.Freeze, op: Splice, steps: Ref) -> Mapping[int, Ref]:
    old, new = [*map(Ref, op.graph.args)], [result.ref for result in op.graph.results]
    goes = op("Less", old[mend.counter], steps)
    kept = {s: op("SelectV2", _on(op, goes, *at), new[s], old[s]) for s, at in mend.states.items()}
    for name, slot in mend.items.items():
        op.set_operand(name, 2, kept[slot])
    return kept


def _pad(padding: due.Padding, op: Splice, *args: Ref) -> list[Ref]:
    """The inputs; then for each length its size, what was added to it, and that for each row."""
    inputs, least, sizes = [*zip(padding.inputs, args, strict=True)], padding.shortest, {}
    for key in dict.fromkeys(i.lengths.get(a) for i, _ in inputs for a in _open_axes(i)):
        sizes[key] = [
            op.size(x, a) for i, x in inputs for a in _open_axes(i) if i.lengths.get(a) == key
        ]
    both, last = partial(op, "LogicalAnd"), padding.buckets[-1]
    same = [op("Equal", first, other) for first, *others in sizes.values() for other in others]
    agree, rows = reduce(both, same, op.constant(True, dtypes.BOOL)), sizes.get(None, [1])[0]
    most = reduce(partial(op, "Maximum"), (sizes[base][0] for base in least))
    fits = [op("GreaterEqual", sizes[base][0], least[base]) for base in least]
    pads = reduce(both, [agree, op("Greater", rows, 0), op("LessEqual", most, last), *fits])
    fitting = op("SelectV2", op("LessEqual", most, [*padding.buckets]), [*padding.buckets], last)

    def extent(base: int, offset: int = 0, stride: int = 1) -> list[Ref]:
        ends = (
            op("SelectV2", pads, n, least[base]) for n in (op("Min", fitting, 0), sizes[base][0])
        )
        size, real = (op("FloorDiv", op("AddV2", n, offset), stride) for n in ends)
        added = op("Sub", size, real)
        return [size, added, op("Fill", [op("SelectV2", agree, rows, 1), 1], added)]

    def longer(one: due.PaddedInput, x: Ref) -> Ref:
        ends = [extent(one.lengths[a])[1] if a in one.lengths else 0 for a in range(len(one.shape))]
        value = one.value.encode() if one.dtype == dtypes.STRING else one.value
        return op("PadV2", x, [[0, end] for end in ends], op.constant(value, one.dtype))

    padded = [longer(one, x) if one.lengths else x for one, x in inputs]
    return [*padded, *(ref for length in padding.lengths for ref in extent(*length))]


def _open_axes(one: due.PaddedInput) -> list[int]:
    return [at for at, size in enumerate(one.shape) if size is None]

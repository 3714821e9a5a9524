"""Where 16-bit floats call for a wider tolerance."""

from dataclasses import replace

from graphpass.devices.clusters import tpu_clusters, uses_tpu
from graphpass.devices.hosts import replica_calls
from graphpass.ir import MetaGraph, Node
from graphpass.ops import Trait, has
from graphpass.schema.dtypes import BFLOAT16, FLOAT16
from graphpass.verification.feeds.batches import batching_ops
from graphpass.verification.options import VerifyOptions
from graphpass.verification.running.subject import SelectedModel
from graphpass.verification.tolerance import FLOAT16_RTOL


def allowing_for_rounding(
    options: VerifyOptions, before: SelectedModel, after: SelectedModel
) -> VerifyOptions:
    """`options`, widened where AFTER rounds its products and BEFORE does not, or not alike.

    An emulated TPU adds bfloat16 products in float32. A CPU kernel adds in an order that suits the
    batch size, which replicas and batching change.
    """
    regroups = _regroups(after.meta) and not _regroups(before.meta)
    moves = regroups or (uses_tpu(after.meta) and not uses_tpu(before.meta))
    if loses_precision(before, after) or (moves and _multiplies_in(after, BFLOAT16)):
        options = replace(options, narrow=options.narrow or "bfloat16")
    elif regroups and _multiplies_in(after, FLOAT16) and _multiplies_in(before, FLOAT16):
        options = _for_float16(options, "float16")
    # A rounded value that one request stores may reach any output of the next.
    if not options.narrow or any(before.writing_outputs.values()):
        return options
    return replace(options, unrounded=frozenset(_unrounded(before) & _unrounded(after)))


def loses_precision(before: SelectedModel, after: SelectedModel) -> bool:
    return _multiplies_in(after, BFLOAT16) and not _multiplies_in(before, BFLOAT16)


def as_precise_as(before: MetaGraph, options: VerifyOptions) -> VerifyOptions:
    """`options` for a float32 rewrite, which can agree only as well as `before` rounds."""
    if any(BFLOAT16 in node.output_dtypes() for node in before.nodes()):
        return replace(options, narrow="the bfloat16 of BEFORE")
    return _for_float16(options, "the float16 of BEFORE")


def _for_float16(options: VerifyOptions, narrow: str) -> VerifyOptions:
    rtol = FLOAT16_RTOL if options.rtol is None else options.rtol
    return replace(options, narrow=narrow, rtol=rtol)


def _regroups(meta: MetaGraph) -> bool:
    splits = any(cluster.replicas > 1 for cluster in tpu_clusters(meta))
    return bool(splits or replica_calls(meta) or batching_ops(meta))


def _multiplies_in(subject: SelectedModel, dtype: int) -> bool:
    """Whether a matrix product, a convolution or an embedding lookup has this dtype."""
    return any(
        has(node.op, Trait.CONTRACTION | Trait.GATHERS) and dtype in node.output_dtypes()
        for _, node in subject.nodes()
    )


def _unrounded(subject: SelectedModel) -> set[tuple[str, str]]:
    """The entries and keys of the outputs that no 16-bit float leads to."""
    reached = subject.meta.graph.downstream(subject.meta.nodes_running(_rounds))
    return {
        (name, key)
        for name, entry in subject.entries.items()
        for key, port in entry.outputs.items()
        if port.ref.node not in reached
    }


def _rounds(node: Node) -> bool:
    return any(dtype in (BFLOAT16, FLOAT16) for dtype in node.output_dtypes())

"""`graphpass.lower`."""

from dataclasses import dataclass
from pathlib import Path

from graphpass.analysis.selection import select
from graphpass.api.keywords import (
    Feed,
    Names,
    OutputPath,
    Shapes,
    Sizes,
    selection_of,
    shapes_of,
    sizes,
)
from graphpass.api.load import ModelSource, blames_malformed, load
from graphpass.conversion.lower import lower_model
from graphpass.devices.clusters import tpu_clusters, uses_tpu
from graphpass.display import Displayed
from graphpass.errors import NotApplicableError
from graphpass.io.shards import require_shards
from graphpass.ir import Model


@dataclass(frozen=True)
class Lowering(Displayed):
    """The plain model, the clusters that it emulates, and its MetaGraphs' tags."""

    model: Model
    output: Path | None
    clusters: tuple[str, ...]
    tags: tuple[tuple[str, ...], ...]


@blames_malformed
def lower(
    model: ModelSource,
    *,
    output: OutputPath = None,
    force: bool = False,
    tags: Names = None,
    signature: Names = None,
    inputs: Names = None,
    outputs: Names = None,
    feed: Feed = None,
    shape: Shapes = None,
    test_batches: Sizes | None = None,
    verify: bool = False,
) -> Lowering:
    """Turn a TPU inference model into a plain one that stock TensorFlow runs on a CPU.

    `tags` limits it to one MetaGraph, which is lowered whole: a TPU op left anywhere in it would
    fail on a CPU. The other selection and test keywords are accepted so that one set of options
    serves every rewrite. Nothing is executed, since the original cannot run without a TPU.
    Raises `NotApplicableError` for a model with no TPU parts, or with parts that have no emulation.
    """
    source = load(model)
    require_shards(source)
    selection = selection_of(tags, signature, inputs, outputs)
    shapes_of(shape)
    sizes(test_batches or (), "--test-batches")
    chosen = source.metagraphs
    if selection.tags is not None:
        chosen = (select(source, selection)[0],)
    if not any(uses_tpu(meta) or "tpu" in meta.tags for meta in chosen):
        raise NotApplicableError(f"{source.label} has no TPU clusters or ops; it needs no lowering")
    lowered = lower_model(source, chosen)
    return Lowering(
        lowered,
        None if output is None else lowered.save(Path(output), force=force),
        tuple(cluster.name for meta in chosen for cluster in tpu_clusters(meta)),
        tuple(meta.tags for meta in lowered.metagraphs),
    )

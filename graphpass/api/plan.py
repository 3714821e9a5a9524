"""`graphpass.plan`."""

from collections.abc import Mapping
from typing import Any

from graphpass.analysis.plan import Plan
from graphpass.api.keywords import (
    Feed,
    Names,
    OptionalPath,
    Shapes,
    Sizes,
    assignments,
    batch_axes_of,
    device_names,
    repeated,
    selection_of,
)
from graphpass.api.load import ModelSource, load
from graphpass.passes.convert import draft_conversion
from graphpass.passes.convert_options import ConvertOptions


def plan(
    model: ModelSource,
    *,
    target: str = "tpu",
    tags: Names = None,
    signature: Names = None,
    inputs: Names = None,
    outputs: Names = None,
    function: Names = None,
    keep_on_host: Names = None,
    min_share: float = 0.0,
    replicas: int | None = None,
    batch_axis: Mapping[str, int | str | None] | Names = None,
    topology: OptionalPath = None,
    device_assignment: OptionalPath = None,
    cores_per_replica: int | None = None,
    tpu_metadata: Mapping[str, Any] | Names = None,
    devices: Names = None,
    collectives: bool = False,
    feed: Feed = None,
    shape: Shapes = None,
    test_batches: Sizes | None = None,
) -> Plan:
    """What `convert` would do, without writing or executing anything.

    The test data keywords are accepted so that one set of options serves both; no plan depends on them.
    """
    selection = selection_of(tags, signature, inputs, outputs)
    options = ConvertOptions(
        target,
        selection,
        repeated(function),
        repeated(keep_on_host),
        min_share,
        replicas,
        batch_axes_of(batch_axis),
        topology,
        device_assignment,
        cores_per_replica,
        assignments(tpu_metadata, "--tpu-metadata", "matrix_precision=float32"),
        device_names(devices),
        collectives,
    )
    return draft_conversion(load(model), options).plan

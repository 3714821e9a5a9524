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
)
from graphpass.api.load import ModelSource, blames_malformed, load
from graphpass.api.placing import convert_options
from graphpass.conversion.convert import draft_conversion


@blames_malformed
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
    batch_sizes: Sizes | None = None,
    batch_timeout_micros: int | None = None,
    batch_threads: int | None = None,
    batch_queue: int | None = None,
    bfloat16: bool | None = None,
    keep_float32: Names = None,
    shard: Mapping[str, int] | Names = None,
    soft_placement: bool = False,
    converter_options: OptionalPath = None,
    feed: Feed = None,
    shape: Shapes = None,
    test_batches: Sizes | None = None,
) -> Plan:
    """What `convert` would do, without writing or executing anything.

    Test data is accepted so that one set of options serves both; no plan depends on it.
    """
    keywords, source = locals(), load(model)
    return draft_conversion(source, convert_options(source, keywords)).plan

"""`graphpass.plan`."""

from graphpass.analysis.plan import Plan
from graphpass.api.keywords import Feed, Names, Shapes, Sizes, repeated, selection_of
from graphpass.api.load import ModelSource, load
from graphpass.passes.convert import ConvertOptions, draft_conversion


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
    feed: Feed = None,
    shape: Shapes = None,
    test_batches: Sizes | None = None,
) -> Plan:
    """What `convert` would do, without writing or executing anything.

    The test data keywords are accepted so that one set of options serves both; no plan depends on them.
    """
    selection = selection_of(tags, signature, inputs, outputs)
    options = ConvertOptions(
        target, selection, repeated(function), repeated(keep_on_host), min_share
    )
    return draft_conversion(load(model), options).plan

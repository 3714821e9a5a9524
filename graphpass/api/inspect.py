"""`graphpass.inspect`."""

from graphpass.analysis.summary import Inspection, summarise
from graphpass.api.keywords import Names, selection_of
from graphpass.api.load import ModelSource, blames_malformed, load


@blames_malformed
def inspect(
    model: ModelSource,
    *,
    tags: Names = None,
    signature: Names = None,
    inputs: Names = None,
    outputs: Names = None,
) -> Inspection:
    """Describe a model: signatures, functions, ops, weights, devices, versions and TPU clusters."""
    return summarise(load(model), selection_of(tags, signature, inputs, outputs))

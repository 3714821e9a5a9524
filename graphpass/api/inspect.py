"""`graphpass.inspect`."""

from dataclasses import replace
from typing import Unpack

from graphpass.analysis.inspection import Inspection, summarise, tensors_like
from graphpass.api.keywords import Keywords, takes_keywords
from graphpass.api.load import ModelSource, blames_malformed, loaded
from graphpass.api.options import Listing, Opening, Selecting
from graphpass.api.typed import selection
from graphpass.messages import steps


class InspectKeywords(Selecting, Listing, Opening, total=False):
    pass


@takes_keywords
@blames_malformed
def inspect(model: ModelSource, **given: Unpack[InspectKeywords]) -> Inspection:
    """Describe a model: signatures, functions, ops, weights, devices, versions and TPU clusters."""
    source = loaded(model, given)
    steps.begin("describing the model")
    found = summarise(source, chosen := selection(Keywords(InspectKeywords, given)))
    if (pattern := given.get("tensors")) is None:
        return found
    return replace(found, tensors=tensors_like(source, chosen, pattern))

"""`graphpass.plan`."""

from typing import Unpack

from graphpass.api import options
from graphpass.api.convert_options import convert_options
from graphpass.api.keywords import Keywords, takes_keywords
from graphpass.api.load import ModelSource, blames_malformed, loaded
from graphpass.conversion.prepare import prepare_conversion
from graphpass.messages import steps
from graphpass.planning.plan import Plan


class PlanKeywords(options.Planning, options.Feeding, options.Opening, total=False):
    pass


@takes_keywords
@blames_malformed
def plan(model: ModelSource, **given: Unpack[PlanKeywords]) -> Plan:
    """What `convert` would do, without writing or executing anything.

    Test data is accepted so that one set of options serves both; no plan depends on it.
    """
    source, keywords = loaded(model, given), Keywords(PlanKeywords, given)
    steering = convert_options(source, keywords, given.get("converter_options"))
    steps.begin("planning")
    return prepare_conversion(source, steering).plan

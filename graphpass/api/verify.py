"""`graphpass.verify`."""

from typing import Unpack

from graphpass.api import options
from graphpass.api.keywords import Keywords, takes_keywords
from graphpass.api.load import ModelSource, load_pair
from graphpass.api.typed import verify_options
from graphpass.runtime import warm_up
from graphpass.verification import Verification


class VerifyKeywords(
    options.Selecting,
    options.Feeding,
    options.Comparing,
    options.Gating,
    options.Proving,
    options.Connecting,
    total=False,
):
    pass


@takes_keywords
def verify(
    before: ModelSource, after: ModelSource, **given: Unpack[VerifyKeywords]
) -> Verification:
    """Prove two models equal if that can be done, and compare their outputs in child processes.

    A mismatch is a verdict, not an exception, so `strict` matters only to the command. Raises
    `GraphpassError` for options that do not fit, and for a model that could reach outside itself
    unless `trust` is set.
    """
    if not given.get("prove_only"):
        warm_up()
    from graphpass.measuring.verdict import verified_on_data

    checks = verify_options(Keywords(VerifyKeywords, given))
    old, new = load_pair(before, after, given)
    return verified_on_data(old, new, checks, given.get("progress"))

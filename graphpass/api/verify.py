"""`graphpass.verify`."""

from graphpass.analysis.selection import Selection
from graphpass.api.keywords import (
    Feed,
    Names,
    Progress,
    Shapes,
    Sizes,
    selection_of,
    shapes_of,
    sizes,
)
from graphpass.api.load import ModelSource, load
from graphpass.verification import DEFAULT_TIMEOUT, Verification, VerifyOptions


def verify(
    before: ModelSource,
    after: ModelSource,
    *,
    tags: Names = None,
    signature: Names = None,
    inputs: Names = None,
    outputs: Names = None,
    feed: Feed = None,
    shape: Shapes = None,
    test_batches: Sizes | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    trust: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    master: str | None = None,
    progress: Progress = None,
) -> Verification:
    """Run two models on the same feeds, in child processes, and compare their outputs.

    A mismatch is a verdict, not an exception. Raises `GraphpassError` for options that do not
    fit, and for a model that could reach outside itself unless `trust` is set.
    """
    from graphpass.runtime import warm_up

    warm_up()
    from graphpass.verification.verifier import verify_models

    selection = selection_of(tags, signature, inputs, outputs)
    options = verify_options(
        selection, feed, shape, test_batches, rtol, atol, trust, timeout, master
    )
    return verify_models(load(before), load(after), options, progress)


def verify_options(
    selection: Selection,
    feed: Feed,
    shape: Shapes,
    test_batches: Sizes | None,
    rtol: float | None,
    atol: float | None,
    trust: bool,
    timeout: float,
    master: str | None = None,
) -> VerifyOptions:
    batches = None if test_batches is None else sizes(test_batches, "--test-batches")
    shapes = shapes_of(shape)
    return VerifyOptions(selection, feed, shapes, batches, rtol, atol, trust, timeout, master)

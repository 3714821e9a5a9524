"""A verification, then the rest of the user's data, and then the gates."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

from graphpass.ir import Model
from graphpass.measuring.gates import failed_gate
from graphpass.messages.errors import GraphpassError
from graphpass.verification import Verification, VerifyOptions, verifier
from graphpass.verification.feeds.batches import largest_request
from graphpass.verification.result import Loss


def verified_on_data(
    before: Model, after: Model, options: VerifyOptions, progress: Callable[[str], None] | None
) -> Verification:
    """As `verify_models`. A gate that fails makes the verdict "different"."""
    if options.feeds:
        limits = (largest_request(meta) for model in (before, after) for meta in model.metagraphs)
        options = replace(options, most_rows=min([options.most_rows, *filter(None, limits)]))
    found = verifier.verify_models(before, after, options, progress)
    outputs = [output for one in found.comparisons for output in one.outputs]
    if options.feeds and outputs and not any(one.problem for one in found.comparisons):
        # A proof alone is over before this would have loaded.
        from graphpass.measuring.on_data import with_all_rows

        if found.verdict == "different":
            with contextlib.suppress(GraphpassError):
                found = with_all_rows(found, before, after, options, progress)
        elif found.verdict != "not-run":
            found = with_all_rows(found, before, after, options, progress)
    if found.verdict in ("different", "not-run"):
        return found
    errors = [*(one.max_abs_error or 0 for one in outputs), *(r.error for r in found.worst_rows)]
    loss = found.loss or Loss(max(errors, default=0), None, 0, not options.feeds)
    if failure := failed_gate(loss, options):
        return replace(found, verdict="different", reason=failure, _is_gated=True)
    return found

"""Load one model under each loader, and send each signature requests. This is `audit --run`."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

from graphpass.analysis.selection import select_signatures
from graphpass.auditing.audited_graph import AuditedGraph
from graphpass.auditing.hit import Hit, Severity, Stage
from graphpass.datasets.wanted import MisfitError
from graphpass.messages.errors import GraphpassError
from graphpass.messages.wording import listed
from graphpass.runtime import Cause, ChildError, Loader
from graphpass.verification.feeds import given
from graphpass.verification.feeds.maker import FeedMaker
from graphpass.verification.judging.weakness import nan_outputs
from graphpass.verification.options import VerifyOptions
from graphpass.verification.running.search import find_trials
from graphpass.verification.running.subject import (
    Loaded,
    SelectedModel,
    loaded,
    require_harmless,
    runnable,
    subject_of,
)

_BATCHES = (1, 3)


def serving_failures(audited: AuditedGraph, options: VerifyOptions) -> list[tuple[Stage, Hit]]:
    """Raises `GraphpassError` for a model that may not be run, and for a feed that does not fit."""
    model, meta = audited.model, audited.meta
    signatures = tuple(audited.signatures.values())
    if not signatures and model.kind != "savedmodel":
        signatures = select_signatures(model, meta, options.selection)
    subject = subject_of(model, meta, signatures)
    if model.kind == "savedmodel":
        # A server runs the init op, and no other initialiser.
        subject = replace(subject, initializers=())
    if not options.trust:
        require_harmless(subject)
    makers = list(given.makers(meta, subject.entries.values(), options))
    subject = subject if audited.target == "cpu" else runnable(subject)
    found = _failures(subject, "v1", makers, options)
    # Where a session fails too, Python's loader would mostly say the same again.
    if "v2" in subject.loaders and all(hit.severity == "warning" for _, hit in found):
        known = {hit.message for _, hit in found}
        found += (
            (
                stage,
                hit._replace(
                    message=f"with tf.saved_model.load, {hit.message}", severity="warning"
                ),
            )
            for stage, hit in _failures(subject, "v2", makers, options)
            if hit.message.partition(":")[0] not in {text.partition(":")[0] for text in known}
        )
    return found


def _failures(
    subject: SelectedModel, loader: Loader, makers: Iterable[FeedMaker], options: VerifyOptions
) -> list[tuple[Stage, Hit]]:
    try:
        with loaded(subject, loader, options.timeout) as server:
            own = (replace(maker, meta=subject.meta) for maker in makers)
            return [("request", hit) for maker in own for hit in _requests(server, maker, options)]
    except ChildError as error:
        if error.cause is Cause.NOT_STARTED:
            raise GraphpassError(f"{subject.model.label} was not run: {error}") from error
        return [("load", Hit(f"loading fails: {error}", node=error.node or ""))]


def _requests(server: Loaded, maker: FeedMaker, options: VerifyOptions) -> Iterator[Hit]:
    entry, nodes = maker.entry, maker.meta.graph.nodes
    label = entry.label
    named = (*entry.signature.fed, *entry.signature.fetched)
    try:
        if absent := [str(ref) for ref in named if ref.node not in nodes]:
            server.runner.run({}, absent)
        found = find_trials(server, maker, options.test_batches or _BATCHES, few=True)
        for source in options.feeds if len(maker.fixed) == len(entry.inputs) else ():
            with contextlib.suppress(MisfitError):
                for feed, places, _ in islice(
                    given.batches(maker.meta, entry, source, options), 1, None
                ):
                    label = f"{entry.label}, given {places[0]} to {places[-1]} of the feed,"
                    server.answer(entry.name, feed)
    except ChildError as error:
        severity: Severity = "error"
        fix = ""
        if error.cause is Cause.BAD_REQUEST and _needs_real_data(maker):
            severity, fix = "warning", "If the test data is at fault, pass --feed or --shape."
        yield Hit(f"{label} fails: {error}", "", error.node or "", severity, fix)
        return
    if any(trial.batch is not None for trial in found.answers):
        for batch, cause in found.refused.items():
            yield Hit(f"{entry.label} fails at batch {batch}: {cause}", severity="warning")
    for _, keys in nan_outputs(found.answers):
        yield Hit(f"{entry.label} gives only NaN for {listed(keys)}", severity="warning")


def _needs_real_data(maker: FeedMaker) -> bool:
    """Whether the model may rightly refuse all that we generate, as it would a malformed file."""
    ports = (port for key, port in maker.entry.inputs.items() if key not in maker.fixed)
    return any("float" not in port.dtype or port.shape is None for port in ports)

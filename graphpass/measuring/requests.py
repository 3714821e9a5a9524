"""The requests that a model is measured on: the user's, or else made up."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from graphpass.datasets.wanted import MisfitError
from graphpass.ir import Model
from graphpass.messages.errors import GraphpassError
from graphpass.messages.wording import printable
from graphpass.runtime import ChildError
from graphpass.verification import VerifyOptions
from graphpass.verification.feeds import given
from graphpass.verification.feeds.maker import FeedMaker, Recipe
from graphpass.verification.feeds.ports import Entry, Feed
from graphpass.verification.running import sides
from graphpass.verification.running.search import Accepted, find_trials
from graphpass.verification.running.subject import (
    Loaded,
    SelectedModel,
    loaded,
    require_harmless,
    runnable,
)


class UnrunnableError(GraphpassError):
    """No request that the model answers was found."""


class Request(NamedTuple):
    """`source` is the position of its data set among the feeds, and `places` name its rows.

    For a model with a fixed batch size, repeated rows have `filled` it up to so many.
    """

    entry: str
    feed: Feed
    source: int = 0
    places: Sequence[str] = ()
    filled: int | None = None

    def examples(self, entry: Entry) -> int:
        """The first size that its inputs share, unless that is fixed and no batch's."""
        firsts = {value.array.shape[0] for value in self.feed.values() if value.array.ndim}
        outputs = {port.shape[0] if port.shape else None for port in entry.outputs.values()}
        declared = {(entry.inputs[key].shape or (None,))[0] for key in self.feed}
        is_batch = len(firsts) == 1 and (None in declared or not firsts.isdisjoint(outputs))
        return max(firsts.pop(), 1) if is_batch else 1


def subject_for(model: Model, options: VerifyOptions) -> SelectedModel:
    """The chosen part of a model, ready to run here. Raises `GraphpassError`."""
    subject = sides.selected(model, options.selection)
    if not options.trust:
        require_harmless(subject)
    return runnable(subject)


def typical_request(subject: SelectedModel, options: VerifyOptions) -> Request:
    """One row, or the first of --test-batches, for the signature that the user's data is for."""
    batches = (options.test_batches or (1,))[:1]
    options = replace(options, test_batches=batches)
    makers = [
        m for m in given.makers(subject.meta, subject.entries.values(), options) if m.entry.outputs
    ]
    makers.sort(
        key=lambda one: (
            not one.fixed,
            bool(subject.writing_outputs[one.entry.name]),
            one.entry.name != "serving_default",
        )
    )
    if makers and makers[0].fixed and len(makers[0].fixed) == len(makers[0].entry.inputs):
        return Request(makers[0].entry.name, makers[0].fixed)
    causes = ["it has no outputs"] * (not makers)
    try:
        with loaded(subject, "v1", options.timeout) as running:
            for maker in makers:
                try:
                    found = find_trials(running, replace(maker, further=()), batches, few=True)
                    return Request(maker.entry.name, next(iter(found.answers)).feed)
                except ChildError as error:
                    causes.append(f"{maker.entry.label} fails: {error}")
    except ChildError as error:
        causes.append(f"it does not load: {error}")
    raise UnrunnableError(
        f"{subject.model.label} cannot be measured here, as {printable(causes[0])}; if the test "
        "data is at fault, pass --feed or --shape"
    )


def data_requests(
    running: Loaded, names: Sequence[str], options: VerifyOptions
) -> Iterator[Request]:
    """Every batch of every feed, for each of these entries that it fits."""
    meta = running.subject.meta
    for number, source in enumerate(options.feeds):
        for entry in map(running.subject.entries.__getitem__, names):
            shapes, found = given.fit_shapes(entry, options.shapes), Accepted({}, {})
            with contextlib.suppress(MisfitError):
                for feed, places, filled in given.batches(meta, entry, source, options):
                    if len(feed) < len(entry.inputs):
                        maker = FeedMaker(meta, entry, shapes, feed)
                        found = (
                            found if found.answers else find_trials(running, maker, None, few=True)
                        )
                        rows = max(len(v.array) if v.array.ndim else 1 for v in feed.values())
                        feed = maker.make(found.recipe or Recipe(), rows, "unit", 0, found.words)
                    yield Request(entry.name, feed, number, places, filled)

"""Run one model on a given feed, for the tools that compare it with recorded outputs."""

from graphpass.ir import Model
from graphpass.messages.errors import GraphpassError, OptionError
from graphpass.messages.wording import listed, printable
from graphpass.runtime import Array, ChildError, Loader
from graphpass.verification.feeds import given
from graphpass.verification.options import VerifyOptions
from graphpass.verification.running import sides
from graphpass.verification.running.subject import loaded, require_harmless, runnable


def run_model(model: Model, options: VerifyOptions, loader: Loader = "v1") -> dict[str, Array]:
    """The outputs, by key, of the one selected signature on the first batch of its feed.

    A TPU model is lowered first. Raises `GraphpassError`.
    """
    subject = sides.selected(model, options.selection)
    if not options.trust:
        require_harmless(subject)
    if len(subject.entries) > 1:
        raise OptionError(f"{model.label} has several signatures; choose one with --signature")
    (entry,) = subject.entries.values()
    feed = given.makers(subject.meta, [entry], options)[0].fixed
    if missing := [key for key in entry.inputs if key not in feed]:
        raise OptionError(f"--feed lacks {listed(missing)}; add an array for each input")
    try:
        with loaded(runnable(subject), loader, options.timeout) as running:
            return {key: value.array for key, value in running.answer(entry.name, feed).items()}
    except ChildError as error:
        raise GraphpassError(f"{model.label} cannot run here: {printable(error)}") from error

"""`graphpass.profile`."""

from pathlib import Path
from typing import Unpack

from graphpass.api import options
from graphpass.api.keywords import Keywords, takes_keywords
from graphpass.api.load import ModelSource, blames_malformed, loaded
from graphpass.api.typed import verify_options
from graphpass.api.values import OptionalPath
from graphpass.devices.clusters import uses_tpu
from graphpass.measuring.layers import Account, typical_steps
from graphpass.measuring.machine import cpu_name
from graphpass.measuring.requests import subject_for, typical_request
from graphpass.measuring.result import Profile
from graphpass.measuring.timing import Contender, size_of, traced
from graphpass.messages.errors import OptionError
from graphpass.messages.wording import listed, printable
from graphpass.runtime import ChildError, warm_up


class ProfileKeywords(options.Selecting, options.Feeding, options.Running, total=False):
    pass


@takes_keywords
@blames_malformed
def profile(
    model: ModelSource, *, report: OptionalPath = None, **given: Unpack[ProfileKeywords]
) -> Profile:
    """Where the time and the memory of one request go, by layer, on this machine's CPU.

    The request has one row, unless `test_batches` or `shape` says otherwise. `report` is a page
    with the times drawn on the graph. Raises `GraphpassError` for a model that does not run here.
    """
    warm_up()
    checks, say = verify_options(Keywords(ProfileKeywords, given)), given.get("progress")
    source = loaded(model, given)
    if report is not None:
        from graphpass.api.report import check_report

        check_report(Path(report), source, None)
    subject = subject_for(source, checks)
    if say:
        say("timing each op")
    request, own = typical_request(subject, checks), Contender(subject, size_of(source))
    try:
        steps = typical_steps(traced(own, request, checks.timeout))
    except ChildError as error:
        raise OptionError(
            f"{source.label} fails on the request to measure with ({printable(error)}); pass a "
            "--feed that it accepts"
        ) from error
    entry = subject.entries[request.entry]
    account, examples = Account(subject.meta, entry, request.feed, steps), request.examples(entry)
    layers = account.layers(examples)
    notes = ["TPU clusters are emulated on CPU"] * bool(
        uses_tpu(source.metagraph(checks.selection.tags))
    )
    if account.guessed:
        notes.append(f"the arithmetic of {listed(account.guessed, 3)} rests on a guessed size")
    found = Profile(
        source.label,
        request.entry or None,
        cpu_name(),
        {key: value.array.shape for key, value in request.feed.items()},
        examples,
        own.measurement,
        sum(layer.parameters for layer in layers),
        sum(layer.multiply_adds for layer in layers),
        layers,
        tuple(notes),
    )
    if report is not None:
        from graphpass.pictures.timed import profile_picture

        picture = profile_picture(found, subject.meta, entry.signature, account.times_by_node())
        picture.write(Path(report), source.files.readers)
    return found

"""How much a rewrite that rounds otherwise has changed the answers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from graphpass.proof.result import Proof
from graphpass.verification.compare import Gap
from graphpass.verification.judging.answers import Output, agreement
from graphpass.verification.judging.rounds import Round
from graphpass.verification.options import VerifyOptions
from graphpass.verification.result import Loss
from graphpass.verification.tolerance import BFLOAT16_AGREEMENT

STORED_NARROW = ("int8", "float16")


def allowing_for_weights(options: VerifyOptions, proof: Proof) -> VerifyOptions:
    """`options` where the proof has found weights to be BEFORE's, rounded.

    A small column then follows the errors of the large ones, as in a softmax.
    """
    claims = {difference.claim for difference in proof.differences}
    form = next((form for form in STORED_NARROW if form in claims), None)
    return replace(options, narrow=f"{form} weights", by_column=False) if form else options


def loss_of(rounds: Sequence[Round], *, generated: bool) -> Loss:
    """The worst over all outputs."""
    pooled = _pooled(rounds).values()
    errors = [gap.absolute or 0.0 for own in pooled for gap in own]
    choosing = [own for own in pooled if agreement(own) is not None]
    worst = min(choosing, key=lambda own: agreement(own) or 0, default=[])
    rows = sum(gap.choices for gap in worst)
    return Loss(max(errors, default=0.0), agreement(worst), rows, generated)


def disagreements(rounds: Sequence[Round]) -> Iterator[str]:
    """Say which outputs passed although rounding changed what a caller would decide by."""
    for (_, key), own in _pooled(rounds).items():
        if (share := agreement(own)) is None:
            continue
        if any(gap.absolute is None for gap in own):
            yield f"output {key} agrees in only {share:.1%} of its elements"
        elif share < BFLOAT16_AGREEMENT:
            yield f"output {key} keeps its largest element in only {share:.1%} of its rows"


def _pooled(rounds: Sequence[Round]) -> dict[Output, list[Gap]]:
    """A feed that went through both loaders counts once."""
    found: dict[Output, dict[object, Gap]] = {}
    for one in reversed([one for one in rounds if one.threads == 1]):
        for output in one.gaps.keys() - one.unrepeatable:
            found.setdefault(output, {}).update(one.gaps[output].items())
    return {output: list(own.values()) for output, own in sorted(found.items())}

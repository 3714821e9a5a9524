"""What a proof leaves to be run: the chosen signatures, and the others that it does not cover."""

from dataclasses import replace
from typing import Any

from graphpass.ir import Ref
from graphpass.proof.prove import Side, prove
from graphpass.proof.result import Difference, Proof
from graphpass.runtime import Array, ChildError
from graphpass.runtime.evaluation import evaluated
from graphpass.verification.feeds.ports import entry_of
from graphpass.verification.options import VerifyOptions
from graphpass.verification.running.subject import (
    SelectedModel,
    UntrustedModelError,
    require_harmless,
)


def proof_of(
    before: SelectedModel, after: SelectedModel, options: VerifyOptions, *, wired: bool
) -> Proof:
    """Both models are as they were given, not lowered."""
    sides = (
        Side(side.model, side.meta, tuple(entry.signature for entry in side.entries.values()))
        for side in (before, after)
    )

    def evaluate(*graph: Any) -> dict[Ref, Array]:
        producer = before.meta.graph_source.versions.producer
        try:
            return evaluated(*graph, producer=producer, timeout=options.timeout)
        except ChildError:
            return {}

    return prove(
        *sides,
        checks=options.keeps_checks,
        audited=options.is_audited and wired,
        wired=wired,
        evaluate=None if options.prove_only else evaluate,
    )


def described(difference: Difference) -> str:
    """The difference, with the place at which a reader will find it."""
    place = difference.before or difference.after
    if place is None:
        return difference.detail
    where = f" in function {place.function}" if place.function else ""
    side = "BEFORE" if difference.before else "AFTER"
    return f"{difference.detail}, at {place.node} ({place.op}){where} of {side}"


def with_unproved(
    before: SelectedModel, after: SelectedModel, proof: Proof, *, trust: bool
) -> tuple[SelectedModel, SelectedModel]:
    """Both sides, with each other signature that both have and that may have changed."""
    for name in before.meta.signatures:
        if name in (*proof.proved, *before.entries) or name not in after.meta.signatures:
            continue
        wider = _with_signature(before, name), _with_signature(after, name)
        try:
            for side in () if trust else wider:
                require_harmless(side)
        except UntrustedModelError:
            continue
        before, after = wider
    return before, after


def without(subject: SelectedModel, names: list[str]) -> SelectedModel:
    return replace(subject, entries={n: e for n, e in subject.entries.items() if n not in names})


def _with_signature(subject: SelectedModel, name: str) -> SelectedModel:
    entry = entry_of(subject.meta, subject.meta.signatures[name])
    return replace(subject, entries={**subject.entries, name: entry})

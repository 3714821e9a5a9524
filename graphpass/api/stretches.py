"""Verifying a run of passes piece by piece, from one change of the interface to the next."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from graphpass import ir
from graphpass.analysis.selection import Selection, select
from graphpass.api.pipeline import Pipeline
from graphpass.auditing.fusion import wrong_fusions
from graphpass.edit.context import context_of
from graphpass.edit.relation import Edit
from graphpass.messages.errors import OptionError
from graphpass.messages.wording import listed
from graphpass.proof.result import Proof
from graphpass.transforms.edit_checks import core_views, mixed_rows, relations, selection_of
from graphpass.transforms.fusion_guards import fusions
from graphpass.transforms.outcome import Outcome
from graphpass.verification import Verification, VerifyOptions
from graphpass.verification.judging.rounding import as_precise_as

_WORST_FIRST = ("different", "not-run", "weak", "close", "equal")


@dataclass
class Stretch:
    """Passes that keep the interface, from `start` to `end`, and what they mean for verification.

    `reference` is the start with the inputs fixed that `bind` has fixed, which are `bound`.
    `runnable` is the model after the last pass that may have made it run on a CPU, which `mending`
    lead up to. `widened` says that a pass computes more precisely than the start.
    """

    start: ir.Model
    reference: ir.Model
    selection: Selection
    end: ir.Model
    runnable: ir.Model | None = None
    mending: Sequence[str] = ()
    widened: bool = False
    keeps_checks: bool = True
    mends_fusion: bool = False
    bound: tuple[str, ...] = ()

    def follow(self, outcome: Outcome, model: ir.Model, changing: Sequence[str]) -> None:
        self.end, self.bound = model, (*self.bound, *outcome.bound)
        self.widened |= outcome.adds_precision
        self.keeps_checks &= not outcome.drops_checks
        self.mends_fusion |= outcome.mends_fusion
        if outcome.makes_runnable:
            self.runnable, self.mending = model, changing

    @property
    def is_idle(self) -> bool:
        is_same = self.end.metagraphs[0] in self.start.metagraphs
        return is_same and self.end.files == self.start.files

    def verified(self, pipeline: Pipeline, end: ir.Model, checks: VerifyOptions) -> Verification:
        inputs = tuple(t for t in self.selection.inputs if ir.Ref.parse(t).node not in self.bound)
        checks = replace(
            checks,
            selection=replace(self.selection, inputs=inputs),
            keeps_checks=self.keeps_checks,
            mends_fusion=self.mends_fusion,
        )
        if not self.bound:
            return self._compared(pipeline, self.start, end, checks)
        found = self._compared(pipeline, self.reference, end, checks)
        warning = f"BEFORE is the original with {listed(self.bound)} fixed as `bind` was told"
        return replace(found, warnings=(warning, *found.warnings))

    def _compared(
        self, pipeline: Pipeline, source: ir.Model, candidate: ir.Model, checks: VerifyOptions
    ) -> Verification:
        """Where only the runnable model runs here, the later passes are compared with that."""
        meta = source.metagraph(checks.selection.tags) if self.widened else None
        found = pipeline.compared(
            source, candidate, as_precise_as(meta, checks) if meta else checks
        )
        if found._before_failure and found.proof and found.proof.status == "proved":
            loaded = pipeline.compared(candidate, candidate, checks)
            if loaded.verdict == "equal":
                warning = (
                    f"BEFORE {found._before_failure}; AFTER is proved equal, loads and answers"
                )
                return replace(loaded, proof=found.proof, warnings=(warning, *loaded.warnings))
        if self.runnable is None or found._before_failure is None:
            return found
        second = pipeline.compared(self.runnable, candidate, checks)
        if failure := second._before_failure:
            return replace(second, reason=f"after {self.mending[-1]}, it still {failure}")
        if second.verdict in ("not-run", "different"):
            return second
        reason = (
            f"the result loads and answers, but the work of {listed(self.mending)} was not "
            f"compared with anything: {found.reason}"
        )
        reasons = "; ".join(filter(None, (reason, second.reason)))
        return replace(second, verdict="weak", reason=reasons)


def verified_in_turn(
    pipeline: Pipeline, stretches: Sequence[Stretch], edits: Sequence[Edit], candidate: ir.Model
) -> Verification:
    """Each of `edits` lies between two of `stretches`. `candidate` is the file that was written."""
    checks, last = pipeline.options.checks, stretches[-1]
    if not edits and last.is_idle:
        names = tuple(one.name for one in select(last.start, last.selection)[1])
        warning = "no pass changed the model, so it was not run"
        return Verification("equal", warnings=(warning,), proof=Proof("proved", proved=names))
    found: list[Verification] = []
    for one in _pieces(pipeline, stretches, edits, candidate, checks):
        found.append(one)
        if one.verdict in ("different", "not-run"):
            break
    return _together(found)


def _pieces(
    pipeline: Pipeline,
    stretches: Sequence[Stretch],
    edits: Sequence[Edit],
    candidate: ir.Model,
    checks: VerifyOptions,
) -> Iterator[Verification]:
    last, is_exposed = stretches[-1], False

    def shown(before: ir.Model, after: ir.Model, selection: Selection) -> Verification:
        """By a proof alone where there is one. The last piece runs everything."""
        own = replace(
            checks, selection=selection, feeds=(), shapes={}, is_audited=True, master=None
        )
        found = pipeline.compared(before, after, replace(own, prove_only=True))
        is_settled = checks.prove_only or (found.verdict == "equal" and not is_exposed)
        return found if is_settled else pipeline.compared(before, after, own)

    for stretch, edit in zip(stretches, edits, strict=False):
        if not stretch.is_idle:
            try:
                yield stretch.verified(pipeline, edit.source, checks)
            except OptionError:
                # The user's data is for the interface as it ends up.
                yield stretch.verified(pipeline, edit.source, replace(checks, feeds=(), shapes={}))
        # Such a model is to answer as it was served, and not as its ops say.
        is_exposed = not checks.prove_only and bool(fusions(context_of(edit.source), wrong_fusions))
        if edit.flat is not edit.source:
            names = tuple(dict.fromkeys(core.old for core in edit.cores if core.old))
            yield shown(
                edit.source, edit.flat, Selection(signatures=names) if names else stretch.selection
            )
        core = shown(*views) if (views := core_views(edit)) else Verification("equal")
        is_proved = core.proof is None or core.proof.status == "proved"
        yield replace(core, relations=tuple(relations(edit, proved=is_proved)))
        is_written = edit is edits[-1] and last.is_idle
        if edit.opened.metagraphs != edit.result.metagraphs and not is_written:
            yield shown(edit.opened, edit.result, selection_of(edit.signatures))
    if edits and last.is_idle:
        made = {one.name for edit in edits for one in edit.signatures}
        chosen = [one for one in select(last.start, last.selection)[1] if one.name in made]
        own = replace(checks, selection=selection_of(chosen), is_audited=True)
        found = pipeline.compared(
            edits[-1].opened, candidate, replace(own, mends_fusion=not is_exposed)
        )
        failure = found._before_failure
        yield replace(found, reason=f"the edited model {failure}") if failure else found
    else:
        yield last.verified(pipeline, candidate, checks)
    for edit in () if checks.prove_only else edits:
        yield from (Verification("different", cause) for cause in mixed_rows(edit, checks))


def _together(found: Sequence[Verification]) -> Verification:
    """The worst verdict, with all the evidence."""
    worst = min(reversed(found), key=lambda one: _WORST_FIRST.index(one.verdict))
    if len(found) == 1:
        return worst
    proofs = [one.proof for one in found if one.proof]
    is_proved = all(proof.status == "proved" for proof in proofs)
    proof = Proof(
        "proved" if is_proved else "not-proved",
        tuple(dict.fromkeys(line for proof in proofs for line in proof.assumptions)),
        tuple(difference for proof in proofs for difference in proof.differences),
        proofs[-1].proved if proofs and is_proved else (),
    )
    reasons = (one.reason for one in found if one.verdict == worst.verdict and one.reason)
    return replace(
        worst,
        reason="; ".join(dict.fromkeys(reasons)) or None,
        warnings=tuple(dict.fromkeys(line for one in found for line in one.warnings)),
        comparisons=tuple(each for one in found for each in one.comparisons),
        proof=proof,
        feeds=max(one.feeds for one in found),
        rows=max(one.rows for one in found),
        loss=next((one.loss for one in found if one.loss), None),
        relations=tuple(each for one in found for each in one.relations),
    )

"""What follows every rewrite: audit, write aside, verify, rehearse, report, move into place."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from graphpass.api.evidence import Evidence, RehearsalError, VerificationError
from graphpass.api.keywords import Keywords
from graphpass.api.load import ModelSource, load, require_well_formed
from graphpass.api.typed import verify_options
from graphpass.api.values import Progress
from graphpass.auditing.checks.state import missing_checkpoint
from graphpass.auditing.engine import examine, introduced_errors
from graphpass.auditing.findings import Audit
from graphpass.io.read import read_model
from graphpass.io.shards import require_shards
from graphpass.io.write import EarlyCopies, check_output, copying_early, staged
from graphpass.ir import Model
from graphpass.messages import steps
from graphpass.messages.errors import NotApplicableError, OptionError
from graphpass.messages.wording import printable
from graphpass.rehearsal.result import Rehearsal
from graphpass.verification import Verification, VerifyOptions

_NO_VARIABLES = (
    "its variables folder is missing, so copy the whole model again; with --no-verify, the output "
    "would have no weights either"
)


@dataclass(frozen=True)
class RewriteOptions:
    """What is to become of a rewrite's result."""

    checks: VerifyOptions
    output: Path | None = None
    force: bool = False
    report: Path | None = None
    verify: bool = True
    rehearse: bool = False
    progress: Progress = None
    names_folder: bool = False

    def __post_init__(self) -> None:
        if not self.verify and (self.checks.prove_only or self.checks.strict):
            flag = "--prove-only" if self.checks.prove_only else "--strict"
            raise OptionError(f"{flag} cannot be combined with --no-verify; use one")
        if self.rehearse and self.checks.prove_only:
            raise OptionError("--prove-only executes nothing, so leave out it or --rehearse")

    @property
    def passing(self) -> tuple[str, ...]:
        """The verdicts under which the result is written."""
        return ("equal", "close", *["weak"] * (not self.checks.strict))

    @classmethod
    def of(cls, keywords: Keywords) -> "RewriteOptions":
        is_folder = str(keywords.given.get("output")).endswith(("/", os.sep))
        return cls(verify_options(keywords), **keywords.fields_of(cls), names_folder=is_folder)


@dataclass(frozen=True)
class Rewrite:
    """A rewrite's result, and what is particular to checking it.

    `verb` and `advice` are for the message of a failed verification. `verify` replaces the plain
    comparison with the source. `write_report` gets the page's path and the evidence. A rewrite that
    `may_add_errors` is written whatever its audit says.
    """

    model: Model
    verb: str
    checks: VerifyOptions
    advice: str = ""
    verify: Callable[[Model], Verification] | None = None
    write_report: Callable[[Path, Evidence], None] | None = None
    may_add_errors: bool = False


@dataclass(frozen=True)
class Pipeline:
    """Takes a rewrite of `source` through the checks and to its files."""

    source: Model
    options: RewriteOptions
    early: EarlyCopies

    def say(self, step: str) -> None:
        if self.options.progress is not None:
            self.options.progress(step)

    def named(self, model: Model, otherwise: str = "") -> Model:
        """`model`, which is not written yet, under the name that it will have."""
        name = self.options.output or (Path(otherwise) if otherwise else model.files.given)
        return replace(model, files=replace(model.files, given=name))

    def compared(self, before: Model, after: Model, checks: VerifyOptions) -> Verification:
        # It loads NumPy, which takes a tenth of a second that --no-verify should not pay.
        from graphpass.measuring.verdict import verified_on_data

        return verified_on_data(before, after, checks, self.options.progress)

    def finish(self, rewrite: Rewrite) -> Evidence:
        """Raises `GraphpassError`, and leaves no output, unless every check passes."""
        options = self.options
        audit, verification, rehearsal = self._audited(rewrite), None, None
        with self._pending(rewrite.model) as candidate:
            if options.verify and rewrite.verify:
                verification = rewrite.verify(candidate())
            elif options.verify:
                checks = replace(rewrite.checks, is_audited=not rewrite.may_add_errors)
                verification = self.compared(self.source, candidate(), checks)
            is_verified = verification is None or verification.verdict in options.passing
            if options.rehearse and is_verified:
                rehearsal = self._rehearsed(candidate(), rewrite.checks)
            evidence = Evidence(audit, verification, rehearsal)
            if options.report and rewrite.write_report:
                self.say(f"writing the report {options.report}")
                rewrite.write_report(options.report, evidence)
            if verification and not is_verified:
                label = self.source.label
                advice = rewrite.advice if verification.verdict == "different" else ""
                if rewrite.checks.prove_only and verification.verdict == "not-run":
                    advice = "leave out --prove-only to compare the models by running them"
                elif verification._before_failure and self._lacks_checkpoint():
                    advice = _NO_VARIABLES
                raise VerificationError(label, verification, advice, rewrite.verb)
            if rehearsal and rehearsal.verdict not in options.passing:
                raise RehearsalError(self.source.label, rehearsal)
        return evidence

    def _lacks_checkpoint(self) -> bool:
        findings, _ = examine(self.source, [missing_checkpoint])
        return any(finding.severity == "error" for finding in findings)

    def _audited(self, rewrite: Rewrite) -> Audit:
        """Raises `NotApplicableError` for errors that the source did not have."""
        model, source = self.named(rewrite.model), self.source
        steps.begin("auditing the result")
        findings, seen = examine(model)
        passed = all(finding.severity != "error" for finding in findings)
        for finding in () if passed or rewrite.may_add_errors else introduced_errors(source, model):
            if finding.code.startswith("STR"):
                require_well_formed(source)
            where = f" at node {finding.node}" if finding.node else ""
            raise NotApplicableError(
                f"{source.label}: the rewrite would add error {finding.code}{printable(where)} "
                f"({printable(finding.message)}), so nothing was written; "
                f"`graphpass explain {finding.code}` says more"
            )
        return Audit(tuple(findings), tuple(seen), passed)

    def _rehearsed(self, candidate: Model, checks: VerifyOptions) -> Rehearsal:
        from graphpass.rehearsal.rehearse import rehearse_model

        on_disk = self.options.output is not None
        checks = replace(checks, master=None)
        return rehearse_model(candidate, self.source, checks, on_disk=on_disk, progress=self.say)

    @contextlib.contextmanager
    def _pending(self, model: Model) -> Iterator[Callable[[], Model]]:
        """Yield a reader of the model's new files, which appear if the block succeeds."""
        if self.options.output is None:
            yield lambda: model
            return
        steps.begin(f"writing {self.options.output}")
        with staged(model, self.options.output, force=self.options.force, early=self.early) as path:
            yield lambda: read_model(path, like=model)


@contextlib.contextmanager
def rewriting(
    model: ModelSource, options: RewriteOptions, *, keeps_weights: bool, wraps: bool = False
) -> Iterator[Pipeline]:
    """Load the model, and refuse at once what would stop its rewrite from being written.

    The checkpoint of a rewrite that `keeps_weights` is copied while the block works. One that
    `wraps` the model makes a SavedModel of it.
    """
    if options.rehearse:
        from graphpass.runtime.tpu_host.install import require_installed

        require_installed()
    if (options.verify or options.rehearse) and not options.checks.prove_only:
        from graphpass.runtime import warm_up

        warm_up()
    source = load(model)
    if keeps_weights or options.verify or options.output is not None:
        require_shards(source)
    if options.output is not None:
        kind = "savedmodel" if wraps else source.kind
        if options.names_folder and kind != "savedmodel":
            raise OptionError(
                f"{printable(options.output)}/ names a folder, and {source.label} would be written "
                "as one file; name a file, or wrap it with `transform -p to-saved-model`"
            )
        check_output(replace(source, kind=kind), options.output, force=options.force)
    if options.report is not None:
        from graphpass.api.report import check_report

        check_report(options.report, source, options.output)
    with copying_early(source, options.output if keeps_weights else None) as early:
        yield Pipeline(source, options, early)

"""What every rewrite does last: write the result, check it, and only then let it appear."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from graphpass.api.load import require_well_formed
from graphpass.errors import GraphpassError, NotApplicableError
from graphpass.io.read import read_model
from graphpass.io.write import EarlyCopies, staged
from graphpass.ir import Model
from graphpass.rules.engine import examine, introduced_errors
from graphpass.rules.findings import Audit
from graphpass.verification import Verification
from graphpass.wording import printable

_MISMATCH = "--keep-on-host leaves a node out of the clusters"
_NARROWED = "--keep-float32 keeps a node precise, and --feed tests with real data"


class VerificationError(GraphpassError):
    """A rewrite was not shown to compute the same, so nothing was written.

    `verification` holds the evidence; its verdict is "different" or "not-run".
    """

    def __init__(
        self, label: str, verification: Verification, step: str = "", verb: str = "convert"
    ) -> None:
        self.verification = verification
        reason = printable(verification.reason)
        if verification.verdict == "different":
            self.exit_code = 1
            message = (
                f"{label}: the rewritten model failed verification, so nothing was written: "
                f"{reason}; {step or (_NARROWED if verification.tolerance else _MISMATCH)}"
            )
        else:
            step = f"pass --no-verify to {verb} it without this check"
            if "DataLoss" in reason:
                step = "its checkpoint is damaged, so copy or export the model again"
            message = f"{label} could not be verified, so nothing was written: {reason}; {step}"
        super().__init__(message)


def audited(source: Model, rewritten: Model, output: Path | None) -> Audit:
    """The audit of a rewrite. Raises `NotApplicableError` for errors that `source` did not have."""
    if output is not None:
        rewritten = replace(rewritten, files=replace(rewritten.files, given=output))
    findings, seen = examine(rewritten)
    passed = all(finding.severity != "error" for finding in findings)
    for finding in () if passed else introduced_errors(source, rewritten):
        if finding.code.startswith("STR"):
            require_well_formed(source)
        where = f" at node {finding.node}" if finding.node else ""
        raise NotApplicableError(
            f"{source.label}: the rewrite would add error {finding.code}{printable(where)} "
            f"({printable(finding.message)}), so nothing was written; "
            f"`graphpass explain {finding.code}` says more"
        )
    return Audit(tuple(findings), tuple(seen), passed)


@contextlib.contextmanager
def pending(
    model: Model, output: Path | None, *, force: bool, early: EarlyCopies = dict
) -> Iterator[Model]:
    """Yield the model as read back from its new files, which appear if the block succeeds.

    Without `output` nothing is written, and the model itself is yielded.
    """
    if output is None:
        yield model
        return
    with staged(model, output, force=force, early=early) as path:
        yield read_model(path)

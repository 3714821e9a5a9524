"""What the checks of a rewrite found, and the errors that carry it."""

from typing import NamedTuple

from graphpass.auditing.findings import Audit
from graphpass.messages.errors import GraphpassError, NotApplicableError
from graphpass.messages.wording import printable
from graphpass.planning.plan import Plan
from graphpass.rehearsal.result import Rehearsal
from graphpass.verification import Verification

_MISMATCH = "--keep-on-host leaves a node out of the clusters"
_WEAK = "pass a --feed that exercises this, or leave out --strict"
_NARROWED = "--keep-float32 keeps a node precise, and --feed tests with real data"


class Evidence(NamedTuple):
    """A check that was not asked for is None."""

    audit: Audit
    verification: Verification | None
    rehearsal: Rehearsal | None


class VerificationError(GraphpassError):
    """A rewrite was not shown to compute the same, so nothing was written.

    `verification` holds the evidence; its verdict is "different", "not-run" or, with `strict`,
    "weak".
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
        elif verification.verdict == "weak":
            self.exit_code = 1
            message = f"{label}: the comparison is weak, so nothing was written: {reason}; {_WEAK}"
        else:
            step = step or f"pass --no-verify to {verb} it without this check"
            if verification._is_damaged:
                step = "its checkpoint is damaged, so copy or export the model again"
            message = f"{label} could not be verified, so nothing was written: {reason}; {step}"
        super().__init__(message)


class RehearsalError(GraphpassError):
    """A rewrite did not pass on the simulated TPU host, so nothing was written.

    `rehearsal` holds the evidence; its verdict is "failed", "different", "not-checked" or, with
    `strict`, "weak".
    """

    def __init__(self, label: str, rehearsal: Rehearsal) -> None:
        self.rehearsal = rehearsal
        what, step = (
            "could not be rehearsed",
            "leave out --rehearse to convert it without this check",
        )
        if rehearsal.verdict == "weak":
            self.exit_code = 1
            what, step = "was rehearsed only weakly", _WEAK
        elif rehearsal.verdict != "not-checked":
            self.exit_code = 1
            what, step = "failed on the simulated TPU host once converted", _MISMATCH
        reason = printable(rehearsal.reason)
        super().__init__(f"{label} {what}, so nothing was written: {reason}; {step}")


class NothingToPlaceError(NotApplicableError):
    """The plan has no clusters, or too little work in them. `plan` says why."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(f"{plan.model}: {plan.refusal}")
        self.plan = plan

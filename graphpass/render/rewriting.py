"""What every rewrite reports of its checks."""

from pathlib import Path

from graphpass.auditing.findings import Audit
from graphpass.messages.wording import printable
from graphpass.rehearsal.result import Rehearsal
from graphpass.render.rehearsal import rehearsal_details, rehearsal_lead
from graphpass.render.text import first, joined, paragraphs
from graphpass.render.verification import verification_details, verification_lead
from graphpass.verification import Verification


def outcome_text(
    audit: Audit,
    verification: Verification | None,
    rehearsal: Rehearsal | None,
    *written: Path | str | None,
) -> str:
    """The verdicts, what they warn of, and the files."""
    lines = [
        verification_lead(verification) if verification else "not verified, as asked by --no-verify"
    ]
    lines += [rehearsal_lead(rehearsal)] if rehearsal else []
    lines.append(audit_summary(audit))
    return "\n".join([*lines, *(f"wrote {printable(path)}" for path in written if path)])


def evidence_text(verification: Verification | None, rehearsal: Rehearsal | None) -> str:
    """What the verdicts rest on."""
    return paragraphs(
        verification_details(verification) if verification else "",
        rehearsal_details(rehearsal) if rehearsal else "",
    )


def audit_summary(audit: Audit) -> str:
    """A line for each error and warning; `graphpass audit` gives their places and fixes."""
    lines = [
        f"{finding.severity} {finding.code}: {finding.message}"
        for finding in audit.findings
        if finding.severity != "note"
    ]
    return joined(first(lines, 5, "audit: ") or ["audit: no errors or warnings"])

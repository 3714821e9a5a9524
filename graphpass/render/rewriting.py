"""What every rewrite reports of its own audit."""

from graphpass.render.text import first, joined
from graphpass.rules.findings import Audit


def audit_summary(audit: Audit) -> str:
    """A line for each error and warning; `graphpass audit` gives their places and fixes."""
    lines = [
        f"{finding.severity} {finding.code}: {finding.message}"
        for finding in audit.findings
        if finding.severity != "note"
    ]
    return joined(first(lines, 5, "audit: ") or ["audit: no errors or warnings"])

"""Findings and rules as text."""

import textwrap
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from graphpass.messages.wording import counted
from graphpass.render.text import first, joined

if TYPE_CHECKING:
    from graphpass.auditing.findings import Audit, Finding, Place
    from graphpass.auditing.rule import Explanation

_PLACES_SHOWN = 8


def audit_text(audit: "Audit") -> str:
    by_graph: dict[tuple[str, tuple[str, ...]], list[Finding]] = {}
    for finding in audit.findings:
        by_graph.setdefault((finding.model, finding.tags), []).append(finding)
    lines = []
    for seen in audit.audited:
        facts = [f"tags {','.join(seen.tags)}"] if seen.tags else []
        facts.append(f"target {seen.target}")
        facts += [f"TensorFlow {audit.runtime}"] if audit.runtime else []
        found = by_graph.pop((seen.model, seen.tags), [])
        lines.append(f"{seen.model} ({'; '.join(facts)})")
        lines += [f"  {line}" for finding in found for line in _finding_lines(finding)]
    counts = Counter(finding.severity for finding in audit.findings)
    parts = [counted(counts[word], word) for word in ("error", "warning", "note") if counts[word]]
    summary = ", ".join(parts) or "no findings"
    if audit.accepted:
        summary += f"; {audit.accepted:,} accepted by the baseline"
    if audit.unreadable:
        summary += f"; {counted(len(audit.unreadable), 'model')} not audited"
    if audit.findings:
        summary += f" (`graphpass explain {audit.findings[0].code}` says more)"
    return joined([*lines, summary])


def audit_json(audit: "Audit") -> dict[str, Any]:
    """The result's fields, and `error` where the job could not all be done."""
    errors = "; ".join(model.error for model in audit.unreadable)
    return ({"error": errors} if errors else {}) | vars(audit)


def place_text(place: "Place") -> str:
    """The way to a node, from the top-level graph where there is one."""
    return " > ".join(filter(None, (*(place.call_path or (place.function,)), place.node)))


def explanation_text(explanation: "Explanation") -> str:
    lines = []
    for rule in explanation.rules:
        lines += [f"{rule.code} {rule.name} ({rule.family}, {rule.severity})", ""]
        for paragraph in (rule.summary, rule.explanation, f"Fix: {rule.fix}"):
            lines += [*textwrap.wrap(paragraph, 80, break_on_hyphens=False), ""]
    return joined(lines[:-1])


def listing_text(explanation: "Explanation") -> str:
    width = max(len(rule.name) for rule in explanation.rules)
    return joined(
        f"{rule.code}  {rule.severity:7}  {rule.name:{width}}  {rule.summary}"
        for rule in explanation.rules
    )


def _finding_lines(finding: "Finding") -> Iterator[str]:
    yield f"{finding.severity} {finding.code} {finding.name}: {finding.message}"
    places = [f"at {text}" for text in map(place_text, finding.places) if text]
    yield from first(places, _PLACES_SHOWN if finding.severity == "error" else 2, "    ")
    yield f"    fix: {finding.fix}"

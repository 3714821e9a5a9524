"""An audit as a SARIF 2.1.0 log, which code scanning services read."""

import hashlib
import json
import os
from collections import Counter
from pathlib import Path
from typing import Any
from urllib.parse import quote

from graphpass.auditing.baseline import mark_of
from graphpass.auditing.findings import Audit, Finding, Place
from graphpass.auditing.registry import RULES
from graphpass.auditing.rule import Rule
from graphpass.messages.wording import printable
from graphpass.render.audit import place_text

_SCHEMA = (
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
)
_MAX_RELATED = 100


def sarif_log(audit: Audit, version: str) -> dict[str, Any]:
    """One result for each finding, at the graph's file; its repeats are related locations."""
    uris = {seen.model: _uri(seen.file or seen.model) for seen in audit.audited}
    indices = {rule.code: index for index, rule in enumerate(RULES)}
    results, seen = [], Counter[str]()
    for finding in audit.findings:
        uri = uris[finding.model]
        identity = json.dumps([uri, finding.tags, mark_of(finding, finding.places[0])])
        seen[identity] += 1
        digest = hashlib.sha256(f"{identity}{seen[identity]}".encode()).hexdigest()
        # GitHub tells alerts apart by the second key alone.
        prints = {"graphpass/v1": digest, "primaryLocationLineHash": f"{digest[:16]}:1"}
        keys = {"ruleIndex": indices[finding.code], "partialFingerprints": prints}
        results.append(_result(finding, uri) | keys)
    failures = [{"level": "error", "message": _message(m.error)} for m in audit.unreadable]
    driver = {"name": "graphpass", "version": version, "rules": list(map(_descriptor, RULES))}
    invocation = {"executionSuccessful": not failures, "toolExecutionNotifications": failures}
    run = {"tool": {"driver": driver}, "invocations": [invocation], "results": results}
    return {"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}


def _descriptor(rule: Rule) -> dict[str, Any]:
    return {
        "id": rule.code,
        "name": rule.name,
        "shortDescription": {"text": rule.summary},
        "fullDescription": {"text": f"{rule.summary} {rule.explanation}"},
        "help": {"text": rule.fix},
        "defaultConfiguration": {"level": rule.severity},
        "properties": {"tags": [rule.family, *(["security"] if rule.family == "Safety" else [])]},
    }


def _result(finding: Finding, uri: str) -> dict[str, Any]:
    where = place_text(finding.places[0])
    more = f" and {len(finding.repeats):,} more" if finding.repeats else ""
    text = f"{where}{more}: {finding.message}" if where else finding.message
    related = finding.repeats[:_MAX_RELATED]
    return {
        "ruleId": finding.code,
        "level": finding.severity,
        "message": _message(f"{text}. {finding.fix}"),
        "locations": [_location(finding.places[0], uri)],
        "relatedLocations": [{"id": i, **_location(p, uri)} for i, p in enumerate(related)],
        "occurrenceCount": len(finding.places),
        "properties": {"callPath": list(map(printable, finding.call_path))},
    }


def _location(place: Place, uri: str) -> dict[str, Any]:
    # Viewers want a line, though a binary graph has none.
    physical = {"artifactLocation": {"uri": uri}, "region": {"startLine": 1}}
    names = [printable(name) for name in (place.function, place.node) if name]
    logical = [{"name": names[-1], "fullyQualifiedName": "::".join(names)}] if names else []
    return {"physicalLocation": physical, "logicalLocations": logical}


def _message(text: str) -> dict[str, str]:
    """In SARIF, brackets can make a link and braces a placeholder, so a model's are escaped."""
    plain = printable(text).replace("{", "{{").replace("}", "}}")
    if "](" in plain:
        plain = plain.replace("\\", "\\\\").replace("[", "\\[").replace("]", "\\]")
    return {"text": plain}


def _uri(file: str) -> str:
    path = Path(os.path.normpath(Path(file).absolute()))
    if path.is_relative_to(Path.cwd()):
        return quote(os.fsencode(path.relative_to(Path.cwd()).as_posix()))
    return path.as_uri()

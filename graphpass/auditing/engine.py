"""Apply rules to a model, and group what they find."""

import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from graphpass.analysis.selection import Selection, select_signatures
from graphpass.auditing.audited_graph import AuditedGraph
from graphpass.auditing.checks.target import SERVING_TAGS, inferred_target
from graphpass.auditing.findings import TARGETS, Audited, Finding, Place, Target
from graphpass.auditing.hit import SEVERITIES, Hit, Severity, Stage
from graphpass.auditing.registry import CHECKS, INCOMPLETE
from graphpass.auditing.rule import Check, Rule, transform
from graphpass.ir import MetaGraph, Model, Signature
from graphpass.ir.limits import require_within_limits
from graphpass.messages.errors import ModelError
from graphpass.schema.families import is_tpu_op

if TYPE_CHECKING:
    from graphpass.devices.topology import Topology

# What code that expects a well-formed graph raises on a malformed one.
_MALFORMED = (
    *(ArithmeticError, AttributeError, LookupError, ModelError),
    *(RuntimeError, StopIteration, TypeError, ValueError),
)
# The counter that tracing appends to a name, which differs from one export to the next,
# and a size or a path at the end of a message.
_SUFFIX = re.compile(r"_\d+(?![A-Za-z0-9])| \([\d,]+ bytes in all\)$|: the fixed path (?s:.*)")


def examine(
    model: Model,
    checks: Sequence[Check] = CHECKS,
    *,
    target: Target | None = None,
    runtime: str | None = None,
    topology: "Topology | None" = None,
    selection: Selection | None = None,
    run: Callable[[AuditedGraph], Sequence[tuple[Stage, Hit]]] | None = None,
) -> tuple[list[Finding], list[Audited]]:
    """The findings of each selected MetaGraph, gravest first. Only `run` executes it."""
    selection = selection or Selection()
    metas = model.metagraphs
    if selection.narrows or selection.tags is not None:
        metas = (model.metagraph(selection.tags),)
    findings, audited = [], []
    for meta in metas:
        require_within_limits(model.label, meta)
        chosen = select_signatures(model, meta, selection) if selection.narrows else None
        stated = None if len(metas) > 1 and _is_for_another(model, meta, target) else target
        first = meta is metas[0]
        subject = AuditedGraph(model, meta, "cpu", runtime, topology, chosen=chosen, first=first)
        subject = _subject(replace(subject, run=run), stated)
        findings += _findings(subject, checks)
        file = None if model.files.proto is None else str(model.files.proto)
        audited.append(Audited(_name(model), file, meta.tags, subject.target))
    return sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity)), audited


def introduced_errors(
    before: Model, after: Model, *, topology: "Topology | None" = None
) -> tuple[Finding, ...]:
    """The errors of a rewritten model that the original, judged for the same target, lacks.

    MetaGraphs are paired in order, and those that the rewrite left alone are skipped.
    """
    checks = [check for check in CHECKS if check.rule.severity == "error"]
    found: list[Finding] = []
    for old, new in zip(before.metagraphs, after.metagraphs, strict=True):
        if old is new:
            continue
        subject = _subject(AuditedGraph(after, new, "cpu", topology=topology), None)
        errors = [f for f in _findings(subject, checks) if f.severity == "error"]
        codes = {finding.code for finding in errors}
        again = [c for c in checks if c.rule.code in codes or INCOMPLETE.code in codes]
        earlier = _findings(AuditedGraph(before, old, subject.target, topology=topology), again)
        known = {(f.code, stable(f.message)) for f in earlier}
        found += (f for f in errors if (f.code, stable(f.message)) not in known)
    return tuple(found)


def wiring_errors(model: Model, meta: MetaGraph, signatures: Iterable[Signature]) -> list[Hit]:
    """The errors in how TPU clusters are joined and launched, which lowering would hide."""
    if not any(map(is_tpu_op, meta.ops)):
        return []
    subject = AuditedGraph(model, meta, "tpu", chosen=tuple(signatures), judges_unused=True)
    hits: list[Hit] = []
    for check in (c for c in CHECKS if c.wiring):
        try:
            hits += (
                h for h in check.find(subject) if (h.severity or check.rule.severity) == "error"
            )
        except _MALFORMED as error:
            hits.append(Hit(f"{check.rule.code} could not be applied ({error})"))
    return hits


def stable(text: str) -> str:
    """`text` without the numeric suffixes that change when a model is exported again."""
    return _SUFFIX.sub("", text)


def _subject(on_cpu: AuditedGraph, stated: Target | None) -> AuditedGraph:
    if stated is not None:
        return replace(on_cpu, target=stated, target_stated=True)
    try:
        target = inferred_target(on_cpu)
    except _MALFORMED:
        return on_cpu
    return on_cpu if target == "cpu" else replace(on_cpu, target=target)


def _is_for_another(model: Model, meta: MetaGraph, target: Target | None) -> bool:
    """Whether a server for `target` would load another MetaGraph of the model than this one."""
    if target is None:
        return False
    offered = [set(other.tags) for other in model.metagraphs]
    wanted = next((tags for tags in SERVING_TAGS[target] if tags in offered), None)
    devices = {*meta.tags, *(wanted or ())}.intersection(TARGETS)
    return wanted is not None and wanted != set(meta.tags) and bool(devices)


def _findings(subject: AuditedGraph, checks: Iterable[Check]) -> list[Finding]:
    found: list[Finding] = []
    failed: dict[tuple[Severity, str], list[str]] = {}
    for check in checks:
        hits: list[Hit] = []
        try:
            hits.extend(check.find(subject))
        except _MALFORMED as error:
            grave: Severity = "error" if check.rule.code[:3] in ("STR", "SAF") else "warning"
            cause = f"{type(error).__name__}: {error}"
            failed.setdefault((grave, cause), []).append(check.rule.code)
        found += _grouped(subject, check.rule, hits)
    incomplete = (
        Hit(f"{', '.join(codes)} could not be applied ({cause})", severity=grave)
        for (grave, cause), codes in failed.items()
    )
    return [*found, *_grouped(subject, INCOMPLETE, incomplete)]


def _grouped(subject: AuditedGraph, rule: Rule, hits: Iterable[Hit]) -> Iterator[Finding]:
    groups: dict[tuple[Severity, str, str, str], dict[tuple[str, str], None]] = {}
    for hit in hits:
        fix = hit.fix or (f"Run {transform(hit.repair)}." if hit.repair else rule.fix)
        key = (hit.severity or rule.severity, hit.message, fix, hit.repair)
        groups.setdefault(key, {})[hit.function, hit.node] = None
    name, meta = _name(subject.model), subject.meta
    for (severity, message, fix, repair), where in groups.items():
        first, *repeats = (Place(f, node, _call_path(subject, f)) for f, node in where)
        graph = meta.functions.get(first.function, meta.graph)
        op = graph.nodes[first.node].op if first.node in graph.nodes else ""
        if subject.model.files.given is not None:
            path = f"./{name}" if name.startswith("-") else name
            several = len(subject.model.metagraphs) > 1
            tags = f" --tags={shlex.quote(','.join(meta.tags))}" if several else ""
            fix = fix.replace(" MODEL ", f" {shlex.quote(path)}{tags} ")
        yield Finding(
            *(rule.code, rule.name, severity, name, meta.tags),
            *(first.function, first.node, op, first.call_path),
            *(message, fix, tuple(repeats), repair),
        )


def _call_path(subject: AuditedGraph, function: str) -> tuple[str, ...]:
    try:
        return subject.call_path(function)
    except _MALFORMED:
        return ()


def _name(model: Model) -> str:
    return model.label if model.files.given is None else str(model.files.given)

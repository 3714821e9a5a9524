"""Plans, verifications and audits as HTML, for reports and for notebooks."""

from collections import Counter
from collections.abc import Sequence
from itertools import cycle

from graphpass.auditing.findings import Audit
from graphpass.messages.wording import counted, listed
from graphpass.pictures.markup import Markup, section, table, tag, together
from graphpass.planning.plan import ClusterTensor, Plan
from graphpass.rehearsal.result import Rehearsal
from graphpass.render.op_tally import op_tally
from graphpass.render.plan import ROUTINE, plan_headline, refusal_text, telling_first
from graphpass.render.rehearsal import rehearsal_text
from graphpass.render.text import percent, typed
from graphpass.render.verification import verdict_text, verification_text
from graphpass.verification import Verification

# Far apart, and none of them the clusters' blue.
_HUES = (28, 150, 315, 55, 275, 355, 95, 182)


def preformatted(text: str) -> Markup:
    return tag("pre", Markup("\n".join(together([line]) for line in text.split("\n"))))


def reason_hues(plan: Plan) -> dict[str, int]:
    reasons = (group.reason for group in plan.host if group.reason not in ROUTINE)
    return dict(zip(reasons, cycle(_HUES)))


def reason_chip(plan: Plan, reason: str) -> Markup:
    hue = reason_hues(plan).get(reason)
    if hue is None:
        return tag("span", reason, class_="reason")
    return tag("span", reason, class_="reason hued", style=f"--hue:{hue}")


def plan_section(plan: Plan) -> Markup:
    clusters = [
        (
            cluster.name,
            f"{len(cluster.nodes):,}",
            percent(cluster.share),
            op_tally(cluster.ops),
            _tensors(
                cluster.inputs,
                counted(len(cluster.variables), "variable") if cluster.variables else "",
            ),
            _tensors(cluster.outputs),
        )
        for cluster in plan.clusters
    ]
    host = [
        (
            reason_chip(plan, group.reason),
            f"{len(group.nodes):,}",
            percent(group.share),
            f"Each {group.explanation}.",
            listed((node.name for node in group.nodes), 3),
        )
        for group in telling_first(plan.host)
    ]
    devices = [f"Devices: {listed(plan.devices, 16)}"] if plan.devices else []
    refusal = [preformatted(refusal_text(plan, "convert would refuse"))] if plan.refusal else []
    return section(
        "Plan",
        tag("p", f"{plan.model}: {plan_headline(plan)}."),
        *refusal,
        *(tag("p", line) for line in devices),
        table(("Cluster", "Nodes", "Work", "Ops", "In", "Out"), clusters),
        table(("On the host", "Nodes", "Work", "Why", "Such as"), host),
        *(tag("p", f"Note: {note}.") for note in plan.notes),
    )


def _tensors(tensors: Sequence[ClusterTensor], last: str = "") -> Markup:
    lines = [
        typed(t.dtype, t.shape)
        + ("" if t.batch_axis is None else f", split on axis {t.batch_axis}")
        for t in tensors[:4]
    ]
    lines += [f"and {len(tensors) - 4:,} more"] if len(tensors) > 4 else []
    return together(tag("div", line) for line in (*lines, last) if line)


def verification_headline(verification: Verification | None) -> str:
    if verification is None:
        return "not verified, as asked by --no-verify"
    return verdict_text(verification)


def verification_section(verification: Verification | None) -> Markup:
    if verification is None:
        return section("Verification", tag("p", "Not verified, as asked by --no-verify."))
    return section("Verification", preformatted(verification_text(verification)))


def rehearsal_section(rehearsal: Rehearsal) -> Markup:
    return section("Rehearsal", preformatted(rehearsal_text(rehearsal)))


def audit_headline(audit: Audit) -> str:
    counts = Counter(finding.severity for finding in audit.findings)
    return (
        ", ".join(counted(count, severity) for severity, count in counts.items()) or "no findings"
    )


def audit_section(audit: Audit) -> Markup:
    rows = [
        (
            tag("b", finding.severity, class_=f"severity-{finding.severity}"),
            f"{finding.code} {finding.name}",
            together(
                tag("div", text)
                for text in (
                    finding.model if len(audit.audited) > 1 else "",
                    listed((place.node for place in finding.places), 3) if finding.node else "",
                    finding.function and f"in {finding.function}",
                )
                if text
            ),
            finding.message,
            finding.fix,
        )
        for finding in audit.findings
    ]
    targets = listed(dict.fromkeys(audited.target.upper() for audited in audit.audited))
    return section(
        "Audit",
        tag("p", f"For {targets}: {audit_headline(audit)}."),
        table(("Severity", "Rule", "Where", "Finding", "Fix"), rows),
        *(
            tag("p", f"{model.model} could not be read: {model.error}")
            for model in audit.unreadable
        ),
    )

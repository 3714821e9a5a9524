"""The page that `--report` writes: plan or passes, diff, verification and audit."""

from collections.abc import Sequence
from dataclasses import replace

from graphpass.auditing.findings import Audit
from graphpass.conversion.prepare import PreparedConversion
from graphpass.diffing import Diff
from graphpass.pictures import sections
from graphpass.pictures.evidence import mark_evidence
from graphpass.pictures.lists import evidence_list, host_list
from graphpass.pictures.markup import Markup, section, table, tag
from graphpass.pictures.picture import Picture, diff_picture
from graphpass.pictures.scene import Scene
from graphpass.pictures.shares import mark_plan
from graphpass.rehearsal.result import Rehearsal
from graphpass.render.changes import headline
from graphpass.render.plan import plan_headline
from graphpass.support.version import VERSION
from graphpass.verification import Verification


def conversion_report(
    prepared: PreparedConversion,
    diff: Diff,
    audit: Audit,
    verification: Verification | None,
    rehearsal: Rehearsal | None,
) -> Picture:
    card = _card("Plan", plan_headline(prepared.plan))
    done = sections.plan_section(prepared.plan)
    return _report(card, done, diff, audit, verification, rehearsal, prepared)


def transformation_report(
    passes: Sequence[tuple[str, str, str]],
    diff: Diff,
    audit: Audit,
    verification: Verification | None,
) -> Picture:
    """Each pass is given as its name, what it did, and its notes."""
    card = _card("Passes", ", ".join(name for name, _, _ in passes))
    done = section("Passes", table(("Pass", "Did", "Notes"), passes))
    return _report(card, done, diff, audit, verification, None)


def _report(
    card: Markup,
    done: Markup,
    diff: Diff,
    audit: Audit,
    verification: Verification | None,
    rehearsal: Rehearsal | None,
    prepared: PreparedConversion | None = None,
) -> Picture:
    def mark(scene: Scene) -> None:
        if prepared:
            mark_plan(scene, prepared)
        if verification:
            mark_evidence(scene, verification)

    picture = diff_picture(diff, mark=mark)
    scene = picture.viewer.scene
    lists = [evidence_list(scene), *([host_list(scene, prepared.plan)] if prepared else [])]
    warned = any(finding.severity != "note" for finding in audit.findings)
    verdict = verification.verdict if verification else "weak"
    cards = [
        card,
        _card("Diff", headline(diff)),
        _verdict_card("Verification", verdict, sections.verification_headline(verification)),
        _card(
            "Audit",
            sections.audit_headline(audit),
            "bad" if not audit.passed else "doubtful" if warned else "good",
        ),
    ]
    if rehearsal:
        text = f"{rehearsal.verdict}, on a simulated TPU host"
        cards.append(_verdict_card("Rehearsal", rehearsal.verdict, text))
    below = (
        done,
        sections.verification_section(verification),
        sections.audit_section(audit),
        *([sections.rehearsal_section(rehearsal)] if rehearsal else []),
        *picture.below,
        tag("p", f"Written by graphpass {VERSION}."),
    )
    return replace(picture, summary=[tag("div", *cards, class_="cards")], below=below, lists=lists)


def _verdict_card(title: str, verdict: str, text: str) -> Markup:
    if verdict not in ("equal", "close", "weak"):
        return _card(title, f"{text}; no model was written", "bad")
    return _card(title, text, "good" if verdict == "equal" else "doubtful")


def _card(title: str, text: str, tone: str = "") -> Markup:
    mark = {"good": "✓ ", "doubtful": "! ", "bad": "✗ "}.get(tone, "")
    return tag(
        "a",
        tag("b", mark + title),
        tag("span", text),
        href=f"#{title.lower()}",
        class_=f"card {tone}",
    )

"""The `report` keyword of `graphpass.convert`."""

from dataclasses import replace
from pathlib import Path

from graphpass.api.audit import audit
from graphpass.errors import OutputError, printable
from graphpass.ir import Model
from graphpass.matching import diff_models
from graphpass.passes.convert import Draft
from graphpass.pictures.picture import check_picture_path
from graphpass.pictures.report import conversion_report
from graphpass.verification import Verification


def check_report(report: Path, source: Model, output: Path | None) -> None:
    check_picture_path(report, [source], [".html"])
    if output is not None:
        page, model = report.resolve(), output.resolve()
        if page.is_relative_to(model) or model.is_relative_to(page):
            raise OutputError(
                f"the report {printable(report)} is the output, or lies inside or above it; put it "
                "beside the output"
            )


def write_report(
    report: Path,
    draft: Draft,
    converted: Model,
    output: Path | None,
    verification: Verification | None,
) -> None:
    """`converted` may still lie in its staging folder; the page calls it by its final name."""
    named = replace(converted, files=replace(converted.files, given=output or Path("converted")))
    changes = diff_models(draft.model, named, draft.meta.tags)
    findings = audit(
        named,
        target=draft.options.target,
        topology=draft.options.topology,
        tags=draft.tags or None,
        isolated=True,
    )
    conversion_report(draft.plan, changes, verification, findings).write(report)

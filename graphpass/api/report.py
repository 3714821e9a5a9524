"""The `report` keyword of `graphpass.convert` and `graphpass.transform`."""

from collections.abc import Sequence
from pathlib import Path

from graphpass.api.evidence import Evidence
from graphpass.conversion.prepare import PreparedConversion
from graphpass.diffing import diff_models
from graphpass.io.paths import resolved
from graphpass.ir import Model
from graphpass.messages.errors import OutputError
from graphpass.messages.wording import printable
from graphpass.pictures.picture import check_picture_path
from graphpass.pictures.report import conversion_report, transformation_report


def check_report(report: Path, source: Model, output: Path | None) -> None:
    check_picture_path(report, [source], [".html"])
    if output is not None:
        page, model = resolved(report), resolved(output)
        if page.is_relative_to(model) or model.is_relative_to(page):
            raise OutputError(
                f"the report {printable(report)} is the output, or lies inside or above it; put it "
                "beside the output"
            )


def write_conversion_report(
    path: Path, prepared: PreparedConversion, model: Model, evidence: Evidence
) -> None:
    changes = diff_models(prepared.model, model, prepared.meta.tags)
    conversion_report(prepared, changes, *evidence).write(path, prepared.model.files.readers)


def write_transform_report(
    path: Path,
    passes: Sequence[tuple[str, str, str]],
    before: Model,
    after: Model,
    evidence: Evidence,
) -> None:
    changes = diff_models(before, after)
    report = transformation_report(passes, changes, evidence.audit, evidence.verification)
    report.write(path, before.files.readers)

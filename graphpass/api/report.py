"""The `report` keyword of `graphpass.convert` and `graphpass.transform`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from graphpass.conversion.convert import Draft
from graphpass.errors import OutputError
from graphpass.io.paths import resolved
from graphpass.ir import Model
from graphpass.matching import diff_models
from graphpass.pictures.picture import check_picture_path
from graphpass.pictures.report import conversion_report, transformation_report
from graphpass.wording import printable

if TYPE_CHECKING:
    from graphpass.api.convert import Conversion
    from graphpass.api.transform import Transformation


def check_report(report: Path, source: Model, output: Path | None) -> None:
    check_picture_path(report, [source], [".html"])
    if output is not None:
        page, model = resolved(report), resolved(output)
        if page.is_relative_to(model) or model.is_relative_to(page):
            raise OutputError(
                f"the report {printable(report)} is the output, or lies inside or above it; put it "
                "beside the output"
            )


def write_report(report: Path, draft: Draft, conversion: "Conversion") -> None:
    """The model need not be written yet; the page calls it by the name that it will have."""
    model = conversion.model
    named = replace(model, files=replace(model.files, given=conversion.output or Path("converted")))
    changes = diff_models(draft.model, named, draft.meta.tags)
    conversion_report(draft.plan, changes, conversion.verification, conversion.audit).write(report)


def write_transform_report(report: Path, result: "Transformation") -> None:
    passes = [(done.name, done.summary, "; ".join(done.notes)) for done in result.passes]
    transformation_report(passes, result.diff, result.verification, result.audit).write(report)

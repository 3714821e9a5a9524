"""`graphpass.draw`."""

from collections.abc import Mapping
from dataclasses import InitVar, dataclass
from pathlib import Path
from typing import Any

from graphpass.analysis.plan import Plan
from graphpass.api.keywords import (
    Names,
    OptionalPath,
    OutputPath,
    assignments,
    batch_axes_of,
    device_names,
    repeated,
    selection_of,
)
from graphpass.api.load import ModelSource, load
from graphpass.errors import OptionError
from graphpass.passes.convert import draft_conversion
from graphpass.passes.convert_options import ConvertOptions
from graphpass.pictures.notebook import framed
from graphpass.pictures.picture import Picture, check_picture_path, model_picture, plan_picture


@dataclass(frozen=True)
class Drawing:
    """What was drawn. `view` names what the picture opens on, and `hidden` what it folds away."""

    model: str
    output: Path | None
    view: str
    boxes: int
    hidden: str
    plan: Plan | None
    picture: InitVar[Picture]

    def __post_init__(self, picture: Picture) -> None:
        vars(self)["_picture"] = picture

    def _repr_html_(self) -> str:
        return framed(vars(self)["_picture"].html)


def draw(
    model: ModelSource,
    *,
    output: OutputPath = None,
    focus: str | None = None,
    depth: int | None = None,
    target: str | None = None,
    tags: Names = None,
    signature: Names = None,
    inputs: Names = None,
    outputs: Names = None,
    function: Names = None,
    keep_on_host: Names = None,
    min_share: float = 0.0,
    replicas: int | None = None,
    batch_axis: Mapping[str, int | str | None] | Names = None,
    topology: OptionalPath = None,
    device_assignment: OptionalPath = None,
    cores_per_replica: int | None = None,
    tpu_metadata: Mapping[str, Any] | Names = None,
    devices: Names = None,
    collectives: bool = False,
) -> Drawing:
    """A picture of a model; with `target`, of what `convert` would do with the same keywords.

    `output` ends in .html, .svg, .png, .pdf or .dot. Without it nothing is written, and the result
    shows itself in a notebook.
    """
    selection = selection_of(tags, signature, inputs, outputs)
    steering = (function, keep_on_host, min_share, batch_axis, tpu_metadata, devices, collectives)
    placing = (replicas, topology, device_assignment, cores_per_replica)
    if target is None and (any(steering) or any(value is not None for value in placing)):
        raise OptionError("these flags steer a plan, which is drawn only with --target; add it")
    source, path = load(model), None if output is None else Path(output)
    if path is not None:
        check_picture_path(path, [source])
    plan = None
    if target is None:
        picture = model_picture(source, selection, focus, depth)
    else:
        options = ConvertOptions(
            target,
            selection,
            repeated(function),
            repeated(keep_on_host),
            min_share,
            replicas,
            batch_axes_of(batch_axis),
            topology,
            device_assignment,
            cores_per_replica,
            assignments(tpu_metadata, "--tpu-metadata", "matrix_precision=float32"),
            device_names(devices),
            collectives,
        )
        draft = draft_conversion(source, options)
        picture, plan = plan_picture(draft, focus, depth), draft.plan
    if path is not None:
        picture.write(path)
    view = picture.view
    return Drawing(source.label, path, view.title, len(view.boxes), view.hidden, plan, picture)

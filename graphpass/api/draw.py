"""`graphpass.draw`."""

from dataclasses import InitVar, dataclass
from pathlib import Path
from typing import Any

from graphpass.api.convert_options import convert_options
from graphpass.api.keywords import Keywords
from graphpass.api.load import ModelSource, blames_malformed, loaded, opening
from graphpass.api.plan import PlanKeywords
from graphpass.api.typed import selection
from graphpass.api.values import Names, OptionalPath
from graphpass.conversion.prepare import prepare_conversion
from graphpass.messages import steps
from graphpass.messages.errors import OptionError
from graphpass.pictures.notebook import framed
from graphpass.pictures.picture import Picture, check_picture_path, model_picture
from graphpass.pictures.planned import plan_picture
from graphpass.planning.plan import Plan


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


@blames_malformed
def draw(
    model: ModelSource,
    *,
    output: OptionalPath = None,
    focus: str | None = None,
    depth: int | None = None,
    target: str | None = None,
    tags: Names = None,
    signature: Names = None,
    inputs: Names = None,
    outputs: Names = None,
    **steering: Any,
) -> Drawing:
    """A picture of a model; with `target`, of what `convert` would do.

    `steering` takes any further keyword of `plan`. `output` ends in .html, .svg, .png, .pdf or
    .dot. Without it nothing is written, and the result shows itself in a notebook.
    """
    choosing = {"tags": tags, "signature": signature, "inputs": inputs, "outputs": outputs}
    keywords = Keywords(PlanKeywords, {"target": target, **choosing, **steering})
    planning = (key for key, value in steering.items() if value and key not in opening(steering))
    for key in planning if target is None else ():
        flag = key.replace("_", "-")
        raise OptionError(f"--{flag} steers a plan, which is drawn only with --target; add that")
    source = loaded(model, steering)
    path = None if output is None else Path(output)
    if path is not None:
        check_picture_path(path, [source])
    if target is None:
        planned, picture = None, model_picture(source, selection(keywords), focus, depth)
    else:
        options = convert_options(source, keywords, steering.get("converter_options"))
        steps.begin("planning")
        prepared = prepare_conversion(source, options)
        planned, picture = prepared.plan, plan_picture(prepared, focus, depth)
    if path is not None:
        picture.write(path, source.files.readers)
    view = picture.view
    return Drawing(source.label, path, view.title, len(view.boxes), view.hidden, planned, picture)

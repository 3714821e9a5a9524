"""`graphpass.diff`."""

from pathlib import Path

from graphpass.api.load import ModelSource, load_pair
from graphpass.api.values import Names, OptionalPath, comma_separated
from graphpass.diffing import Diff, diff_models
from graphpass.messages import steps
from graphpass.messages.errors import OptionError


def diff(
    before: ModelSource,
    after: ModelSource,
    *,
    output: OptionalPath = None,
    tags: Names = None,
    focus: str | None = None,
    depth: int | None = None,
    trust: bool = False,
    op_library: Names = None,
) -> Diff:
    """Every difference in structure, weights and assets. TensorFlow is not imported.

    All MetaGraphs are compared, unless `tags` chooses one. `output` is a picture to write: .html,
    .svg, .png, .pdf or .dot. `focus` and `depth` choose its view.
    """
    if output is None and (focus is not None or depth is not None):
        raise OptionError("--focus and --depth choose the view of a picture; add -o FILE")
    old, new = load_pair(before, after, {"trust": trust, "op_library": op_library}, whole=True)
    chosen = None if tags is None else comma_separated(tags)
    steps.begin("comparing the models")
    if output is None:
        return diff_models(old, new, chosen)
    from graphpass.pictures.picture import check_picture_path, diff_picture

    check_picture_path(Path(output), (old, new))
    result = diff_models(old, new, chosen)
    diff_picture(result, focus, depth).write(Path(output), old.files.readers & new.files.readers)
    return result

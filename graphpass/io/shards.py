"""Whether a model's checkpoint is all there."""

from graphpass.errors import ModelError
from graphpass.io.checkpoint import read_index
from graphpass.io.parse import LFS_POINTER
from graphpass.ir import Model
from graphpass.wording import printable

_STEP = "copy or download the whole model again"


def require_shards(model: Model) -> None:
    """Raise `ModelError` for a checkpoint that lacks a file, or part of one.

    A model with no checkpoint at all passes, as its graph can still be rewritten.
    """
    prefix, folder = model.files.checkpoint, model.files.folder
    if prefix is None:
        if (
            folder is not None
            and set(folder.glob("variables/variables.data-*")) - model.files.omitted
        ):
            raise ModelError(f"{model.label}: variables/variables.index is missing; {_STEP}")
        return
    try:
        index = read_index(prefix)
    except ModelError as error:
        raise ModelError(
            f"{model.label}: {error}; {_STEP}, with `git lfs pull` if it is in Git"
        ) from error
    if index is None:
        return
    for path, end in index.shard_sizes().items():
        shard = f"{model.label}: the checkpoint shard {printable(path.name)}"
        try:
            with path.open("rb") as file:
                head, size = file.read(len(LFS_POINTER)), file.seek(0, 2)
        except FileNotFoundError as error:
            raise ModelError(f"{shard} is missing; {_STEP}") from error
        except OSError as error:
            raise ModelError(f"{shard} cannot be read: {error.strerror}; {_STEP}") from error
        if head == LFS_POINTER:
            raise ModelError(f"{shard} is a Git LFS pointer; run `git lfs pull`")
        if size < end:
            raise ModelError(f"{shard} is cut short, at {size:,} of {end:,} bytes; {_STEP}")

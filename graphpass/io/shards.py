"""Whether a model's checkpoint is all there."""

from graphpass.io.checkpoint import read_index
from graphpass.io.parse import LFS_POINTER
from graphpass.io.read import checkpoint_prefix, shards_at
from graphpass.ir import Model
from graphpass.messages.errors import ModelError
from graphpass.messages.wording import printable

_STEP = "copy or download the whole model again"


def require_shards(model: Model) -> None:
    """Raise `ModelError` for a checkpoint that lacks a file, or part of one.

    A model with no checkpoint at all passes, as its graph can still be rewritten.
    """
    if (prefix := model.files.checkpoint) is None:
        if index_file := _lost_index(model):
            raise ModelError(f"{model.label}: {printable(index_file)} is missing; {_STEP}")
        return
    try:
        index = read_index(prefix, any_byte_order=True)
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


def _lost_index(model: Model) -> str | None:
    """The name of the index, for a model that has only the data files of a checkpoint."""
    files = model.files
    if files.folder is not None:
        found, name = set(files.folder.glob("variables/variables.data-*")), "variables/variables"
    elif model.kind == "metagraph" and files.proto and model.metagraphs[0].restore_nodes:
        prefix = checkpoint_prefix(files.proto)
        found, name = set(shards_at(prefix).values()), prefix.name
    else:
        return None
    return f"{name}.index" if found - files.omitted else None

"""`graphpass.load`."""

import os
from typing import Protocol, TypeAlias

from graphpass.io.read import read_model
from graphpass.ir import Model
from graphpass.ir.validate import require_valid


class _Message(Protocol):
    def SerializeToString(self) -> bytes: ...


ModelSource: TypeAlias = str | os.PathLike[str] | Model | _Message


def load(model: ModelSource) -> Model:
    """Read a GraphDef, a MetaGraph or a SavedModel, by its content. TensorFlow is not imported.

    `model` is a file, a SavedModel's folder, a TF Serving folder of numbered versions (the newest
    is read), or TensorFlow's own `GraphDef`. Raises `ModelError`.
    """
    loaded = read_model(model)
    require_valid(loaded)
    return loaded

"""Seeded values in place of a model's weights, so that the model can be shared.

Whatever could hold a weight is replaced, or else refused.
"""

from dataclasses import replace
from pathlib import Path

from graphpass.edit.seeding.files import seed_files
from graphpass.edit.seeding.graph import with_seeded_graph
from graphpass.edit.seeding.stand_ins import StandIns, UnseedableError
from graphpass.io.read import read_model
from graphpass.io.write import write_model
from graphpass.ir import Model
from graphpass.messages.errors import NotApplicableError


def seeded_copy(model: Model, original: Model, path: Path) -> Model:
    """`model`, a part of `original`, written to `path` with other weights.

    Raises `NotApplicableError`, and then `path` may hold real ones.
    """
    stand_ins = StandIns()
    try:
        write_model(with_seeded_graph(model, original, stand_ins), path)
        seed_files(copy := read_model(path), stand_ins)
    except UnseedableError as error:
        raise NotApplicableError(
            f"{model.label}: {error}, so nothing was written; leave out --seed-weights if the "
            "real weights may be shared"
        ) from error
    return replace(copy, files=replace(copy.files, readers=model.files.readers))

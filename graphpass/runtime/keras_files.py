"""Having a child process export a Keras file."""

from collections.abc import Sequence
from pathlib import Path

from graphpass.io.scratch import scratch_folder
from graphpass.runtime.keras_keys import Keys
from graphpass.runtime.process import Child

_SECONDS = 1800.0


def export_keras(
    path: Path, suffix: str, op_libraries: Sequence[str], *, trust: bool, keys: Keys | None = None
) -> Path:
    """A temporary SavedModel, with these `keys` if they fit. Raises `ChildError`."""
    folder = scratch_folder()
    # Keras tells formats apart by their names.
    named, output = folder / f"model{suffix}", folder / "exported"
    named.symlink_to(path.absolute())
    with Child(_SECONDS, name="Keras") as child:
        fields = {"path": str(named), "output": str(output), "op_libraries": list(op_libraries)}
        child.ask("keras", trust=trust, keys=keys, **fields)
    return output

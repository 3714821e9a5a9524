"""The `rename-outputs` pass."""

from graphpass.edit.context import PassContext
from graphpass.transforms.choosing import outputs, require_some
from graphpass.transforms.outcome import Outcome
from graphpass.transforms.renaming import renamed


def rename_outputs(context: PassContext, /, signature: str = "", **keys: str) -> Outcome:
    """Give outputs other keys, as in `rename-outputs(y=chances)`."""
    require_some(keys, "rename-outputs(y=chances)")
    return renamed(context, signature, outputs, keys)

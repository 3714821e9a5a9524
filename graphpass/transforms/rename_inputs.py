"""The `rename-inputs` pass."""

from graphpass.edit.context import PassContext
from graphpass.transforms.choosing import inputs, require_some
from graphpass.transforms.outcome import Outcome
from graphpass.transforms.renaming import renamed


def rename_inputs(context: PassContext, /, signature: str = "", **keys: str) -> Outcome:
    """Give inputs other keys, as in `rename-inputs(x=features)`."""
    require_some(keys, "rename-inputs(x=features)")
    return renamed(context, signature, inputs, keys)

"""The `copy-signatures` pass."""

from graphpass import edit
from graphpass.edit.context import PassContext
from graphpass.messages.wording import listed
from graphpass.transforms.choosing import by_name, require_some
from graphpass.transforms.outcome import Outcome


def copy_signatures(context: PassContext, /, **names: str) -> Outcome:
    """Offer signatures under a second name, as in `copy-signatures(serve=serving_default)`.

    The copy shares the weights. To change it and keep the original for old clients, give a later
    pass the option `signature=NAME`.
    """
    require_some(names, "copy-signatures(serve=serving_default)")
    copies = [face.copy(names[old]) for old, face in by_name(context, names).items()]
    summary = f"copied {listed(f'{old} to {new}' for old, new in names.items())}"
    return Outcome(edit.apply_interfaces(context, copies), summary)

"""The `rename-signatures` pass."""

from graphpass import edit
from graphpass.edit.context import PassContext
from graphpass.messages.wording import listed
from graphpass.transforms.choosing import by_name, require_some
from graphpass.transforms.outcome import Outcome


def rename_signatures(context: PassContext, /, **names: str) -> Outcome:
    """Give signatures other names, as in `rename-signatures(serve=predict)`."""
    require_some(names, "rename-signatures(serve=predict)")
    faces = by_name(context, names)
    for old, face in faces.items():
        face.name = names[old]
    summary = f"renamed {listed(f'{old} to {new}' for old, new in names.items())}"
    return Outcome(edit.apply_interfaces(context, faces.values()), summary)

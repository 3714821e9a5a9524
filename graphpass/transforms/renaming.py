"""What the passes that rename keys share."""

from collections.abc import Mapping

from graphpass import edit
from graphpass.edit.context import PassContext
from graphpass.messages.errors import OptionError
from graphpass.messages.wording import listed, printable
from graphpass.transforms.choosing import Side, chosen, scope_text, with_key
from graphpass.transforms.outcome import Outcome


def renamed(context: PassContext, signature: str, side: Side, names: Mapping[str, str]) -> Outcome:
    """All keys change at once, so two can change places."""
    faces, wanted = chosen(context, signature), dict[edit.Interface, dict[str, str]]()
    for old, new in names.items():
        for face, key in with_key(faces, side, old):
            wanted.setdefault(face, {})[key] = new
    for face, keys in wanted.items():
        ports = side(face)
        new_keys = [keys.get(key, key) for key in ports]
        for key in (key for key in new_keys if new_keys.count(key) > 1):
            raise OptionError(f"two {side.__name__} would be {printable(key)}; choose another key")
        tensors = [*ports.values()]
        ports.clear()
        ports.update(zip(new_keys, tensors, strict=True))
    summary = f"renamed {listed(f'{old} to {new}' for old, new in names.items())}"
    return Outcome(edit.apply_interfaces(context, wanted), summary + scope_text(wanted))

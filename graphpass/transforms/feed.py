"""The `feed` pass."""

from graphpass import edit
from graphpass.edit.context import PassContext
from graphpass.messages.errors import OptionError
from graphpass.messages.wording import listed, printable, shape_text
from graphpass.transforms.choosing import chosen, require_some, scope_text, with_tensor
from graphpass.transforms.outcome import Outcome


def feed(context: PassContext, /, signature: str = "", **tensors: str) -> Outcome:
    """Make inner tensors inputs, as in `feed(embedding=avg_pool/Mean)`.

    The inputs that then do nothing are dropped, with the checks on them. With `expose` and
    `-p prune --outputs KEY`, this cuts out any part of a model.
    """
    require_some(tensors, "feed(embedding=avg_pool/Mean)")
    faces, told = chosen(context, signature), {}
    wanted = [(key, *pair) for key, name in tensors.items() for pair in with_tensor(faces, name)]
    for key, face, tensor in wanted:
        if face.inputs.get(key) == tensor:
            raise OptionError(f"{printable(key)} is an input already")
        # The key may be that of an input which this leaves idle.
        face.inputs.pop(key, None)
        face.replace(tensor, face.add_input(key, tensor.dtype, tensor.shape))
        told[key] = f"{key}: {tensor.dtype}{shape_text(tensor.shape)}"
    changed = dict.fromkeys(face for _, face, _ in wanted)
    summary = f"added the input {listed(told.values())}{scope_text(changed)}"
    return Outcome(edit.apply_interfaces(context, changed), summary)

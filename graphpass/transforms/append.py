"""The `append` pass."""

from graphpass.edit import Interface
from graphpass.edit.context import PassContext
from graphpass.ir import Model
from graphpass.transforms.choosing import outputs
from graphpass.transforms.outcome import Outcome
from graphpass.transforms.splices import add_outputs, joined, spliced


def append(
    context: PassContext,
    /,
    function: str = "",
    model: str = "",
    model_signature: str = "",
    keep: bool = False,
    signature: str = "",
    **types: str,
) -> Outcome:
    """Put a Python function or a model after the outputs, as in `append(model=head)`.

    As with `prepend`, its inputs are joined by key, or by position where there is one of each. The
    outputs that it takes leave the interface, unless `keep=true`. It may also take an input of the
    model by its key, and anything else that it takes becomes a new input.
    """

    def join(face: Interface, guest: Model, takes: list[str], _: list[str]) -> list[str]:
        unknown = [key for key in takes if key not in face.inputs] if takes[1:] else takes
        pairs = joined(face.outputs, takes) or joined(face.outputs, unknown)
        given = {key: face.outputs[old] for key, old in pairs.items()}
        new = face.splice(guest, given, model_signature or None) if pairs else {}
        for old in () if keep else pairs.values():
            del face.outputs[old]
        add_outputs(face, new)
        return [*pairs.values()]

    return spliced(
        context,
        outputs,
        join,
        function=function,
        model=model,
        model_signature=model_signature,
        signature=signature,
        types=types,
    )

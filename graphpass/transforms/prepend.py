"""The `prepend` pass."""

from graphpass.edit import Interface
from graphpass.edit.context import PassContext
from graphpass.ir import Model
from graphpass.transforms.choosing import inputs
from graphpass.transforms.outcome import Outcome
from graphpass.transforms.splices import add_outputs, joined, spliced


def prepend(
    context: PassContext,
    /,
    function: str = "",
    model: str = "",
    model_signature: str = "",
    signature: str = "",
    **types: str,
) -> Outcome:
    """Put a Python function or a model before the inputs, as in `prepend(function=steps:scale)`.

    The function takes tensors and returns a dict of them. It is traced in a child process. A
    model, as in `model=tokenizer`, brings its weights, tables and assets. What either gives goes to
    the inputs with the same keys, or to the only input if it gives one thing. Whatever is not
    joined stays in the interface. A parameter has the type of the input with its name, or of the
    only input. State another as an option, such as `pixels=uint8[None, 28, 28]`, or by a
    `tf.TensorSpec` in the function's `input_signature` or annotation.
    """

    def join(face: Interface, guest: Model, _: list[str], gives: list[str]) -> list[str]:
        pairs = joined(gives, face.inputs)
        old = {key: face.inputs.pop(key) for key in pairs}
        new = face.splice(guest, {}, model_signature or None) if pairs else {}
        for key, tensor in old.items():
            face.replace(tensor, new[pairs[key]])
        add_outputs(face, {key: one for key, one in new.items() if key not in pairs.values()})
        return [*pairs]

    return spliced(
        context,
        inputs,
        join,
        function=function,
        model=model,
        model_signature=model_signature,
        signature=signature,
        types=types,
    )

"""The `open-batch` pass."""

from collections.abc import Sequence

from graphpass import edit
from graphpass.edit.context import PassContext
from graphpass.messages.errors import OptionError
from graphpass.messages.wording import counted, listed
from graphpass.transforms import choosing
from graphpass.transforms.batch_opening import open_rows
from graphpass.transforms.outcome import Outcome


def open_batch(
    context: PassContext, *, inputs: str | Sequence[str] = (), signature: str = ""
) -> Outcome:
    """Let a model whose batch was fixed take any number of rows.

    Each row gets the answer that it got alone. The batch is the first size of every input that has
    one, or of `inputs=[a, b]`. Reshapes and transposed convolutions that had it built in follow it.
    A node that combines rows, or that is not known to keep them apart, is refused by name.
    """
    faces, changed, opened = choosing.chosen(context, signature), 0, dict[edit.Interface, str]()
    names = [inputs] if isinstance(inputs, str) else [*map(str, inputs)]
    named = [pair for name in names for pair in choosing.with_key(faces, choosing.inputs, name)]
    for face in faces:
        keys = [key for one, key in named if one is face] if names else [*face.inputs]
        shapes = {key: shape for key in keys if (shape := face.inputs[key].shape)}
        if not (sizes := {shape[0] for shape in shapes.values() if shape[0]}):
            continue
        if len(sizes) > 1:
            firsts = listed(f"{key} has {shape[0] or 'any'}" for key, shape in shapes.items())
            raise OptionError(f"of rows, {firsts}; name those with a batch, as in inputs=[a, b]")
        changed += open_rows(face, [*shapes], batch := sizes.pop())
        for key, shape in shapes.items():
            face.set_shape(key, (None, *shape[1:]))
        opened[face] = f"opened the batch of {listed(shapes)}, which was {batch}"
    if not opened:
        return Outcome(context.model, "no input has a fixed batch")
    summary = next(iter(opened.values())) + choosing.scope_text(opened)
    notes = [f"changed the sizes that {counted(changed, 'node')} had built in"] * bool(changed)
    return Outcome(edit.apply_interfaces(context, opened), summary, tuple(notes))

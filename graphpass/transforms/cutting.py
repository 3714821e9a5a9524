"""Cut signatures down to the keys and inner tensors that --inputs and --outputs name."""

from dataclasses import replace

from graphpass import edit
from graphpass.analysis.tensor_paths import UnknownTensorError
from graphpass.edit import Interface, Tensor
from graphpass.edit.context import PassContext
from graphpass.edit.interface import flat_view
from graphpass.ir.signature import short_key


def cut_down(context: PassContext) -> PassContext:
    """The model with only such signatures chosen. A tensor gets the key that it was named by."""
    faces, misses, ends = [], [], context.ends
    for face in edit.interfaces(context):
        try:
            given = {name: face.tensor(name) for name in ends.inputs}
            wanted = {name: face.outputs.get(name) or face.tensor(name) for name in ends.outputs}
        except UnknownTensorError as error:
            misses.append(error)
            continue
        for name, tensor in given.items():
            if tensor not in face.inputs.values():
                new = face.add_input(_key(face, name, tensor), tensor.dtype, tensor.shape)
                face.replace(tensor, new)
        face.outputs = {_key(face, name, one): one for name, one in wanted.items()} or face.outputs
        flat_view(face)
        faces.append(face)
    if not faces:
        raise misses[0]
    model = edit.apply_interfaces(context, faces)
    own = model.metagraphs[0].signatures
    chosen = tuple(own.get(one.name, one) for one in model.edits[-1].signatures)
    return replace(context, model=model, chosen=chosen, is_narrowed=True)


def _key(face: Interface, name: str, tensor: Tensor) -> str:
    """In a graph without signatures, a tensor keeps its whole name."""
    is_key = name in face.outputs or bool(face.name)
    return short_key(name if is_key else f"{tensor.node.name}:{tensor.index}")

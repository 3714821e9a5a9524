"""The `wrap-examples` pass."""

from graphpass import edit
from graphpass.edit import Interface, Tensor
from graphpass.edit.context import PassContext
from graphpass.edit.interface import is_dense
from graphpass.messages.errors import NotApplicableError
from graphpass.messages.wording import listed, printable, shape_text
from graphpass.transforms.choosing import chosen, scope_text
from graphpass.transforms.outcome import Outcome


def wrap_examples(context: PassContext, *, name: str = "examples", signature: str = "") -> Outcome:
    """Take serialized `tf.Example` records, with a feature for each input, under its key.

    The new input is `name`. Each feature is required, and holds one row of its input: floats in a
    `float_list`, whole numbers and booleans in an `int64_list`, text in a `bytes_list`. An input
    that is sparse or has no rows stays, and so does a signature that parses records already.
    """
    faces = [face for face in chosen(context, signature) if _with_rows(face)]
    parsing = [f for f in faces if any(n.op.startswith("ParseExample") for n in f.copy("").nodes)]
    if not (faces := [face for face in faces if face not in parsing]):
        cause = "it parses tf.Example records already" if parsing else "no input has rows"
        raise NotApplicableError(f"{cause}; `graphpass inspect` shows its inputs")
    for face in faces:
        features = {key: face.inputs.pop(key) for key in _with_rows(face)}
        shapes = [_row_shape(key, tensor) for key, tensor in features.items()]
        types = [_stored_type(key, tensor) for key, tensor in features.items()]
        rows = next((t.shape[0] for t in features.values() if t.shape and t.shape[0]), None)
        records, none = face.add_input(name, "string", (rows,)), edit.constant([], "string")
        parsed = edit.op(
            "ParseExampleV2",
            *(records, none, none, [*features], none, [edit.constant([], one) for one in types]),
            num_sparse=0,
            sparse_types=(),
            ragged_value_types=(),
            ragged_split_types=(),
            dense_shapes=shapes,
        )
        for old, new in zip(features.values(), parsed.outputs, strict=True):
            face.replace(
                old, new if new.dtype == old.dtype else edit.op("Cast", new, DstT=old.dtype)
            )
    summary = f"{name} takes records with {listed(features)}{scope_text(faces)}"
    return Outcome(edit.apply_interfaces(context, faces), summary)


def _with_rows(face: Interface) -> list[str]:
    return [
        key for key, tensor in face.inputs.items() if tensor.shape != () and is_dense(face, tensor)
    ]


def _row_shape(key: str, tensor: Tensor) -> tuple[int | None, ...]:
    if tensor.shape is None or None in tensor.shape[1:]:
        # The parser would pad each row to the longest of its batch.
        raise NotApplicableError(
            f"the rows of {printable(key)}, which is {tensor.dtype}{shape_text(tensor.shape)}, "
            f"have no fixed size; put `-p 'set-shape({key}=(None, SIZE))'` first"
        )
    return tensor.shape[1:]


def _stored_type(key: str, tensor: Tensor) -> str:
    if "complex" in tensor.dtype or tensor.dtype.startswith("q"):
        raise NotApplicableError(f"no feature can hold {printable(key)}, which is {tensor.dtype}")
    return (
        "string" if tensor.dtype == "string" else "float32" if "float" in tensor.dtype else "int64"
    )

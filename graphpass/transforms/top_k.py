"""The `top-k` pass."""

from collections.abc import Sequence
from pathlib import Path

from graphpass import edit
from graphpass.edit import Tensor
from graphpass.edit.context import PassContext
from graphpass.messages.errors import NotApplicableError, OptionError
from graphpass.messages.wording import counted, printable, shape_text
from graphpass.transforms.choosing import chosen, outputs, scope_text, with_sole
from graphpass.transforms.labels import read_labels
from graphpass.transforms.outcome import Outcome

_USUAL = 5


def top_k(
    context: PassContext,
    *,
    output: str = "",
    k: int | None = None,
    labels: str = "",
    softmax: bool = False,
    keep: bool = False,
    prefix: str = "",
    signature: str = "",
) -> Outcome:
    """Replace an output by its best `labels` and their `scores`, as in `top-k(labels=labels.txt)`.

    `output` is needed where several could be meant, and `k` is 5. The file has one label on each
    line, or is JSON: a list, a mapping by class number, or a Hugging Face `config.json`. Without
    it, the labels are the classes' numbers. `softmax=true` turns logits into probabilities first,
    `keep=true` keeps the output too, and `prefix` goes before both new keys.
    """
    if k is not None and (type(k) is not int or k < 1):
        raise OptionError(f"k is {printable(k)}; give a whole number from 1 up")
    names = read_labels(Path(labels)) if labels else None
    found = with_sole(chosen(context, signature), outputs, output, _has_classes)
    for face, key in found:
        scores = face.outputs[key] if keep else face.outputs.pop(key)
        classes = _classes(key, scores, names, labels)
        if k and classes is not None and k > classes:
            raise OptionError(
                f"k is {k}, and {printable(key)} has {classes:,} classes; ask for fewer"
            )
        if scores.shape and scores.shape[-1] != classes:
            scores = edit.op("EnsureShape", scores, shape=(*scores.shape[:-1], classes)).outputs[0]
        count = k or min(_USUAL, classes or _USUAL)
        best, numbers = edit.op(
            "TopKV2", edit.op("Softmax", scores) if softmax else scores, count
        ).outputs
        named = edit.op("GatherV2", names, numbers, 0).outputs[0] if names else numbers
        for new, tensor in (f"{prefix}labels", named), (f"{prefix}scores", best):
            if face.outputs.setdefault(new, tensor) is not tensor:
                raise OptionError(f"there is an output {new}; add an option such as prefix=top_")
    faces = [face for face, _ in found]
    summary = f"{found[0][1]} gives its best {count} as {prefix}labels and {prefix}scores"
    return Outcome(edit.apply_interfaces(context, faces), summary + scope_text(faces))


def _has_classes(tensor: Tensor) -> bool:
    return "float" in tensor.dtype and tensor.shape != () and (tensor.shape or (2,))[-1] != 1


def _classes(key: str, scores: Tensor, names: Sequence[str] | None, file: str) -> int | None:
    if scores.shape == () or not ("float" in scores.dtype or "int" in scores.dtype):
        raise NotApplicableError(
            f"{printable(key)} is {scores.dtype}{shape_text(scores.shape)}, and so has no scores "
            "of classes; name another with output=KEY"
        )
    size = scores.shape[-1] if scores.shape else None
    if names is None:
        return size
    if size is None and scores.shape is None:
        raise NotApplicableError(
            f"the shape of {printable(key)} is unknown, so the labels cannot be counted against "
            "it; put `-p set-shape` first"
        )
    if not names or size not in (None, len(names)):
        is_near = abs(len(names) - (size or 0)) == 1
        step = "a background class may be missing or too many" if is_near else "use its own file"
        has = "classes" if size is None else f"{size:,} classes"
        raise OptionError(
            f"{printable(file)} has {counted(len(names), 'label')}, and {printable(key)} has "
            f"{has}; {step}"
        )
    return len(names)

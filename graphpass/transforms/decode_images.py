"""The `decode-images` pass."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphpass import edit
from graphpass.edit import Tensor
from graphpass.edit.context import PassContext
from graphpass.messages.errors import NotApplicableError, OptionError
from graphpass.messages.wording import listed, printable, shape_text
from graphpass.runtime.functions import Tracing
from graphpass.transforms.choosing import chosen, inputs, scope_text, with_sole
from graphpass.transforms.outcome import Outcome
from graphpass.transforms.splices import function_model

_DECODE = "graphpass.runtime.child.images:decode"
_METHODS = ("bilinear", "bicubic", "nearest", "area", "lanczos3", "lanczos5")
_CHANNELS = (1, 3, 4)


def decode_images(
    context: PassContext,
    *,
    input: str = "",
    name: str = "image_bytes",
    range: Sequence[float] = (0, 255),
    mean: float | Sequence[float] = 0,
    deviation: float | Sequence[float] = 1,
    channels: str = "rgb",
    crop: float | None = None,
    size: int | Sequence[int] | None = None,
    method: str = "bilinear",
    antialias: bool = False,
    signature: str = "",
) -> Outcome:
    """Take a batch of JPEG or PNG files of any sizes, as in `decode-images(range=(-1, 1))`.

    The new input `name` stands for `input`, which is needed where several could be meant. Each
    picture is resized to the input's size, or to `size=(HEIGHT, WIDTH)`, by `method`. With
    `crop=0.875`, that share of its middle is taken, which keeps its proportions. `channels=bgr`
    turns the colours round. Then 0 to 255 is scaled to `range`, `mean` is subtracted, and that is
    divided by `deviation`. Those two are numbers, or one for each channel in the model's order.
    EXIF orientation is not applied. TF Serving's REST API takes each file as `{"b64": ...}`.
    """
    for option, value, known in (
        ("channels", channels.lower(), ("rgb", "bgr")),
        ("method", method, _METHODS),
    ):
        if value not in known:
            raise OptionError(f"{option} is {printable(value)}; choose from {listed(known)}")
    if crop not in (None, False) and not (isinstance(crop, int | float) and 0 < crop <= 1):
        raise OptionError(f"crop is {printable(crop)}; give a share of at most 1, such as 0.875")
    found, models = with_sole(chosen(context, signature), inputs, input, _is_picture), {}
    for face, key in found:
        old = face.inputs.pop(key)
        layout = _layout(key, old, None if size is None else _numbers("size", size, 2, whole=True))
        low, high = _numbers("range", range, 2, repeats=False)
        spread = np.array(_numbers("deviation", deviation, layout["channels"]))
        if not spread.all() or low == high:
            raise OptionError("range or deviation would make every picture the same; check them")
        batch = layout.pop("batch")
        options = layout | {
            "crop": float(crop) if crop else None,
            "method": method,
            "antialias": bool(antialias),
            "reverse": channels.lower() == "bgr",
            "scale": ((high - low) / 255 / spread).tolist(),
            "shift": ((low - np.array(_numbers("mean", mean, len(spread)))) / spread).tolist(),
            "dtype": old.dtype,
        }
        tracing = Tracing(_DECODE, {"files": ("string", (batch,))}, options=options)
        if repr(tracing) not in models:
            models[repr(tracing)] = function_model(context, tracing)
        files = face.add_input(name, "string", (batch,))
        (images,) = face.splice(models[repr(tracing)], {"files": files}).values()
        face.replace(old, images)
    faces, (height, width) = [face for face, _ in found], layout["size"]
    summary = (
        f"{name} takes picture files for {key}, at {height} by {width}, from {low:g} to {high:g}"
    )
    return Outcome(edit.apply_interfaces(context, faces), summary + scope_text(faces))


def _is_picture(tensor: Tensor) -> bool:
    is_number = "float" in tensor.dtype or tensor.dtype == "uint8"
    return is_number and (tensor.shape is None or len(tensor.shape) in (3, 4))


def _numbers(
    option: str, value: Any, count: int, *, repeats: bool = True, whole: bool = False
) -> list[Any]:
    items = list(value) if isinstance(value, list | tuple) else [value] * (count if repeats else 1)
    kinds = (int,) if whole else (int, float)
    if len(items) != count or not all(
        type(i) in kinds and np.isfinite(i) and (i > 0 or not whole) for i in items
    ):
        raise OptionError(f"{option} is {printable(value)}; give {count} numbers, in brackets")
    return items


def _layout(key: str, tensor: Tensor, size: Sequence[int] | None) -> dict[str, Any]:
    """How a batch of pictures, with its channels last, becomes this input."""
    shape, order, reshaped = tensor.shape or (None,) * 4, None, None
    what = f"{printable(key)} is {tensor.dtype}{shape_text(tensor.shape)}"
    batch, depth = shape[0], shape[-1]
    if len(shape) == 4 and depth not in _CHANNELS and shape[1] in _CHANNELS:
        depth, sizes, order = shape[1], shape[2:], (0, 3, 1, 2)
    elif len(shape) == 4:
        sizes = shape[1:3]
    elif len(shape) == 3 and depth == 3:
        batch, sizes = 1, shape[:2]
    elif len(shape) == 3:
        depth, sizes = 1, shape[1:]
    elif len(shape) == 2 and size and depth and depth % (size[0] * size[1]) == 0:
        depth, sizes = depth // (size[0] * size[1]), (None, None)
    else:
        raise NotApplicableError(f"{what}, which is no batch of pictures; if it is flat, add size=")
    if (depth or 3) not in _CHANNELS or not ("float" in tensor.dtype or "int" in tensor.dtype):
        raise NotApplicableError(
            f"{what}, and a picture has 1, 3 or 4 channels; name another input"
        )
    if size is None and None in sizes:
        raise OptionError(f"{what}, so say what to resize to, as in size=(224, 224)")
    if size and any(own not in (None, wanted) for own, wanted in zip(sizes, size, strict=True)):
        raise OptionError(f"{what}, so it takes no other size; put `-p set-shape` first")
    size = size or [one or 0 for one in sizes]
    if len(shape) == 3:
        reshaped = [*size, 3] if depth == 3 else [-1, *size]
    elif len(shape) == 2:
        reshaped = [-1, shape[1] or 0]
    return {"batch": batch, "size": size, "channels": depth or 3, "order": order, "shape": reshaped}

"""Pictures, as the bytes of their files or as pixels."""

import base64
import logging
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from graphpass.datasets.rows import Row, in_batches
from graphpass.datasets.wanted import Batch, DataError, Input, MisfitError, Wanted
from graphpass.io.tensor_data import Array
from graphpass.messages.wording import printable, shape_text

SUFFIXES = (".jpg", ".jpeg", ".png", ".gif", ".bmp", ".webp", ".tif", ".tiff")
_MODES = {1: "L", 3: "RGB", 4: "RGBA", None: "RGB"}


def pictures_in(path: Path) -> list[Path]:
    """At any depth, in the order of their names. What a system hides there is left out."""
    if not path.is_dir():
        return [path] * (path.suffix.lower() in SUFFIXES)
    found = (file for file in path.rglob("*") if file.suffix.lower() in SUFFIXES)
    return sorted(f for f in found if all(p[0] != "." for p in f.relative_to(path).parts))


def image_batches(path: Path, files: Sequence[Path], wanted: Wanted) -> Iterator[Batch]:
    key, one = wanted.only("pictures")
    is_picture = one.shape is None or len(one.shape) in (3, 4)
    if not (one.decodes and not one.features if one.dtype == "string" else is_picture):
        raise MisfitError(
            f"holds pictures, and {printable(key)} takes {one.dtype}{shape_text(one.shape)} and "
            "decodes none; give what the model takes, as .npz"
        )

    if "float" in one.dtype and wanted.pixel_range is None:
        _tell_of_range(path)

    def row(file: Path) -> Row:
        name = str(file.relative_to(path)) if file != path else file.name
        if one.dtype != "string":
            return Row(name, {key: _pixels(file, name, one, wanted.pixel_range)})
        content = file.read_bytes()
        return Row(name, {key: base64.urlsafe_b64encode(content) if one.base64 else content})

    return in_batches(map(row, files), wanted)


@cache
def _tell_of_range(path: Path) -> None:
    message = (
        "the pictures of %s are sent as pixels from 0 to 255; --pixel-range sets another range"
    )
    logging.getLogger(__name__).info(message, printable(path))


def _pixels(file: Path, name: str, one: Input, span: tuple[float, float] | None) -> Array:
    """The middle of the picture, scaled to the input's size."""
    from PIL import Image, ImageOps

    sizes = (one.shape or (None,) * 3)[-3:]
    is_grey = len(one.shape or ()) == 3 and sizes[2] not in (1, 3, 4) and sizes[0] in (None, 1)
    channels_first = not is_grey and sizes[2] not in (1, 3, 4) and sizes[0] in (1, 3, 4)
    height, width, depth = (*sizes[1:], sizes[0]) if channels_first else sizes
    height, width, depth = (*sizes[1:], 1) if is_grey else (height, width, depth)
    if depth not in _MODES:
        raise MisfitError(f"holds pictures, which have no {depth} channels; give an .npz file")
    try:
        with Image.open(file) as stored:
            upright = ImageOps.exif_transpose(stored)
            if upright.mode.startswith("I;16"):
                upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
            picture = upright.convert(_MODES[depth])
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DataError(f"holds {printable(name)}, which is no sound picture; remove it") from error
    if (size := (width or picture.width, height or picture.height)) != picture.size:
        picture = ImageOps.fit(picture, size, Image.Resampling.BILINEAR)
    pixels: Array = np.asarray(picture).reshape(size[1], size[0], -1)
    if "float" in one.dtype:
        low, high = span or (0, 255)
        pixels = (low + pixels * ((high - low) / 255)).astype(np.float32)
    return pixels[..., 0] if is_grey else pixels.transpose(2, 0, 1) if channels_first else pixels

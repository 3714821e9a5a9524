"""Reading the value of a keyword, which is a Python value or the text that its flag takes."""

import operator
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from graphpass.messages.errors import OptionError
from graphpass.messages.wording import printable

Names: TypeAlias = str | Iterable[str] | None
Sizes: TypeAlias = str | int | Iterable[int]
Shapes: TypeAlias = Mapping[str, Sizes] | str | Iterable[str] | None
_OneFeed: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]
Feed: TypeAlias = _OneFeed | Iterable[_OneFeed] | None
OptionalPath: TypeAlias = str | os.PathLike[str] | None
Progress: TypeAlias = Callable[[str], None] | None


def feeds(value: Feed) -> tuple[_OneFeed, ...]:
    return (value,) if isinstance(value, str | os.PathLike | Mapping) else tuple(value or ())


def repeated(value: Names) -> tuple[str, ...]:
    """The values of a flag that may be given several times."""
    return (value,) if isinstance(value, str) else tuple(value or ())


def comma_separated(value: Names) -> tuple[str, ...]:
    parts = (part.strip() for item in repeated(value) for part in item.split(","))
    return tuple(dict.fromkeys(filter(None, parts)))


def sizes(value: Sizes, flag: str) -> tuple[int, ...]:
    try:
        if isinstance(value, str):
            return tuple(int(part) for part in value.strip("[]() ").split(",") if part.strip())
        return tuple(map(operator.index, value if isinstance(value, Iterable) else [value]))
    except (TypeError, ValueError) as error:
        raise OptionError(
            f"{flag} takes whole numbers separated by commas, not {printable(value)}"
        ) from error


def assignments(value: Mapping[str, Any] | Names, flag: str, example: str) -> dict[str, Any]:
    """A mapping, or the pairs in `NAME=VALUE` texts."""
    if isinstance(value, Mapping):
        return dict(value)
    pairs = [text.rpartition("=") for text in repeated(value)]
    for name, _, text in pairs:
        if not name:
            raise OptionError(f"{flag} {printable(text)} names no input; write it like {example}")
    return {name.strip(): text.strip() for name, _, text in pairs}


def test_batches(value: Sizes) -> tuple[int, ...]:
    return sizes(value, "--test-batches")


def pixel_range(value: str | tuple[float, float]) -> tuple[float, float]:
    try:
        low, high = map(float, value.split(",") if isinstance(value, str) else value)
    except (TypeError, ValueError) as error:
        raise OptionError(f"--pixel-range is {printable(value)}; write it like -1,1") from error
    return low, high


def batch_sizes(value: Sizes) -> tuple[int, ...]:
    return tuple(sorted(set(sizes(value, "--batch-sizes"))))


def length_buckets(value: Sizes) -> tuple[int, ...]:
    if not (found := tuple(sorted(set(sizes(value, "--length-buckets"))))):
        raise OptionError("--length-buckets takes lengths, such as 32,128,512")
    return found


def paddings(value: Mapping[str, Any] | Names) -> dict[str, Any]:
    return assignments(value, "--pad", "input_ids=1")


def tpu_metadata(value: Mapping[str, Any] | Names) -> dict[str, Any]:
    return assignments(value, "--tpu-metadata", "matrix_precision=float32")


def shapes(value: Shapes) -> dict[str, tuple[int, ...]]:
    given = assignments(value, "--shape", "x=4,224,224,3")
    return {name: sizes(dims, "--shape") for name, dims in given.items()}


def batch_axes(value: Mapping[str, int | str | None] | Names) -> dict[str, int | None]:
    axes: dict[str, int | None] = {}
    for name, axis in assignments(value, "--batch-axis", "x=1 or x=none").items():
        text = str(axis).lower()
        if text != "none" and not text.removeprefix("-").isdecimal():
            raise OptionError(f"--batch-axis takes a number or none, not {printable(axis)}")
        axes[name] = None if text == "none" else int(text)
    return axes


def device_names(value: Names) -> tuple[str, ...]:
    """Unlike other lists, this one keeps repeats, which are a mistake to report."""
    return tuple(part for item in repeated(value) for part in item.split(",") if part.strip())


def shards(value: Mapping[str, int] | Names) -> dict[str, int]:
    texts = (
        [f"{p}:{d}" for p, d in value.items()] if isinstance(value, Mapping) else repeated(value)
    )
    found = {}
    for text in texts:
        pattern, _, dimension = text.rpartition(":")
        if not pattern or not dimension.strip().removeprefix("-").isdecimal() or len(dimension) > 9:
            raise OptionError(f"--shard is {printable(text)}; write it like dense/kernel:1")
        found[pattern] = int(dimension)
    return found

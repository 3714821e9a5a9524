"""Slice names such as `v5e-8`, and the grids of chips they stand for."""

import math
import re
from typing import NamedTuple, TypeAlias

from graphpass.messages.errors import OptionError
from graphpass.messages.wording import printable

Grid: TypeAlias = tuple[int, int, int]


class Generation(NamedTuple):
    """One kind of chip. A slice's name counts `counted_per_chip` for each of its chips."""

    name: str
    devices_per_chip: int
    counted_per_chip: int
    axes: int
    most_chips: int


# v4 and v5p chips have two cores, which their names count, but run as one device ("megacore").
GENERATIONS = {
    generation.name: generation
    for generation in (
        Generation("v2", 2, 2, 2, 256),
        Generation("v3", 2, 2, 2, 1024),
        Generation("v4", 1, 2, 3, 4096),
        Generation("v5e", 1, 1, 2, 256),
        Generation("v5p", 1, 2, 3, 6144),
        Generation("v6e", 1, 1, 2, 256),
    )
}
_SPELLINGS = {
    "v5litepod": "v5e",
    "v5lite": "v5e",
    "v6litepod": "v6e",
    "v6lite": "v6e",
    "trillium": "v6e",
}
_NAME = re.compile(
    r"(?:tpu[-_ ]?)?(v\d{1,2}[a-z]*|trillium)(?:[-_:](\d{1,6}(?:x\d{1,6}){0,2}))?", re.ASCII
)
_CUBE = 4


class Slice(NamedTuple):
    """A grid of chips, and the part of it that one host drives."""

    name: str
    generation: Generation
    chips: Grid
    host_chips: Grid


def parse_slice(text: str) -> Slice | None:
    """The slice that `v5e-8` or `v4:2x2x4` names; None when `text` is not shaped like a name."""
    match = _NAME.fullmatch(text.strip().lower())
    if match is None:
        return None
    generation = GENERATIONS.get(_SPELLINGS.get(match[1], match[1]))
    if generation is None:
        raise OptionError(
            f"{printable(text)} is not a TPU that graphpass knows; use a slice of "
            f"{', '.join(GENERATIONS)}, or a file with a dumped TopologyProto"
        )
    size = match[2] or ""
    if "x" in size:
        name, chips = f"{generation.name}:{size}", _spelled_grid(generation, size)
    else:
        count, odd = divmod(int(size or 0), generation.counted_per_chip)
        name = f"{generation.name}-{int(size or 0)}"
        chips = None if odd else _usual_grid(generation, count)
    if chips is None:
        usual = ", ".join(slice_names(generation))
        grid = "x".join("224"[-generation.axes :])
        raise OptionError(
            f"{printable(text)} is not the size of a {generation.name} slice; use one of {usual}, "
            f"or a grid of chips such as {generation.name}:{grid}"
        )
    return Slice(name, generation, chips, _host_chips(generation, chips))


def slice_names(generation: Generation) -> list[str]:
    """The usual slices of a generation, smallest first."""
    counts = sorted({2**power for power in range(13)} | {generation.most_chips})
    return [
        f"{generation.name}-{count * generation.counted_per_chip}"
        for count in counts
        if _usual_grid(generation, count)
    ]


def _usual_grid(generation: Generation, chips: int) -> Grid | None:
    if not 0 < chips <= generation.most_chips:
        return None
    if generation.axes == 3 and chips % _CUBE**3 == 0:
        return _of_cubes(chips // _CUBE**3)
    if generation.axes == 3:
        return {4: (2, 2, 1), 8: (2, 2, 2), 16: (2, 2, 4), 32: (2, 4, 4)}.get(chips)
    # Only v5e and v6e come in less than a whole board of four chips, or in two boards.
    absent = (2,) if generation.devices_per_chip == 1 else (1, 2, 8)
    if chips.bit_count() != 1 or chips in absent:
        return None
    width = 1 << (chips.bit_length() - 1) // 2
    return width, chips // width, 1


def _of_cubes(cubes: int) -> Grid:
    """Large slices are built of 4x4x4 cubes, in the shape nearest to a cube."""
    shapes = (
        (x, y, cubes // (x * y))
        for x in range(1, cubes + 1)
        for y in range(x, cubes // x + 1)
        if cubes % (x * y) == 0
    )
    x, y, z = sorted(min(shapes, key=sum))
    return x * _CUBE, y * _CUBE, z * _CUBE


def _spelled_grid(generation: Generation, size: str) -> Grid | None:
    x, y, z = (*map(int, size.split("x")), 1)[:3]
    if not 0 < x * y * z <= generation.most_chips or (generation.axes == 2 and z != 1):
        return None
    whole_boards = x % 2 == 0 and y % 2 == 0
    return (x, y, z) if whole_boards or (x, y, z) == _usual_grid(generation, 1) else None


def _host_chips(generation: Generation, chips: Grid) -> Grid:
    one_host = 8 if generation.counted_per_chip == 1 else 4
    return chips if math.prod(chips) <= one_host else (2, 2, 1)

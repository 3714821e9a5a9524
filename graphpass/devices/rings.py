"""Walks over a grid in which each cell neighbours the next, and the last the first if it can."""

import math
from typing import TypeAlias

from graphpass.devices.slices import Grid

Cell: TypeAlias = tuple[int, int, int]


def ring(grid: Grid, count: int) -> list[Cell]:
    """`count` cells near the origin, each beside the next; `count` must fit the grid.

    The walk closes whenever one can: the count is even and the grid is more than a line.
    """
    box = _box_for(grid, count)
    closed = count + count % 2
    if closed < 4 or closed > math.prod(box) or max(box) == math.prod(box):
        return snake(box)[:count]
    # One axis gives the columns of a sheet, and a snake through the other two gives its rows.
    axis = next(axis for axis in range(3) if box[axis] > 1)
    rows = snake(_with(box, axis, 1))
    return [_with(rows[row], axis, col) for col, row in _cycle(box[axis], len(rows), closed)][
        :count
    ]


def snake(grid: Grid) -> list[Cell]:
    """Every cell, each beside the next."""
    width, height, depth = grid
    plane = [(width - 1 - x if y % 2 else x, y) for y in range(height) for x in range(width)]
    return [(x, y, z) for z in range(depth) for x, y in (plane[::-1] if z % 2 else plane)]


def _with(cell: Cell, axis: int, value: int) -> Cell:
    x, y, z = (value if index == axis else at for index, at in enumerate(cell))
    return x, y, z


def _box_for(grid: Grid, count: int) -> Grid:
    """A compact corner of the grid that holds `count`. Doubling keeps it to whole hosts."""
    box = (1, 1, 1)
    while math.prod(box) < count:
        axis = min((axis for axis in range(3) if box[axis] < grid[axis]), key=box.__getitem__)
        box = _with(box, axis, min(2 * box[axis], grid[axis]))
    return box


def _cycle(width: int, height: int, count: int) -> list[tuple[int, int]]:
    """A cycle of an even `count` of cells, grown from a square by bending one link at a time.

    The first two rows fill, then pairs of columns hang down, then an odd last column fills:

        0 1 2      0 1 2 3
        9 4 3      b 8 7 4
        8 5        a 9 6 5
        7 6
    """
    after = {(0, 0): (1, 0), (1, 0): (1, 1), (1, 1): (0, 1), (0, 1): (0, 0)}
    bends = [((x, 0), (x, 1), (1, 0)) for x in range(1, width - 1)]
    bends += [
        ((x + 1, y), (x, y), (0, 1)) for y in range(1, height - 1) for x in range(0, width - 1, 2)
    ]
    if width % 2:
        bends += [((width - 2, y), (width - 2, y + 1), (1, 0)) for y in range(2, height - 1, 2)]
    for start, end, (dx, dy) in bends[: (count - 4) // 2]:
        out, back = (start[0] + dx, start[1] + dy), (end[0] + dx, end[1] + dy)
        after |= {start: out, out: back, back: end}
    cells = [(0, 0)]
    while len(cells) < count:
        cells.append(after[cells[-1]])
    return cells

"""Lay a view out with the Graphviz that PyGraphviz carries, so no `dot` is needed on the PATH."""

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import graphviz

from graphpass.ir.walks import post_order
from graphpass.messages.errors import GraphpassError, OutputError
from graphpass.messages.wording import printable
from graphpass.pictures.boxes import Box
from graphpass.pictures.views import View

# Points for each character and line of the page's monospaced text.
_CHARACTER, _LINE = 7.25, 16
_MOST_ARROWS_ROUTED = 120
# What a window of 800 pixels shows at a size that can be read.
_WIDEST = 1100
_LOCK = threading.Lock()

_Pairs: TypeAlias = tuple[tuple[int, int], ...]


class _Shape(NamedTuple):
    """All that a layout depends on. The labels around a cluster need room for two lines."""

    sizes: _Pairs
    arrows: _Pairs
    row: tuple[int, ...]
    asides: tuple[int, ...]
    has_cluster: bool


class Layout(NamedTuple):
    """In pixels from the top left. Each arrow is the points of a cubic spline, flattened."""

    size: tuple[int, int]
    boxes: list[tuple[int, int, int, int]]
    arrows: list[list[int]]
    direction: str


def effort(arrows: int) -> Mapping[str, str]:
    """Graph attributes that keep a dense view quick, at the price of more crossings."""
    if arrows <= _MOST_ARROWS_ROUTED:
        return {}
    return {"splines": "line", "nslimit": "2", "nslimit1": "2", "mclimit": "0.2"}


def arrange(
    dot: Any,
    row: Sequence[int],
    asides: Sequence[int],
    count: int,
    arrows: Sequence[tuple[int, int]],
) -> None:
    """Add the invisible edges that keep replicas in order, and put asides at the bottom."""
    if row and set(pairwise(row)).isdisjoint(arrows):
        with dot.subgraph(graph_attr={"rank": "same"}) as level:
            for left, right in pairwise(row):
                level.edge(str(left), str(right), style="invis")
    busy = {*asides, *(source for source, _ in arrows)}
    last = next((at for at in reversed(range(count)) if at not in busy), None)
    for aside in asides if last is not None else ():
        dot.edge(str(last), str(aside), style="invis")


def rendered(source: str, kind: str) -> bytes:
    """DOT laid out and rendered as `kind`."""
    try:
        import pygraphviz
    except ImportError as error:
        raise GraphpassError(
            f"pictures need PyGraphviz 2 ({printable(error)}); run `pip install 'pygraphviz>=2'`"
        ) from error
    try:
        with _LOCK, _quiet():
            graph = pygraphviz.AGraph(string=source)
            content: bytes = graph.draw(format=kind, prog="dot")
    except OSError as error:
        raise OutputError(
            f"Graphviz's temporary file cannot be written: {printable(error.strerror or error)}; "
            "free some space, or set TMPDIR"
        ) from error
    return content


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Graphviz's own fontconfig complains about a newer one's files, straight to descriptor 2."""
    with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        kept = os.dup(2)
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(kept, 2)
            os.close(kept)


class Layouts:
    """Lays out the views of one page. Repeated layers have one shape, which is laid out once."""

    def __init__(self) -> None:
        self._known: dict[_Shape, Layout] = {}

    def of(self, view: View) -> Layout:
        arrows = tuple((arrow.source, arrow.target) for arrow in view.arrows)
        has_cluster = any(box.kind == "cluster" for box in view.boxes)
        shape = _Shape(tuple(map(_size, view.boxes)), arrows, view.row, view.asides, has_cluster)
        if shape not in self._known:
            self._known[shape] = down = _layout(shape, "TB")
            # A long view scrolls well and a wide one does not, so many boxes side by side are
            # staggered, or else set in a column.
            for abreast in (2, 1) if len(arrows) <= _MOST_ARROWS_ROUTED else ():
                if down.size[0] > _WIDEST:
                    self._known[shape] = down = min(down, _layout(shape, "TB", abreast), key=_width)
            if down.size[0] > _WIDEST:
                self._known[shape] = min(down, _layout(shape, "LR"), key=_width)
        return self._known[shape]


def _size(box: Box) -> tuple[int, int]:
    # A wide character takes two columns. Rounding up lets more views share a layout.
    columns = max(len(line) + sum(c >= "\u2e80" for c in line) for line in box.lines)
    roomy = box.kind == "cluster"
    width = -(-int(columns * _CHARACTER + 30 + 16 * roomy) // 16) * 16
    return width, len(box.lines) * _LINE + (24 if roomy else 12)


def _width(layout: Layout) -> int:
    return layout.size[0]


def _staggered(count: int, arrows: _Pairs, abreast: int) -> Iterator[tuple[int, int]]:
    """Further arrows, with which no more than `abreast` boxes have to share a rank."""
    sources: dict[int, list[int]] = {at: [] for at in range(count)}
    for source, target in arrows:
        sources[target].append(source)
    ranks: dict[int, int] = {}
    rows: dict[int, list[int]] = {}
    for at in post_order(range(count), sources.__getitem__):
        rank = least = max((ranks.get(source, -1) + 1 for source in sources[at]), default=0)
        while len(rows.setdefault(rank, [])) == abreast:
            rank += 1
        if rank > least:
            yield rows[rank - 1][len(rows[rank])], at
        ranks[at] = rank
        rows[rank].append(at)


def _layout(shape: _Shape, direction: str, abreast: int = 0) -> Layout:
    sizes, arrows, row, asides, has_cluster = shape
    gap = "1.7" if direction == "LR" else "0.8" if row else "0.62" if has_cluster else "0.52"
    spacing = {"rankdir": direction, "ranksep": gap, "nodesep": "0.3", **effort(len(arrows))}
    nodes = {"shape": "box", "fixedsize": "true", "label": ""}
    dot = graphviz.Digraph(graph_attr=spacing, node_attr=nodes, edge_attr={"arrowsize": "0.7"})
    for at, (width, height) in enumerate(sizes):
        dot.node(str(at), width=f"{width / 72:.4f}", height=f"{height / 72:.4f}")
    dot.edges((str(source), str(target)) for source, target in arrows)
    for above, below in _staggered(len(sizes), arrows, abreast) if abreast and not row else ():
        dot.edge(str(above), str(below), style="invis")
    arrange(dot, row, asides, len(sizes), arrows)
    lines = [
        line.split()
        for line in rendered(dot.source, "plain").decode().replace("\\\n", "").splitlines()
    ]
    total = round(float(lines[0][2]) * 72), round(float(lines[0][3]) * 72)

    def point(x: str, y: str) -> tuple[int, int]:
        return round(float(x) * 72), total[1] - round(float(y) * 72)

    centres, routes = {}, {}
    for word, *fields in lines:
        if word == "node":
            centres[int(fields[0])] = point(fields[1], fields[2])
        elif word == "edge":
            flat = fields[3 : 3 + 2 * int(fields[2])]
            points = (point(x, y) for x, y in zip(flat[::2], flat[1::2], strict=True))
            routes[int(fields[0]), int(fields[1])] = [number for xy in points for number in xy]
    boxes = [
        (centres[at][0] - w // 2, centres[at][1] - h // 2, w, h) for at, (w, h) in enumerate(sizes)
    ]
    return Layout(total, boxes, [routes.get(arrow, []) for arrow in arrows], direction)

"""What ops require of their operands' shapes and constants. A shape rule assumes all this."""

from collections.abc import Iterator
from functools import cache

from graphpass.analysis.flow import Frame
from graphpass.analysis.frame_shapes import FrameShapes
from graphpass.analysis.shapes import Dim, Shapes
from graphpass.analysis.shapes.sweep import GIVING_UP
from graphpass.auditing.reach import Reach
from graphpass.auditing.requirements import lists, operands, positions, windows
from graphpass.auditing.requirements.basics import Found, Requirement, Same
from graphpass.ir import Node
from graphpass.ops import Trait, describe, has
from graphpass.ops.shape_rule import ShapeContext

__all__ = ["Same", "unmet", "unmet_by"]

_TABLES = (lists.REQUIREMENTS, operands.REQUIREMENTS, positions.REQUIREMENTS, windows.REQUIREMENTS)


def unmet(reach: Reach, shapes: FrameShapes) -> Iterator[tuple[Frame, Node, Same | str]]:
    """Each requirement that fails, or that sets an open size against a number."""
    facts = cache(shapes.of)
    # Nodes that are alike, and whose operands are too, have the same outcome.
    sound = set[object]()
    for frame, node in reach.runs(lambda op: bool(_requirements(op))):
        if len(node.inputs) == 1 and _requirements(node.op) == (operands.broadcast,):
            continue
        known = facts(frame)
        if (key := (node.kind, *[known[ref] for ref in node.inputs])) not in sound:
            found = [(frame, node, one) for one in unmet_by(node, known)]
            yield from found
            sound.update([key] * (not found))


def unmet_by(node: Node, known: Shapes) -> Found:
    ctx = ShapeContext(node, [known[ref] for ref in node.inputs], "", 0)
    for requirement in _requirements(node.op):
        try:
            for found in requirement(ctx):
                if isinstance(found, str) or _is_telling(found.first, found.second):
                    yield found
        except GIVING_UP:
            continue


def _is_telling(*sizes: Dim) -> bool:
    return sizes[0] != sizes[1] and None not in sizes and any(isinstance(n, int) for n in sizes)


@cache
def _requirements(op: str) -> tuple[Requirement, ...]:
    found = [table[op] for table in _TABLES if op in table]
    if op not in operands.REQUIREMENTS and has(op, Trait.ELEMENTWISE):
        found.append(operands.broadcast)
    elif op not in operands.REQUIREMENTS and describe(op).rank:
        found.append(operands.ranked)
    return (*[operands.operand_ranks] * (op in operands.RANKS), *found)

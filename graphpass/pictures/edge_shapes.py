"""The dtype and shape to write on each edge, as recorded or inferred, and what follows from it."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from graphpass.analysis.shapes import Fact, infer_shapes
from graphpass.diffing.values import tensor_type
from graphpass.ir import Graph, MetaGraph, Node, Ref
from graphpass.ir.attrs import Shape
from graphpass.render.text import in_bytes
from graphpass.schema import dtypes

_MOST_NODES_INFERRED = 50_000


class Size(NamedTuple):
    """A tensor has `bytes` times its `open` sizes. With `rows`, only its first size is open."""

    bytes: int
    open: int
    rows: bool


def crossing_text(sizes: Sequence[Size]) -> str:
    """How much an edge carries, such as "128 B a row", or "4 B x ? x ?" for two open sizes."""
    others: Counter[int] = Counter()
    for size in (size for size in sizes if not size.rows):
        others[size.open] += size.bytes
    parts = [in_bytes(total) + " x ?" * count for count, total in sorted(others.items())]
    rows = [size.bytes for size in sizes if size.rows]
    if len(set(rows)) == 1:
        parts.append(f"{in_bytes(rows[0])} a row" + " each" * (len(rows) > 1))
    elif rows:
        parts.append(f"{in_bytes(sum(rows))} for a row of each")
    return " + ".join(parts)


class EdgeShapes:
    """Ask for callers before their functions, whose arguments then have the callers' shapes.

    `sizes` is by the text of a type.
    """

    def __init__(self, meta: MetaGraph) -> None:
        self._meta = meta
        self._arguments: dict[str, dict[Ref, Fact]] = {}
        self._inferred = 0
        self.sizes: dict[str, Size] = {}

    def of(self, graph: Graph) -> dict[Ref, str]:
        used = {ref for node in graph.nodes.values() for ref in node.inputs}
        used.update(ref for node in graph.nodes.values() for ref in node.outputs())
        given = self._arguments.get(graph.name, {})
        shapes = {ref: _recorded(graph.nodes.get(ref.node), ref.port) for ref in used}
        shapes |= {ref: fact.sizes for ref, fact in given.items() if shapes.get(ref) is None}
        unknown = [ref for ref, shape in shapes.items() if shape is None and _has_shape(graph, ref)]
        # Inferring a call infers all below it, so one budget covers the whole model.
        if unknown and self._inferred + len(graph.nodes) <= _MOST_NODES_INFERRED:
            below = self._meta.functions_under(graph.nodes.values())
            self._inferred += len(graph.nodes) + sum(
                len(self._meta.functions[f].nodes) for f in below
            )
            facts = dict(given)
            for node in graph.nodes.values():
                if node.op == "TPUReplicatedInput" and node.inputs[:1] and node.inputs[0] in given:
                    facts[Ref(node.name)] = given[node.inputs[0]]
            inferred = infer_shapes(self._meta, graph, facts)
            shapes |= {ref: inferred[ref].sizes for ref in unknown}
        shapes |= {r: shape for r, shape in self._nearby(graph) if shapes.get(r, ()) is None}
        for node in graph.nodes.values():
            name = node.attr("f") if node.op.endswith("PartitionedCall") else None
            if (callee := self._meta.functions.get(name or "")) and name not in self._arguments:
                pairs = zip(callee.args, node.inputs, strict=False)
                self._arguments[callee.name] = {
                    Ref(arg): Fact(shapes[ref])
                    for arg, ref in pairs
                    if shapes[ref] is not None and _has_shape(graph, ref)
                }
        return {ref: self._type(graph, ref, shape) for ref, shape in shapes.items()}

    def _nearby(self, graph: Graph) -> Iterator[tuple[Ref, Shape]]:
        """Batching ops record no shapes, but their functions and the copies of their results do."""
        for node in graph.nodes_of({"BatchFunction", "Identity"}.__contains__):
            if node.op == "Identity":
                yield from ((ref, _recorded(node, 0)) for ref in node.inputs if _recorded(node, 0))
            elif callee := self._meta.functions.get(node.attr("f")):
                for port, ref in enumerate(result.ref for result in callee.results):
                    yield Ref(node.name, port), _recorded(callee.nodes.get(ref.node), ref.port)

    def _type(self, graph: Graph, ref: Ref, shape: Shape) -> str:
        dtype = dtypes.base(graph.dtype(ref))
        text = _text(dtype, shape)
        is_sized = dtype and dtype != dtypes.STRING and _has_shape(graph, ref)
        if text not in self.sizes and shape is not None and is_sized:
            known = [size for size in shape if size is not None]
            rows = None in shape and None not in shape[1:]
            self.sizes[text] = Size(math.prod(known) * dtypes.size(dtype), shape.count(None), rows)
        return text


def _has_shape(graph: Graph, ref: Ref) -> bool:
    return graph.dtype(ref) not in (dtypes.RESOURCE, dtypes.VARIANT)


def _recorded(node: Node | None, port: int) -> Shape:
    shapes = node.attr("_output_shapes") if node else None
    found = shapes[port] if isinstance(shapes, tuple) and port < len(shapes) else None
    return found if isinstance(found, tuple) else None


def _text(dtype: int, shape: Shape) -> str:
    if shape is None or dtype in (dtypes.RESOURCE, dtypes.VARIANT):
        return dtypes.name(dtype) if dtype else ""
    return tensor_type(dtype, shape).removeprefix("unknown")

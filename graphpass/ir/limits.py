"""Limits on a model, far above what real ones need. Past them work would not end in good time."""

from weakref import WeakKeyDictionary

from graphpass.ir.graph import Graph
from graphpass.ir.metagraph import MetaGraph
from graphpass.ir.tensors import constant_bytes
from graphpass.messages.errors import ModelError
from graphpass.messages.wording import printable

MAX_CALL_DEPTH = 200
MAX_INLINED_NODES = 2_000_000
MAX_CONSTANT_BYTES = 2**34
MAX_TENSORS = 20_000_000
# A rewrite shares most of its graphs with the original, and each is looked through once.
_counts: WeakKeyDictionary[Graph, int] = WeakKeyDictionary()


def require_within_limits(label: str, meta: MetaGraph) -> None:
    """Raise `ModelError` for calls that nest or multiply too far, or for sizes too large."""
    tensors = 0
    for graph in meta.graphs():
        if graph not in _counts or tensors + _counts[graph] > MAX_TENSORS:
            _counts[graph] = _tensors_in(label, graph, MAX_TENSORS - tensors)
        tensors += _counts[graph]
    budget = MAX_INLINED_NODES + sum(len(graph.nodes) for graph in meta.graphs())
    for name, (depth, size) in _extents(meta).items():
        where = f"function {printable(name)}" if name else "the top-level graph"
        if depth > MAX_CALL_DEPTH:
            raise ModelError(
                f"{label}: the calls in {where} nest deeper than the limit of {MAX_CALL_DEPTH}; "
                "export a flatter model"
            )
        if size > budget:
            raise ModelError(
                f"{label}: inlining the calls in {where} would add more than the limit of "
                f"{MAX_INLINED_NODES:,} nodes; export a smaller model"
            )


def _tensors_in(label: str, graph: Graph, room: int) -> int:
    tensors = 0
    for node in graph.nodes.values():
        try:
            types = node.types
        except ModelError as error:
            raise ModelError(f"{label}: {error}") from error
        tensors += len(types.takes) + len(types.gives)
        if tensors > room:
            raise ModelError(
                f"{label}: with node {printable(node.name)} it declares more than the limit "
                f"of {MAX_TENSORS:,} inputs and outputs; export the model again"
            )
        if not node.inputs and constant_bytes(node) > MAX_CONSTANT_BYTES:
            raise ModelError(
                f"{label}: constant {printable(node.name)} declares more than the limit of "
                f"{MAX_CONSTANT_BYTES >> 30} GiB; export the model with it in a variable"
            )
    return tensors


def _extents(meta: MetaGraph) -> dict[str, tuple[int, int]]:
    """How deep each graph's calls nest, and its size with them inlined; callees come first.

    A recursive call counts as one node.
    """
    found: dict[str, tuple[int, int]] = {}
    for graph in (*map(meta.functions.__getitem__, meta.callees_first), meta.graph):
        inner = [found[callee] for callee in meta.called_in(graph) if callee in found]
        depth = max((depth + 1 for depth, _ in inner), default=0)
        size = len(graph.nodes) + sum(size for _, size in inner)
        # Without a cap, doubling at each of many levels would make the numbers themselves huge.
        found[graph.name] = depth, min(size, 2**62)
    return found

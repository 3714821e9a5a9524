"""Which host nodes can stay inside a TPU cluster, to be compiled outside it."""

import re
from collections.abc import Mapping

from graphpass.analysis.cost import only_copies
from graphpass.analysis.reasons import Cause, Reason
from graphpass.analysis.shapes import Shapes
from graphpass.analysis.sites import Site
from graphpass.ir import Graph, Node
from graphpass.ops import Trait, has
from graphpass.schema import dtypes

# What comes back to the TPU needs a shape at compile time, which these ops take from values.
_SHAPED_BY_VALUES = re.compile(
    "Sparse|Ragged|Decode|Parse|Split|Unique|NonMax|Segment|CTC|Bincount|NGrams|Set|Where|Audio"
)
_SIZING_INPUTS = re.compile("size|shape|dims|num|multiples|paddings|axis|begin|end|^k$")


def outside_compiled(site: Site, shapes: Shapes, host: Mapping[str, Reason]) -> set[str]:
    """The nodes that the TPU cannot run, and that alone would split a cluster in two."""
    graph = site.graph
    live = graph.downstream(ref.node for ref in site.fed)
    working = [
        name
        for name in site.demands
        if name in live
        and name not in host
        and not only_copies(graph.nodes[name].op)
        and not dtypes.FLOATS.isdisjoint(graph.nodes[name].output_dtypes())
    ]
    chosen = {
        name
        for name in graph.downstream(working) & graph.upstream(working) & host.keys()
        if host[name].code in (Cause.NO_KERNEL, Cause.STRING)
        and _is_pure(graph, graph.nodes[name])
        and _has_sized_strings(graph.nodes[name], shapes)
    }
    # A string cannot cross the cluster's boundary, so both its ends must be inside.
    fetched = {ref.node for ref in site.fetched}
    pending = list(chosen)
    while pending:
        name = pending.pop()
        if name in chosen:
            ends = _string_neighbours(site, graph.nodes[name])
            is_output = name in fetched and dtypes.STRING in graph.nodes[name].output_dtypes()
            if is_output or not chosen.issuperset(ends):
                chosen.remove(name)
                pending += ends
    texts = (r for n in chosen for r in graph.nodes[n].inputs if graph.dtype(r) == dtypes.STRING)
    return chosen | {ref.node for ref in texts}


def _is_pure(graph: Graph, node: Node) -> bool:
    """Whether it has no state and no function, and its shapes follow from its inputs' shapes."""
    if node.is_stateful or node.function_attrs():
        return False
    types = node.types.dtypes
    sizing = (
        ref
        for ref, name in zip(node.inputs, node.types.input_names, strict=False)
        if _SIZING_INPUTS.search(name)
    )
    return (
        types.isdisjoint((dtypes.RESOURCE, dtypes.VARIANT, dtypes.COMPLEX128))
        and not has(node.op, Trait.VALUE_SHAPED)
        and not _SHAPED_BY_VALUES.search(node.op)
        and all(graph.nodes[ref.node].op == "Const" for ref in sizing)
    )


def _has_sized_strings(node: Node, shapes: Shapes) -> bool:
    """The bridge fails on a string of open shape between two ops, whoever wrote them."""
    if dtypes.STRING not in node.types.dtypes:
        return True
    return all(shapes[ref].full_shape is not None for ref in (*node.inputs, *node.outputs()))


def _string_neighbours(site: Site, node: Node) -> list[str]:
    graph = site.graph
    before = (ref for ref in node.inputs if graph.dtype(ref) == dtypes.STRING)
    gives = {ref for ref in node.outputs() if graph.dtype(ref) == dtypes.STRING}
    after = (name for name in graph.consumers[node.name] if name in site.demands)
    return [
        *(ref.node for ref in before if graph.nodes[ref.node].op != "Const" or ref in site.fed),
        *(name for name in after if not gives.isdisjoint(graph.nodes[name].inputs)),
    ]

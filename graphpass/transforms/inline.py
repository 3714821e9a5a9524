"""The `inline` pass."""

from dataclasses import replace

from graphpass.edit.context import PassContext, location
from graphpass.edit.inlining import flattened, inlinable
from graphpass.ir import Graph, MetaGraph, Node
from graphpass.messages.wording import counted
from graphpass.transforms.outcome import Outcome, left_alone


def inline(context: PassContext) -> Outcome:
    """Replace calls by the bodies of their functions, also within loops and branches.

    It flattens the calls that requests run. Those stay that XLA compiles, that hold a TPU cluster,
    or that are marked not to be inlined, recursive, or in TF1 control flow.
    """
    meta, open_to = context.meta, inlinable(context.meta)

    def flat(graph: Graph) -> Graph:
        if graph.name and graph.name not in context.served_functions:
            return graph
        return flattened(
            open_to, graph, graph.nodes if graph.name else context.served, context.exported(graph)
        )

    # A function that is only ever inlined need not be flattened itself.
    graphs, pending = {}, [meta.graph]
    entries = {meta.signature_functions.get(signature.name) for signature in context.chosen}
    pending += [function for name, function in meta.functions.items() if name in entries]
    for graph in pending:
        if graph.name not in graphs:
            graphs[graph.name] = new = flat(graph)
            pending += [meta.functions[name] for name in meta.called_in(new)]
    after = replace(context, model=context.with_graphs(graphs.values()))
    left = _calls(after)
    notes = left_alone(((location(g, n), _why(meta, open_to, n)) for g, n in left), "call")
    if after.model is context.model:
        return Outcome(context.model, "no request runs a call that can be inlined", notes)
    inlined = len(_calls(context)) - len(left)
    return Outcome(after.model, f"inlined {counted(inlined, 'call')}", notes)


def _why(meta: MetaGraph, open_to: MetaGraph, call: Node) -> str:
    name = meta.callees(call)[0]
    if name not in open_to.functions:
        return "its function is for XLA or a TPU, or is marked not to be inlined"
    if name in meta.functions_under(meta.functions[name].nodes.values()):
        return "its function is recursive"
    return "it stands in or around TF1 control flow"


def _calls(context: PassContext) -> list[tuple[Graph, Node]]:
    meta = context.meta
    return [
        (graph, node)
        for graph in meta.graphs()
        for name, node in graph.nodes.items()
        if (graph.name in context.served_functions if graph.name else name in context.served)
        if meta.callee(node) is not None
    ]

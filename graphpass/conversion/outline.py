"""Take clusters out of their sites, and put in their place whatever calls them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from graphpass.analysis.sites import Site, named_nodes
from graphpass.conversion.fed_tensors import with_feeds_shielded
from graphpass.ir import Graph, MetaGraph, Node, Origin, Ref, Signature
from graphpass.ir.attrs import Shape
from graphpass.ir.edit import (
    Builder,
    Names,
    identity,
    only,
    rewired,
    with_functions_renamed,
    without_orphans,
)
from graphpass.ir.validate import wiring_faults
from graphpass.messages.errors import InternalError
from graphpass.planning.clusters import Subgraph
from graphpass.planning.placement import Placement


class Call(NamedTuple):
    """What stands for a cluster: its results, a node that marks it done, and new functions.

    `exits` are nodes that must run, though nothing may use their results.
    """

    results: Sequence[Ref]
    done: str
    functions: Sequence[Graph]
    exits: Sequence[str] = ()


class CallSite(NamedTuple):
    """Where a cluster is to be called. `resolve` gives what now stands for a tensor of the site."""

    placement: Placement
    subgraph: Subgraph
    name: str
    builder: Builder
    resolve: Callable[[Ref], Ref]
    controls: Sequence[str]


Caller: TypeAlias = Callable[[CallSite], Call]


def outline_clusters(
    meta: MetaGraph,
    signatures: Sequence[Signature],
    placements: Sequence[Placement],
    names: Mapping[Subgraph, str],
    caller: Caller,
) -> MetaGraph:
    """`meta` with each subgraph replaced by what `caller` builds."""
    function_names = Names([*meta.functions, *names.values()])
    graphs: list[Graph] = []
    # A nested site is rewritten in a copy of its function, which only its parent then runs.
    copies: dict[Site, dict[str, dict[str, str]]] = {}
    for placement in reversed(placements):
        site = placement.site
        if not placement.subgraphs and site not in copies:
            continue
        kept = named_nodes(meta, signatures) if not site.graph.name else set()
        graph, functions = _rewrite_site(placement, names, caller, kept)
        renames = copies.get(site, {})
        graph = graph.with_nodes(
            with_functions_renamed(node, renames[name]) if name in renames else node
            for name, node in graph.nodes.items()
        )
        if site.parent is not None:
            graph = replace(graph, name=function_names.fresh(f"{graph.name}_host"))
            by_node = copies.setdefault(site.parent.site, {})
            by_node.setdefault(site.parent.node, {})[site.graph.name] = graph.name
        graphs[:0] = [graph, *functions]
    for graph in graphs:
        for fault in wiring_faults(graph):
            raise InternalError(f"after the rewrite, {fault}")
    return without_orphans(meta, meta.with_graphs(graphs))


def moved_nodes(placement: Placement, subgraph: Subgraph, outside: Mapping[Ref, Ref]) -> list[Node]:
    """A cluster's nodes as they stand in its function, reading `outside` for its inputs."""
    graph, members = placement.site.graph, set(subgraph.nodes)
    nodes = [
        node.moved(
            tuple([outside.get(ref, ref) for ref in node.inputs]),
            node.controls and tuple(filter(members.__contains__, dict.fromkeys(node.controls))),
            device="",
            origin=node.origin or Origin(graph.name, node.name),
        ).without_attrs("_class")
        for node in map(graph.nodes.__getitem__, subgraph.nodes)
    ]
    return _marked_for_host(placement, nodes) if placement.outside else nodes


def _marked_for_host(placement: Placement, nodes: Sequence[Node]) -> list[Node]:
    """Each trip to the host gets a name, as no path may leave one and come back to it."""
    chosen, trips = placement.outside, dict[str, int]()
    for node in nodes:
        trips[node.name] = max(
            (
                trips[name] + (name in chosen and node.name not in chosen)
                for name in node.predecessors()
                if name in trips
            ),
            default=0,
        )
    return [
        node.with_attrs(_xla_outside_compilation=f"host_{trips[node.name]}")
        if node.name in chosen
        else node
        for node in nodes
    ]


def argument_shape(placement: Placement, ref: Ref) -> Shape:
    """What to declare for a cluster's input: the bridge needs sizes to outside-compile strings."""
    is_needed = placement.outside and placement.splitting is None
    return placement.shapes[ref].sizes if is_needed else None


def result_shapes(placement: Placement, refs: Iterable[Ref]) -> list[Shape]:
    """What to declare for a call's results, since TensorFlow infers nothing through it."""
    return [placement.stated[ref].sizes for ref in refs]


def _rewrite_site(
    placement: Placement, names: Mapping[Subgraph, str], caller: Caller, named: set[str]
) -> tuple[Graph, list[Graph]]:
    site = placement.site
    graph = site.graph
    builder = Builder(Names(graph.nodes))
    results: dict[Ref, Ref] = {}
    done: dict[str, tuple[str, ...]] = {}
    functions: list[Graph] = []
    exits = dict(graph.control_results)

    def data(ref: Ref) -> Ref:
        return results.get(ref, ref)

    def control(name: str) -> tuple[str, ...]:
        return done.get(name, (name,))

    for subgraph in placement.subgraphs:
        waits = list(dict.fromkeys(wait for name in subgraph.controls for wait in control(name)))
        call = caller(
            CallSite(
                placement, subgraph, names[subgraph], builder.within(names[subgraph]), data, waits
            )
        )
        # The host keeps its constants, since TensorFlow must see some to import what takes them.
        returned = zip(subgraph.outputs, call.results, strict=True)
        results.update(pair for pair in returned if graph.nodes[pair[0].node].op != "Const")
        # Once inlined, a call counts as done when its effects are, though it may still be reading.
        ends = tuple(dict.fromkeys([call.done, *(ref.node for ref in call.results)]))
        done.update(dict.fromkeys(subgraph.home, ends))
        functions += call.functions
        exits |= {name: name for name in call.exits if graph.name}

    fetched = set() if graph.name else {ref.node for ref in site.fetched}
    nodes = []
    for name, node in graph.nodes.items():
        is_moved = name in done and node.op != "Const"
        if is_moved and name in fetched:
            refs = node.outputs()
            shapes = node.attrs.get("_output_shapes") or result_shapes(placement, refs)
            node = identity(name, map(data, refs), node.output_dtypes(), _output_shapes=shapes)
        elif name in site.demands and not is_moved:
            node = rewired(node, data, control)
        nodes.append(node)
    graph = replace(
        graph.with_nodes([*nodes, *builder.nodes]),
        results=tuple(result._replace(ref=data(result.ref)) for result in graph.results),
        # What moved has no effects, so nothing is lost if it runs only when its result is needed.
        control_results={key: n for key, n in exits.items() if n not in done},
    )
    graph = with_feeds_shielded(graph, site.fed, (node.name for node in builder.nodes))
    # An original stays where something that was not rewritten, such as training, still needs it.
    members = {name for subgraph in placement.subgraphs for name in subgraph.nodes}
    used = graph.upstream([*(graph.nodes.keys() - members), *named, *graph.exits()])
    return only(graph, used), functions

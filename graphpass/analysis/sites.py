"""The graphs in which clusters are looked for.

TF Serving runs a TF2 model's top-level graph and `tf.saved_model.load` runs its object graph.
Both call the signature's function, so that is where a rewrite has to happen. In any other
model it happens in the top-level graph.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from graphpass.analysis.control_flow import inside_control_flow
from graphpass.analysis.gradient_sums import with_axes_kept
from graphpass.analysis.selection import declared_shape, housekeeping
from graphpass.analysis.shapes import Fact, Shapes
from graphpass.analysis.variables import (
    exported_name,
    exported_writers,
    loading_nodes,
    read_only_variables,
    variable_writers,
)
from graphpass.analysis.wrappers import Reached, call_behind, descended
from graphpass.analysis.write_backs import without_write_backs
from graphpass.ir import ARG, Graph, MetaGraph, Node, Ref, Signature
from graphpass.ir.edit import rewired
from graphpass.ir.inline import inline_calls
from graphpass.ir.marks import COMPILED_ATTR, as_compiled, must_compile
from graphpass.ops.calls import bound_inputs
from graphpass.schema import dtypes
from graphpass.schema.families import PLACEHOLDER_OPS

_MAX_FEEDS_TOLD_APART = 64


class Parent(NamedTuple):
    """The loop, branch or call that runs a nested site."""

    site: "Site"
    node: str


@dataclass(frozen=True, eq=False)
class Site:
    """A graph with its calls inlined, and how requests use it.

    `demands` has a bit for each kind of request, and gives every node that runs the bits of
    those that need it. Only nodes with equal bits may share a cluster: a cluster asks for all
    its inputs, and a request brings only its own.
    """

    graph: Graph
    signatures: tuple[str, ...]
    demands: Mapping[str, int]
    fed: frozenset[Ref]
    fetched: tuple[Ref, ...]
    read_only: frozenset[str]
    """The variable nodes and handle arguments that no request writes."""
    variables: Mapping[str, int]
    """The dtype of each handle that is known to be a variable's."""
    given: Mapping[Ref, Fact]
    keys: Mapping[str, Ref]
    """The fed tensors, by signature key."""
    path: tuple[str, ...] = ()
    """The functions that lead here, this one included."""
    stacks: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    parent: Parent | None = None
    variable_names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The top-level variables behind each of a function's handle arguments."""
    writers: Mapping[str, str] = field(default_factory=dict)
    """The top-level variables that no request writes and something else may, with what that is."""

    def variables_behind(self, handle: str) -> tuple[str, ...]:
        """The VarHandleOps that a handle stands for: several only if signatures differ in it."""
        return self.variable_names.get(handle, (handle,))

    def other_writer(self, handle: Ref) -> str:
        """What writes a variable that no request does; else empty."""
        behind = self.variables_behind(self.graph.copied_from(handle).node)
        return self.writers[behind[0]] if all(map(self.writers.__contains__, behind)) else ""


def find_sites(
    meta: MetaGraph,
    chosen: Sequence[Signature],
    affected_signatures: Sequence[Signature] = (),
) -> list[Site]:
    """The sites of the chosen signatures. Clusters also suit the feeds of the affected ones."""
    every = [*meta.signatures.values(), *(s for s in chosen if not s.name)]
    read_only = read_only_variables(meta, serving_nodes(meta, chosen))
    loading = loading_nodes(meta)

    entries: dict[str, Reached] = {}
    at_top = []
    for signature in chosen:
        function = meta.signature_functions.get(signature.name, "")
        bound = call_behind(meta, signature, function)
        if bound is None:
            at_top.append(signature)
        if function in meta.functions:
            unknown = (None,) * len(meta.functions[function].args)
            entries[signature.name] = Reached(function, bound or unknown, (function,))
    groups: dict[str, dict[str, Reached]] = {}
    for name, entry in descended(meta, entries).items():
        groups.setdefault(entry.function, {})[name] = entry
    # A device may keep a copy of what is read-only, so only loading may write that.
    writers = {
        variable: f"node {name}"
        for name, variable in variable_writers(meta, serving_nodes(meta, chosen))
        if name not in loading
    }
    for function, written in exported_writers(meta).items():
        writers |= dict.fromkeys(
            written & read_only, f"exported function {exported_name(meta, function)}"
        )
    read_only -= writers.keys()
    sites = [_function_site(meta, group, read_only) for group in groups.values()]
    if at_top:
        sites.insert(0, _top_site(meta, at_top, affected_signatures, every, read_only))
    return [replace(site, writers=writers) for site in sites]


def serving_nodes(meta: MetaGraph, chosen: Sequence[Signature]) -> set[str]:
    """The top-level nodes that a request may run; without signatures, all but housekeeping."""
    needed = (meta.graph.run_by(s) for s in (*meta.signatures.values(), *chosen))
    others = () if meta.signatures else meta.graph.nodes.keys() - housekeeping(meta)
    return set(others).union(*needed)


def nested_site(meta: MetaGraph, site: Site, node: Node, function: str, shapes: Shapes) -> Site:
    """The body of a loop, a branch or a call that itself stays on the host."""
    graph = meta.functions[function]
    behind = dict(zip(graph.args, bound_inputs(meta, node) or (), strict=False))
    inner = shapes.inside(node.name, function)
    handles = {arg: ref.node for arg, ref in behind.items() if ref.node in site.variables}
    nested = _inside_function(
        meta,
        graph,
        signatures=site.signatures,
        read_only=frozenset(a for a, ref in behind.items() if ref.node in site.read_only),
        variables={arg: site.variables[handle] for arg, handle in handles.items()},
        given={Ref(arg): inner[Ref(arg)] for arg in graph.args},
        keys={},
        path=(*site.path, *site.stacks.get(node.name, ()), function),
        parent=Parent(site, node.name),
    )
    names = {arg: site.variables_behind(handle) for arg, handle in handles.items()}
    return replace(nested, variable_names=names, writers=site.writers)


def _function_site(meta: MetaGraph, group: Mapping[str, Reached], read_only: set[str]) -> Site:
    top = meta.graph
    graph = meta.functions[next(iter(group.values())).function]
    variables, names, constant, given, keys = {}, {}, set(), {}, {}
    for slot, arg in enumerate(graph.args):
        behind = [entry.bound[slot] for entry in group.values()]
        sources = [top.nodes[ref.node] for ref in behind if ref is not None]
        if len(sources) < len(behind):
            continue
        if all(source.op == "VarHandleOp" for source in sources):
            variables[arg] = sources[0].attr("dtype")
            names[arg] = tuple(dict.fromkeys(source.name for source in sources))
            shapes = {source.attr("shape") for source in sources}
            given[Ref(arg)] = Fact((), element=Fact(shapes.pop() if len(shapes) == 1 else None))
        if all(source.name in read_only or source.op == "Const" for source in sources):
            constant.add(arg)
        if all(source.op in PLACEHOLDER_OPS for source in sources):
            shapes = {declared_shape(meta, Ref(source.name)) for source in sources}
            if not graph.nodes[arg].attr("_output_shapes") and len(shapes) == 1:
                given[Ref(arg)] = Fact(shapes.pop())
        for name, ref in zip(group, behind, strict=True):
            for key, info in meta.signatures[name].inputs.items():
                if info.refs == (ref,):
                    keys[key] = keys[str(ref)] = Ref(arg)
    site = _inside_function(
        meta,
        graph,
        signatures=tuple(group),
        read_only=frozenset(constant),
        variables=variables,
        given=given,
        keys=keys,
        path=tuple(dict.fromkeys(name for entry in group.values() for name in entry.path)),
        parent=None,
    )
    return replace(site, variable_names=names)


def _inside_function(
    meta: MetaGraph,
    function: Graph,
    *,
    signatures: tuple[str, ...],
    read_only: frozenset[str],
    variables: Mapping[str, int],
    given: Mapping[Ref, Fact],
    keys: Mapping[str, Ref],
    path: tuple[str, ...],
    parent: Parent | None,
) -> Site:
    guarded = inside_control_flow(function)
    if must_compile(function) or (parent is not None and _was_compiled(parent)):
        function = function.with_nodes(
            node if node.op == ARG else as_compiled(node, function.name)
            for node in function.nodes.values()
        )
    graph, stacks = inline_calls(
        meta, function, lambda call: call.name not in guarded, mark_compiled=True
    )
    graph, inert = _without_idle_waits(
        with_axes_kept(without_write_backs(graph, read_only)), graph.nodes, read_only
    )
    exits = {key: name for key, name in graph.control_results.items() if name not in inert}
    graph = replace(graph, control_results=exits)
    # A function runs its stateful nodes whether or not anything waits for them.
    stateful = (n for n, node in graph.nodes.items() if node.is_stateful)
    needed = graph.upstream([*graph.exits(), *graph.args, *(n for n in stateful if n not in inert)])
    graph = graph.with_nodes(node for name, node in graph.nodes.items() if name in needed)
    fed = frozenset(
        Ref(arg)
        for arg in graph.args
        if arg not in read_only and graph.dtype(Ref(arg)) != dtypes.RESOURCE
    )
    demands = dict.fromkeys(graph.nodes, 1)
    fetched = tuple(result.ref for result in graph.results)
    return Site(
        graph,
        signatures,
        demands,
        fed,
        fetched,
        read_only,
        variables,
        given,
        keys,
        path,
        stacks,
        parent,
    )


def _was_compiled(parent: Parent) -> bool:
    node = parent.site.graph.nodes[parent.node]
    return COMPILED_ATTR in node.attrs or must_compile(node)


def _top_site(
    meta: MetaGraph,
    chosen: Sequence[Signature],
    affected_signatures: Sequence[Signature],
    every: Sequence[Signature],
    read_only: set[str],
) -> Site:
    top = meta.graph
    # A tensor that any signature feeds must stay where it is, chosen or not.
    fed = frozenset(ref for signature in every for ref in signature.fed)
    needed = set().union(*(top.run_by(signature) for signature in chosen))
    fixed = inside_control_flow(top) | {ref.node for ref in fed}
    graph, stacks = inline_calls(
        meta,
        top,
        lambda call: call.name in needed and call.name not in fixed,
        named_nodes(meta, every),
        mark_compiled=True,
    )
    needed = set().union(*(graph.run_by(signature) for signature in chosen))
    graph, _ = _without_idle_waits(graph, needed, frozenset(read_only) - {r.node for r in fed})

    requests = [part for signature in chosen for part in _by_feeds(graph, signature)]
    demands: dict[str, int] = {}
    for bit, request in enumerate([*requests, *affected_signatures]):
        placeholders = (r.node for r in request.fed if graph.nodes[r.node].op in PLACEHOLDER_OPS)
        for name in (*graph.run_by(request), *placeholders):
            if bit < len(requests) or name in demands:
                demands[name] = demands.get(name, 0) | 1 << bit

    given = {}
    for signature in every:
        for info in signature.inputs.values():
            for ref in info.refs:
                if ref.node in top.nodes and top.nodes[ref.node].op not in PLACEHOLDER_OPS:
                    given[ref] = Fact(declared_shape(meta, ref))
    keys = {
        name: info.refs[0]
        for signature in chosen
        for key, info in signature.inputs.items()
        for name in (key, str(info.refs[0]))
        if info.encoding == "dense"
    }
    return Site(
        graph,
        tuple(signature.name for signature in chosen),
        {name: demands[name] for name in graph.nodes if name in demands},
        fed,
        tuple(dict.fromkeys(ref for s in chosen for ref in s.fetched if ref not in s.fed)),
        frozenset(read_only),
        {name: node.attr("dtype") for name, node in top.nodes.items() if node.op == "VarHandleOp"},
        given,
        keys,
        stacks=stacks,
    )


def _by_feeds(graph: Graph, signature: Signature) -> list[Signature]:
    """Without signatures, people fetch some outputs and feed only what those need."""
    if signature.name or len(signature.fed) > _MAX_FEEDS_TOLD_APART:
        return [signature]
    reaches = [graph.downstream([ref.node]) for ref in signature.fed]
    groups: dict[tuple[bool, ...], list[str]] = {}
    for key, info in signature.outputs.items():
        groups.setdefault(tuple(info.refs[0].node in reach for reach in reaches), []).append(key)
    return [
        replace(signature, outputs={key: signature.outputs[key] for key in keys})
        for keys in groups.values()
    ]


def _without_idle_waits(
    graph: Graph, among: Iterable[str], read_only: frozenset[str]
) -> tuple[Graph, set[str]]:
    """Drop control edges from nodes that only fetch what never changes, and name those nodes.

    Tracing makes every output wait for every variable read, which would keep the reads on the host.
    """
    inert = set(read_only)
    idle = graph.nodes_of(("Const", "NoOp", "Identity", "ReadVariableOp").__contains__)
    for node in sorted(idle, key=lambda node: graph.position[node.name]):
        if inert.issuperset(node.predecessors()):
            inert.add(node.name)
    changed = {
        name: rewired(graph.nodes[name], lambda ref: ref, lambda c: () if c in inert else (c,))
        for name in among
        if (controls := graph.nodes[name].controls) and not inert.isdisjoint(controls)
    }
    return (replace(graph, nodes={**graph.nodes, **changed}) if changed else graph), inert


def named_nodes(meta: MetaGraph, signatures: Iterable[Signature]) -> set[str]:
    """The top-level nodes that something outside the graph refers to by name."""
    refs = [ref for s in (*meta.signatures.values(), *signatures) for ref in (*s.fed, *s.fetched)]
    refs += (ref for ref, _ in meta.assets)
    refs.append(Ref.parse(meta.source.saver_def.filename_tensor_name))
    names = {ref.node for ref in refs}
    names.update(meta.init_nodes, meta.restore_nodes, meta.save_nodes, meta.collected_nodes)
    names.update(saved.constant.operation for saved in meta.source.object_graph_def.nodes)
    return names & meta.graph.nodes.keys()

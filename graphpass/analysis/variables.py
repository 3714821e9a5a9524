"""Where variables' handles go, and which variables a request may write."""

from collections.abc import Collection, Container, Iterable
from dataclasses import dataclass
from functools import cache

from graphpass.analysis.flow import positions
from graphpass.analysis.write_backs import is_write_back
from graphpass.ir import Graph, MetaGraph, Node, Ref
from graphpass.ir.objects import object_paths
from graphpass.ops import Trait, has
from graphpass.ops.calls import bound_inputs
from graphpass.schema import dtypes
from graphpass.schema.families import PLACEHOLDER_OPS, VARIABLE_OPS, WHILE_OPS

_HARMLESS = Trait.READS_VARIABLE | Trait.INSPECTS_VARIABLE
_FORWARDING = Trait.COPY | Trait.GATE


def is_mirror(node: Node) -> bool:
    """Whether `convert` made this resource, such as a copy of a weight. A request fills it."""
    return str(node.attr("shared_name")).startswith("graphpass_")


def resource_name(node: Node) -> tuple[str, str]:
    """Handles with one container and shared name are one resource, wherever they stand."""
    return str(node.attr("container", "")), str(node.attr("shared_name") or node.name)


def read_only_variables(meta: MetaGraph, running: Collection[str]) -> set[str]:
    """The top-level variables, of either kind, that no node in `running` can write.

    A handle that reaches an op we do not know counts as written.
    """
    top = meta.graph
    uses = _Uses(meta)
    scopes = [(top, running)] + [
        (meta.functions[name], meta.functions[name].nodes)
        for name in meta.functions_under(n for n in top.nodes.values() if n.name in running)
    ]
    written = {
        resource_name(node)
        for graph, active in scopes
        for node in _variables(graph)
        if node.name in active and uses.trace(graph, Ref(node.name), active) != frozenset()
    }
    return {node.name for node in _variables(top) if resource_name(node) not in written}


def variable_writers(meta: MetaGraph, serving: Collection[str]) -> list[tuple[str, str]]:
    """The top-level nodes outside `serving` that may write a variable which requests only read,
    each with that variable."""
    top, uses = meta.graph, _Uses(meta)
    return [
        (name, variable)
        for variable in sorted(read_only_variables(meta, serving))
        for name in top.consumers[variable]
        if name not in serving
        and uses.trace(top, Ref(variable), _Except(top, variable, name)) is None
    ]


def loading_nodes(meta: MetaGraph) -> set[str]:
    """The top-level nodes that save or restore, and each variable's initialiser."""
    top = meta.graph
    found = top.upstream([*meta.init_nodes, *meta.restore_nodes, *meta.save_nodes])
    restores = meta.nodes_running(lambda node: has(node.op, Trait.CHECKPOINT))
    assignments = [n for n in top.nodes_of(lambda op: has(op, Trait.ASSIGNS)) if n.inputs]
    # A variable's first assignment in file order is made with it.
    first = {node.inputs[0].node: node.name for node in reversed(assignments)}
    fed = top.downstream(node.name for node in top.nodes_of(PLACEHOLDER_OPS.__contains__))
    return found | top.downstream(restores) | {*first.values()} - fed


def exported_writers(meta: MetaGraph) -> dict[str, set[str]]:
    """The functions beside the signatures that `tf.saved_model.load` offers and that may write.

    Each comes with those of the signatures' top-level variables that it may write.
    """
    objects, uses = meta.source.object_graph_def, _Uses(meta)
    variables = {index for index, node in enumerate(objects.nodes) if node.HasField("variable")}
    signatures = meta.functions.keys() & meta.signature_functions.values()

    def captures(name: str) -> list[tuple[int, int]]:
        """The slot and the object of each variable that a function captures."""
        known = name in objects.concrete_functions
        captured = objects.concrete_functions[name].bound_inputs if known else ()
        slots = enumerate(captured, len(meta.functions[name].args) - len(captured))
        return [(slot, index) for slot, index in slots if index in variables and slot >= 0]

    # Names cannot tell which handle an object is, as variables may share one.
    handles: dict[int, set[str]] = {}
    for name in signatures:
        for call in (call for graph, call in meta.callers[name] if not graph.name):
            for slot, index in captures(name):
                handles.setdefault(index, set()).update(r.node for r in call.inputs[slot:][:1])
    found = {}
    offered = (meta.functions.keys() - meta.with_callees(signatures)) & {
        *objects.concrete_functions
    }
    for name in sorted(offered):
        if written := [i for slot, i in captures(name) if uses.argument(name, slot) is None]:
            found[name] = {handle for index in written for handle in handles.get(index, ())}
    return found


def exported_name(meta: MetaGraph, function: str) -> str:
    """The attribute under which `tf.saved_model.load` offers a function, else its own name."""
    objects = meta.source.object_graph_def.nodes
    for index, path in object_paths(objects).items():
        saved = objects[index]
        bare = saved.bare_concrete_function.concrete_function_name
        if function == bare or function in saved.function.concrete_functions:
            return path
    return function


@dataclass(frozen=True)
class _Except:
    """Every node but the variable's other consumers."""

    graph: Graph
    variable: str
    kept: str

    def __contains__(self, name: object) -> bool:
        return name == self.kept or name not in self.graph.consumers[self.variable]


def _variables(graph: Graph) -> Iterable[Node]:
    return (node for node in graph.nodes.values() if node.op in VARIABLE_OPS)


class _Uses:
    def __init__(self, meta: MetaGraph) -> None:
        self.meta = meta
        self.known: dict[tuple[str, int], frozenset[int] | None] = {}
        # A call takes every variable of a model, so it must not be searched once for each.
        self._slots = cache(lambda node: positions(bound_inputs(meta, node) or node.inputs))
        self._results = cache(lambda graph: positions(result.ref for result in graph.results))
        self._callees = cache(meta.callees)

    def trace(self, graph: Graph, handle: Ref, active: Container[str]) -> frozenset[int] | None:
        """The positions at which the graph returns a handle; None if it may write through it."""
        by_reference = dtypes.is_reference(graph.dtype(handle))
        pending, seen = [handle], {handle}
        for ref in pending:
            for name in graph.consumers[ref.node]:
                node = graph.nodes[name]
                if name not in active or has(node.op, _HARMLESS) or not self._takes(node, ref):
                    continue
                if is_write_back(graph, node):
                    continue
                passed = self._by_reference(node, ref) if by_reference else self._onward(node, ref)
                if passed is None:
                    return None
                pending += (new for new in passed if new not in seen)
                seen.update(passed)
        return frozenset(i for ref in seen for i in self._results(graph).get(ref, ()))

    def _takes(self, node: Node, ref: Ref) -> bool:
        return ref in self._slots(node) or ref in node.inputs

    @staticmethod
    def _by_reference(node: Node, ref: Ref) -> list[Ref] | None:
        takes = zip(node.inputs, node.input_dtypes(), strict=False)
        writes = any(given == ref and dtypes.is_reference(dtype) for given, dtype in takes)
        return None if writes or node.spec is None else []

    def _onward(self, node: Node, handle: Ref) -> list[Ref] | None:
        """The outputs of `node` that may be `handle`; None if the node may write through it."""
        if has(node.op, _FORWARDING):
            types = node.output_dtypes()
            return [ref for ref in node.outputs() if types[ref.port] == dtypes.RESOURCE]
        if bound_inputs(self.meta, node) is None:
            return None
        ports: set[int] = set()
        for slot in self._slots(node).get(handle, ()):
            for name in self._callees(node):
                returned = self.argument(name, slot)
                # In another position it would be another argument of the next iteration.
                if returned is None or (node.op in WHILE_OPS and returned - {slot}):
                    return None
                ports |= returned | ({slot} if node.op in WHILE_OPS else set())
        return [Ref(node.name, port) for port in sorted(ports)]

    def argument(self, name: str, slot: int) -> frozenset[int] | None:
        if (name, slot) not in self.known:
            self.known[name, slot] = None
            function = self.meta.functions.get(name)
            if function is not None and slot < len(function.args):
                handle = Ref(function.args[slot])
                self.known[name, slot] = self.trace(function, handle, function.nodes)
        return self.known[name, slot]

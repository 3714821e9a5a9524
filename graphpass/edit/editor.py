"""Collect many changes to one graph, then apply them in one linear step."""

import dataclasses
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property

from graphpass import ir
from graphpass.edit.attributes import cluster_attrs
from graphpass.edit.building import op
from graphpass.edit.context import PassContext, captured_constants
from graphpass.edit.views import (
    GraphView,
    Node,
    Tensor,
    frame_anchors,
    is_reference,
    ref_of,
    tensor_of,
)
from graphpass.ir.edit import Names, recolocated, rewired
from graphpass.ir.walks import post_order, reachable
from graphpass.ops.effects import is_removable
from graphpass.schema.families import PLACEHOLDER_OPS, SWITCH_OPS

Replacement = Node | Tensor | Sequence[Node | Tensor]

# A removed node that waited for more nodes leaves a NoOp, so that edges do not multiply.
_MOST_WAITS = 8


class Editor:
    """The changes to the top-level graph, or to one function. Its nodes show the old graph.

    A new node from `op` or `constant` gets the device, cluster and control edges of the place where
    it is put. A `copy` of a node of the model is put exactly as it is.
    """

    def __init__(self, view: GraphView) -> None:
        self._view, self._graph = view, view.graph
        self._changed: dict[str, ir.Node] = {}
        self._added: dict[str, list[ir.Node]] = {}
        self._placed: dict[Node, Node] = {}
        self._redirects: dict[ir.Ref, ir.Ref] = {}
        self._control_redirects: dict[str, tuple[str, ...]] = {}
        self._moved: set[str] = set()
        self._read_as: dict[str, str] = {}
        self._removed: set[str] = set()
        self._inheriting: list[ir.Node] = []

    @property
    def function(self) -> str:
        """Empty for the top-level graph."""
        return self._graph.name

    @cached_property
    def nodes(self) -> Mapping[str, Node]:
        """By name, in the order of the file."""
        return {name: self._view.node(name) for name in self._graph.nodes}

    @cached_property
    def order(self) -> tuple[Node, ...]:
        """The nodes, each after its inputs."""
        return tuple(map(self._view.node, self._graph.order))

    @property
    def results(self) -> tuple[Tensor, ...]:
        """What the function returns, or what signatures fetch from the top-level graph."""
        refs = [result.ref for result in self._graph.results]
        refs += sorted(self._view.context.fetched(self._graph))
        return tuple(self._view.tensor(ref) for ref in refs if ref.node in self._graph.nodes)

    def add(self, host: Node, suffix: str, new: Node) -> Node:
        """Add `new` under the name `host/suffix`. It reads just what it was given."""
        is_timed = not new.is_removable or new._node.is_stateful
        if is_timed or any(map(is_reference, new.inputs)):
            return self._add(host, suffix, new, (*host.controls, *_anchors(host, new)))
        return self._add(host, suffix, new, _anchors(host, new))

    def replace(self, node: Node, new: Replacement) -> None:
        """Put a node, or one tensor for each output, under the name of `node`."""
        old = self._own(node)
        if new == node:
            return
        is_copy = isinstance(new, Node) and new._is_copy
        if old.op in PLACEHOLDER_OPS and not (isinstance(new, Node) and new.op == old.op):
            raise ValueError(f"{node!r} is an input, so it cannot be replaced; use edit.insert")
        given = new.outputs if isinstance(new, Node) else [new] if isinstance(new, Tensor) else new
        tensors = [*map(tensor_of, given)]
        if old.spec is not None and not is_copy:
            _require_alike(node, node.outputs, tensors)
        if not isinstance(new, Node) or new.name:
            new = _identity(tensors)
        # `prune --inputs` may cut at such a constant, as it drops the objects.
        if old.name in self._captured and new.op not in ("Const", "Placeholder"):
            raise ValueError(
                f"tf.saved_model.load reads {node!r} by name, so it must stay a constant"
            )
        built = self._built(node, new, (*node.controls, *_anchors(node, new)))
        if any(ref.node == old.name for ref in built.inputs):
            raise ValueError(f"the replacement of {node!r} reads that node; use edit.insert")
        origin = built.origin if is_copy else old.origin
        self._changed[old.name] = dataclasses.replace(built, name=old.name, origin=origin)
        if not is_copy:
            self._inheriting.append(old)

    def insert(self, node: Node, changes: Mapping[int, Node | Tensor]) -> None:
        """Have all that read an output of `node`, signatures too, read a tensor made from it."""
        old, by_port = self._own(node), {port: tensor_of(new) for port, new in changes.items()}
        _require_alike(node, [Tensor(node, port) for port in by_port], list(by_port.values()))
        if old.name in self._captured:
            raise ValueError(f"tf.saved_model.load reads {node!r} by name; insert in the function")
        if old.name not in self._fetched:
            # A new node without inputs is tied to this one, which may stand in a TF1 loop.
            anchors = (node,) if old.name in self._view.in_control_flow else ()
            for port, tensor in by_port.items():
                self._place(node, [tensor.node], anchors)
                self._redirects[ir.Ref(old.name, port)] = self._ref(tensor)
            return
        if any(tensor.is_fed for tensor in node.outputs) or not old.inputs:
            raise ValueError(f"a caller names {node!r}, so nothing can come between them")
        # The name that callers fetch must give the new tensors, so the node moves to another.
        moved = self.add(node, "original", node.copy())
        self._moved.add(moved.name)
        self._read_as = {old.name: moved.name}
        new = _identity([by_port.get(tensor.index, tensor) for tensor in node.outputs])
        self._changed[old.name] = dataclasses.replace(self._built(node, new, ()), name=old.name)
        self._read_as = {}

    def remove(self, node: Node) -> None:
        """Remove a node that nothing reads. What waited for it waits for all that it waited for."""
        name, waits = self._own(node).name, self.controls_for(node, node.inputs)
        self.replace(node, node.copy("NoOp", inputs=(), controls=waits))
        self._removed.add(name)
        if len(waits) <= _MOST_WAITS and not (node.is_exported and (waits or not self.function)):
            self.redirect_controls(node, waits)

    def redirect(self, old: Node | Tensor, new: Node | Tensor) -> None:
        """Have the nodes of the graph and the function's results read `new` in place of `old`."""
        old, new = tensor_of(old), tensor_of(new)
        self._place(old.node, [new.node], frame_anchors(old.node))
        self._redirects[self._ref(old)] = self._ref(new)

    def redirect_controls(self, old: Node, new: Iterable[Node]) -> None:
        """Have all that wait for `old` wait for these nodes instead."""
        self._control_redirects[self._own(old).name] = tuple(map(self._name, new))

    def redirected(self, tensor: Tensor) -> Tensor:
        """What the readers of `tensor` will read."""
        ref = self._redirects.get(ref_of(tensor))
        return tensor if ref is None else self._view.tensor(ref)

    def controls_for(self, node: Node, dropped: Iterable[Tensor]) -> tuple[Node, ...]:
        """The control inputs that keep `node` in its place once it no longer reads `dropped`."""
        waits = list(node.controls)
        for tensor in dropped:
            source = tensor.node
            if source.op in SWITCH_OPS:
                # A control edge from the Switch itself would be alive in both branches.
                waits.append(self.add(node, "branch", op("Identity", tensor)))
            elif not tensor.is_fed and source.op not in PLACEHOLDER_OPS:
                waits += [source] if source.inputs or source.controls else []
        names = (name for wait in waits for name in self._waited(wait.name))
        return tuple(map(self._view.node, dict.fromkeys(names)))

    @cached_property
    def _names(self) -> Names:
        return Names([*self._graph.nodes, *(result.name for result in self._graph.results)])

    @cached_property
    def _captured(self) -> Collection[str]:
        return () if self.function else set(captured_constants(self._view.context.meta))

    @cached_property
    def _fetched(self) -> Collection[str]:
        return {ref.node for ref in self._view.context.fetched(self._graph)}

    def _own(self, node: Node) -> ir.Node:
        if self._graph.nodes.get(self._name(node)) is not node._node:
            raise ValueError(f"{node!r} is new, so it cannot be changed; give it its form at once")
        return node._node

    def _name(self, node: Node) -> str:
        node = self._placed.get(node, node)
        if node._view is None or node.function != self.function:
            raise ValueError(f"{node!r} is in another function than the node that would read it")
        if node._view.graph is not self._graph or (
            node._view is not self._view and node.name not in self._graph.nodes
        ):
            raise ValueError(
                f"{node!r} was found before an earlier edit of its graph; find it again"
            )
        return node.name

    def _ref(self, tensor: Tensor) -> ir.Ref:
        name = self._name(tensor.node)
        return ref_of(tensor)._replace(node=self._read_as.get(name, name))

    def _add(self, host: Node, suffix: str, new: Node, waits: Sequence[Node]) -> Node:
        built = self._built(host, new, waits)
        name = self._names.fresh(f"{self._own(host).name}/{suffix}")
        self._added.setdefault(host.name, []).append(node := dataclasses.replace(built, name=name))
        self._view.known[name] = self._placed[new] = Node(node, self._view)
        return self._placed[new]

    def _built(self, host: Node, new: Node, waits: Sequence[Node]) -> ir.Node:
        """`new` for the IR. Unless it is a copy, it stands where `host` does, behind `waits`."""
        self._place(host, [*(t.node for t in new.inputs), *new.controls], frame_anchors(host))
        node, controls = new._node, new.controls
        if not new._is_copy:
            node, controls = node.with_attrs(**cluster_attrs(host._node)), (*waits, *controls)
        return node.moved(
            tuple(map(self._ref, new.inputs)),
            tuple(dict.fromkeys(map(self._name, controls))),
            device=node.device if new._is_copy or node.device else host.device,
        )

    def _place(self, host: Node, nodes: Sequence[Node], anchors: Sequence[Node]) -> None:
        """Add the new nodes among and behind these, each once."""

        def unplaced(among: Iterable[Node]) -> Iterable[Node]:
            return (node for node in among if not (node.name or node in self._placed))

        def sources(node: Node) -> Iterable[Node]:
            return unplaced(reversed((*(tensor.node for tensor in node.inputs), *node.controls)))

        for node in post_order(unplaced(nodes), sources):
            self._add(host, node.op, node, (*host.controls, *(() if node.inputs else anchors)))

    def _waited(self, name: str) -> tuple[str, ...]:
        """What stands for `name` as a control input, in whatever order nodes were removed."""
        found, pending, seen = [], [*self._control_redirects.get(name, (name,))][::-1], {name}
        while pending:
            if (name := pending.pop()) not in self._removed or name not in self._control_redirects:
                found.append(name)
            elif name not in seen:
                seen.add(name)
                pending += self._control_redirects[name][::-1]
        return tuple(found)

    def _finished(self, *, keep_unused: bool = False) -> ir.Graph:
        """The new graph, without the nodes that these changes left unused."""
        graph = self._graph
        if not (self._changed or self._redirects or self._control_redirects or self._added):
            return graph

        def data(ref: ir.Ref) -> ir.Ref:
            return self._redirects.get(ref, ref)

        nodes = {}
        for name, old in graph.nodes.items():
            for node in self._added.get(name, ()):
                follows = node.name in self._moved
                nodes[node.name] = rewired(node, data if follows else lambda r: r, self._waited)
            nodes[name] = rewired(self._changed.get(name, old), data, self._waited)
        results = tuple(result._replace(ref=data(result.ref)) for result in graph.results)
        gone = set() if keep_unused else self._unused(nodes, {r.ref.node for r in results})
        gone |= self._removed & self._control_redirects.keys()
        kept = {
            name: recolocated(node, lambda target: None if target in gone else target)
            for name, node in nodes.items()
            if name not in gone
        }
        if self._removed:
            read = {ref.node for node in kept.values() for ref in node.inputs} | {*self._fetched}
            for name in sorted(self._removed & read.union(r.ref.node for r in results)):
                raise ValueError(f"{self.nodes[name]!r} is still read, so it cannot be removed")
        for old in (old for old in self._inheriting if old.name in kept):
            waits = dict.fromkeys((*kept[old.name].controls, *self._lost_waits(old, kept)))
            kept[old.name] = dataclasses.replace(kept[old.name], controls=tuple(waits))
        exits = {key: name for key, name in graph.control_results.items() if name not in gone}
        return dataclasses.replace(graph, nodes=kept, results=results, control_results=exits)

    def _unused(self, nodes: Mapping[str, ir.Node], returned: set[str]) -> set[str]:
        users = Counter(name for node in nodes.values() for name in node.predecessors())
        # A node that nothing used before either is someone's output.
        sinks = {name for name, found in self._graph.consumers.items() if not found}
        sinks -= {result.ref.node for result in self._graph.results}
        gone = set()
        pending = [name for name in nodes if not users[name]]
        for name in pending:
            stays = name in self._view.exported or name in returned or name in sinks
            if not stays and name in nodes and is_removable(nodes[name]):
                gone.add(name)
                for source in nodes[name].predecessors():
                    users[source] -= 1
                    if not users[source]:
                        pending.append(source)
        return gone

    def _lost_waits(self, old: ir.Node, kept: Collection[str]) -> list[str]:
        """A replacement also waits for what the nodes that went with the old one waited for."""
        nodes = self._graph.nodes
        lost = reachable([old], lambda n: (nodes[p] for p in n.predecessors() if p not in kept))
        return [
            w for node in lost for name in node.controls for w in self._waited(name) if w in kept
        ]


def editor_of(context: PassContext, graph: ir.Graph) -> Editor:
    """For a built-in pass that takes a graph through several steps before it joins the model."""
    return Editor(GraphView(context, graph))


def edited_graph(editor: Editor, *, keep_unused: bool = False) -> ir.Graph:
    return editor._finished(keep_unused=keep_unused)


def _anchors(host: Node, new: Node) -> tuple[Node, ...]:
    return () if new.inputs or new.controls else frame_anchors(host)


def _identity(tensors: Sequence[Tensor]) -> Node:
    if len(tensors) == 1:
        return op("Identity", tensors[0])
    return op("IdentityN", tensors) if tensors else op("NoOp")


def _require_alike(node: Node, old: Sequence[Tensor], new: Sequence[Tensor]) -> None:
    was, now = ([tensor.dtype for tensor in side] for side in (old, new))
    if was != now and "unknown" not in was:
        raise TypeError(
            f"{node!r} gives [{', '.join(was)}], and what stands for it [{', '.join(now)}]"
        )

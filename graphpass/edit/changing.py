"""Replace nodes, and insert new ones behind tensors."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeVar

from graphpass import ir
from graphpass.edit.building import tensor_of
from graphpass.edit.views import Node, Tensor, dtype_of, graph_of, job_of, ref_of
from graphpass.ir.edit import identity
from graphpass.schema import dtypes
from graphpass.schema.families import PLACEHOLDER_OPS
from graphpass.transforms.job import Job, captured_constants
from graphpass.transforms.rewrite import Rewrite, marks, standing_for

Replacement = Node | Tensor | Sequence[Node | Tensor]
_T = TypeVar("_T")


def replace(model: ir.Model, changes: Mapping[Node, Replacement]) -> ir.Model:
    """The model with each node replaced: by a node, or by one tensor for each of its outputs.

    The replacement takes over the name, the device and the control edges. Nodes that this leaves
    unused go, unless they have an effect. Replacing a node by `[]` removes one without outputs.
    """
    return _edited(model, changes, _Editor.replace)


def insert(model: ir.Model, changes: Mapping[Node | Tensor, Node | Tensor]) -> ir.Model:
    """The model where all that read a tensor, signatures too, read a new one made from it."""
    grouped: dict[Node, dict[int, Tensor]] = {}
    for old, new in changes.items():
        grouped.setdefault(tensor_of(old).node, {})[tensor_of(old).index] = tensor_of(new)
    return _edited(model, grouped, _Editor.insert)


def _edited(
    model: ir.Model, changes: Mapping[Node, _T], edit: Callable[["_Editor", Node, _T], None]
) -> ir.Model:
    job = job_of(model)
    editors: dict[ir.Graph, _Editor] = {}
    for node, change in changes.items():
        graph = graph_of(job, node)
        if graph not in editors:
            editors[graph] = _Editor(job, graph)
        edit(editors[graph], node, change)
    return job.with_graphs(editor.finish() for editor in editors.values())


class _Editor:
    def __init__(self, job: Job, graph: ir.Graph) -> None:
        self.job, self.graph = job, graph
        self.rewrite = Rewrite(graph, job.pinned(graph))
        self.fetched = {ref.node for ref in job.fetched(graph)}
        self.captured = () if graph.name else set(captured_constants(job.meta))
        self.placed: dict[Node, str] = {}
        self.replaced: list[ir.Node] = []

    def replace(self, node: Node, new: Replacement) -> None:
        old = node._node
        if old.op in PLACEHOLDER_OPS:
            raise ValueError(f"{node!r} is an input, so it cannot be replaced; use edit.insert")
        if new == node:
            return
        is_whole = isinstance(new, Node) and not new.name
        given = new.outputs if isinstance(new, Node) else [new] if isinstance(new, Tensor) else new
        tensors = [*map(tensor_of, given)]
        if old.spec is not None:
            _require_alike(node, node.outputs, tensors)
        if isinstance(new, Node) and is_whole:
            inputs = [self._place(old, tensor, {}) for tensor in new.inputs]
            stand_in = standing_for(old, new.op, inputs).with_attrs(**new._node.attrs)
        else:
            stand_in = _copy(
                old, [self._place(old, t, {}) for t in tensors], [*map(dtype_of, tensors)]
            )
        if old.name in self.captured and stand_in.op != "Const":
            raise ValueError(
                f"tf.saved_model.load reads {node!r} by name, so it must stay a constant"
            )
        if any(ref.node == old.name for ref in stand_in.inputs):
            raise ValueError(f"the replacement of {node!r} reads that node; use edit.insert")
        waits = dict.fromkeys((*old.controls, *self.rewrite.anchor(old, stand_in.inputs)))
        self.rewrite.put(dataclasses.replace(stand_in, controls=tuple(waits)))
        self.replaced.append(old)

    def insert(self, node: Node, by_port: Mapping[int, Tensor]) -> None:
        old, rewrite = node._node, self.rewrite
        _require_alike(node, [Tensor(node, port) for port in by_port], list(by_port.values()))
        if old.name in self.captured:
            raise ValueError(f"tf.saved_model.load reads {node!r} by name; insert in the function")
        # A new node without inputs is tied to this one, which may stand in a TF1 loop.
        host = dataclasses.replace(old, inputs=(ir.Ref(old.name),))
        if old.name not in self.fetched:
            for port, tensor in by_port.items():
                rewrite.forward[ir.Ref(old.name, port)] = self._place(host, tensor, {})
            return
        if any(ref in self.job.fed(self.graph) for ref in old.outputs()) or not old.inputs:
            raise ValueError(f"a caller names {node!r}, so nothing can come between them")
        moved = rewrite.beside(old, "original", old).node
        rewrite.follows_forward.add(moved)
        refs = [
            self._place(old, by_port.get(tensor.index, tensor), {old.name: moved})
            for tensor in node.outputs
        ]
        rewrite.put(_copy(old, refs, old.output_dtypes()))

    def _place(self, host: ir.Node, tensor: Tensor, renamed: Mapping[str, str]) -> ir.Ref:
        """Add the new nodes behind a tensor, each once, and give its ref."""

        def ref(of: Tensor) -> ir.Ref:
            if not of.node.name:
                return ir.Ref(self.placed[of.node], of.index)
            if graph_of(self.job, of.node) is not self.graph:
                raise ValueError(f"{of!r} is in another function than the node that would read it")
            return ref_of(of)._replace(node=renamed.get(of.node.name, of.node.name))

        pending = [tensor.node]
        while pending:
            node = pending[-1]
            if node.name or node in self.placed:
                pending.pop()
            elif waiting := [
                t.node for t in node.inputs if not (t.node.name or t.node in self.placed)
            ]:
                pending += waiting
            else:
                inputs = tuple(map(ref, node.inputs))
                new = dataclasses.replace(
                    node._node.with_attrs(**marks(host)),
                    inputs=inputs,
                    controls=(*host.controls, *self.rewrite.anchor(host, inputs)),
                    device=host.device,
                )
                self.placed[node] = self.rewrite.beside(host, node.op, new).node
        return ref(tensor)

    def finish(self) -> ir.Graph:
        """A replacement also waits for what the nodes that went with the old one waited for."""
        graph = self.rewrite.finish()
        waiting = {}
        for old in (old for old in self.replaced if old.name in graph.nodes):
            node = graph.nodes[old.name]
            controls = dict.fromkeys((*node.controls, *self._lost_waits(old, graph.nodes)))
            waiting[old.name] = dataclasses.replace(node, controls=tuple(controls))
        return dataclasses.replace(graph, nodes={**graph.nodes, **waiting}) if waiting else graph

    def _lost_waits(self, old: ir.Node, kept: Collection[str]) -> list[str]:
        found: list[str] = []
        pending, seen = [old], set()
        for node in pending:
            found += (name for name in node.controls if name in kept)
            for name in node.predecessors():
                if name not in kept and name not in seen:
                    seen.add(name)
                    pending.append(self.graph.nodes[name])
        return found


def _copy(old: ir.Node, refs: Sequence[ir.Ref], types: Sequence[int]) -> ir.Node:
    if not refs:
        return standing_for(old, "NoOp")
    return identity(old.name, refs, types, device=old.device).with_attrs(**marks(old))


def _require_alike(node: Node, old: Sequence[Tensor], new: Sequence[Tensor]) -> None:
    was, now = ([dtypes.name(dtype_of(tensor)) for tensor in side] for side in (old, new))
    if was != now and "unknown" not in was:
        raise TypeError(
            f"{node!r} gives [{', '.join(was)}], and what stands for it [{', '.join(now)}]"
        )

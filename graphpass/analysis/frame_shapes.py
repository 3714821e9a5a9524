"""Shapes in one call of a function, also behind the ops that shape inference does not enter."""

from dataclasses import dataclass, field
from functools import cached_property

from graphpass.analysis.flow import Frame
from graphpass.analysis.selection import declared_shape
from graphpass.analysis.shapes import Dims, Fact, Shapes, infer_shapes
from graphpass.ir import MetaGraph, Node, Ref
from graphpass.schema.families import CALL_OPS, LAUNCH_OPS


@dataclass(eq=False)
class FrameShapes:
    meta: MetaGraph
    _known: dict[tuple[str, ...], Shapes] = field(default_factory=dict)

    @cached_property
    def top(self) -> Shapes:
        return infer_shapes(self.meta, self.meta.graph)

    def of(self, frame: Frame) -> Shapes:
        """Under a BatchFunction the sizes are those of one request, not of the joined batch."""
        chain = [frame, *(above for above, _ in frame.calls_above())]
        self._known[()] = self.top
        key: tuple[str, ...] = ()
        for step in reversed(chain):
            if step.call is not None:
                outer, key = self._known[key], (*key, step.call.name, step.graph.name)
                if key not in self._known:
                    self._known[key] = self._entered(outer, step.call, step)
        return self._known[key]

    def shape(self, frame: Frame, ref: Ref) -> Dims | None:
        """Like `of`, but an input of the model that is only handed down needs no propagation."""
        at, source = frame, ref
        while at.parent is not None and at.call is not None and source.node in at.graph.args:
            slot = at.graph.args.index(source.node)
            if at.call.op not in CALL_OPS | LAUNCH_OPS or slot >= len(at.call.inputs):
                break
            source, at = at.call.inputs[slot], at.parent
        node = at.graph.nodes.get(source.node)
        if at.parent is None and node is not None and node.op == "Placeholder":
            return declared_shape(self.meta, source) or self.of(frame)[ref].shape
        return self.of(frame)[ref].shape

    def input(self, frame: Frame, node: Node, slot: int) -> Fact:
        return self.of(frame)[node.inputs[slot]]

    def _entered(self, outer: Shapes, call: Node, frame: Frame) -> Shapes:
        if call.op != "BatchFunction":
            return outer.inside(call.name, frame.graph.name)
        pairs = zip(frame.graph.args, call.inputs, strict=False)
        return infer_shapes(self.meta, frame.graph, {Ref(arg): outer[ref] for arg, ref in pairs})

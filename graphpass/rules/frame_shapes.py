"""Shapes in one call of a function, also behind the ops that shape inference does not enter."""

from dataclasses import dataclass, field

from graphpass.analysis.flow import Frame
from graphpass.analysis.shapes import Fact, Shapes, infer_shapes
from graphpass.ir import MetaGraph, Node, Ref


@dataclass(eq=False)
class FrameShapes:
    meta: MetaGraph
    _known: dict[tuple[str, ...], Shapes] = field(default_factory=dict)

    def of(self, frame: Frame) -> Shapes:
        """Under a BatchFunction the sizes are those of one request, not of the joined batch."""
        chain = [frame]
        while chain[-1].parent is not None:
            chain.append(chain[-1].parent)
        if () not in self._known:
            self._known[()] = infer_shapes(self.meta, self.meta.graph)
        key: tuple[str, ...] = ()
        for step in reversed(chain):
            if step.call is not None:
                outer, key = self._known[key], (*key, step.call.name, step.graph.name)
                if key not in self._known:
                    self._known[key] = self._entered(outer, step.call, step)
        return self._known[key]

    def input(self, frame: Frame, node: Node, slot: int) -> Fact:
        return self.of(frame)[node.inputs[slot]]

    def _entered(self, outer: Shapes, call: Node, frame: Frame) -> Shapes:
        if call.op not in ("TPUPartitionedCall", "BatchFunction"):
            return outer.inside(call.name, frame.graph.name)
        pairs = zip(frame.graph.args, call.inputs, strict=False)
        return infer_shapes(self.meta, frame.graph, {Ref(arg): outer[ref] for arg, ref in pairs})

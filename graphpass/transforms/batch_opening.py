"""Open a batch that an export fixed, where each row can be shown to be computed alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from graphpass import edit, ir
from graphpass.analysis.batch.judge import Judge
from graphpass.analysis.shapes import Fact, infer_shapes, multiply
from graphpass.edit import Interface, Tensor
from graphpass.edit.context import location
from graphpass.edit.interface import flat_view, opens_rows
from graphpass.edit.views import ref_of
from graphpass.messages.errors import NotApplicableError
from graphpass.ops.batch_rule import EXAMPLES, Rows, Unsplittable, is_count
from graphpass.ops.shape_rule import replaced
from graphpass.transforms.dead_code import read_by

# The input of each that lists the sizes of its result, and the one with the data.
SIZED = {"Reshape": (1, 0), "Conv2DBackpropInput": (0, 2), "Conv3DBackpropInputV2": (0, 2)}


def open_rows(face: Interface, keys: Sequence[str], batch: int) -> int:
    """Have the nodes follow the first size of these inputs, which is `batch`. Gives how many
    had to change. Raises `NotApplicableError` at one that mixes rows, or may."""
    opener = _Opener(face, [face.inputs[key] for key in keys], batch)
    view = opener.view
    shapes = {ref_of(one): view.shapes[ref_of(one)].shape or () for one in opener.batched}
    given = {ref: Fact((EXAMPLES, *shape[1:])) for ref, shape in shapes.items()}
    opener.rows = {ref: Rows(0, 1, len(shape)) for ref, shape in shapes.items()}
    infer_shapes(view.context.meta, view.graph, given, recorded=False, revise=opener.revise)
    opens_rows(face, batch)
    return opener.changed


@dataclass
class _Opener:
    face: Interface
    batched: Sequence[Tensor]
    batch: int
    rows: dict[ir.Ref, Rows | None] = field(default_factory=dict)
    changed: int = 0

    def __post_init__(self) -> None:
        self.view = flat_view(self.face)
        self.judge = Judge(self.view.context.meta, None)
        # What is computed only for a check changes no answer.
        self.needed = read_by(self.view.graph, (t.node.name for t in self.face.outputs.values()))

    def revise(
        self, node: ir.Node, inputs: Sequence[Fact], outputs: Sequence[Fact]
    ) -> Sequence[Fact]:
        if node.name not in self.needed or ir.Ref(node.name) in self.rows:
            return outputs
        rows = [self.rows.get(ref) for ref in node.inputs]
        try:
            if node.op in SIZED and (held := rows[SIZED[node.op][1]]):
                inputs, outputs = self._resized(node, held, inputs, outputs)
            elif node.op == "EnsureShape" and rows[0] and (shape := node.attr("shape")):
                old = self.view.node(node.name)
                self._change(old, old.copy(shape=replaced(shape, rows[0].axis, None)))
                self.rows[ir.Ref(node.name)] = rows[0]
                return inputs
            verdict = self.judge.node(node, inputs, rows, outputs)
            if verdict.outcome is not None:
                raise Unsplittable("it combines the rows, or has their number built in")
        except Unsplittable as error:
            raise NotApplicableError(
                f"{location(self.view.graph, node)} needs the batch to be {self.batch}: {error}; "
                "cut before it with `-p expose` and `-p prune`, or export it with an open batch"
            ) from error
        self.rows.update(zip(node.outputs(), verdict.rows, strict=False))
        return verdict.facts

    def _resized(
        self, node: ir.Node, held: Rows, inputs: Sequence[Fact], outputs: Sequence[Fact]
    ) -> tuple[Sequence[Fact], Sequence[Fact]]:
        """Put the number of rows among the sizes that the node is told, where the batch was."""
        (slot, data), old = SIZED[node.op], self.view.node(node.name)
        was, gave = old.inputs[data].shape, self.view.shapes[ir.Ref(node.name)].shape
        if is_count(inputs[slot]) or (told := inputs[slot].value) is None:
            return inputs, outputs
        if was is None or gave is None or None in was[: held.axis]:
            raise Unsplittable("the sizes before its batch are unknown")
        before = math.prod(size or 0 for size in was[: held.axis]) * held.outer
        axis = self._batch_axis(gave, before) if node.op == "Reshape" else 0
        if told[axis] == -1:
            return inputs, outputs
        if not isinstance(size := gave[axis], int) or size % self.batch:
            raise Unsplittable("no axis of its result is the batch")
        each, sizes = size // self.batch, old.inputs[slot]
        if node.op == "Reshape" and all(isinstance(one, int) for one in gave):
            new = edit.constant(replaced(gave, axis, -1), sizes.dtype)
        else:
            shape = edit.op("Shape", self.batched[0], out_type=sizes.dtype)
            count = edit.op("Mul", edit.op("GatherV2", shape, [0], 0), each)
            rest = edit.op("Slice", sizes, [axis + 1], [len(gave) - axis - 1])
            new = edit.op("ConcatV2", [edit.op("Slice", sizes, [0], [axis]), count, rest], 0)
        self._change(
            old,
            old.copy(inputs=[*old.inputs[:slot], new, *old.inputs[slot + 1 :]], keep_shapes=False),
        )
        shape_now = replaced(gave, axis, multiply(EXAMPLES, each))
        told_now = Fact(inputs[slot].shape, shape_now)
        return [*inputs[:slot], told_now, *inputs[slot + 1 :]], [Fact(shape_now)]

    def _batch_axis(self, shape: Sequence[object], before: int) -> int:
        """The axis of a reshaped tensor that holds the batch, behind `before` other elements."""
        ends, count = [], 1
        for axis, size in enumerate(shape):
            if count == before and size == self.batch:
                return axis
            count *= size if isinstance(size, int) else 0
            ends += [axis] * (count >= before or not count)
        if not ends:
            raise Unsplittable("its result has no axis for the batch")
        return ends[0]

    def _change(self, old: edit.Node, new: edit.Node) -> None:
        self.face.change(old, new.copy(keep_shapes=False))
        self.changed += 1

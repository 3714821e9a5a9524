"""Target: what XLA refuses in a function with `jit_compile=True`."""

from collections.abc import Iterator

from graphpass.auditing.audited_graph import AuditedGraph
from graphpass.auditing.hit import Hit, at
from graphpass.auditing.rule import rule
from graphpass.schema.families import WHILE_OPS

# XLA gives these a result of bounded size, whatever the operand is.
_BOUNDED = ("Slice", "StridedSlice", "TopKV2")
_BOUNDING = {"Minimum", "ClipByValue", "XlaSetBound"}


@rule("TGT011", "error", "Compute the size outside the compiled function, or drop `jit_compile`.")
def size_not_compiled(subject: AuditedGraph) -> Iterator[Hit]:
    """Under `jit_compile=True`, a size is not known when XLA compiles.

    Each request fails with "must be a compile-time constant". XLA works out sizes from the
    function's arguments and variables, but not through a matrix product, a convolution, a random
    draw or what a loop changes. It is a warning where a bound may save it, and for a loop that
    changes a shape.
    """
    if not subject.compiled or subject.clusters:
        return
    from graphpass.auditing.operands import unknown_when_compiled

    functions = [name for name in subject.running.paths if name in subject.compiled]
    ops = frozenset().union(*(subject.meta.functions[name].ops for name in functions))
    for graph, node, name in unknown_when_compiled(subject.library, functions):
        if node.op not in _BOUNDED and not node.op.startswith("TensorList"):
            message = f"the operand {name} of {node.op} is not known at compile time"
            yield at(graph, node, message, "warning" if ops & _BOUNDING else None)
    for frame, node in subject.running.runs(WHILE_OPS.__contains__):
        if frame.graph.name in subject.compiled:
            facts = subject.shapes.of(frame)
            if facts.unstable(node.name) and not facts.settles(node.name):
                fix = "Give the tensor its final size before the loop, or drop `jit_compile`."
                yield at(frame.graph, node, "this loop changes a tensor's shape", "warning", fix)

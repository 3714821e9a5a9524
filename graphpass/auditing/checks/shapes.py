"""Shapes that cannot fit, or that fit only at one size of an input."""

import contextlib
from collections.abc import Iterator

from graphpass.analysis.flow import Frame
from graphpass.analysis.shapes import Dim, Shapes, Symbolic
from graphpass.auditing.audited_graph import AuditedGraph
from graphpass.auditing.hit import Hit, at
from graphpass.auditing.reach import Reach
from graphpass.auditing.requirements import Same, unmet_by
from graphpass.auditing.rule import EXPORT_AGAIN, rule
from graphpass.ir import ARG, Node, Ref
from graphpass.ir.attrs import Shape
from graphpass.messages.wording import shape_text
from graphpass.ops.symbolic.facts import conflict

_PYTHON = "tf.saved_model.load fails:"


@rule("STR023", "error", EXPORT_AGAIN)
def mismatched_shapes(subject: AuditedGraph) -> Iterator[Hit]:
    """An op that loading or a request runs refuses its shapes or constants, whatever is fed.

    Sizes, ranks, axes and indices are followed from the inputs, weights and constants, through
    calls. It is a warning in a branch, which may never be taken, and in a part that nothing runs.
    """
    for frame, node, found in subject.requirements:
        if fault := _fault(found):
            is_sure = _is_always_run(subject, subject.running, frame, node)
            yield at(frame.graph, node, f"{node.op} {fault}", None if is_sure else "warning")
    for facts in subject.imported:
        for node in facts.graph.nodes.values():
            for fault in filter(None, map(_fault, unmet_by(node, facts))):
                message = f"as tf.saved_model.load imports this function, {node.op} {fault}"
                yield at(facts.graph, node, message, "warning")


def _fault(found: Same | str) -> str:
    if isinstance(found, str):
        return found
    is_sure = isinstance(found.first, int) and isinstance(found.second, int)
    return f"needs equal {found.what}, and gets {found.first} and {found.second}" * is_sure


@rule(
    "STR024", "error", "Remove the attribute `_output_shapes`, or undo the edit that outdated it."
)
def stale_shape(subject: AuditedGraph) -> Iterator[Hit]:
    """The shape that the exporter recorded for a tensor is not the shape that it has.

    Python's loaders refuse the graph with "has an _output_shapes attribute inconsistent with the
    GraphDef". Editing a placeholder or a weight has this effect on what follows it. Inside a
    function it is a warning, as only `tf.saved_model.load` checks there.
    """
    for node, shape, sizes in _stale(subject.shapes.top):
        message = f"is recorded as {shape_text(shape)}, and is {shape_text(sizes)}"
        yield at(subject.meta.graph, node, message)
    for facts in (*subject.called, *subject.imported):
        for node, shape, sizes in _stale(facts):
            message = (
                f"{_PYTHON} this is recorded as {shape_text(shape)}, and is {shape_text(sizes)}"
            )
            yield at(facts.graph, node, message, "warning")


def _stale(facts: Shapes) -> Iterator[tuple[Node, Shape, Shape]]:
    sound = set[tuple[int, int]]()
    for name, node in facts.graph.nodes.items():
        if "_output_shapes" not in node.attrs or node.op == ARG:
            continue
        # Most nodes share their attributes, and the fact of their one output, with another.
        if (key := (id(node.attrs), id(facts[Ref(name)]))) in sound:
            continue
        recorded = node.attr("_output_shapes")
        for port, shape in enumerate(recorded if isinstance(recorded, tuple) else ()):
            sizes = facts[Ref(name, port)].sizes
            if node.op == "Assign" and node.inputs and node.attr("validate_shape"):
                sizes = facts[node.inputs[0]].sizes
            elif port > 2 and node.op.startswith("FusedBatchNormGrad"):
                # Old releases gave these one value for each channel.
                sizes = (0,)
            if isinstance(shape, tuple) and shape != sizes and conflict(sizes, shape):
                yield node, shape, sizes
            elif len(recorded) == 1:
                sound.add(key)


@rule("SRV011", "warning", "Declare the size in the signature, or compute it with `tf.shape`.")
def open_size_is_fixed(subject: AuditedGraph) -> Iterator[Hit]:
    """An input declares a size open, and the graph takes only one.

    Clients and the server's batching trust the declaration, and any other size fails. A batch of 1
    that was built into a constant or a Reshape is the usual cause.
    """
    sizes: dict[str, str] | None = None
    for frame, node, found in subject.requirements:
        if isinstance(found, str):
            continue
        for size, fixed in ((found.first, found.second), (found.second, found.first)):
            if isinstance(size, Symbolic) and isinstance(fixed, int) and len(size.symbols) == 1:
                sizes = _open_sizes(subject) if sizes is None else sizes
                if size.symbols[0] in sizes and _is_always_run(
                    subject, subject.serving, frame, node
                ):
                    only = f"{fixed / size.factor:.12g}{' or 1' * found.broadcasts}"
                    message = f"{sizes[size.symbols[0]]} is declared open, and {node.op} takes only"
                    yield at(frame.graph, node, f"{message} {only}")


def _is_always_run(subject: AuditedGraph, reach: Reach, frame: Frame, node: Node) -> bool:
    *_, outermost = node, *(call for _, call in frame.calls_above())
    return outermost.name in reach.names and not subject.is_guarded(frame, node)


def _open_sizes(subject: AuditedGraph) -> dict[str, str]:
    """How a message names each symbol that stands for an open size of a signature's input."""
    top, found = subject.shapes.top, {}
    for signature in subject.signatures.values():
        for key, info in signature.inputs.items():
            with contextlib.suppress(IndexError):
                sizes: tuple[Dim, ...] = top[info.refs[0]].shape or ()
                for axis, size in enumerate(sizes if info.encoding == "dense" else ()):
                    if isinstance(size, Symbolic) and (not info.shape or info.shape[axis] is None):
                        found[size.symbols[0]] = f"axis {axis} of input {key}"
    return found

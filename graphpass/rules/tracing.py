"""Where a tensor comes from, in graphs that may be malformed."""

from collections.abc import Iterator
from typing import Any

from graphpass.analysis.flow import Frame, Tensor
from graphpass.analysis.variables import bound_inputs, is_invariant
from graphpass.ir import ARG, Node
from graphpass.ir.tensors import constant_values
from graphpass.schema.families import BRANCH_OPS, WHILE_OPS

_COPIES = frozenset({"Identity", "RefIdentity", "StopGradient", "Snapshot", "GuaranteeConst"})
_GATES = frozenset({"Enter", "RefEnter", "Switch", "RefSwitch"})


def origin(frame: Frame, node: Node, slot: int) -> Tensor | None:
    """The tensor that an input always equals, across calls; None where the input dangles."""
    if slot >= len(node.inputs):
        return None
    tensor, seen = Tensor(frame, node.inputs[slot]), set()
    while tensor.ref.node in tensor.frame.graph.nodes:
        earlier = copied_from(tensor)
        if earlier is None or tensor in seen:
            return tensor
        seen.add(tensor)
        tensor = earlier
    return None


def copied_from(tensor: Tensor) -> Tensor | None:
    """One step of `origin`."""
    frame, node, port = tensor.frame, tensor.node, tensor.ref.port
    if node.op in _COPIES or node.op in _GATES:
        return Tensor(frame, node.inputs[0]) if node.inputs else None
    if node.op == "IdentityN":
        return Tensor(frame, node.inputs[port]) if port < len(node.inputs) else None
    if node.op == ARG and frame.parent and frame.call and node.name in frame.graph.args:
        slot, bound = frame.graph.args.index(node.name), bound_inputs(frame.meta, frame.call) or ()
        varies = frame.call.op in WHILE_OPS and not is_invariant(frame.meta, frame.call, slot)
        return None if varies or slot >= len(bound) else Tensor(frame.parent, bound[slot])
    if frame.meta.callee(node) is not None:
        for inner in frame.entered_by(node):
            if port < len(inner.graph.results):
                return Tensor(inner, inner.graph.results[port].ref)
    return None


def constant(frame: Frame, node: Node, slot: int, most: int = 64) -> tuple[Any, ...] | None:
    """The elements of an input that is a constant."""
    found = origin(frame, node, slot)
    return None if found is None else constant_values(found.node, most)


def calls_above(frame: Frame) -> Iterator[tuple[Frame, Node]]:
    """The calls that lead to a frame, innermost first, each with the frame that it stands in."""
    while frame.parent is not None and frame.call is not None:
        yield frame.parent, frame.call
        frame = frame.parent


def is_conditional(frame: Frame) -> bool:
    return any(call.op in BRANCH_OPS for _, call in calls_above(frame))


def is_mirror(node: Node) -> bool:
    """Whether `convert` made this variable: a copy of a weight, which the first request fills."""
    return str(node.attr("shared_name")).startswith("graphpass_")

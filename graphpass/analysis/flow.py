"""Following a tensor through function calls, forwards and backwards, without inlining anything."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import islice
from typing import Any, NamedTuple

from graphpass.ir import ARG, Graph, MetaGraph, Node, Ref
from graphpass.ir.attrs import Shape
from graphpass.ir.tensors import constant_tensor, constant_values, tensor_shape
from graphpass.ir.walks import reachable
from graphpass.ops import Trait, has, passed_input
from graphpass.ops.calls import bound_inputs, is_invariant
from graphpass.schema.families import BRANCH_OPS, VARIABLE_OPS, WHILE_OPS

# A function that calls itself, or calls another twice at each level, unfolds without end.
MAX_DEPTH = 64
_MAX_STEPS = 2_000_000


@dataclass(eq=False)
class Frame:
    """One call of a graph: the top level, or a function as entered by `call` in `parent`."""

    meta: MetaGraph
    graph: Graph
    parent: "Frame | None" = None
    call: Node | None = None
    depth: int = 0
    _children: dict[str, tuple["Frame", ...]] = field(default_factory=dict)

    @cached_property
    def slots(self) -> dict[str, int]:
        """The position of each argument."""
        return {name: slot for slot, name in reversed([*enumerate(self.graph.args)])}

    @cached_property
    def bound(self) -> tuple[Ref, ...]:
        """What the call gives for the arguments, if that is known."""
        return (bound_inputs(self.meta, self.call) if self.call else None) or ()

    def calls_above(self) -> Iterator[tuple["Frame", Node]]:
        """The calls that lead here, innermost first, each with the frame that it stands in."""
        frame = self
        while frame.parent is not None and frame.call is not None:
            yield frame.parent, frame.call
            frame = frame.parent

    @property
    def is_launched(self) -> bool:
        """Whether a TPUPartitionedCall leads here."""
        return any(call.op == "TPUPartitionedCall" for _, call in self.calls_above())

    @property
    def is_conditional(self) -> bool:
        return any(call.op in BRANCH_OPS for _, call in self.calls_above())

    def may_enter(self, function: str) -> bool:
        """False past `MAX_DEPTH`, and for a function that this call is already inside."""
        frames = (self, *(frame for frame, _ in self.calls_above()))
        return self.depth < MAX_DEPTH and all(frame.graph.name != function for frame in frames)

    def entered_by(self, node: Node) -> tuple["Frame", ...]:
        """The frames in which `node` runs a function on its own inputs."""
        if node.name not in self._children:
            names: Iterable[str] = ()
            if self.depth < MAX_DEPTH and bound_inputs(self.meta, node) is not None:
                names = [node.attr("body")] if node.op in WHILE_OPS else self.meta.callees(node)
            graphs = [self.meta.functions[name] for name in names if name in self.meta.functions]
            self._children[node.name] = tuple(
                Frame(self.meta, graph, self, node, self.depth + 1) for graph in graphs
            )
        return self._children[node.name]


class FrameTensor(NamedTuple):
    """A tensor in one frame."""

    frame: Frame
    ref: Ref

    @property
    def node(self) -> Node:
        return self.frame.graph.nodes[self.ref.node]


class Use(NamedTuple):
    """A node of a frame, and the input at which it takes a tensor."""

    frame: Frame
    node: Node
    slot: int

    def operand(self, slot: int) -> FrameTensor:
        return FrameTensor(self.frame, self.node.inputs[slot])


def walk(starts: Iterable[FrameTensor], onward: Callable[[Use], Iterable[Ref]]) -> set[FrameTensor]:
    """Every tensor reached from `starts`, nearest first.

    Calls are passed through. Any other consumer is given to `onward`, which returns those of its
    outputs that carry the walk on.
    """
    returned = cache(lambda graph: positions(result.ref for result in graph.results))

    def following(tensor: FrameTensor) -> Iterator[FrameTensor]:
        return _following(tensor, returned(tensor.frame.graph).get(tensor.ref, []), onward)

    return set(islice(reachable(starts, following), _MAX_STEPS))


def positions(refs: Iterable[Ref]) -> dict[Ref, list[int]]:
    """Where each tensor stands among `refs`."""
    found: dict[Ref, list[int]] = {}
    for position, ref in enumerate(refs):
        found.setdefault(ref, []).append(position)
    return found


def _following(
    tensor: FrameTensor, result_ports: list[int], onward: Callable[[Use], Iterable[Ref]]
) -> Iterator[FrameTensor]:
    frame = tensor.frame
    if frame.parent is not None and frame.call is not None:
        yield from (FrameTensor(frame.parent, Ref(frame.call.name, port)) for port in result_ports)
    for name in frame.graph.consumers.get(tensor.ref.node, ()):
        node = frame.graph.nodes[name]
        for slot in (slot for slot, ref in enumerate(node.inputs) if ref == tensor.ref):
            index = slot - (node.op in BRANCH_OPS)
            for inner in frame.entered_by(node):
                if 0 <= index < len(inner.graph.args):
                    yield FrameTensor(inner, Ref(inner.graph.args[index]))
            if frame.meta.callee(node) is None:
                yield from (FrameTensor(frame, ref) for ref in onward(Use(frame, node, slot)))


def trace(tensor: FrameTensor, *, exact: bool = True) -> Iterator[FrameTensor]:
    """`tensor`, then each earlier one that it equals, across calls. The graph may be malformed.

    Unless `exact`, it also goes back through what keeps only the shape: a read of a variable, a
    cast, the first replica's input, and the value with which a loop starts.
    """
    seen = set[FrameTensor]()
    found: FrameTensor | None = tensor
    while found is not None and found not in seen:
        yield found
        seen.add(found)
        found = _earlier(found, exact)


def _earlier(tensor: FrameTensor, exact: bool) -> FrameTensor | None:
    frame, (name, port, _) = tensor
    if (node := frame.graph.nodes.get(name)) is None:
        return None
    if node.op == ARG:
        if not (frame.parent and (call := frame.call)) or (slot := frame.slots.get(name)) is None:
            return None
        varies = exact and call.op in WHILE_OPS and not is_invariant(frame.meta, call, slot)
        bound = frame.bound
        return FrameTensor(frame.parent, bound[slot]) if slot < len(bound) and not varies else None
    if not node.inputs and not frame.meta.callees(node):
        return None
    if ref := passed_input(node, port, Trait.COPY | Trait.GATE):
        return FrameTensor(frame, ref)
    if node.op in ("ReadVariableOp", "TPUReplicatedInput") or has(node.op, Trait.CONVERTS):
        return None if exact else FrameTensor(frame, node.inputs[0])
    for inner in frame.entered_by(node)[:1] if frame.meta.callee(node) is not None else ():
        if port < len(inner.graph.results):
            return FrameTensor(inner, inner.graph.results[port].ref)
    return None


def source(tensor: FrameTensor, *, exact: bool = False) -> FrameTensor:
    """Where `trace` ends: by default, what this tensor is a copy, a read or a cast of."""
    *_, first = trace(tensor, exact=exact)
    return first


def origin(frame: Frame, node: Node, slot: int) -> FrameTensor | None:
    """The exact `source` of an input; None where the input dangles."""
    if slot >= len(node.inputs):
        return None
    found = source(FrameTensor(frame, node.inputs[slot]), exact=True)
    return found if found.ref.node in found.frame.graph.nodes else None


def constant(frame: Frame, node: Node, slot: int, most: int = 64) -> tuple[Any, ...] | None:
    """The elements of an input that is a constant."""
    found = origin(frame, node, slot)
    return None if found is None else constant_values(found.node, most)


def weight_shape(tensor: FrameTensor) -> Shape:
    """The shape of the constant or variable behind a tensor, or else its recorded shape."""
    found = source(tensor)
    if (constant := constant_tensor(found.node)) is not None:
        return tensor_shape(constant)
    recorded = found.node.attr("_output_shapes") or ()
    shape: Shape = recorded[found.ref.port] if found.ref.port < len(recorded) else None
    return found.node.attr("shape") if found.node.op in VARIABLE_OPS else shape


def nodes_behind(
    meta: MetaGraph, roots: Iterable[str], fed: Iterable[Ref] = ()
) -> list[tuple[Graph, Node]]:
    """The top-level nodes that `roots` need, then all nodes of the functions that those run."""
    needed = meta.graph.upstream(roots, set(fed))
    top = [node for name, node in meta.graph.nodes.items() if name in needed]
    functions = [meta.functions[name] for name in meta.functions_under(top)]
    inner = [(graph, node) for graph in functions for node in graph.nodes.values()]
    return [(meta.graph, node) for node in top] + inner

"""Which nodes a device can run, going by its kernel table and by what XLA must know to compile."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from graphpass.analysis.compiler_gaps import refused_dtype
from graphpass.analysis.control_flow import CONTROL_FLOW_OPS, inside_control_flow
from graphpass.analysis.reasons import REASONS, Reason
from graphpass.analysis.selection import PLACEHOLDER_OPS
from graphpass.analysis.shapes import Shapes
from graphpass.analysis.shapes.facts import symbols_in
from graphpass.analysis.sites import Site
from graphpass.analysis.variables import (
    BRANCH_OPS,
    READ_OPS,
    REFERENCE_VARIABLE_OPS,
    WHILE_OPS,
    bound_inputs,
)
from graphpass.devices.clusters import is_tpu_op
from graphpass.ir import ARG, Graph, MetaGraph, Node, Ref
from graphpass.ir.limits import MAX_CALL_DEPTH
from graphpass.schema import dtypes
from graphpass.schema.kernels import Device, bridge_rejects, constant_inputs, kernel_constraints

# Their result is known at compile time whatever the input holds.
SHAPE_OPS = frozenset({"Shape", "ShapeN", "Size", "Rank", "VariableShape"})
# XLA pads their results to a bound, which ops further on and the cluster's outputs may not take.
VALUE_SHAPED_OPS = frozenset(
    {
        *("Where", "Unique", "UniqueV2", "DynamicPartition", "ListDiff", "NonMaxSuppressionV3"),
        *("XlaSetDynamicDimensionSize", "XlaSetBound"),
    }
)
# XLA compiles these to nothing, so a request that the original refuses would pass.
_CHECKS = frozenset({"Assert", "CheckNumerics", "CheckNumericsV2"})
_RANDOM_WORDS = ("Random", "Multinomial", "TruncatedNormal", "Rng", "StochasticCast")
_WRITE_WORDS = ("Assign", "Apply", "ResourceScatter", "ResourceCountUpTo")
_NOT_ALONE = ("XlaSpmd", "XlaSharding", "XlaReplicaId", "XlaAllReduce", "XlaReduceScatter", "XlaIf")
_HANDLE_DTYPES = (dtypes.RESOURCE, dtypes.VARIANT)


@dataclass(frozen=True)
class Eligibility:
    """`obstacles` has the nodes that the device cannot run.

    `constants` has, for the others, the inputs that must be computed in the node's own cluster,
    from constants and shapes alone.
    """

    obstacles: Mapping[str, Reason]
    constants: Mapping[str, tuple[Ref, ...]]


class _Body(NamedTuple):
    """Whether a whole function can run on the device, and which arguments must be constant."""

    obstacle: str = ""
    constant_args: frozenset[int] = frozenset()


def judge_site(meta: MetaGraph, site: Site, shapes: Shapes, device: Device) -> Eligibility:
    graph = site.graph
    known = dict.fromkeys(inside_control_flow(graph), Reason("tf1-control-flow"))
    for name in site.demands:
        node = graph.nodes[name]
        if node.op == "VarHandleOp" or name in site.variables:
            known[name] = Reason("variable")
        elif node.op == ARG and name in site.read_only:
            known[name] = Reason("captured")
        elif node.op in PLACEHOLDER_OPS or node.op == "PlaceholderWithDefault":
            known[name] = Reason("table" if graph.dtype(Ref(name)) == dtypes.RESOURCE else "input")
        elif name not in known and (reason := _handle_obstacle(site, node)):
            known[name] = reason
    known.update({ref.node: Reason("input") for ref in site.fed if ref.node not in known})
    return _Judge(meta, device).graph(graph, shapes, site.demands, known, static_args=False)


def _handle_obstacle(site: Site, node: Node) -> Reason | None:
    """Of all resources, only a variable that is never written can go to the device."""
    graph = site.graph
    if node.op in REFERENCE_VARIABLE_OPS:
        return Reason("reference-variable")
    for ref in node.inputs:
        dtype = graph.dtype(ref)
        if dtype != dtypes.RESOURCE and not dtypes.is_reference(dtype):
            continue
        if any(word in node.op for word in _WRITE_WORDS):
            return Reason("variable-write")
        if dtypes.is_reference(dtype):
            if node.op == "Identity":
                return Reason("reference-variable")
            continue
        while graph.nodes[ref.node].op == "Identity":
            ref = graph.nodes[ref.node].inputs[0]
        if ref.node not in site.variables:
            return Reason("written-variable" if node.op in READ_OPS else "table")
        if ref.node not in site.read_only:
            return Reason("written-variable")
    return None


def op_obstacle(node: Node, device: Device) -> Reason | None:
    """Why `device` cannot run a node that runs no function, going by the node alone."""
    op = node.op
    if node.spec is None or not (kernel_constraints("CPU", op) or kernel_constraints(device, op)):
        return Reason("no-kernel" if node.spec and node.spec.stock else "unknown-op")
    if op in CONTROL_FLOW_OPS or op.startswith(("TensorArray", "Stack")):
        return Reason("tf1-control-flow")
    types = {*node.input_dtypes(), *node.output_dtypes()}
    if op in _CHECKS:
        return Reason("side-effect")
    if dtypes.RESOURCE in types and op not in READ_OPS and op not in ("Identity", "IdentityN"):
        return Reason("variable-write" if any(word in op for word in _WRITE_WORDS) else "table")
    if dtypes.STRING in map(dtypes.base, types):
        return Reason("string")
    if any(map(dtypes.is_reference, types)):
        return Reason("variable-write")
    if any(word in op for word in _RANDOM_WORDS):
        return Reason("random")
    if reason := kernel_obstacle(node, device):
        return reason
    if device == "TPU" and (dtype := refused_dtype(node)):
        return Reason("no-kernel", f"{op} with {dtypes.name(dtype)} does not compile for a TPU")
    if node.spec.stateful and op not in READ_OPS:
        return Reason("side-effect")
    if is_tpu_op(op) or op.startswith((*_NOT_ALONE, "_")) or op == "SymbolicGradient":
        return Reason("no-kernel", f"{op} needs a cluster of its author's making")
    if op in VALUE_SHAPED_OPS and device == "TPU":
        return Reason("dynamic-shape", "the size of its result")
    return None


def kernel_obstacle(node: Node, device: Device) -> Reason | None:
    """Why the kernel table, or for a TPU its bridge, does not admit the node."""
    kernels = kernel_constraints(device, node.op)
    if not kernels:
        return Reason("no-kernel", f"no {device} kernel for {node.op}")
    if device == "TPU" and bridge_rejects(node.op):
        return Reason("no-kernel", f"TensorFlow's TPU bridge rejects {node.op}")
    rejected = []
    for kernel in kernels:
        rejected = [
            f"{attr}={dtypes.name(dtype)}"
            for attr, allowed in kernel.items()
            for dtype in _as_tuple(node.attr(attr, ()))
            if dtype not in allowed
        ]
        if not rejected:
            return None
    return Reason("no-kernel", f"no {device} kernel for {node.op} with {', '.join(rejected)}")


def constant_slots(node: Node) -> list[int]:
    """The positions of the inputs whose values XLA must know to compile the op."""
    names = constant_inputs(node.op)
    return [slot for slot, name in enumerate(node.input_names()) if name in names] if names else []


def constant_closure(graph: Graph, refs: Iterable[Ref], known: Collection[str] = ()) -> set[str]:
    """The nodes that compute `refs` from constants, arguments and shapes, less those `known`."""
    found: set[str] = set()
    pending = [ref.node for ref in refs]
    while pending:
        name = pending.pop()
        if name not in found and name not in known:
            found.add(name)
            if graph.nodes[name].op not in SHAPE_OPS:
                pending += (ref.node for ref in graph.nodes[name].inputs)
    return found


def _as_tuple(value: object) -> tuple[int, ...]:
    items = value if isinstance(value, tuple) else (value,)
    return tuple(item for item in items if isinstance(item, int))


class _Judge:
    def __init__(self, meta: MetaGraph, device: Device) -> None:
        self.meta, self.device = meta, device
        self.bodies: dict[tuple[str, Shapes], _Body] = {}
        self.open: list[str] = []

    def graph(
        self,
        graph: Graph,
        shapes: Shapes,
        among: Collection[str],
        known: Mapping[str, Reason],
        *,
        static_args: bool,
    ) -> Eligibility:
        obstacles = {name: reason for name, reason in known.items() if name in among}
        constants: dict[str, tuple[Ref, ...]] = {}
        args = set(graph.args)
        static = set(args if static_args else ())
        for name in graph.order:
            if name not in among or name in obstacles or name in args:
                continue
            node = graph.nodes[name]
            runs_functions = bool(self.meta.callees(node))
            if runs_functions:
                reason, needs = self._functional(graph, node, shapes, static)
            else:
                reason = op_obstacle(node, self.device)
                slots = constant_slots(node) if self.device == "TPU" else []
                needs = [node.inputs[slot] for slot in slots if slot < len(node.inputs)]
            if reason is None and any(graph.dtype(ref) == dtypes.UNKNOWN for ref in node.inputs):
                reason = Reason("unknown-op", "it takes a tensor from one")
            if reason is None and (dynamic := [ref for ref in needs if ref.node not in static]):
                reason = Reason("dynamic-shape", f"its operand {dynamic[0]} is not a constant")
            if reason is not None:
                obstacles[name] = reason
                continue
            if needs:
                constants[name] = tuple(needs)
            foldable = (
                not runs_functions
                and node.op not in READ_OPS
                and not any(dtype in _HANDLE_DTYPES for dtype in graph.output_dtypes(name))
            )
            if node.op in SHAPE_OPS or (foldable and all(r.node in static for r in node.inputs)):
                static.add(name)
        return Eligibility(obstacles, constants)

    def _functional(
        self, graph: Graph, node: Node, shapes: Shapes, static: set[str]
    ) -> tuple[Reason | None, list[Ref]]:
        """Judge a call, a loop or a conditional by everything that it may run."""
        bound = bound_inputs(self.meta, node)
        if bound is None or node.op in ("BatchFunction", "TPUPartitionedCall"):
            return Reason("no-kernel", f"{node.op} runs a function in a way of its own"), []
        if dtypes.STRING in (*node.input_dtypes(), *node.output_dtypes()):
            return Reason("string"), []
        needs: list[Ref] = []
        for name in self.meta.callees(node):
            function = self.meta.functions.get(name)
            if function is None or len(function.args) != len(bound):
                return Reason("function-body", f"{name} is missing or takes other arguments"), []
            body = self._body(function, shapes.inside(node.name, name))
            if body.obstacle:
                return Reason("function-body", body.obstacle), []
            for slot in sorted(body.constant_args):
                if node.op in WHILE_OPS and not self._is_invariant(node, slot):
                    detail = (
                        f"{function.args[slot]} in {name} changes from one iteration to the next"
                    )
                    return Reason("dynamic-shape", detail), []
                needs.append(bound[slot])
        if self.device != "TPU":
            return None, needs
        if node.op in BRANCH_OPS and node.inputs[0].node in static:
            # XLA compiles only the branch that a constant picks, so the shapes may differ.
            return None, [*needs, node.inputs[0]]
        if _may_change_shape(node, shapes):
            return Reason("dynamic-shape", "its iterations or branches may differ in shape"), []
        return None, needs

    def _body(self, function: Graph, shapes: Shapes) -> _Body:
        if function.name in self.open or len(self.open) > MAX_CALL_DEPTH:
            return _Body(f"{function.name} calls itself or nests too deeply")
        if (function.name, shapes) not in self.bodies:
            self.open.append(function.name)
            found = self.graph(function, shapes, function.nodes, {}, static_args=True)
            self.open.pop()
            operands = (ref for refs in found.constants.values() for ref in refs)
            closure = constant_closure(function, operands)
            self.bodies[function.name, shapes] = _Body(
                _offenders(function, found.obstacles),
                frozenset(slot for slot, arg in enumerate(function.args) if arg in closure),
            )
        return self.bodies[function.name, shapes]

    def _is_invariant(self, loop: Node, slot: int) -> bool:
        body = self.meta.functions.get(loop.attr("body"))
        if body is None or slot >= min(len(body.results), len(body.args)):
            return False
        ref = body.results[slot].ref
        while body.nodes[ref.node].op == "Identity":
            ref = body.nodes[ref.node].inputs[0]
        return ref.node == body.args[slot]


def _offenders(function: Graph, obstacles: Mapping[str, Reason], most: int = 8) -> str:
    """The first few nodes that keep a function on the host, each with its call path."""
    parts = [
        f"{function.name} > {name} > {reason.detail}"
        if reason.code == "function-body"
        else f"{function.name} > {name} ({function.nodes[name].op}) {REASONS[reason.code]}"
        for name, reason in list(obstacles.items())[:most]
    ]
    more = [f"and {len(obstacles) - most} more"] if len(obstacles) > most else []
    return "; ".join(parts + more)[:2000]


def _may_change_shape(node: Node, shapes: Shapes) -> bool:
    """Whether a loop's or a conditional's results have sizes that its inputs do not explain."""
    if node.op not in WHILE_OPS and node.op not in BRANCH_OPS:
        return False
    if shapes.unstable(node.name):
        return True
    if node.op in WHILE_OPS:
        return not shapes.settles(node.name)
    before = [shapes[ref] for ref in node.inputs]
    after = [shapes[ref] for ref in node.outputs()]
    return any(f.shape is None or None in f.shape for f in after) or not (
        symbols_in(after) <= symbols_in(before)
    )

"""Whether a device can run one node, going by its op and its types alone."""

from collections.abc import Sequence
from functools import lru_cache

from graphpass.analysis.reasons import Cause, Reason
from graphpass.ir import Graph, Node
from graphpass.ir.op_types import OpTypes
from graphpass.ir.tensors import constant_tensor, constant_values
from graphpass.ir.walks import reachable
from graphpass.messages.wording import Itemised
from graphpass.ops import Trait, describe, has
from graphpass.ops.refusals import refusing_slot
from graphpass.ops.stablehlo.call import effect_of, platforms
from graphpass.ops.stablehlo.module import CALL_MODULE, module_of
from graphpass.schema import dtypes
from graphpass.schema.families import is_tpu_op
from graphpass.schema.kernels import Device, bridge_rejects, constant_inputs, kernel_constraints

SIZED_BY_VALUES = Reason(Cause.DYNAMIC_SHAPE, "the size of its result")
_REDUCTIONS = ("All", "Any", "Max", "Min", "Prod", "Sum")


def is_reduced_away(graph: Graph, node: Node) -> bool:
    """Whether only reductions over its rows read a Where, as in `reduce_max(where(mask))`.

    XLA pads the rows with the reduction's neutral value, and what follows has a fixed size again.
    """

    def onward(name: str) -> list[str]:
        users = map(graph.nodes.__getitem__, graph.consumers[name])
        return [user.name for user in users if not _reduces_rows(graph, user)]

    def keeps_rows(user: Node) -> bool:
        others = (graph.nodes[ref.node] for ref in user.inputs if ref.node not in padded)
        is_plain = has(user.op, Trait.ELEMENTWISE | Trait.COPY) and refusing_slot(user) is None
        return is_plain and all(map(_is_scalar, others))

    if node.op != "Where":
        return False
    padded = set(reachable([node.name], onward))
    is_kept = padded.isdisjoint(result.ref.node for result in graph.results)
    return is_kept and all(keeps_rows(graph.nodes[name]) for name in padded - {node.name})


def only_picks(node: Node, strides: Sequence[object]) -> bool:
    """Whether a StridedSlice is like `x[:, i]`, which XLA compiles for any `i`."""
    free = node.attr("shrink_axis_mask") | node.attr("begin_mask") & node.attr("end_mask")
    free |= node.attr("ellipsis_mask") | node.attr("new_axis_mask")
    return set(strides) == {1} and all(free >> i & 1 for i in range(len(strides)))


def _is_scalar(node: Node) -> bool:
    return (tensor := constant_tensor(node)) is not None and not tensor.tensor_shape.dim


def _reduces_rows(graph: Graph, node: Node) -> bool:
    axes = constant_values(graph.nodes[node.inputs[1].node]) if node.op in _REDUCTIONS else None
    return not {0, -2}.isdisjoint(axes or ())


def op_obstacle(node: Node, device: Device) -> Reason | None:
    """Why a cluster for `device` cannot hold a node that runs no function."""
    op = node.op
    if node.spec is None or not (kernel_constraints("CPU", op) or kernel_constraints(device, op)):
        return Reason(Cause.NO_KERNEL if node.spec and node.spec.stock else Cause.UNKNOWN_OP)
    if op == CALL_MODULE:
        return _module_obstacle(node, device) or kernel_obstacle(node, device)
    return _op_obstacle(op, node.spec.stateful, node.types, device)


def _module_obstacle(node: Node, device: Device) -> Reason | None:
    from graphpass.ops.stablehlo.axes import RULES

    built, own = platforms(node), {"CUDA", "ROCM"} if device == "GPU" else {device}
    # With the check off, TensorFlow takes the first platform's branches, and its custom calls.
    is_unchecked = "platform" in node.attr("disabled_checks", ()) and all(
        op in RULES or op == "@shape_assertion" for op in module_of(node).ops if op[0] == "@"
    )
    if built and own.isdisjoint(built) and not is_unchecked:
        wanted = tuple(dict.fromkeys(name.lower() for name in ("CPU", *built, min(own))))
        return Reason(
            Cause.PLATFORM,
            f"it was built for {' and '.join(built)} alone; export it again with "
            f"jax2tf.convert(..., native_serialization_platforms={wanted}), or in Keras with "
            f"model.export(..., jax2tf_kwargs={{'native_serialization_platforms': {wanted}}})",
        )
    if effect := effect_of(node):
        cause = Cause.UNKNOWN_OP if module_of(node).problem else Cause.SIDE_EFFECT
        return Reason(cause, f"its module {effect}")
    draws = (one.attrs.get("rng_algorithm") == "DEFAULT" for one in module_of(node).walk())
    return Reason(Cause.RANDOM, "its module lets the device choose how") if any(draws) else None


def kernel_obstacle(node: Node, device: Device) -> Reason | None:
    """Why the kernel table, or for a TPU its bridge or its compiler, does not admit the node."""
    # Remembering an op that only a model defines would keep that model in memory.
    judge = _kernel_obstacle if node.spec and node.spec.stock else _kernel_obstacle.__wrapped__
    return judge(node.op, node.types, device)


def constant_slots(node: Node) -> list[int]:
    """The positions of the inputs whose values XLA must know to compile the op."""
    if not (names := constant_inputs(node.op)):
        return []
    return [slot for slot, name in enumerate(node.types.input_names) if name in names]


@lru_cache(maxsize=4096)
def _op_obstacle(op: str, stateful: bool, types: OpTypes, device: Device) -> Reason | None:
    if has(op, Trait.TF1_FLOW):
        return Reason(Cause.TF1_CONTROL_FLOW)
    if has(op, Trait.CHECKS):
        return Reason(Cause.SIDE_EFFECT)
    reads = has(op, Trait.READS_VARIABLE) or op in ("Identity", "IdentityN")
    if dtypes.RESOURCE in types.dtypes and not reads:
        return Reason(Cause.VARIABLE_WRITE if has(op, Trait.WRITES_VARIABLE) else Cause.TABLE)
    if dtypes.STRING in map(dtypes.base, types.dtypes):
        return Reason(Cause.STRING)
    if any(map(dtypes.is_reference, types.dtypes)):
        return Reason(Cause.VARIABLE_WRITE)
    if has(op, Trait.RANDOM | Trait.SEEDS):
        return Reason(Cause.RANDOM)
    if reason := _kernel_obstacle(op, types, device):
        return reason
    if (stateful or has(op, Trait.STATEFUL)) and not has(op, Trait.READS_VARIABLE):
        return Reason(Cause.SIDE_EFFECT)
    if is_tpu_op(op) or has(op, Trait.OWN_CLUSTER) or op.startswith("_"):
        return Reason(Cause.NO_KERNEL, f"{op} needs a cluster of its author's making")
    if has(op, Trait.VALUE_SHAPED) and device == "TPU":
        return SIZED_BY_VALUES
    return None


@lru_cache(maxsize=4096)
def _kernel_obstacle(op: str, types: OpTypes, device: Device) -> Reason | None:
    if not (kernels := kernel_constraints(device, op)):
        # On a terminal, the heading and the node's op have said this already.
        return Reason(Cause.NO_KERNEL, Itemised(f"no {device} kernel for {op}", [""]))
    if device == "TPU" and bridge_rejects(op):
        return Reason(Cause.NO_KERNEL, f"TensorFlow's TPU bridge rejects {op}")
    rejections = [
        [
            f"{attr}={dtypes.name(dtype)}"
            for attr, allowed in kernel.items()
            for dtype in _as_tuple(types.attrs.get(attr))
            if dtype not in allowed
        ]
        for kernel in kernels
    ]
    if all(rejections):
        return Reason(
            Cause.NO_KERNEL, f"no {device} kernel for {op} with {', '.join(rejections[-1])}"
        )
    if device == "TPU" and (dtype := refused_dtype(op, types)):
        return Reason(Cause.NO_KERNEL, f"{op} with {dtypes.name(dtype)} does not compile for a TPU")
    return None


def refused_dtype(op: str, types: OpTypes) -> int | None:
    """A dtype that the TPU kernel table admits, and with which the op does not compile."""
    # The table constrains only some attributes, so complex128 can slip through as a result.
    refused = describe(op).tpu_refuses | {dtypes.COMPLEX128}
    return next((t for t in (*types.takes, *types.gives) if t in refused), None)


def _as_tuple(value: int | tuple[int, ...] | None) -> tuple[int, ...]:
    return (value,) if isinstance(value, int) else value or ()

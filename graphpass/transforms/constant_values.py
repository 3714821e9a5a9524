"""Which tensors follow from constants alone, and their values as TensorFlow computes them."""

import math
from collections import defaultdict
from collections.abc import Iterable

from graphpass import edit, ir
from graphpass.analysis.op_support import kernel_obstacle
from graphpass.edit import Node, Tensor
from graphpass.edit.context import PassContext
from graphpass.edit.views import dtype_of, ir_node
from graphpass.io.tensor_data import Array, constant_array, storage_dtype
from graphpass.ir.tensors import constant_tensor, tensor_bytes
from graphpass.ir.walks import reachable
from graphpass.messages.errors import GraphpassError, NotApplicableError
from graphpass.messages.wording import printable
from graphpass.ops import Trait, has
from graphpass.ops.effects import is_pure
from graphpass.runtime import ChildError, ChildLostError
from graphpass.runtime.evaluation import evaluated
from graphpass.schema import dtypes
from graphpass.schema.messages import Message

# A result may be this large whatever its inputs are.
_SMALL_BYTES = 4096
_REPEATED_BYTES = 2**16
_MOST_WAITS = 16

Constants = dict[Node, tuple[Node, ...]]


def find_constants(editor: edit.Editor) -> Constants:
    """Each node that follows from constants, producers first, with the nodes that it waits for.

    A constant that takes its place must wait for those too, as they may order state or put it in a
    TF1 branch. A result that is larger than what its inputs store does not count as constant.
    """
    found: Constants = {}
    sizes: dict[Tensor, float] = {}
    for node in editor.order:
        if any(t.node not in found for t in node.inputs) or any(t.is_fed for t in node.outputs):
            continue
        if (proto := constant_tensor(ir_node(node))) is not None:
            if tensor_bytes(proto) > _REPEATED_BYTES and not _is_spelled_out(proto):
                continue
            sizes[Tensor(node, 0)] = tensor_bytes(proto)
        elif node.op == "NoOp" and all(control in found for control in node.controls):
            pass
        elif _is_evaluable(ir_node(node)):
            own = {tensor: _size(tensor) for tensor in node.outputs}
            if sum(own.values()) > max(sum(sizes[t] for t in node.inputs), _SMALL_BYTES):
                continue
            sizes |= own
        else:
            continue
        sources = (*(tensor.node for tensor in node.inputs), *node.controls)
        waits = dict.fromkeys(w for source in sources for w in found.get(source, (source,)))
        if len(waits) <= _MOST_WAITS:
            found[node] = tuple(waits)
    return found


def _is_spelled_out(tensor: Message) -> bool:
    """A constant may list one element for all, and so stand for far more than the file holds."""
    return bool(tensor.ByteSize() * dtypes.size(tensor.dtype) >= tensor_bytes(tensor))


def _is_evaluable(node: ir.Node) -> bool:
    # Tools that quantise a model read their ranges from the quantising nodes.
    quantises = has(node.op, Trait.CONVERTS) and node.op != "Cast"
    if not is_pure(node.op) or quantises or not node.inputs or "_kernel" in node.attrs:
        return False
    types = node.types.dtypes
    # The size of a string does not follow from its shape.
    return all(storage_dtype(t) is not None for t in types) and not kernel_obstacle(node, "CPU")


def _size(tensor: Tensor) -> float:
    if (shape := tensor.inferred_shape) is None or None in shape:
        return math.inf
    return math.prod(size or 0 for size in shape) * dtypes.size(dtype_of(tensor))


def evaluate(context: PassContext, wanted: Iterable[Tensor]) -> dict[Tensor, Array]:
    """The values of tensors of `find_constants`, from a child process.

    One that TensorFlow cannot compute, such as a division by zero, is left out.
    """
    known = {t: t.value for t in dict.fromkeys(wanted)}
    # Weights stay out of the child's graph, which TensorFlow would copy many times.
    plain = {tensor: value for tensor, value in known.items() if value is not None}
    names: defaultdict[Node, str] = defaultdict(lambda: f"n{len(names)}")
    fetches = {ir.Ref(names[t.node], t.index): t for t in known if t not in plain}
    nodes, feeds = [], dict[ir.Ref, Array]()
    for node in reachable(list(names), lambda node: (tensor.node for tensor in node.inputs)):
        name, proto = names[node], constant_tensor(ir_node(node))
        is_large = proto is not None and tensor_bytes(proto) > _REPEATED_BYTES
        if (
            proto
            and is_large
            and proto.dtype in dtypes.FLOATS
            and (value := constant_array(proto)) is not None
        ):
            nodes.append(ir.make_node(name, "Placeholder", dtype=proto.dtype))
            feeds[ir.Ref(name)] = value
            continue
        inputs = tuple(ir.Ref(names[tensor.node], tensor.index) for tensor in node.inputs)
        attrs = {k: v for k, v in ir_node(node).attrs.items() if not k.startswith("_")}
        nodes.append(ir.Node(name, node.op, inputs, (), "", attrs, ir_node(node).spec))
    if not fetches:
        return plain
    producer = context.meta.graph_source.versions.producer
    try:
        found = evaluated(nodes, feeds, list(fetches), producer=producer, timeout=context.timeout)
    except ChildError as error:
        kind = GraphpassError if isinstance(error, ChildLostError) else NotApplicableError
        raise kind(
            f"TensorFlow could not evaluate its constants ({printable(error)}); "
            "`graphpass audit` may find the cause"
        ) from error
    return plain | {fetches[ref]: array for ref, array in found.items()}

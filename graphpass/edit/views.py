"""Read-only nodes and tensors, which keep the private IR out of sight."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from graphpass import ir
from graphpass.analysis.control_flow import inside_control_flow
from graphpass.analysis.shapes import Fact, Shapes, infer_shapes
from graphpass.edit.attributes import cluster_attrs, encodable, retyped, with_op
from graphpass.edit.context import PassContext, location
from graphpass.io.tensor_data import Array, constant_array
from graphpass.ir.decode import decode_model
from graphpass.ir.tensors import constant_tensor
from graphpass.ir.walks import post_order
from graphpass.messages.wording import printable
from graphpass.ops.effects import is_removable
from graphpass.schema import dtypes
from graphpass.schema.messages import GraphDef


class GraphView:
    """One graph of a model, with what is worked out about it on demand."""

    def __init__(self, context: PassContext, graph: ir.Graph) -> None:
        self.context, self.graph = context, graph
        self.fed, self.exported = context.fed(graph), context.exported(graph)
        # This also holds the nodes that an editor adds.
        self.known: dict[str, Node] = {}

    def node(self, name: str) -> "Node":
        if name not in self.known:
            self.known[name] = Node(self.graph.nodes[name], self)
        return self.known[name]

    def tensor(self, ref: ir.Ref) -> "Tensor":
        return Tensor(self.node(ref.node), ref.port, ref.spelling)

    def copy_of(self, node: ir.Node) -> "Node":
        """A node of the IR that reads from this graph, in the form that `Node.copy` gives."""
        inputs, controls = map(self.tensor, node.inputs), map(self.node, node.controls)
        return Node(replace(node, name=""), None, tuple(inputs), tuple(controls), True)

    @cached_property
    def shapes(self) -> Shapes:
        return infer_shapes(self.context.meta, self.graph)

    @cached_property
    def inferred_shapes(self) -> Shapes:
        return infer_shapes(self.context.meta, self.graph, recorded=False)

    @cached_property
    def in_control_flow(self) -> set[str]:
        return inside_control_flow(self.graph)


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One op of a model, as `find` gives it, or a new one from `op`, `constant` or `copy`."""

    _node: ir.Node
    _view: GraphView | None = None
    _inputs: tuple["Tensor", ...] = ()
    _controls: tuple["Node", ...] = ()
    _is_copy: bool = False

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Node)
            and other._node is self._node
            and other.function == self.function
        )

    def __hash__(self) -> int:
        return id(self._node)

    def __repr__(self) -> str:
        return printable(f"<{self.op} {self.name or '(new)'}>")

    @property
    def name(self) -> str:
        """Empty for a new node."""
        return self._node.name

    @property
    def op(self) -> str:
        """Such as "MatMul". A function's argument is an "_Arg"."""
        return self._node.op

    @property
    def function(self) -> str:
        """The function that holds the node; empty for the top-level graph."""
        return self._view.graph.name if self._view else ""

    @property
    def location(self) -> str:
        """How a message names the node."""
        return location(self._view.graph, self._node) if self._view else repr(self)

    @property
    def device(self) -> str:
        return self._node.device

    @property
    def cluster(self) -> str:
        """Equal for the nodes of one TPU or XLA cluster, and empty outside any."""
        return repr(attrs) if (attrs := cluster_attrs(self._node)) else ""

    @cached_property
    def inputs(self) -> tuple["Tensor", ...]:
        return tuple(map(self._view.tensor, self._node.inputs)) if self._view else self._inputs

    @property
    def controls(self) -> tuple["Node", ...]:
        """The nodes that this one waits for through control edges."""
        return tuple(map(self._view.node, self._node.controls)) if self._view else self._controls

    @property
    def outputs(self) -> tuple["Tensor", ...]:
        return tuple(Tensor(self, index) for index in range(len(self._node.output_dtypes())))

    @property
    def dependents(self) -> tuple["Node", ...]:
        """The nodes that read an output of this one, or wait for it."""
        view = self._view
        return tuple(map(view.node, view.graph.consumers.get(self.name, ()))) if view else ()

    @property
    def users(self) -> tuple["Node", ...]:
        """The nodes that read an output of this one."""
        return tuple(n for n in self.dependents if any(t.node == self for t in n.inputs))

    @property
    def is_exported(self) -> bool:
        """Whether a signature, a collection or a loader names it, so that its meaning must stay."""
        return self._view is not None and self.name in self._view.exported

    @property
    def is_removable(self) -> bool:
        """Whether it can go once nothing uses it: it has no effect, and is no input."""
        return is_removable(self._node)

    @cached_property
    def _facts(self) -> list[Fact]:
        """Of a new node. The symbols of its unknown sizes are named after it."""
        given = {ir.Ref(f"input_{slot}"): fact_of(one) for slot, one in enumerate(self.inputs)}
        node = self._node.moved(tuple(given), (), name=f"new_{id(self)}")
        types = zip(given, map(dtype_of, self.inputs), strict=True)
        inputs = (ir.make_node(ref.node, "Placeholder", dtype=dtype) for ref, dtype in types)
        graph = ir.Graph("", {}).with_nodes([*inputs, node])
        shapes = infer_shapes(decode_model(GraphDef()).metagraphs[0], graph, given)
        return [shapes[ref] for ref in node.outputs()]

    def attr(self, name: str, default: Any = None) -> Any:
        """An attribute, else the op's default for it, else `default`.

        A dtype or a function is its name, a list a tuple, and a tensor a NumPy array.
        """
        value = self._node.attr(name, default)
        kind = self._node.spec.attr_kinds.get(name) if self._node.spec else None
        if value is default:
            return value
        if kind == "list(type)":
            return tuple(map(dtypes.name, value))
        if kind == "type":
            return dtypes.name(value)
        return constant_array(value) if kind == "tensor" else value

    def copy(
        self,
        op: str | None = None,
        /,
        *,
        inputs: Iterable["Node | Tensor"] | None = None,
        controls: Iterable["Node"] | None = None,
        device: str | None = None,
        without: Iterable[str] = (),
        keep_shapes: bool = True,
        **attrs: Any,
    ) -> "Node":
        """A new node that differs from this one only in what is given. Nothing is inferred.

        With `op`, it has no attributes but `attrs` and those of its cluster. `without` names
        attributes to drop, and `keep_shapes=False` drops what the exporter recorded of the outputs.
        """
        node = self._node if op is None else with_op(self._node, op)
        spec = node.spec
        if attrs:
            node = node.with_attrs(**encodable(spec.attr_kinds if spec else {}, attrs))
        node = (node if keep_shapes else retyped(node)).without_attrs(*without)
        # The message that was read may state the full types of the outputs.
        source = None if spec and attrs.keys() & spec.typing_attrs else node.source
        return Node(
            replace(node, name="", device=self.device if device is None else device, source=source),
            None,
            self.inputs if inputs is None else tuple(map(tensor_of, inputs)),
            self.controls if controls is None else tuple(controls),
            self._is_copy or self._view is not None,
        )


@dataclass(frozen=True, repr=False)
class Tensor:
    """One output of a node."""

    node: Node
    index: int
    _spelling: str = ""

    def __repr__(self) -> str:
        return printable(f"<{self.dtype} {self.node.name or self.node.op}:{self.index}>")

    @property
    def dtype(self) -> str:
        """Such as "float32"; "unknown" for an op that TensorFlow does not define."""
        return dtypes.name(dtype_of(self))

    @property
    def shape(self) -> tuple[int | None, ...] | None:
        """None stands for an unknown size, or an unknown rank."""
        return fact_of(self).sizes

    @property
    def inferred_shape(self) -> tuple[int | None, ...] | None:
        """`shape` without the sizes that the exporter recorded, which nothing enforces."""
        view = self.node._view
        return view.inferred_shapes[ref_of(self)].sizes if view else self.shape

    @property
    def is_fed(self) -> bool:
        """Whether a caller or a loader may override its value."""
        return self.node._view is not None and ref_of(self) in self.node._view.fed

    @property
    def value(self) -> Array | None:
        """The array of a constant that no caller feeds, else None. bfloat16 comes as float32."""
        tensor = self
        while tensor.node.op == "Identity" and tensor.node.name and not tensor.is_fed:
            tensor = tensor.node.inputs[0]
        proto = None if tensor.is_fed else constant_tensor(tensor.node._node)
        return None if proto is None else constant_array(proto)


def tensor_of(given: Any) -> Tensor:
    if isinstance(given, Tensor):
        return given
    if not isinstance(given, Node):
        raise TypeError(f"expected a node or a tensor, not {type(given).__name__}")
    if len(given.outputs) != 1:
        raise TypeError(f"{given!r} has {len(given.outputs)} outputs; choose one of its .outputs")
    return given.outputs[0]


def fact_of(tensor: Tensor) -> Fact:
    """What follows for a tensor from the model's shapes, through any new nodes too."""
    node = tensor.node
    if node._view is not None:
        return node._view.shapes[ref_of(tensor)]

    def unknown(one: Node) -> Iterable[Node]:
        return (t.node for t in one.inputs if not t.node._view and "_facts" not in vars(t.node))

    *_, facts = (one._facts for one in post_order([node], unknown))
    return facts[tensor.index]


def ir_node(node: Node) -> ir.Node:
    """For a built-in pass that must read an op's definition, or an attribute's message."""
    return node._node


def ref_of(tensor: Tensor) -> ir.Ref:
    return ir.Ref(tensor.node.name, tensor.index, tensor._spelling)


def dtype_of(tensor: Tensor) -> int:
    return dtypes.base(_declared_dtype(tensor))


def is_reference(tensor: Tensor) -> bool:
    """Whether it is a TF1 variable, which is read only when its reader runs."""
    return dtypes.is_reference(_declared_dtype(tensor))


def is_selected(node: Node) -> bool:
    """Whether --signature, --inputs and --outputs let a built-in pass rewrite the node."""
    return node._view is not None and node._view.context.covers(node._view.graph, node._node)


def frame_anchors(node: Node) -> tuple[Node, ...]:
    """What a node without inputs must wait for, to stand in the TF1 loop or branch of `node`."""
    if node._view is None or node.name not in node._view.in_control_flow:
        return ()
    return tuple(tensor.node for tensor in node.inputs[:1]) or node.controls


def _declared_dtype(tensor: Tensor) -> int:
    types = () if tensor._spelling else tensor.node._node.output_dtypes()
    return types[tensor.index] if tensor.index < len(types) else dtypes.UNKNOWN

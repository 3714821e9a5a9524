"""Collect many edits to one graph, then apply them in one linear step."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from graphpass.analysis.control_flow import inside_control_flow
from graphpass.devices.clusters import CLUSTER_ATTR, OUTSIDE_ATTR, REPLICATION_ATTR
from graphpass.io.tensor_data import Array, storage_dtype
from graphpass.ir import Graph, Node, Ref, make_node
from graphpass.ir.attrs import encode_shape
from graphpass.ir.edit import Names, recolocated, rewired
from graphpass.schema import dtypes
from graphpass.schema.messages import AttrValue, Message
from graphpass.transforms.effects import is_removable

# These put a node in a cluster. A node that does part of its work must be there too.
_MARKS = (
    *(CLUSTER_ATTR, REPLICATION_ATTR, "_xla_compile_device_type"),
    *(OUTSIDE_ATTR, "_XlaCompile", "_XlaScope"),
)


def marks(node: Node) -> dict[str, Message]:
    return {key: node.attrs[key] for key in _MARKS if key in node.attrs}


def standing_for(old: Node, op: str, inputs: Iterable[Ref] = (), /, **attrs: Any) -> Node:
    """A node of another op with the name, control inputs, device and cluster of `old`."""
    new = make_node(old.name, op, inputs, controls=old.controls, device=old.device)
    return replace(new.with_attrs(**marks(old), **attrs), origin=old.origin)


def retyped(node: Node, **attrs: Any) -> Node:
    """`node` with new type attributes, and without what the exporter recorded of its outputs."""
    stale = ("_output_shapes", "_handle_dtypes", "_handle_shapes", "_read_only_resource_inputs")
    return replace(node.without_attrs(*stale).with_attrs(**attrs), source=None)


def tensor_attr(array: Array, dtype: int) -> Message:
    """The `value` of a Const. bfloat16 may be given as its bits, or as float32 that is exact."""
    value = AttrValue()
    value.tensor.dtype = dtype
    encode_shape(array.shape, value.tensor.tensor_shape)
    if dtype == dtypes.STRING:
        value.tensor.string_val.extend(array.flat)
        return value
    if dtype == dtypes.BFLOAT16 and array.dtype.kind == "f":
        array = np.asarray(array.astype(np.float32).view(np.uint32) >> np.uint32(16))
    value.tensor.tensor_content = np.asarray(array, storage_dtype(dtype)).tobytes()
    return value


class Rewrite:
    """`forward` sends the readers of a tensor to another, and `waits` those of a control edge.

    An added node reads what it was given, unless its name is in `follows_forward`.
    """

    def __init__(self, graph: Graph, pinned: Collection[str]) -> None:
        self.graph, self.pinned = graph, pinned
        self.changed: dict[str, Node] = {}
        self.forward: dict[Ref, Ref] = {}
        self.waits: dict[str, tuple[str, ...]] = {}
        self.follows_forward: set[str] = set()
        self._added: dict[str, list[Node]] = {}

    @cached_property
    def names(self) -> Names:
        return Names([*self.graph.nodes, *(result.name for result in self.graph.results)])

    def put(self, node: Node) -> None:
        """Replace the node of this name."""
        self.changed[node.name] = node

    def beside(self, host: Node, suffix: str, node: Node) -> Ref:
        """Add `node`, named after `host` and listed before it."""
        name = self.names.fresh(f"{host.name}/{suffix}")
        self._added.setdefault(host.name, []).append(replace(node, name=name))
        return Ref(name)

    def add(self, host: Node, suffix: str, op: str, *inputs: Ref, **attrs: Any) -> Ref:
        """Add a node on the device and in the cluster of `host`."""
        node = standing_for(host, op, inputs, **attrs)
        # A TF1 variable is read when its reader runs, so this node must wait as `host` does.
        waits = host.controls if any(map(self.is_variable, inputs)) else self.anchor(host, inputs)
        return self.beside(host, suffix, replace(node, controls=waits, origin=None))

    def is_variable(self, ref: Ref) -> bool:
        return dtypes.is_reference(self.graph.dtype(ref))

    def constant(self, host: Node, suffix: str, array: Array, dtype: int) -> Ref:
        return self.add(host, suffix, "Const", dtype=dtype, value=tensor_attr(array, dtype))

    def anchor(self, host: Node, inputs: Collection[Ref]) -> tuple[str, ...]:
        """In a TF1 loop or branch, a node without inputs needs a control edge to stand there."""
        if inputs or host.name not in self._in_control_flow:
            return ()
        return tuple(ref.node for ref in host.inputs[:1]) or host.controls

    def finish(self) -> Graph:
        """The new graph, without the nodes that these edits left unused."""
        graph = self.graph
        if not (self.changed or self.forward or self.waits or self._added):
            return graph

        def data(ref: Ref) -> Ref:
            return self.forward.get(ref, ref)

        nodes = {}
        for name, old in graph.nodes.items():
            for node in self._added.get(name, ()):
                follows = node.name in self.follows_forward
                nodes[node.name] = rewired(node, data if follows else lambda r: r, self._waited)
            nodes[name] = rewired(self.changed.get(name, old), data, self._waited)
        results = tuple(result._replace(ref=data(result.ref)) for result in graph.results)
        gone = self._unused(nodes, {result.ref.node for result in results})
        kept = (
            recolocated(node, lambda target: None if target in gone else target)
            for name, node in nodes.items()
            if name not in gone
        )
        return replace(graph.with_nodes(kept), results=results)

    def _waited(self, name: str) -> tuple[str, ...]:
        return self.waits.get(name, (name,))

    def _unused(self, nodes: dict[str, Node], returned: set[str]) -> set[str]:
        users = Counter(name for node in nodes.values() for name in node.predecessors())
        # A node that nothing used before either is someone's output.
        sinks = {name for name, found in self.graph.consumers.items() if not found}
        sinks -= {result.ref.node for result in self.graph.results}
        gone = set()
        pending = [name for name in nodes if not users[name]]
        for name in pending:
            stays = name in self.pinned or name in returned or name in sinks
            if not stays and name in nodes and is_removable(nodes[name]):
                gone.add(name)
                for source in nodes[name].predecessors():
                    users[source] -= 1
                    if not users[source]:
                        pending.append(source)
        return gone

    @cached_property
    def _in_control_flow(self) -> set[str]:
        return inside_control_flow(self.graph)

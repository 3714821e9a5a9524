"""Forget the sizes that an export recorded, which TensorFlow believes, once an input has others."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from graphpass.ir import Graph, MetaGraph, Node
from graphpass.ir.edit import Names, with_functions_renamed
from graphpass.ops.calls import IMPLEMENTS, PARTNERS
from graphpass.schema.families import BRANCH_OPS, WHILE_OPS

_OF_FUNCTIONS = ("_input_shapes", IMPLEMENTS, *PARTNERS)


@dataclass
class Forgetting:
    """`functions` collects the copies that the nodes then run. Others may run the originals."""

    meta: MetaGraph
    names: Names
    functions: dict[str, Graph] = field(default_factory=dict)
    _copies: dict[str, str] = field(default_factory=dict)

    def nodes(self, nodes: Iterable[Node]) -> dict[str, Node]:
        nodes = list(nodes)
        called = [name for name in self.meta.functions_under(nodes) if name not in self._copies]
        self._copies |= {name: self.names.fresh(f"{name}_resized") for name in called}
        for function in map(self.meta.functions.__getitem__, called):
            attrs = {
                key: value for key, value in function.attrs.items() if key not in _OF_FUNCTIONS
            }
            body = function.with_nodes(map(self._node, function.nodes.values()))
            name = self._copies[function.name]
            self.functions[name] = replace(body, name=name, attrs=attrs)
        return {node.name: self._node(node) for node in nodes}

    def _node(self, node: Node) -> Node:
        if node.op in WHILE_OPS | BRANCH_OPS and (shapes := node.attr("output_shapes")):
            ranks = [None if shape is None else (None,) * len(shape) for shape in shapes]
            node = node.with_attrs(output_shapes=ranks)
        if self.meta.callees(node):
            node = with_functions_renamed(node, self._copies)
        return node.without_attrs("_output_shapes")

"""Put new nodes between those of a graph. An op's type attributes follow from its operands."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from graphpass.ir.edit import Builder, Names, identity, rewired
from graphpass.ir.graph import Graph, Result
from graphpass.ir.node import ARG, Node, Ref
from graphpass.schema import dtypes
from graphpass.schema.ops import op_spec

# A number is an int32 constant, and a list is a vector of its items.
Operand: TypeAlias = "Ref | int | list[Any]"


class Splice:
    """One graph while it is changed. New functions gather in `functions`, with fresh `names`."""

    def __init__(
        self, graph: Graph, names: Names, scope: str = "", functions: list[Graph] | None = None
    ) -> None:
        self.graph, self.names = graph, names
        self.functions = [] if functions is None else functions
        taken = [*graph.nodes, *(result.name for result in graph.results)]
        self._builder = Builder(Names(taken), scope)
        self._nodes = dict(graph.nodes)
        self._replaced: dict[Ref, Ref] = {}
        self._operands: dict[tuple[str, int], Ref] = {}
        self._results: dict[Ref, Ref] = {}
        self._types: dict[Ref, int] = {}

    def dtype(self, ref: Ref) -> int:
        return self._types.get(ref) or dtypes.base(self.graph.dtype(ref))

    def constant(self, value: Any, dtype: int = dtypes.INT32) -> Ref:
        return self._noted(self._builder.constant(value, dtype))

    def argument(self, dtype: int) -> Ref:
        return self._noted(self._builder.argument("input", dtype))

    def __call__(self, op: str, *operands: Operand, **attrs: Any) -> Ref:
        """Add a node of an op that takes single tensors, or one list of them."""
        refs, spec = [*map(self._tensor, operands)], op_spec(op)
        for arg, ref in zip(spec.inputs if spec else (), refs, strict=False):
            attrs |= {arg.type_attr: self.dtype(ref)} if arg.type_attr else {}
            attrs |= {arg.number_attr: len(refs)} if arg.number_attr else {}
        return self._noted(self._builder.add(op, *refs, **attrs))

    def size(self, tensor: Ref, axis: int) -> Ref:
        return self("GatherV2", self("Shape", tensor), axis, 0)

    def call(
        self, name: str, write: Callable[..., Sequence[Ref]], inputs: Sequence[Ref], **attrs: Any
    ) -> list[Ref]:
        """Call a new function, which `write` makes of a splice and a tensor for each input."""
        inner = Splice(Graph("", {}), self.names, "", self.functions)
        takes = [*map(self.dtype, inputs)]
        results = [(ref, inner.dtype(ref)) for ref in write(inner, *map(inner.argument, takes))]
        function = inner._builder.function(self.names.fresh(f"graphpass_{name}"), results)
        self.functions.append(function)
        attrs |= {"f": function.name, "Tin": takes, "Tout": [dtype for _, dtype in results]}
        self._noted(self._builder.add("PartitionedCall", *inputs, name=name, **attrs))
        return list(self._builder.nodes[-1].outputs())

    def now(self, ref: Ref) -> Ref:
        """What stands for a tensor of the graph."""
        return self._replaced.get(ref, ref)

    def operand(self, node: str, slot: int) -> Ref:
        return self._operands.get((node, slot)) or self.now(self._nodes[node].inputs[slot])

    def set_tensor(self, old: Ref, new: Ref) -> None:
        """Every old node that took `old` takes `new`, and so does whoever fetches it."""
        self._replaced[old] = new

    def set_operand(self, node: str, slot: int, new: Ref) -> None:
        self._operands[node, slot] = new

    def set_result(self, old: Ref, new: Ref) -> None:
        """Only who fetches `old` gets `new`."""
        self._results[old] = new

    def into_loop(
        self,
        loop: str,
        functions: Mapping[str, Graph],
        tensor: Ref,
        change: Callable[["Splice", Ref], Mapping[int, Ref]],
    ) -> None:
        """Hand `tensor` to a copy of a loop's body. `change` gives new results, by their slot."""
        node, dtype = self._nodes[loop], self.dtype(tensor)
        changed: dict[str, Any] = {"T": [*node.attr("T"), dtype]}
        for key in "cond", "body":
            old = functions[node.attr(key)]
            inner = Splice(old, self.names, self._builder.scope, self.functions)
            arg, results = inner.argument(dtype), list(old.results)
            if key == "body":
                for slot, ref in change(inner, arg).items():
                    results[slot] = results[slot]._replace(ref=ref)
                results.append(Result(inner._builder.names.fresh("handed_on"), dtype, arg))
            changed[key] = self.names.fresh(f"{old.name}_changed")
            new = replace(inner.finished(), name=changed[key], results=tuple(results))
            attrs = {name: value for name, value in old.attrs.items() if name != "_input_shapes"}
            self.functions.append(replace(new, attrs=attrs))
        for key in filter(node.attr, ("output_shapes", "_output_shapes")):
            changed[key] = [*node.attr(key), None]
        longer = node.moved((*node.inputs, tensor), node.controls).with_attrs(**changed)
        self._nodes[loop] = longer.without_attrs("_num_original_outputs")

    def finished(self, fetched: Iterable[Ref] = ()) -> Graph:
        """The changed graph. At the top level, a `fetched` tensor keeps its name."""
        graph, new = self.graph, self._builder.nodes

        def result(ref: Ref) -> Ref:
            return self._results.get(ref) or self.now(ref)

        nodes = [
            node.moved(tuple(self.operand(name, s) for s in range(len(node.inputs))), node.controls)
            for name, node in self._nodes.items()
        ]
        copied = sorted({ref.node for ref in fetched if not graph.name and result(ref) != ref})
        renamed = {name: self._builder.names.fresh(f"{name}_whole") for name in copied}

        def data(ref: Ref) -> Ref:
            return ref._replace(node=renamed[ref.node]) if ref.node in renamed else ref

        def moved(node: Node) -> Node:
            node = rewired(node, data, lambda control: (renamed.get(control, control),))
            return node.moved(node.inputs, node.controls, name=renamed.get(node.name))

        copies = [
            identity(old.name, (data(result(ref)) for ref in old.outputs()), old.output_dtypes())
            for old in map(graph.nodes.__getitem__, copied)
        ]
        return replace(
            graph.with_nodes([*map(moved, [*nodes, *new]), *copies]),
            args=(*graph.args, *(node.name for node in new if node.op == ARG)),
            results=tuple(one._replace(ref=result(one.ref)) for one in graph.results),
        )

    def _tensor(self, operand: Operand) -> Ref:
        if isinstance(operand, Ref):
            return operand
        if isinstance(operand, list) and not all(isinstance(item, int) for item in operand):
            return self("Pack", *operand)
        return self.constant(operand)

    def _noted(self, first: Ref) -> Ref:
        node = self._builder.nodes[-1]
        self._types.update(zip(node.outputs(), node.output_dtypes(), strict=True))
        return first

"""Which floats a change of rounding would harm, through calls, loops, lists and variables.

Rounding keeps a value's relative size. That is enough for an activation or a score. It is not for
an angle, a position or a code, where the absolute error counts, nor for a choice that steers what
is computed next.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from graphpass.ir import Graph, MetaGraph, Node, Ref
from graphpass.ir.tensors import constant_values
from graphpass.ir.walks import reachable
from graphpass.ops import Trait, has
from graphpass.ops.calls import bound_inputs
from graphpass.schema import dtypes
from graphpass.schema.families import BRANCH_OPS, SWITCH_OPS, WHILE_OPS

_DISCRETE = dtypes.INTEGERS | {dtypes.BOOL, dtypes.STRING}
# bfloat16 holds each of these exactly.
_BYTES = frozenset({dtypes.BOOL, dtypes.INT8, dtypes.UINT8})
_REARRANGES = (Trait.COPY | Trait.TAP | Trait.GATE | Trait.CONVERTS | Trait.RESHAPES) | (
    Trait.MOVES | Trait.PICKS | Trait.LIST | Trait.READS_VARIABLE | Trait.WRITES_VARIABLE
)
_KEEPS_UNITS = frozenset(
    {
        *("Abs", "Add", "AddN", "AddV2", "BiasAdd", "BroadcastTo", "Ceil", "ClipByValue", "Cumsum"),
        *("Fill", "Floor", "FloorMod", "Max", "Maximum", "Mean", "Min", "Minimum", "Neg", "Round"),
        *("Select", "SelectV2", "Sub", "Sum"),
    }
)
_SCALES = frozenset({"Div", "DivNoNan", "FloorDiv", "Mul", "RealDiv", "Square"})
_PROBABILITIES = frozenset({"Sigmoid", "Softmax"})


class FunctionTensor(NamedTuple):
    """A tensor of a function, in any call of it; `function` is empty for the top-level graph."""

    function: str
    ref: Ref


class _Step(NamedTuple):
    """A node that computes, as opposed to one that runs a function."""

    node: Node
    operands: list[FunctionTensor]
    results: list[FunctionTensor]


class ValueFlow:
    """The data edges of the `running` nodes of `root`, and of every function that those run.

    `rewritten` graphs stand in for the functions of their names. `called` functions run as well.
    """

    def __init__(
        self,
        meta: MetaGraph,
        root: Graph,
        running: Iterable[str],
        rewritten: Iterable[Graph] = (),
        called: Iterable[str] = (),
    ) -> None:
        self._graphs: Mapping[str, Graph] = {
            **meta.functions,
            **{graph.name: graph for graph in (root, *rewritten)},
        }
        self._steps: list[_Step] = []
        self._maker: dict[FunctionTensor, _Step] = {}
        self._readers: dict[FunctionTensor, list[_Step]] = defaultdict(list)
        self._copies: dict[FunctionTensor, list[FunctionTensor]] = defaultdict(list)
        self._originals: dict[FunctionTensor, list[FunctionTensor]] = defaultdict(list)
        self._predicates: list[FunctionTensor] = []
        own = [root.nodes[name] for name in running]
        for node in own:
            self._add(meta, root, node)
        for name in meta.with_callees([*called, *meta.functions_under(own)]):
            for node in self._graphs[name].nodes.values():
                self._add(meta, self._graphs[name], node)

    def _add(self, meta: MetaGraph, graph: Graph, node: Node) -> None:
        operands = [FunctionTensor(graph.name, ref) for ref in node.inputs]
        results = [FunctionTensor(graph.name, ref) for ref in node.outputs()]
        if node.op in BRANCH_OPS or node.op in SWITCH_OPS:
            self._predicates += operands[:1] if node.op in BRANCH_OPS else operands[1:]
        if (bound := bound_inputs(meta, node)) is not None:
            for function in filter(None, map(self._graphs.get, meta.callees(node))):
                self._bind(
                    node, function, [FunctionTensor(graph.name, ref) for ref in bound], results
                )
        elif node.op == "IdentityN":
            self._link(operands, results)
        else:
            if has(node.op, Trait.WRITES_VARIABLE):
                self._link(operands[-1:], operands[:1])
            self._steps.append(step := _Step(node, operands, results))
            self._maker.update(dict.fromkeys(results, step))
            for operand in operands:
                self._readers[operand].append(step)

    def _bind(
        self,
        call: Node,
        function: Graph,
        given: list[FunctionTensor],
        results: list[FunctionTensor],
    ) -> None:
        args = [FunctionTensor(function.name, Ref(arg)) for arg in function.args]
        returned = [FunctionTensor(function.name, result.ref) for result in function.results]
        self._link(given, args)
        if call.op in WHILE_OPS:
            self._link(given, results)
            self._link(results, args)
        if call.op in WHILE_OPS and function.name == call.attr("cond"):
            self._predicates += returned
        else:
            self._link(returned, results)

    def _link(self, originals: Iterable[FunctionTensor], copies: Iterable[FunctionTensor]) -> None:
        for original, copy in zip(originals, copies, strict=False):
            self._copies[original].append(copy)
            self._originals[copy].append(original)

    def harmed_by_rounding(self, inputs: Iterable[FunctionTensor]) -> set[tuple[str, str]]:
        """The nodes, by function and name, that must not compute in fewer bits."""
        steering = self._steering()
        exact, compared = [], []
        for step in self._steps:
            if self._is_against_zero(step):
                continue
            if self._needs_digits(step):
                exact += step.operands
            elif self._decides(step) and not steering.isdisjoint(step.results):
                compared += step.operands
        counts = self._counts(inputs)
        values = self._behind(exact) | self._behind(compared, _is_product) | counts
        readers = (step for value in counts for step in self._readers[value])
        values.update(result for step in readers for result in step.results)
        return {(value.function, value.ref.node) for value in values}

    def relied_on(self) -> set[FunctionTensor]:
        """The floats whose present rounding decides a comparison, an integer, a key or a bucket."""
        exact, compared = [], []
        for step in self._steps:
            if has(step.node.op, Trait.PERIODIC):
                continue
            if self._needs_digits(step):
                exact += step.operands
            elif self._decides(step) and not has(step.node.op, Trait.RANKS):
                compared += step.operands
        near = self._behind(compared, _is_product)
        products = (s for v in near if (s := self._maker.get(v)) and _is_product(s))
        return self._behind(exact).union(near, *(step.operands for step in products))

    def _dtype(self, value: FunctionTensor) -> int:
        return dtypes.base(self._graphs[value.function].dtype(value.ref))

    def _is_float(self, value: FunctionTensor) -> bool:
        """Lists and variables count, as they may hold floats."""
        return self._dtype(value) not in _DISCRETE

    def _source(self, value: FunctionTensor) -> Node:
        graph = self._graphs[value.function]
        return graph.nodes[graph.copied_from(value.ref).node]

    def _is_against_zero(self, step: _Step) -> bool:
        """Rounding to bfloat16 changes no sign, and makes no zero."""
        return has(step.node.op, Trait.COMPARES) and any(
            constant_values(self._source(operand), 1) == (0,) for operand in step.operands
        )

    def _needs_digits(self, step: _Step) -> bool:
        node = step.node
        if node.op == "Cast":
            counts = node.attr("DstT") in dtypes.INTEGERS - _BYTES
        else:
            counts = has(node.op, Trait.PERIODIC | Trait.EXACT | Trait.LOOKS_UP | Trait.HASHES)
        # The imaginary part of an exponent is an angle.
        counts |= node.op == "Exp" and node.attr("T") in (dtypes.COMPLEX64, dtypes.COMPLEX128)
        # Rounding a probability is a threshold at one half.
        return counts and not any(self._source(o).op in _PROBABILITIES for o in step.operands)

    def _decides(self, step: _Step) -> bool:
        """Whether it turns floats into a choice."""
        return (
            step.node.op != "Bitcast"
            and not has(step.node.op, Trait.SHAPE_ONLY | Trait.LIST | Trait.READS_VARIABLE)
            and any(self._dtype(operand) in dtypes.FLOATS for operand in step.operands)
            and (has(step.node.op, Trait.EXACT) or not all(map(self._is_float, step.results)))
        )

    def _behind(
        self,
        starts: Iterable[FunctionTensor],
        is_last: Callable[[_Step], bool] = lambda step: False,
    ) -> set[FunctionTensor]:
        """The floats among `starts`, and those from which they are computed."""

        def earlier(value: FunctionTensor) -> Iterator[FunctionTensor]:
            yield from self._originals[value]
            step = self._maker.get(value)
            if step and not is_last(step) and not has(step.node.op, Trait.IGNORES_VALUES):
                yield from filter(self._is_float, step.operands)

        return set(reachable(filter(self._is_float, starts), earlier))

    def _after(
        self,
        starts: Iterable[FunctionTensor],
        passes: Callable[[_Step, Collection[FunctionTensor]], bool],
    ) -> set[FunctionTensor]:
        """`starts` and what follows. `passes` is also told what has been found so far."""
        found: set[FunctionTensor] = set()

        def later(value: FunctionTensor) -> Iterator[FunctionTensor]:
            found.add(value)
            yield from self._copies[value]
            for step in self._readers[value]:
                if not has(step.node.op, Trait.SHAPE_ONLY) and passes(step, found):
                    yield from step.results

        return set(reachable(starts, later))

    def _counts(self, inputs: Iterable[FunctionTensor]) -> set[FunctionTensor]:
        """Whole numbers held as floats, and their sums and multiples: positions, times and ids."""
        varying = self._after(inputs, lambda step, found: True)

        def keeps_units(step: _Step, found: Collection[FunctionTensor]) -> bool:
            op = step.node.op
            if op in _SCALES or _is_product(step):
                return all(operand in found or operand not in varying for operand in step.operands)
            return (op in _KEEPS_UNITS or has(op, _REARRANGES)) and any(
                map(self._is_float, step.results)
            )

        starts = (
            result
            for step in self._steps
            if step.node.op in ("Range", "LinSpace")
            or (step.node.op == "Cast" and step.node.attr("SrcT") in dtypes.INTEGERS - _BYTES)
            for result in filter(self._is_float, step.results)
        )
        return self._after(starts, keeps_units)

    def _steering(self) -> set[FunctionTensor]:
        """The choices that pick, mask or branch among floats, and are not merely reported."""

        def steers(step: _Step, chosen: Collection[FunctionTensor]) -> bool:
            floats = [o for o in step.operands if self._is_float(o) and o not in chosen]
            if _is_product(step) or (floats and has(step.node.op, Trait.PICKS)):
                return True
            return any(self._source(operand).op != "Const" for operand in floats)

        choices = (
            result
            for step in filter(self._decides, self._steps)
            for result in step.results
            if has(step.node.op, Trait.EXACT) or not self._is_float(result)
        )
        chosen = self._after(choices, lambda step, found: not steers(step, found))
        used = [v for v in chosen if any(steers(step, chosen) for step in self._readers[v])]

        def earlier(value: FunctionTensor) -> Iterator[FunctionTensor]:
            step = self._maker.get(value)
            before = (*self._originals[value], *(step.operands if step else ()))
            return filter(chosen.__contains__, before)

        return set(reachable([*used, *chosen.intersection(self._predicates)], earlier))


def _is_product(step: _Step) -> bool:
    return has(step.node.op, Trait.CONTRACTION)

"""Propagation through one graph, producers first, repeated only while a TF1 loop is unsettled."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import TypeAlias

from graphpass.analysis.shapes.control_flow import FUNCTIONAL, MAX_ROUNDS, Facts, Run, follow
from graphpass.ir import ARG, Graph, MetaGraph, Node, Ref
from graphpass.messages.errors import ModelError
from graphpass.ops import Trait, describe, has
from graphpass.ops.shape_rule import ShapeContext
from graphpass.ops.symbolic.facts import SCALAR, UNKNOWN, Fact, either, filled
from graphpass.ops.symbolic.recorded import declared_argument, listed_shapes, with_recorded
from graphpass.schema.families import MERGE_OPS, NEXT_ITERATION_OPS

# What a rule raises when it gives up, or meets a node with the wrong inputs or attributes.
GIVING_UP = (ArithmeticError, AttributeError, LookupError, ModelError, TypeError, ValueError)

# Given a node and the facts about its inputs and outputs, the facts to go on with.
Revise: TypeAlias = Callable[[Node, Sequence[Fact], Sequence[Fact]], Sequence[Fact]]

# TensorFlow refuses more dimensions than this.
_MAX_RANK = 254


@dataclass(frozen=True)
class Task:
    """One graph to propagate through. `given` overrides tensors."""

    meta: MetaGraph
    graph: Graph
    given: Mapping[Ref, Fact]
    recorded: bool
    run: Run
    revise: Revise | None = None


@dataclass(frozen=True)
class Sweep:
    """What one pass over a graph found."""

    facts: dict[Ref, Fact] = field(default_factory=dict)
    arguments: dict[str, Facts] = field(default_factory=dict)
    """For each node that runs functions, what those receive."""
    assumed: dict[str, Fact] = field(default_factory=dict)
    """For each Merge at the head of a TF1 loop, what was taken to hold in every iteration."""


def propagate(task: Task) -> Sweep:
    """The facts about every tensor of a graph."""
    carried: dict[str, Fact] = {}
    for _ in range(MAX_ROUNDS):
        sweep = _sweep(task, carried)
        for name in sweep.assumed:
            inputs = task.graph.nodes[name].inputs
            back = [sweep.facts.get(ref, UNKNOWN) for ref in inputs if _loops(task.graph, ref)]
            carried[name] = reduce(either, back, carried.get(name, back[0]))
        if all(either(fact, carried[name]) == fact for name, fact in sweep.assumed.items()):
            return sweep
    return _sweep(task, dict.fromkeys(carried, UNKNOWN))


def _sweep(task: Task, carried: Mapping[str, Fact]) -> Sweep:
    graph, sweep = task.graph, Sweep()
    facts = sweep.facts
    scope = f"@{graph.name}" if graph.name else ""
    producer = task.meta.graph_source.versions.producer
    overrides: dict[str, list[Ref]] = {}
    for ref in task.given:
        overrides.setdefault(ref.node, []).append(ref)
    reshaped = _reshaped_variables(graph)

    # The outputs of a kind of node for the very same inputs, which are kept alive beside them.
    repeated: dict[tuple[object, ...], tuple[Sequence[Fact], Fact]] = {}

    for name in graph.order:
        node = graph.nodes[name]
        inputs = [facts.get(ref, UNKNOWN) for ref in node.inputs]
        is_plain = inputs and task.revise is None and name not in overrides
        key = (node.op, id(node.attrs), *map(id, inputs)) if is_plain else ()
        if key in repeated:
            facts[Ref(name)] = repeated[key][1]
            continue
        ctx = ShapeContext(node, inputs, scope, producer)
        is_skipped = name in reshaped or (node.op == ARG and Ref(name) in task.given)
        try:
            outputs = [] if is_skipped else _outputs(task, ctx, sweep, carried)
        except GIVING_UP:
            outputs = []
        if task.recorded and not is_skipped and not _complete(node, outputs):
            outputs = _completed(node, outputs)
        for port, fact in enumerate(outputs):
            facts[Ref(name, port)] = _named(fact, ctx, port)
        if key and len(outputs) == 1 and _repeats(node, inputs, fact := facts[Ref(name)]):
            facts[Ref(name)] = fact = inputs[0] if fact == inputs[0] else fact
            repeated[key] = inputs, fact
        for ref in overrides.get(name, ()):
            fact = task.given[ref]
            if task.recorded and node.op == ARG and not _is_whole(fact):
                fact = filled(fact, declared_argument(node))
            facts[ref] = _named(fact, ctx, ref.port)
        if task.revise is not None:
            ports = max(len(graph.nodes[name].output_dtypes()), node.spec is None)
            found = [facts.get(Ref(name, port), UNKNOWN) for port in range(ports)]
            for port, fact in enumerate(task.revise(node, inputs, found)):
                facts[Ref(name, port)] = _named(fact, ctx, port)
    return sweep


def _repeats(node: Node, inputs: Sequence[Fact], output: Fact) -> bool:
    """Whether the output follows from the op and its inputs alone, with no symbol of its own."""
    return has(node.op, Trait.ELEMENTWISE) and output.shape == inputs[0].shape


def _outputs(
    task: Task, ctx: ShapeContext, sweep: Sweep, carried: Mapping[str, Fact]
) -> list[Fact]:
    node = ctx.node
    result: Fact | Sequence[Fact]
    if node.op in FUNCTIONAL or node.op in task.meta.functions:
        result, sweep.arguments[node.name] = follow(ctx, task.run)
    elif rule := describe(node.op).shape:
        result = rule(ctx)
    elif node.op == ARG:
        result = declared_argument(node)
    elif node.op in MERGE_OPS:
        result = [_merged(task.graph, ctx, sweep, carried), SCALAR]
    else:
        return []
    return [result] if isinstance(result, Fact) else list(result)


def _merged(graph: Graph, ctx: ShapeContext, sweep: Sweep, carried: Mapping[str, Fact]) -> Fact:
    """A loop is first assumed to keep what enters it; `propagate` weakens that until it is so."""
    name, refs = ctx.node.name, ctx.node.inputs
    entering = [fact for ref, fact in zip(refs, ctx.inputs, strict=True) if not _loops(graph, ref)]
    fact = reduce(either, entering)
    if len(entering) < len(refs):
        # A blank list would take on symbols that stand for another size in each iteration.
        fact = replace(fact, blank=False)
        fact = sweep.assumed[name] = either(fact, carried.get(name, fact))
    return fact


def _loops(graph: Graph, ref: Ref) -> bool:
    return ref.node in graph.nodes and graph.nodes[ref.node].op in NEXT_ITERATION_OPS


def _reshaped_variables(graph: Graph) -> set[str]:
    """Reference variables that an Assign may give another shape than they declare."""
    assignments = (node for node in graph.nodes_of("Assign".__eq__) if node.inputs)
    return {node.inputs[0].node for node in assignments if node.attr("validate_shape") is False}


def _is_whole(fact: Fact) -> bool:
    """Whether it is a variable's handle of which all is known, as most arguments are."""
    held = None if fact.element is None else fact.element.shape
    return fact.shape == () and held is not None and None not in held


def _complete(node: Node, outputs: list[Fact]) -> bool:
    """Whether recorded shapes can add nothing; decoding them costs more than most rules."""
    if not outputs or node.spec is None or len(outputs) < len(node.spec.outputs):
        return False
    return all(fact.shape is not None and None not in fact.shape for fact in outputs)


def _completed(node: Node, outputs: list[Fact]) -> list[Fact]:
    if node.op in FUNCTIONAL:
        outputs = with_recorded(outputs, listed_shapes(node, "output_shapes"))
    return with_recorded(outputs, listed_shapes(node, "_output_shapes"))


def _named(fact: Fact, ctx: ShapeContext, port: int) -> Fact:
    """The fact with a symbol for each unknown dimension; unknown if no tensor could match it."""
    shape = fact.shape
    if not shape:
        return fact
    if len(shape) > _MAX_RANK or any(
        isinstance(dim, int) and not 0 <= dim < 2**63 for dim in shape
    ):
        return UNKNOWN
    if None not in shape:
        return fact
    named = tuple(ctx.fresh(port, axis) if dim is None else dim for axis, dim in enumerate(shape))
    return replace(fact, shape=named)

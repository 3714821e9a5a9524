"""Switch, Merge and loop frames. A Switch changes no value, only when it is there."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field

from graphpass.ir import Graph, Node, Ref
from graphpass.proof.patterns import selector
from graphpass.proof.resources import Resources
from graphpass.proof.state import Effects, Kind
from graphpass.proof.terms import Terms
from graphpass.proof.trace import FREE, Context, Traced, UndecidedError, joined
from graphpass.schema.families import ENTER_OPS, EXIT_OPS, MERGE_OPS, NEXT_ITERATION_OPS, SWITCH_OPS

_FIRST_ITERATION = "first iteration"
LEFT_DEAD = "it needs a branch that a constant never takes"


@dataclass
class Dead:
    """The tensors that never arrive, as a Switch on a constant sends its value another way."""

    fed: Container[Ref]
    nodes: set[str] = field(default_factory=set)
    _taken: dict[str, int] = field(default_factory=dict)

    def __contains__(self, ref: Ref) -> bool:
        is_dead = ref.node in self.nodes or self._taken.get(ref.node, ref.port) != ref.port
        return is_dead and ref not in self.fed

    def live_inputs(self, node: Node, refs: Sequence[Ref]) -> Sequence[Ref] | None:
        """None if the node is dead too. Only a Merge can do without some."""
        if not self._taken or node.op == "ControlTrigger":
            return refs
        live, may_run = [r for r in refs if r not in self], self.nodes.isdisjoint(node.controls)
        if live == [*refs] and may_run:
            return refs
        if node.op not in MERGE_OPS or not live:
            self.nodes.add(node.name)
            return None
        if len(live) > 1 or len(refs) < len(node.inputs) or not may_run:
            raise UndecidedError(LEFT_DEAD)
        return live

    def only_way(
        self,
        held: Resources,
        node: Node,
        live: Sequence[Ref],
        inputs: Sequence[Traced],
        at: Context,
    ) -> list[Traced]:
        """The outputs of a Switch on a constant, or of a Merge of which one input is left."""
        if node.op in SWITCH_OPS and (port := selector(held.terms, inputs[1].term)) is not None:
            if 0 <= port < len(node.outputs()):
                self._taken[node.name] = port
                return [Traced(inputs[0].term, at)] * len(node.outputs())
        elif node.op in MERGE_OPS and any(ref in self for ref in node.inputs):
            # A Merge runs even if a node that it waits for is dead.
            is_guarded = node.controls and at.guards != inputs[0].context.guards
            if held.is_handle(inputs[0].term) or len(live) > 1 or is_guarded:
                raise UndecidedError(LEFT_DEAD)
            index = held.terms.number("merged input", node.inputs.index(live[0]))
            return [Traced(inputs[0].term, at), Traced(index, at)]
        return []


def forward_inputs(graph: Graph, node: Node) -> Sequence[Ref]:
    """The node's inputs, less the one by which a loop comes round."""
    if node.op not in MERGE_OPS:
        return node.inputs
    return [ref for ref in node.inputs if graph.nodes[ref.node].op not in NEXT_ITERATION_OPS]


def require_one_frame(terms: Terms, contexts: Sequence[Context]) -> None:
    """TensorFlow refuses a node whose inputs stand in different loops."""

    def frames(context: Context) -> frozenset[object]:
        guards = ((depth, terms[term]) for depth, term in context.guards)
        return frozenset(
            (depth, guard.attrs[0])
            for depth, guard in guards
            if guard.op == "enter" and isinstance(guard.attrs, tuple)
        )

    if any(context.guards for context in contexts) and len(set(map(frames, contexts))) > 1:
        raise UndecidedError("its inputs stand in different loops")


def require_one_iteration(graph: Graph, sources: Iterable[str]) -> None:
    """What a NextIteration sends, by a control edge too, arrives an iteration later."""
    if any(graph.nodes[name].op in NEXT_ITERATION_OPS for name in sources):
        raise UndecidedError("it waits for a loop's next iteration, and is not that loop's Merge")


def run_node(
    resources: Resources,
    effects: Effects,
    node: Node,
    inputs: Sequence[Traced],
    waits: Sequence[Context],
) -> tuple[list[Traced], Context]:
    """The node's outputs, and what waiting for it implies."""
    terms = resources.terms
    if node.op in MERGE_OPS:
        return _merge(resources, effects, node, inputs, joined(waits))
    if node.op == "ControlTrigger" or (
        resources.is_loading and resources.is_handle(inputs[0].term)
    ):
        raise UndecidedError("it is control flow of a kind that the proof does not follow")
    context = joined([*waits, *(value.context for value in inputs)])
    value = Traced(inputs[0].term, context)
    if node.op in SWITCH_OPS:
        test, context = _plain(resources, effects, inputs[1]._replace(context=context))
        ports = range(len(node.output_dtypes()))
        guards = (terms.number("switch", (port, len(ports)), test) for port in ports)
        return [Traced(value.term, _guarded(context, context.depth, g)) for g in guards], context
    if node.op in ENTER_OPS:
        if not node.attr("is_constant"):
            # It is there in the first iteration alone.
            term, context = _plain(resources, effects, value)
            value = Traced(terms.number("at first", (), term), context)
        # A constant is there in every iteration, so waiting for one too adds no condition.
        frame = terms.number("enter", (node.attr("frame_name"),))
        context = _guarded(context, context.depth + 1, frame)
        if not node.attr("is_constant"):
            context = _guarded(context, context.depth, terms.number(_FIRST_ITERATION))
        return [Traced(value.term, context)], context
    term, context = _plain(resources, effects, value)
    if node.op in EXIT_OPS:
        term = terms.number("exit", (), term, *context.guard_terms)
        outer = frozenset(guard for guard in context.guards if guard[0] < context.depth)
        context = _simplest(context._replace(guards=outer))
    else:
        term = terms.number(node.op.removeprefix("Ref"), (), term, *context.guard_terms)
    return [Traced(term, context)], context


def close_loop(
    resources: Resources, effects: Effects, start: Traced, inputs: Sequence[Traced]
) -> None:
    """Note what a loop's variable becomes, and which of the loop's effects it waits for."""
    terms = resources.terms
    done = joined(value.context for value in inputs).past & ~start.context.past
    awaited = sorted({effect.term for at, effect in enumerate(effects.noted) if done >> at & 1})
    equation = terms.number("next", (), start.term, *(value.term for value in inputs), *awaited)
    effects.add(Kind.LOOP, equation, frozenset(), FREE)


def _merge(
    resources: Resources, effects: Effects, node: Node, inputs: Sequence[Traced], waits: Context
) -> tuple[list[Traced], Context]:
    terms = resources.terms
    values = [_plain(resources, effects, value) for value in inputs]
    ways = [terms.number("way", (), v.term, *v.context.guard_terms) for v in values]
    term = terms.number("Merge", len(node.inputs), *ways, *waits.guard_terms)
    if len(inputs) < len(node.inputs):
        term = terms.number("iterate", (), term, effects.label(node, term))
    common = frozenset.intersection(*(value.context.guards for value in values))
    if len(inputs) < len(node.inputs):
        common -= {(values[0].context.depth, terms.number(_FIRST_ITERATION))}
    # Only one input arrives, so an effect behind it is done in just those runs that have it.
    past = joined([waits, *(value.context for value in values)]).past
    context = Context(past, common)
    if len(values) > 1 and not _covers_every_way(
        terms, [v.context.guards - common for v in values]
    ):
        context = _guarded(context, context.depth, terms.number("merged", (), term))
    context = _simplest(context)
    return [Traced(term, context), Traced(terms.port(term, 1), context)], context


def _covers_every_way(terms: Terms, guards: Sequence[frozenset[tuple[int, int]]]) -> bool:
    """Whether each stands behind another output of Switches on one test, and none is left out."""
    if any(len(own) != 1 for own in guards):
        return False
    switches = [terms[term] for own in guards for _, term in own]
    wanted = {("switch", (port, len(guards)), switches[0].inputs) for port in range(len(guards))}
    return set(switches) == wanted


def _plain(resources: Resources, effects: Effects, value: Traced) -> Traced:
    """A TF1 variable is read here. The handle of any other resource cannot be followed further."""
    if not resources.is_handle(value.term):
        return value
    if resources.is_reference(value.term):
        return resources.read(value, effects)
    return value._replace(term=resources.escaped(value.term))


def _guarded(context: Context, depth: int, guard: int) -> Context:
    return context._replace(guards=context.guards | {(depth, guard)})


def _simplest(context: Context) -> Context:
    return FREE if context == FREE else context

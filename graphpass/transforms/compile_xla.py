"""The `compile-xla` pass."""

from dataclasses import replace

from graphpass import edit
from graphpass.analysis.control_flow import inside_control_flow
from graphpass.analysis.op_support import kernel_obstacle
from graphpass.edit.context import PassContext
from graphpass.edit.kept_objects import NO_OBJECTS
from graphpass.edit.leftovers import without_objects
from graphpass.edit.objects import has_objects
from graphpass.ir import Model, Node
from graphpass.ir.attrs import encode_attr
from graphpass.ir.marks import MUST_COMPILE, NOINLINE
from graphpass.messages.errors import NotApplicableError
from graphpass.messages.wording import counted
from graphpass.ops import Trait, has
from graphpass.ops.effects import is_pure
from graphpass.ops.refusals import refusing_slot
from graphpass.schema import dtypes
from graphpass.transforms.inline import inline
from graphpass.transforms.outcome import Outcome

_EACH_SHAPE = "the server needs XLA, which compiles again for each new shape of a request"


def compile_xla(context: PassContext) -> Outcome:
    """Have XLA compile the products and convolutions of each request, with what lies around them.

    Calls are inlined first. Checks, lookups, loops, and ops that refuse a bad index stay outside,
    since XLA would drop the check or clamp the index.
    """
    had_objects, given = has_objects(context.meta), context.model
    context = replace(context, model=without_objects(given) if had_objects else given)
    context = replace(context, model=inline(context).model)
    model, count = context.model, 0
    for names in _groups(context):
        before = model.metagraphs[0].functions.keys()
        nodes = edit.editors(model)[0].nodes
        try:
            model = edit.outline(model, map(nodes.__getitem__, names), "compiled")
        except ValueError as error:
            raise NotApplicableError(str(error)) from error
        model, count = _marked(model, *(model.metagraphs[0].functions.keys() - before)), count + 1
    if not count:
        return Outcome(given, "no product or convolution can be compiled")
    notes = _EACH_SHAPE, *[NO_OBJECTS] * had_objects
    return Outcome(model, f"made {counted(count, 'function')} for XLA", notes)


def _groups(context: PassContext) -> list[list[str]]:
    """Nodes that the same signatures run, before or behind all that cannot be compiled."""
    graph, fed = context.meta.graph, {ref.node for ref in context.fed(context.meta.graph)}
    varying, guarded = (graph.downstream(fed) & context.served) - fed, inside_control_flow(graph)
    groups: dict[tuple[bool, ...], list[str]] = {}
    for name in graph.in_order(varying):
        demand = tuple(name in graph.run_by(one) for one in context.signatures)
        groups.setdefault(demand, []).append(name)

    def products(names: list[str]) -> int:
        return sum(has(graph.nodes[name].op, Trait.CONTRACTION) for name in names)

    found = []
    for names in groups.values():
        bad = [n for n in names if n in guarded or not _compiles(graph.nodes[n], varying)]
        sides = graph.upstream(bad), graph.downstream(bad)
        found.append(max(([n for n in names if n not in side] for side in sides), key=products))
    return [names for names in found if products(names)]


def _compiles(node: Node, varying: set[str]) -> bool:
    slot = refusing_slot(node)
    may_refuse = slot is not None and node.inputs[slot].node in varying
    is_plain = (is_pure(node.op) or node.op == "NoOp") and not has(node.op, Trait.VALUE_SHAPED)
    is_numeric = not any(t == dtypes.STRING or dtypes.is_handle(t) for t in node.types.dtypes)
    return is_plain and is_numeric and not may_refuse and not kernel_obstacle(node, "CPU")


def _marked(model: Model, name: str) -> Model:
    meta, marks = model.metagraphs[0], dict.fromkeys((MUST_COMPILE, NOINLINE), encode_attr(True))
    graph = meta.graph.with_nodes(
        node.with_attrs(**{MUST_COMPILE: True}) if name in meta.callees(node) else node
        for node in meta.graph.nodes.values()
    )
    function = replace(meta.functions[name], attrs=marks)
    return model.with_metagraph(meta, meta.with_graphs([graph, function]))

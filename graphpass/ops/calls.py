"""How an op runs functions, and which other functions TensorFlow may run in their place.

Calls, launches, branches and loops hand their inputs to their functions by position. Any other op
with a function, such as a dataset's, runs it in a way of its own, and nothing may look inside.
"""

from collections.abc import Iterable, Iterator

from graphpass.ir import Graph, MetaGraph, Node, Ref
from graphpass.ir.walks import reachable
from graphpass.schema.families import BRANCH_OPS, CALL_OPS, IF_OPS, LAUNCH_OPS, WHILE_OPS

IMPLEMENTS, PREFERRED_DEVICE = "api_implements", "api_preferred_device"
# A forward and a backward function name each other.
PARTNERS = ("forward_function_name", "backward_function_name")


def bound_inputs(meta: MetaGraph, node: Node) -> tuple[Ref, ...] | None:
    """The inputs that become the arguments of each function that `node` runs, if we know."""
    if node.op in BRANCH_OPS:
        return node.inputs[1:]
    if node.op == "TPUPartitionedCall":
        return node.inputs[:-1]
    binds = node.op in WHILE_OPS or node.op in LAUNCH_OPS or meta.callee(node) is not None
    return node.inputs if binds else None


def branches(node: Node) -> tuple[str, ...]:
    """The functions of a Case in order, or those of an If for true and for false."""
    return node.attr("branches") or (node.attr("then_branch"), node.attr("else_branch"))


def branch_taken(node: Node, selector: float) -> int:
    """The place among `branches` of the one that runs. An index out of range takes the last."""
    if node.op in IF_OPS:
        return 0 if selector else 1
    return int(selector) if 0 <= selector < len(branches(node)) else len(branches(node)) - 1


def is_plain_call(meta: MetaGraph, node: Node) -> bool:
    """Whether the node runs one of its functions once, and does nothing else."""
    return node.op in CALL_OPS or node.op in BRANCH_OPS or node.op in meta.functions


def is_invariant(meta: MetaGraph, loop: Node, slot: int) -> bool:
    """Whether a loop's body hands one of its variables on unchanged."""
    body = meta.functions.get(loop.attr("body"))
    if body is None or slot >= min(len(body.args), len(body.results)):
        return False
    return body.copied_from(body.results[slot].ref).node == body.args[slot]


def variants(meta: MetaGraph, function: Graph) -> list[Graph]:
    """The other functions that Grappler may swap in (optimizers/implementation_selector.cc)."""
    if IMPLEMENTS not in function.attrs:
        return []
    interface = function.attrs[IMPLEMENTS]
    others = (other for other in meta.functions.values() if other is not function)
    return [other for other in others if other.attrs.get(IMPLEMENTS) == interface]


def variant_for(meta: MetaGraph, function: Graph, device: str) -> Graph:
    """What a call of `function` runs on this kind of device."""

    def role(one: Graph) -> list[bool]:
        return [key in one.attrs for key in PARTNERS]

    def suits(one: Graph) -> bool:
        preferred = one.attrs.get(PREFERRED_DEVICE)
        return preferred is not None and preferred.s == device.encode()

    alike = (other for other in variants(meta, function) if role(other) == role(function))
    return next(filter(suits, alike), function)


def functions_needed(meta: MetaGraph, nodes: Iterable[Node], also: Iterable[str] = ()) -> set[str]:
    """What the nodes and the functions in `also` run, with the gradients and the variants that
    TensorFlow looks up."""
    library = meta.graph_source.library
    gradients = {pair.function_name: pair.gradient_func for pair in library.gradient}
    registered = {r.registered_op_type: r.gradient_func for r in library.registered_gradients}

    def used_by(group: Iterable[Node]) -> Iterator[str]:
        for node in group:
            yield from meta.callees(node)
            if "_gradient_op_type" in node.attrs:
                yield registered.get(node.attr("_gradient_op_type"), "")

    def needs(name: str) -> Iterator[str]:
        if function := meta.functions.get(name):
            nodes = function.nodes.values() if registered else meta.calls_in(function)
            yield from (*used_by(nodes), gradients.get(name, ""))
            partners = (function.attrs[key] for key in PARTNERS if key in function.attrs)
            yield from (partner.s.decode(errors="replace") for partner in partners)
            yield from (other.name for other in variants(meta, function))

    return meta.functions.keys() & reachable([*used_by(nodes), *also], needs)

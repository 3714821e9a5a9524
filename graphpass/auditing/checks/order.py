"""Structure: the order in which loading prepares what it needs itself."""

from collections.abc import Iterator
from functools import cache

from graphpass.analysis.flow import Frame, origin
from graphpass.analysis.startup import has_init_op
from graphpass.analysis.variables import resource_name
from graphpass.auditing.audited_graph import AuditedGraph
from graphpass.auditing.hit import Hit, at
from graphpass.auditing.reach import Reach, reach_from
from graphpass.auditing.readiness import TABLE, VARIABLE
from graphpass.auditing.rule import rule
from graphpass.ir import Graph, Node
from graphpass.schema import dtypes
from graphpass.schema.families import REFERENCE_VARIABLE_OPS

_Place = tuple[Frame, Node]


@rule("STR029", "error", "Make the read wait for the initialiser, with `tf.control_dependencies`.")
def read_too_early(subject: AuditedGraph) -> Iterator[Hit]:
    """The init op reads a variable or a table that it also initialises, and nothing orders the two.

    Loading fails with "Attempting to use uninitialized value" or "Table not initialized", always or
    now and then. `tf.group` runs its ops in any order.
    """
    meta = subject.meta
    if not has_init_op(meta):
        return
    init = reach_from(subject.library, meta.init_nodes)
    before = cache(lambda graph, name: graph.upstream([name]))
    for kind in (VARIABLE, TABLE):
        preparers = _by_resource(init.runs(kind.prepares))
        readers = _by_resource(init.runs(kind.needs)) if preparers else {}
        for key, places in _references_read(init).items() if preparers and kind is VARIABLE else ():
            readers.setdefault(key, []).extend(places)
        if not (keys := readers.keys() & preparers.keys()):
            continue
        restoring = reach_from(subject.library, meta.restore_nodes).runs(kind.prepares)
        for key in sorted(keys - _by_resource(restoring).keys()):
            for frame, node in readers[key]:
                orders = (_parting(one, (frame, node)) for one in preparers[key])
                is_ordered = any(a is not b and a.name in before(g, b.name) for g, a, b in orders)
                if not is_ordered and not subject.is_guarded(frame, node):
                    message = f"loading may read the {kind.noun} {key[1]} before it is initialised"
                    yield at(frame.graph, node, message, None if subject.is_servable else "warning")


def _by_resource(places: Iterator[_Place]) -> dict[tuple[str, str], list[_Place]]:
    found: dict[tuple[str, str], list[_Place]] = {}
    for frame, node in places:
        if handle := origin(frame, node, 0):
            found.setdefault(resource_name(handle.node), []).append((frame, node))
    return found


def _references_read(init: Reach) -> dict[tuple[str, str], list[_Place]]:
    """Any op that takes a TF1 variable as a value reads it."""
    top, found = Frame(init.library.meta, init.graph), dict[tuple[str, str], list[_Place]]()
    for node in init.own:
        for ref, dtype in zip(node.inputs, node.input_dtypes(), strict=False):
            source = init.graph.nodes.get(ref.node)
            if source and source.op in REFERENCE_VARIABLE_OPS and not dtypes.is_reference(dtype):
                found.setdefault(resource_name(source), []).append((top, node))
    return found


def _parting(first: _Place, second: _Place) -> tuple[Graph, Node, Node]:
    """The graph in which the calls that lead to two nodes part, and the two nodes there."""
    ways = ([place, *place[0].calls_above()][::-1] for place in (first, second))
    for (frame, one), (_, other) in zip(*ways, strict=False):
        if one is not other:
            return frame.graph, one, other
    return frame.graph, one, other

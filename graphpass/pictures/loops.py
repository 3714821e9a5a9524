"""The scopes of a graph's nodes, where each TF1 loop is one scope with all of its nodes."""

from graphpass.analysis.control_flow import loop_frames
from graphpass.ir import Graph
from graphpass.schema.families import ENTER_OPS, EXIT_OPS

Scopes = tuple[str, ...]
_DEEPEST_SCOPE = 16


def scopes_of(name: str) -> Scopes:
    return tuple(filter(None, name.split("/")[:-1]))[:_DEEPEST_SCOPE]


def looped_scopes(graph: Graph) -> tuple[dict[str, Scopes], set[Scopes]]:
    """Each node's scopes, and those that are loops. Both are empty without a TF1 loop."""
    if not any(node.op in ENTER_OPS for node in graph.nodes.values()):
        return {}, set()
    frames = loop_frames(graph)
    for node in graph.nodes_of(EXIT_OPS.__contains__):
        frames[node.name] = frames.get(node.inputs[0].node, ()) if node.inputs else ()
    homes: dict[Scopes, Scopes] = {(): ()}
    for nest in sorted(set(frames.values()) - {()}, key=lambda nest: (len(nest), nest)):
        outer = homes.get(nest[:-1], ())
        # TensorFlow names a frame after its loop's scope.
        own = scopes_of(nest[-1]) or (nest[-1].replace("/", "") or "loop",)
        home = own if own[: len(outer)] == outer and own != outer else (*outer, own[-1])
        homes[nest] = home if home not in homes.values() else (*home[:-1], f"loop {len(homes)}")
    loops, found = set(homes.values()) - {()}, {}
    for name, nest in frames.items():
        home, own = homes[nest], scopes_of(name)
        path = own if own[: len(home)] == home else (*home, *own)
        # A node that only has the name of a loop, such as its initial value, stays outside it.
        ends = (end for end in range(len(home), len(path)) if path[: end + 1] in loops)
        found[name] = path[: next(ends, len(path))][:_DEEPEST_SCOPE]
    return found, loops

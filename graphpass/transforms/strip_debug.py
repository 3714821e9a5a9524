"""The `strip-debug` pass."""

from collections import Counter
from dataclasses import replace

from graphpass.ir import Graph, Node, Ref
from graphpass.ir.edit import recolocated
from graphpass.schema import dtypes
from graphpass.schema.families import PLACEHOLDER_OPS, SWITCH_OPS
from graphpass.transforms.effects import callees_first, is_plain_call, is_removable
from graphpass.transforms.job import Job, Outcome
from graphpass.transforms.rewrite import Rewrite, standing_for
from graphpass.wording import counted, listed

_SINKS = frozenset({"Assert", "PrintV2"})
# These return their first input.
_TAPS = frozenset(
    {"Print", "CheckNumerics", "CheckNumericsV2"}
    | {"DebugIdentity", "DebugIdentityV2", "DebugIdentityV3", "DebugGradientIdentity"}
)
# A removed node that waited for more nodes leaves a NoOp, so that edges do not multiply.
_MOST_WAITS = 8


def strip_debug(job: Job) -> Outcome:
    """Remove asserts, prints and numeric checks, with whatever is computed only for them."""
    stripper = _Stripper(job)
    graphs = [*map(job.meta.functions.__getitem__, callees_first(job.meta)), job.meta.graph]
    model = job.with_graphs([stripper.strip(graph) for graph in graphs])
    if not (found := stripper.found):
        return Outcome(job.model, "there is no assert, print or numeric check")
    kinds = listed(f"{op} {count:,}" for op, count in sorted(found.items()))
    notes = ("a request that a check refused is now answered",)
    checked = any(op.startswith(("Assert", "Check")) for op in found)
    summary = f"removed {counted(found.total(), 'debug node')} ({kinds})"
    return Outcome(model, summary, notes if checked else ())


class _Stripper:
    """`emptied` are the functions that lost a debug node, and `pure` those without effects."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.found: Counter[str] = Counter()
        self.emptied: set[str] = set()
        self.pure: set[str] = set()

    def strip(self, graph: Graph) -> Graph:
        job, nodes = self.job, graph.nodes.values()
        debug = {n.name for n in nodes if n.op in _SINKS | _TAPS and job.covers(graph, n)}
        guards = {n.name for n in nodes if self.emptied.intersection(job.meta.callees(n))}
        self.found.update(graph.nodes[name].op for name in debug)
        if debug or guards:
            self.emptied.add(graph.name)
            graph = self._without(graph, debug, self._spent(graph, debug, guards))
        if all(self._is_pure(node) or node.name in graph.args for node in graph.nodes.values()):
            self.pure.add(graph.name)
        return graph

    def _is_pure(self, node: Node) -> bool:
        meta = self.job.meta
        if is_plain_call(meta, node):
            return self.pure.issuperset(meta.callees(node))
        return is_removable(node)

    def _spent(self, graph: Graph, debug: set[str], guards: set[str]) -> set[str]:
        """The nodes whose only purpose was a check: what feeds one, and the If around one."""
        held = {result.ref.node for result in graph.results}
        held |= set() if graph.name else self.job.pinned(graph)
        guarded = {name for name in guards if self._is_pure(graph.nodes[name])}
        for name in graph.order:
            node = graph.nodes[name]
            is_inner = bool(graph.name or graph.consumers[name])
            if node.op == "Identity" and node.inputs[0].node in guarded and is_inner:
                guarded.add(name)
        spent: set[str] = set()
        fed_a_check: set[str] = set()
        # The edge that closes a TF1 loop is not in this order, and ends at a Merge, which stays.
        for name in reversed(graph.order):
            node = graph.nodes[name]
            is_idle = name not in held and (name in fed_a_check or name in guarded)
            if (name in debug and node.op in _SINKS) or (
                is_idle and (name in debug or self._is_pure(node))
            ):
                spent.add(name)
            read = 0 if name in spent else 1 if name in debug else len(node.inputs)
            held.update(ref.node for ref in node.inputs[:read])
            fed_a_check.update(ref.node for ref in node.inputs[read:])
        return spent

    def _without(self, graph: Graph, debug: set[str], spent: set[str]) -> Graph:
        """Whatever waited for a removed node now waits for all that the node waited for."""
        if not debug and not spent:
            return graph
        pinned, fed = self.job.pinned(graph), self.job.fed(graph)
        rewrite = Rewrite(graph, pinned)

        def behind(node: Node, inputs: tuple[Ref, ...]) -> tuple[str, ...]:
            names = list(node.controls)
            for ref in inputs:
                source = graph.nodes[ref.node]
                if source.op in SWITCH_OPS:
                    # A control edge from the Switch itself would be alive in both branches.
                    dtype = dtypes.base(graph.dtype(ref))
                    names.append(rewrite.add(node, "branch", "Identity", ref, T=dtype).node)
                elif ref not in fed and source.op not in PLACEHOLDER_OPS:
                    names += [ref.node] if source.inputs or source.controls else []
            return tuple(dict.fromkeys(w for n in names for w in rewrite.waits.get(n, (n,))))

        for name in graph.order:
            node = graph.nodes[name]
            if name in spent:
                waits = behind(node, node.inputs)
                rewrite.put(replace(standing_for(node, "NoOp"), controls=waits))
                is_named = name in pinned and bool(waits or not graph.name)
                if len(waits) <= _MOST_WAITS and not is_named:
                    rewrite.waits[name] = waits
            elif name in debug:
                copy = standing_for(node, "Identity", node.inputs[:1], T=node.attr("T"))
                rewrite.put(replace(copy, controls=behind(node, node.inputs[1:])))
        gone = rewrite.waits
        graph = rewrite.finish()
        kept = (node for name, node in graph.nodes.items() if name not in gone)
        exits = {key: name for key, name in graph.control_results.items() if name not in gone}
        nodes = (recolocated(node, lambda name: None if name in gone else name) for node in kept)
        return replace(graph.with_nodes(nodes), control_results=exits)

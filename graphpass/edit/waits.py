"""What a signature still needs once a part of it is cut off, and what its nodes then wait for.

A function's results wait for all that it reads and checks. Left so, they would keep all of it.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from graphpass.analysis.control_flow import inside_control_flow
from graphpass.ir import Graph, MetaGraph, Node, Ref
from graphpass.ir.walks import reachable
from graphpass.ops import Trait, has
from graphpass.ops.effects import writes


@dataclass
class Needs:
    """Of a request that feeds `fed` and fetches from the nodes in `roots`."""

    meta: MetaGraph
    graph: Graph
    roots: Collection[str]
    fed: Collection[Ref]

    @cached_property
    def run(self) -> set[str]:
        return self.graph.upstream(self.roots, self.fed)

    @cached_property
    def writing(self) -> list[str]:
        return self._doing(lambda node: node.spec is None or writes(node), self.run)

    @cached_property
    def values(self) -> set[str]:
        """The nodes, fed ones too, whose values reach an output or a write."""
        return self._read_by([*self.roots, *self.writing])

    def waits(self, lost: Collection[str]) -> Mapping[str, tuple[str, ...]]:
        """The new control inputs of each node that waits for one which is not needed.

        A check is needed unless it is made on one of the `lost` inputs. Writes keep their order.
        """
        graph, idle = self.graph, self.run - self.values

        def readers(name: str) -> Iterable[str]:
            users = (graph.nodes[user] for user in graph.consumers[name] if user in idle)
            return (user.name for user in users if any(ref.node == name for ref in user.inputs))

        possible = idle.difference(reachable(lost, readers))
        checks = self._doing(lambda node: has(node.op, Trait.CHECKS | Trait.PRINTS), possible)
        kept = self.values | self._read_by(checks)
        awaited = kept if self.writing else set(checks)
        behind: dict[str, list[str]] = {}
        changed = {}
        for node in map(graph.nodes.__getitem__, graph.in_order(self.run)):
            if node.name not in kept:
                before = (one for p in node.predecessors() for one in behind.get(p, [p]))
                behind[node.name] = [*dict.fromkeys(filter(awaited.__contains__, before))]
            elif not kept.issuperset(node.controls):
                waits = (
                    w for c in node.controls for w in ([c] if c in kept else behind.get(c, ()))
                )
                changed[node.name] = tuple(dict.fromkeys(waits))
        return changed

    def _doing(self, wanted: Callable[[Node], bool], among: Collection[str]) -> list[str]:
        top = self.meta.with_graphs([self.graph])
        return [name for name in top.nodes_running(wanted) if name in among]

    def _read_by(self, roots: Iterable[str]) -> set[str]:
        """In a TF1 loop or branch, a wait says where a node stands, and so counts too."""
        guarded, fed = inside_control_flow(self.graph), {ref.node for ref in self.fed}

        def needs(name: str) -> Iterable[str]:
            node = self.graph.nodes[name]
            is_cut = name in fed and all(ref in self.fed for ref in node.outputs())
            waits = filter(guarded.__contains__, node.controls)
            return () if is_cut else (*(ref.node for ref in node.inputs), *waits)

        return set(reachable(roots, needs))

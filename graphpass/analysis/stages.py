"""Group the eligible nodes of a graph into as few clusters as its host nodes allow, in O(V + E).

A node's stage counts how often a path to it must come back from the device. Eligible nodes of
one stage can run as one call: a path between two of them never passes the host, since that would
have raised the stage.
"""

from collections.abc import Collection, Iterable

import networkx as nx


class Stages:
    """Stages over one dependency graph, for any choice of eligible nodes.

    A TF1 loop counts as one vertex. So do the two ends of each pair in `ties`, which cannot be
    parted, together with whatever lies between them.
    """

    def __init__(
        self, dependencies: "nx.DiGraph[str]", ties: Iterable[tuple[str, str]] = ()
    ) -> None:
        """`dependencies` is taken over, and gains an edge against each tie."""
        dependencies.add_edges_from((second, first) for first, second in ties)
        condensed = nx.condensation(dependencies)
        order = list(nx.topological_sort(condensed))
        self._vertices = [
            (vertex, condensed.nodes[vertex]["members"], list(condensed.pred[vertex]))
            for vertex in order
        ]

    def knots(self) -> list[set[str]]:
        """The groups of several nodes that go to one place together."""
        return [members for _, members, _ in self._vertices if len(members) > 1]

    def assign(self, eligible: Collection[str], barriers: Collection[str] = ()) -> dict[str, int]:
        """The stage of each eligible node whose whole knot is eligible.

        The result of a node in `barriers` passes through the host before anything uses it.
        """
        stages: dict[str, int] = {}
        # For each vertex: the earliest stage of a consumer on the device, and of one on the host.
        earliest: dict[int, tuple[int, int]] = {}
        for vertex, members, before in self._vertices:
            placed = all(name in eligible for name in members)
            stage = max((earliest[other][not placed] for other in before), default=0)
            leaves = placed and any(name in barriers for name in members)
            earliest[vertex] = (stage + leaves, stage + placed)
            if placed:
                stages.update(dict.fromkeys(members, stage))
        return stages

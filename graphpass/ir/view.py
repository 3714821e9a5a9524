"""A graph as networkx sees it."""

import networkx as nx

from graphpass.ir.graph import Graph


def digraph(graph: Graph) -> "nx.DiGraph[str]":
    """A vertex for each node name, with the data that `Model.to_networkx` documents."""
    view: nx.DiGraph[str] = nx.DiGraph()
    view.add_nodes_from(graph.nodes)
    view.add_edges_from(
        (name, user, {"ports": [], "control": False})
        for name, users in graph.consumers.items()
        for user in users
    )
    for name, node in graph.nodes.items():
        attrs = {key: node.attr(key) for key in node.attrs}
        view.nodes[name].update(op=node.op, device=node.device, attrs=attrs)
        for slot, ref in enumerate(node.inputs):
            if ref.node in view:
                view.edges[ref.node, name]["ports"].append((ref.port, slot))
        for control in node.controls:
            if control in view:
                view.edges[control, name]["control"] = True
    return view

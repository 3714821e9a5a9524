import itertools

import networkx as nx
from hypothesis import given, settings
from hypothesis import strategies as st

from graphpass.analysis.stages import Stages


@st.composite
def dags(draw):
    names = "abcdefg"[: draw(st.integers(1, 7))]
    graph = nx.DiGraph()
    graph.add_nodes_from(names)
    graph.add_edges_from(pair for pair in itertools.combinations(names, 2) if draw(st.booleans()))
    return graph, {name for name in names if draw(st.integers(0, 2))}


def can_contract(graph, labels):
    """Whether the graph stays acyclic with each label's nodes as one vertex."""
    ends = ((labels.get(a, a), labels.get(b, b)) for a, b in graph.edges)
    return nx.is_directed_acyclic_graph(nx.DiGraph((a, b) for a, b in ends if a != b))


def fewest_clusters(graph, eligible):
    names = sorted(eligible)
    for count in itertools.count():
        for labels in itertools.product(range(count), repeat=len(names)):
            if can_contract(graph, dict(zip(names, labels, strict=True))):
                return count
    raise AssertionError


@settings(max_examples=300)
@given(dags())
def test_stages_are_as_few_as_brute_force_finds(case):
    graph, eligible = case
    stages = Stages(graph.copy()).assign(eligible)
    assert stages.keys() == eligible
    assert can_contract(graph, stages)
    assert len(set(stages.values())) == fewest_clusters(graph, eligible)


def test_a_path_through_the_host_parts_its_ends():
    graph = nx.DiGraph([("a", "host"), ("host", "b"), ("a", "b"), ("c", "b")])
    assert Stages(graph).assign({"a", "b", "c"}) == {"a": 0, "c": 0, "b": 1}


def test_a_loop_with_one_host_node_stays_on_the_host_whole():
    graph = nx.DiGraph([("a", "merge"), ("merge", "body"), ("body", "merge"), ("body", "b")])
    assert Stages(graph).assign({"a", "body", "b"}) == {"a": 0, "b": 1}


def test_tied_nodes_are_not_parted_by_a_host_node_between_them():
    graph = nx.DiGraph([("new", "set"), ("new", "host"), ("host", "set"), ("set", "b")])
    assert Stages(graph, [("new", "set")]).assign({"new", "set", "b"}) == {"b": 0}


def test_what_follows_a_barrier_takes_a_later_stage():
    graph = nx.DiGraph([("a", "sum"), ("sum", "b"), ("a", "c")])
    assert Stages(graph).assign(set(graph), {"sum"}) == {"a": 0, "sum": 0, "c": 0, "b": 1}

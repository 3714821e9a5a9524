"""Time the HTML diff of two models against Graphviz on the unfolded graph of the first.

Usage: python -m tools.picture_times BEFORE AFTER. The times are CPU seconds of a new process.
"""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import graphviz

import graphpass

CAP_SECONDS = 600
LAY_OUT = "import sys, pygraphviz; pygraphviz.AGraph(sys.argv[1]).draw(sys.argv[2], prog='dot')"


def cpu_seconds(*arguments: object) -> float:
    start = resource.getrusage(resource.RUSAGE_CHILDREN)
    try:
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=CAP_SECONDS)
        if not Path(command[-1]).exists():
            sys.exit(done.stderr)
    except subprocess.TimeoutExpired:
        print(f"stopped after {CAP_SECONDS} s")
    end = resource.getrusage(resource.RUSAGE_CHILDREN)
    return end.ru_utime + end.ru_stime - start.ru_utime - start.ru_stime


def unfolded(path: str) -> tuple[str, int]:
    """DOT for the graph or function with the most kinds of op, with a box for each node."""
    graphs = graphpass.load(path).metagraph().graphs()
    graph = max(graphs, key=lambda g: len({node.op for node in g.nodes.values()}))
    numbers = {name: str(number) for number, name in enumerate(graph.nodes)}
    dot = graphviz.Digraph(node_attr={"shape": "box"})
    for name, node in graph.nodes.items():
        dot.node(numbers[name], graphviz.escape(node.op))
        dot.edges((numbers[source], numbers[name]) for source in node.predecessors())
    return dot.source, len(numbers)


def main(before: str, after: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        page, dot, svg = (Path(name, f"picture.{kind}") for kind in ("html", "dot", "svg"))
        ours = cpu_seconds("-m", "graphpass", "diff", before, after, "-o", page)
        print(f"graphpass diff: {ours:.1f} s, {page.stat().st_size / 1e6:.2f} MB", flush=True)
        source, count = unfolded(before)
        dot.write_text(source)
        theirs = cpu_seconds("-c", LAY_OUT, dot, svg)
        print(f"dot on {count:,} nodes: {theirs:.1f} s, {theirs / ours:.0f} times as long")


if __name__ == "__main__":
    main(*sys.argv[1:])

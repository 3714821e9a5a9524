"""Having TensorFlow compute a few pure nodes, in a child process."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from graphpass.io.scratch import temporary_folder
from graphpass.io.write import write_model
from graphpass.ir import Graph, Node, Ref
from graphpass.ir.decode import decode_model
from graphpass.runtime.failures import ChildError, ChildLostError
from graphpass.runtime.runner import Program, Runner
from graphpass.runtime.wire import Array, Value
from graphpass.schema import dtypes
from graphpass.schema.messages import GraphDef


def evaluated(
    nodes: Sequence[Node],
    feeds: Mapping[Ref, Array],
    fetches: Sequence[Ref],
    *,
    producer: int,
    timeout: float,
) -> dict[Ref, Array]:
    """A tensor that cannot be computed, such as a division by zero, is left out.

    `producer` is the version of the graph that the nodes are from. Raises `ChildError`.
    """
    empty, graph = decode_model(GraphDef(versions={"producer": producer})), Graph("", {})
    graph = graph.with_nodes(nodes)
    feed = {str(ref): Value(dtypes.name(graph.dtype(ref)), array) for ref, array in feeds.items()}
    found: dict[Ref, Array] = {}
    with temporary_folder() as folder:
        path = folder / "constants.pb"
        write_model(replace(empty, metagraphs=(replace(empty.metagraphs[0], graph=graph),)), path)
        with Runner(Program("graphdef", str(path), as_served=False), "v1", timeout) as runner:
            pending = [fetches]
            for refs in pending:
                try:
                    values = runner.run(feed, list(map(str, refs)))
                    found |= {Ref.parse(name): value.array for name, value in values.items()}
                except ChildLostError:
                    raise
                except ChildError:
                    half = len(refs) // 2
                    pending += [refs[:half], refs[half:]] if half else []
    return found

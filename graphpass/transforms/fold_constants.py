"""The `fold-constants` pass."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from google.protobuf import text_format

from graphpass.io.tensor_data import Array
from graphpass.ir import Graph, Node, Ref
from graphpass.transforms.constants import Constants, evaluate, find_constants
from graphpass.transforms.job import Job, Outcome
from graphpass.transforms.rewrite import Rewrite, standing_for, tensor_attr
from graphpass.wording import counted

# What earlier folds saved may pay for a fold that costs up to this many bytes.
_AFFORDABLE_BYTES = 512
# The spelling of an input in a function changes with the op that it reads.
_BYTES_PER_READER = 8


def fold_constants(job: Job) -> Outcome:
    """Replace what follows from constants by its value, wherever the file does not grow."""
    total, current = 0, job
    # A folded value can reveal a shape, or leave a constant with one user, so that more folds.
    while True:
        constants = {graph: find_constants(current, graph) for graph in current.meta.graphs()}
        wanted = {
            graph: [
                ref
                for node in map(graph.nodes.__getitem__, found)
                if node.inputs and current.covers(graph, node)
                for ref in node.outputs()
            ]
            for graph, found in constants.items()
        }
        values = evaluate(current, {graph: refs for graph, refs in wanted.items() if refs})
        folders = [_Folder(current, graph, constants[graph], values[graph]) for graph in values]
        graphs = [folder.run() for folder in folders]
        if not (folded := sum(folder.folded for folder in folders)):
            break
        total, current = total + folded, replace(current, model=current.with_graphs(graphs))
    left = sum(len(refs) for refs in wanted.values())
    notes = (f"left {counted(left, 'tensor')} whose value would grow the file, or is an error",)
    summary = f"folded {counted(total, 'node')}" if total else "no node can be folded"
    return Outcome(current.model, summary, notes if left else ())


class _Folder:
    def __init__(
        self, job: Job, graph: Graph, constants: Constants, values: Mapping[Ref, Array]
    ) -> None:
        self.graph, self.constants, self.values = graph, constants, values
        self.text = job.model.text
        self.rewrite = Rewrite(graph, job.pinned(graph))
        self.readers = Counter(ref for node in graph.nodes.values() for ref in node.inputs)
        self.readers.update(result.ref for result in graph.results)
        self.literal = {
            Ref(name): graph.nodes[name] for name in constants if not graph.nodes[name].inputs
        }
        self.saved = self.folded = 0

    def run(self) -> Graph:
        for name in self.constants:
            node = self.graph.nodes[name]
            ready = all(ref in self.literal for ref in node.inputs)
            if node.inputs and ready and all(ref in self.values for ref in node.outputs()):
                self._fold(node)
        return self.rewrite.finish()

    def _fold(self, node: Node) -> None:
        rewrite, outputs = self.rewrite, node.outputs()
        is_named = node.name in rewrite.pinned or not any(self.readers[ref] for ref in outputs)
        if len(outputs) != 1 and is_named:
            return
        new = {ref: self._constant(node, ref) for ref in outputs if is_named or self.readers[ref]}
        freed = [
            ref
            for ref, count in Counter(node.inputs).items()
            if self.readers[ref] == count and ref.node not in rewrite.pinned
        ]
        spelling = _BYTES_PER_READER * bool(self.graph.name) + 4 * (len(outputs) > 1)
        cost = sum(self._bytes(n) + spelling * self.readers[ref] for ref, n in new.items())
        cost -= self._bytes(node) + sum(self._bytes(self.literal[ref]) for ref in freed)
        if cost > min(self.saved, _AFFORDABLE_BYTES):
            if node.op == "Identity" and not is_named and not node.controls:
                self._bypass(node)
            return
        self.saved -= cost
        self.folded += 1
        self.readers.subtract(node.inputs)
        self.literal |= new
        # A control edge from a constant orders nothing but what that constant waits for.
        for name in (node.name, *(ref.node for ref in freed)):
            rewrite.waits[name] = self.constants[name]
        if len(outputs) == 1:
            rewrite.put(new[outputs[0]])
        else:
            rewrite.forward |= {r: rewrite.beside(node, str(r.port), n) for r, n in new.items()}

    def _bypass(self, node: Node) -> None:
        """A copy of a shared constant goes without a second constant."""
        source = node.inputs[0]
        longer = (len(source.node) - len(node.name)) * self.readers[Ref(node.name)]
        if source not in self.rewrite.forward and longer <= self._bytes(node):
            self.rewrite.forward[Ref(node.name)] = source
            self.rewrite.waits[node.name] = self.constants[node.name]
            self.readers[source] += self.readers[Ref(node.name)]
            self.folded += 1

    def _constant(self, node: Node, ref: Ref) -> Node:
        dtype = self.graph.dtype(ref)
        new = standing_for(node, "Const", dtype=dtype, value=tensor_attr(self.values[ref], dtype))
        return replace(new, controls=self.constants[node.name])

    def _bytes(self, node: Node) -> int:
        """About what the node takes in the file."""
        words = (node.name, node.op, node.device, *node.predecessors(), *node.attrs)
        frame = 12 if self.text else 3
        return sum(len(word) + frame for word in words if word) + sum(
            frame + (len(text_format.MessageToString(value)) if self.text else value.ByteSize())
            for value in node.attrs.values()
        )

"""From TensorFlow's step statistics to layers, with their parameters and arithmetic."""

import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, islice
from typing import Any, NamedTuple

from graphpass.analysis.cost import Costs, only_copies
from graphpass.analysis.shapes import Fact, Shapes, infer_shapes
from graphpass.ir import Graph, MetaGraph, Node, Ref
from graphpass.ir.attrs import admits
from graphpass.ir.edit import only
from graphpass.ir.inline import inline_calls
from graphpass.ir.tensors import constant_tensor, tensor_shape
from graphpass.ir.walks import reachable
from graphpass.measuring.result import Layer
from graphpass.ops import Trait, has
from graphpass.ops.calls import branches
from graphpass.ops.cost_rule import NOMINAL_SIZE
from graphpass.schema import dtypes
from graphpass.schema.families import BRANCH_OPS, IF_OPS, VARIABLE_OPS, WHILE_OPS
from graphpass.verification.feeds.ports import Entry, Feed

# What lowering and Grappler put into a name.
_INSERTED = re.compile(
    r"/(body|cond)/_\d+(?=/)|/_\d+(?=/)|^ConstantFolding/|/_\d+$"
    r"|(?<=/)ArithmeticOptimizer/[A-Za-z]+_|^ArithmeticOptimizer/[A-Za-z]+_"
)
_CALL = re.compile(r"(Stateful)?PartitionedCall(_\d+)?|then|else|branch\d+")
# Scopes that TensorFlow's own functions open inside a layer.
_WITHIN = re.compile(
    r"(batchnorm|moments|Tensordot|Gelu|einsum|embedding_lookup|convolution|Conv[123]D|MatMul"
    r"|l2_normalize|Assert|while|TensorArray\w+|String[A-Z]\w+|Ragged[A-Z]\w+|\w+_Lookup)(_\d+)?"
)
_DEEPEST = 16
_NEAREST = 48
_SOURCES = ("Const", "ReadVariableOp", *VARIABLE_OPS)


class TimedOp(NamedTuple):
    """All runs of one op in a request, by the name that it has once calls are inlined."""

    op: str
    seconds: float
    size: int
    runs: int
    shape: tuple[int, ...] | None


def typical_steps(requests: Sequence[Sequence[Sequence[Any]]]) -> dict[str, TimedOp]:
    """The median of several requests, as the child's `steps` lists each."""
    times, found = defaultdict[str, list[float]](list), dict[str, TimedOp]()
    for request in requests:
        found = {}
        for name, op, seconds, size, shape in request:
            if name.startswith(("_", "Func/")) or "/Func/" in name or op in ("_Arg", "_Retval"):
                # The session's own plumbing.
                continue
            path = _INSERTED.sub("", name)
            old = found.get(path, TimedOp(op, 0, 0, 0, None))
            is_alias = only_copies(op) or op in _SOURCES
            sums = old.seconds + seconds, max(old.size, size * (not is_alias)), old.runs + 1
            found[path] = TimedOp(op, *sums, None if shape is None else tuple(shape))
        for path, step in found.items():
            times[path].append(step.seconds)
    return {path: s._replace(seconds=statistics.median(times[path])) for path, s in found.items()}


@dataclass
class Account:
    """One request to `entry`, with its calls inlined as a session does."""

    meta: MetaGraph
    entry: Entry
    feed: Feed
    traced: Mapping[str, TimedOp]
    _open: set[str] = field(default_factory=set)

    @cached_property
    def graph(self) -> Graph:
        top, signature = self.meta.graph, self.entry.signature
        ends = [ref.node for ref in signature.fetched]
        run = top.run_by(signature)
        graph = inline_calls(self.meta, top, lambda call: call.name in run, ends).graph
        return only(graph, graph.run_by(signature) | {ref.node for ref in signature.fed})

    @cached_property
    def observed(self) -> dict[str, TimedOp]:
        """A call that the session does not inline, as Keras's LSTM is, reports its ops by their
        bare names. Those take its place, and calls that share a name share its time."""
        known, found = self.graph.nodes, dict(self.traced)
        calls = [p for p, step in found.items() if _CALL.fullmatch(step.op) and p not in known]
        for path, step in self.traced.items() if calls else ():
            heads = [*accumulate(path.split("/"), "{}/{}".format)]
            owners = [call for call in calls if any(f"{call}/{one}" in known for one in heads)]
            if not owners or any(one in known for one in heads):
                continue
            total = sum(self.traced[call].seconds for call in owners) or 1
            del found[path]
            for call in owners:
                found.pop(call, None)
                seconds = step.seconds * self.traced[call].seconds / total
                runs = max(step.runs // len(owners), 1)
                shape = step.shape if len(owners) == 1 else None
                found[f"{call}/{path}"] = TimedOp(step.op, seconds, step.size, runs, shape)
            if len(owners) > 1 and step.runs > len(owners):
                self._open.update(owners)
        return found

    @cached_property
    def nodes(self) -> dict[str, tuple[Graph, Node, Shapes, int]]:
        """By path, each with the number of times that it runs."""
        given = {self.entry.inputs[key].ref: Fact(v.array.shape) for key, v in self.feed.items()}
        shapes = infer_shapes(self.meta, self.graph, given, revise=self._as_observed)
        return dict(self._walk(self.graph, shapes, "", 1, 0))

    @cached_property
    def steps(self) -> dict[str, TimedOp]:
        """A fused op has the name of its last node, and here gets that of its product."""
        found, nodes = dict(self.observed), self.nodes
        for path, step in self.observed.items():
            if path in nodes and re.search("Fused(Conv|Depthwise|MatMul|BatchMatMul)", step.op):
                graph, node, *_ = nodes[path]
                scope = path.removesuffix(node.name)
                products = (n for n in _nearest(graph, node) if has(n.op, Trait.CONTRACTION))
                own = (scope + n.name for n in products if n is node or scope + n.name not in found)
                found[next(own, path)] = found.pop(path)
        return found

    def layers(self, examples: int) -> tuple[Layer, ...]:
        seconds, sizes = defaultdict[str, float](float), Counter[str]()
        ops = defaultdict[str, Counter[str]](Counter)
        for path, step in self.steps.items():
            layer = layer_of(self._first_user(path))
            seconds[layer] += step.seconds
            sizes[layer] += step.size
            if not (only_copies(step.op) or step.op in _SOURCES):
                op = self.nodes[path][1].op if path in self.nodes else step.op
                ops[layer][op] += round(step.seconds * 1e9)
        products, parameters = Counter[str](), Counter[str]()
        for path, amount in self._products():
            products[layer_of(path)] += amount
        for name, count in self._parameters():
            parameters[layer_of(self._first_user(name))] += count
        working = [*ops]
        total = sum(seconds[name] for name in {*working, *+products, *parameters}) or 1
        found = (
            Layer(
                name,
                tuple(op for op, _ in ops[name].most_common()),
                seconds[name],
                seconds[name] / total,
                sizes[name],
                parameters[name],
                products[name] // examples,
            )
            for name in dict.fromkeys((*working, *+products, *parameters))
        )
        return tuple(sorted(found, key=lambda layer: (-layer.seconds, layer.name)))

    def times_by_node(self) -> Counter[tuple[str, str]]:
        """In nanoseconds, by the function and the name that each node has in the file."""
        found = Counter[tuple[str, str]]()
        for path, step in self.steps.items():
            if path in self.nodes:
                graph, node, *_ = self.nodes[path]
                is_inlined = graph is self.graph and node.name not in self.meta.graph.nodes
                place = node.origin if is_inlined and node.origin else (graph.name, node.name)
                found[place[0], place[1]] += round(step.seconds * 1e9)
        return found

    @property
    def guessed(self) -> list[str]:
        """The products with a size or a number of runs that is not known."""
        return sorted(self._open)

    def _as_observed(
        self, node: Node, _: Sequence[Fact], outputs: Sequence[Fact]
    ) -> Sequence[Fact]:
        """What depends on the data, such as the number of tokens, is taken from the run."""
        step = self.observed.get(node.name)
        if not outputs or step is None or step.shape is None or step.op != node.op:
            return outputs
        sizes = outputs[0].sizes
        is_open = (sizes is None or None in sizes) and admits(sizes, step.shape)
        is_plain = node.output_dtypes()[0] not in (dtypes.RESOURCE, dtypes.VARIANT)
        return [Fact(step.shape), *outputs[1:]] if is_open and is_plain else outputs

    def _walk(
        self, graph: Graph, shapes: Shapes, scope: str, runs: int, depth: int
    ) -> Iterator[tuple[str, tuple[Graph, Node, Shapes, int]]]:
        for name, node in graph.nodes.items():
            yield scope + name, (graph, node, shapes, runs)
            callees = (node.attr("body"),) if node.op in WHILE_OPS else self.meta.callees(node)
            labels = [""] * len(callees)
            if node.op in BRANCH_OPS:
                callees = branches(node)
                labels = [f"branch{n}/" for n in range(len(callees))]
                labels = ["then/", "else/"] if node.op in IF_OPS else labels
            for callee, label in zip(callees * (depth < _DEEPEST), labels, strict=False):
                if (body := self.meta.functions.get(callee)) and body is not graph:
                    inside = f"{scope}{name}/{label}"
                    if own := self._runs(node, body, inside, runs):
                        facts = shapes.inside(name, callee)
                        yield from self._walk(body, facts, inside, own, depth + 1)

    def _runs(self, call: Node, body: Graph, scope: str, outer: int) -> int:
        if call.op not in WHILE_OPS | BRANCH_OPS:
            return outer
        seen = [self.observed[scope + n].runs for n in body.nodes if scope + n in self.observed]
        if seen:
            return statistics.mode(seen)
        above = scope.rsplit("/", 2)[0] + "/" if call.op in BRANCH_OPS else scope
        if any(path.startswith(above) for path in self.observed):
            return 0
        self._open.add(scope.rstrip("/"))
        is_first = body.name == self.meta.callees(call)[0]
        return outer * NOMINAL_SIZE if call.op in WHILE_OPS else outer * is_first

    def _products(self) -> Iterator[tuple[str, int]]:
        costs = Costs(self.meta)
        for path, (graph, node, shapes, runs) in self.nodes.items():
            if amount := costs.multiply_adds(node, shapes):
                sizes = (shapes[ref].sizes for ref in (Ref(node.name), *node.inputs[:2]))
                if any(one is None or None in one for one in sizes):
                    self._open.add(path)
                # A TF1 loop stands in the graph itself.
                is_top = graph is self.graph and path in self.steps
                yield path, amount * (self.steps[path].runs if is_top else runs)

    def _parameters(self) -> Iterator[tuple[str, int]]:
        counted = set()
        for path, (graph, node, *_) in self.nodes.items():
            tensor = constant_tensor(node)
            shape = (
                node.attr("shape") if node.op in VARIABLE_OPS else tensor and tensor_shape(tensor)
            )
            key = node.attr("shared_name") or (graph.name, node.name)
            is_weight = node.attr("dtype") in dtypes.FLOATS and (shape or tensor is None)
            if is_weight and isinstance(shape, tuple) and key not in counted:
                counted.add(key)
                yield path, math.prod(size or 0 for size in shape)

    def _first_user(self, path: str) -> str:
        """For a weight or a read of one, the op that computes with it. Else `path` itself."""
        if path not in self.nodes:
            return path
        graph, node, *_ = self.nodes[path]

        def is_idle(one: Node) -> bool:
            return one.op in _SOURCES or has(one.op, Trait.COPY | Trait.GATE)

        def readers(one: Node) -> Iterable[Node]:
            users = map(graph.nodes.__getitem__, graph.consumers[one.name] if is_idle(one) else ())
            return (user for user in users if any(ref.node == one.name for ref in user.inputs))

        user = next((one for one in reachable([node], readers) if not is_idle(one)), node)
        return path.removesuffix(node.name) + user.name


def _nearest(graph: Graph, node: Node) -> Iterator[Node]:
    return islice(reachable([node], lambda n: (graph.nodes[r.node] for r in n.inputs)), _NEAREST)


def layer_of(path: str) -> str:
    """The scope of a node, less the calls around it. A node without one is its own layer."""
    *scopes, name = path.split("/")
    scopes = [scope for scope in scopes if not _CALL.fullmatch(scope)]
    cut = next((n for n, one in enumerate(scopes) if n and _WITHIN.fullmatch(one)), None)
    return "/".join(scopes[:cut]) or name

"""Which clusters a request launches, and with arguments of what shapes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from graphpass.analysis.flow import Frame, FrameTensor, source
from graphpass.analysis.shapes import Fact, Shapes, infer_shapes
from graphpass.compilation.requests import InputShapes, Requests
from graphpass.devices.clusters import TpuCluster
from graphpass.ir import MetaGraph, Node, Ref
from graphpass.ir.marks import is_last_resort
from graphpass.runtime import ChildError
from graphpass.schema import dtypes
from graphpass.verification.clusters import excerpts
from graphpass.verification.feeds.ports import Entry
from graphpass.verification.running.probes import read_tensors
from graphpass.verification.running.search import Trial


class Operand(NamedTuple):
    """A tensor that enters a cluster, or the value of a variable that does."""

    dtype: str
    shape: tuple[int, ...] | None
    is_variable: bool


@dataclass(frozen=True)
class Launch:
    """One place where a cluster runs. `path` holds the calling nodes and their functions."""

    cluster: TpuCluster
    path: tuple[tuple[str, str], ...]
    operands: Mapping[Ref, Operand]

    @property
    def unknown(self) -> list[Ref]:
        """The tensors whose shapes only a run can show."""
        return [r for r, o in self.operands.items() if o.shape is None and not o.is_variable]

    def with_shapes(self, shapes: Mapping[Ref, tuple[int, ...]]) -> "Launch":
        known = {ref: self.operands[ref]._replace(shape=shape) for ref, shape in shapes.items()}
        return replace(self, operands={**self.operands, **known})


def inferred_launches(
    meta: MetaGraph, clusters: Sequence[TpuCluster], entry: Entry, inputs: InputShapes
) -> list[Launch]:
    """The launches of one request, with the shapes that propagation can prove. Nothing runs."""
    given = {entry.inputs[key].ref: Fact(shape) for key, shape in inputs.items()}
    fed = {port.ref for port in entry.inputs.values()}
    needed = meta.graph.upstream((port.ref.node for port in entry.outputs.values()), fed)
    holders = {cluster.graph.name for cluster in clusters}
    shapes = infer_shapes(meta, meta.graph, given, recorded=False)
    pending = [(Frame(meta, meta.graph), shapes, needed)]
    launches = []
    for frame, shapes, names in pending:
        for cluster in clusters:
            if cluster.graph is frame.graph and names.intersection(excerpts.output_nodes(cluster)):
                operands = {
                    r: _operand(FrameTensor(frame, r), shapes[r])
                    for r in excerpts.entering(cluster)
                }
                launches.append(Launch(cluster, tuple(_path(frame))[::-1], operands))
        for node in (node for name, node in frame.graph.nodes.items() if name in names):
            if holders.intersection(meta.functions_under([node])):
                pending += (
                    (inner, _inside(shapes, node, inner), set(inner.graph.nodes))
                    for inner in frame.entered_by(node)
                    if not is_last_resort(node, inner.graph)
                )
    return launches


def formed_batches(meta: MetaGraph, launch: Launch) -> tuple[int, ...]:
    """The sizes to which a batching op on the way pads; its largest batch if it does not pad."""
    graph, sizes = meta.graph, tuple[int, ...]()
    for name, function in launch.path:
        if (call := graph.nodes[name]).op == "BatchFunction":
            sizes = tuple(call.attr("allowed_batch_sizes") or [call.attr("max_batch_size", 0)])
        graph = meta.functions[function]
    return tuple(size for size in sizes if size > 0)


def observed_launches(launches: Sequence[Launch], requests: Requests, trial: Trial) -> list[Launch]:
    """The launches with their unknown shapes read from a run. Raises `GraphpassError`.

    Shapes inside a loop, a branch or a batching op cannot be read, and stay unknown.
    """
    lowered = requests.lowered
    top = Frame(lowered.meta, lowered.meta.graph)
    wanted = [
        [FrameTensor(frame, ref) for ref in launch.unknown]
        if (frame := _follow(top, launch))
        else []
        for launch in launches
    ]
    tensors = list(dict.fromkeys(tensor for own in wanted for tensor in own))
    try:
        values = read_tensors(lowered, trial, tensors, requests.options.timeout) if tensors else {}
    except ChildError as error:
        raise requests.unknown(error) from error
    return [
        launch.with_shapes({tensor.ref: values[tensor].array.shape for tensor in own})
        for launch, own in zip(launches, wanted, strict=True)
    ]


def _inside(shapes: Shapes, call: Node, inner: Frame) -> Shapes:
    if call.op != "BatchFunction":
        return shapes.inside(call.name, inner.graph.name)
    # The batch that it forms is taken to be the request's own.
    facts = [shapes[ref] for ref in call.inputs]
    given = dict(zip(map(Ref, inner.graph.args), facts, strict=False))
    return infer_shapes(inner.meta, inner.graph, given, recorded=False)


def _operand(tensor: FrameTensor, fact: Fact) -> Operand:
    dtype = dtypes.base(tensor.frame.graph.dtype(tensor.ref))
    if dtype != dtypes.RESOURCE:
        return Operand(dtypes.name(dtype), fact.full_shape, dtype == dtypes.VARIANT)
    variable = source(tensor).node
    if variable.op != "VarHandleOp":
        return Operand("resource", None, True)
    return Operand(
        dtypes.name(variable.attr("dtype")), Fact(variable.attr("shape")).full_shape, True
    )


def _path(frame: Frame) -> Iterator[tuple[str, str]]:
    while frame.parent is not None and frame.call is not None:
        yield frame.call.name, frame.graph.name
        frame = frame.parent


def _follow(frame: Frame, launch: Launch) -> Frame | None:
    """The launch's frame in the lowered model, which keeps the names of all that is outside."""
    for call, function in launch.path:
        node = frame.graph.nodes.get(call)
        callee = frame.meta.callee(node) if node else None
        if node is None or callee is None or callee.name != function:
            return None
        (frame,) = frame.entered_by(node)
    return frame

"""Which tensors follow from constants alone, and their values as TensorFlow computes them."""

import math
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from graphpass.analysis.op_support import kernel_obstacle
from graphpass.analysis.shapes import infer_shapes
from graphpass.errors import GraphpassError, NotApplicableError
from graphpass.io.tensor_data import Array, storage_dtype
from graphpass.io.write import write_model
from graphpass.ir import Graph, Node, Ref
from graphpass.ir.decode import decode_model
from graphpass.ir.tensors import constant_tensor, tensor_bytes
from graphpass.runtime import ChildError, ChildLostError, Program, Runner
from graphpass.schema import dtypes
from graphpass.schema.messages import GraphDef
from graphpass.transforms.job import Job
from graphpass.wording import printable

# Only these are ever evaluated: each is a function of its inputs, and touches nothing else.
_PURE_OPS = """
    Abs Acos Acosh Add AddN AddV2 All Any ArgMax ArgMin Asin Asinh Atan Atan2 Atanh BatchMatMul
    BatchMatMulV2 BiasAdd Bitcast BitwiseAnd BitwiseOr BitwiseXor BroadcastArgs BroadcastTo Cast
    Ceil ClipByValue Complex ComplexAbs Concat ConcatV2 Conj Cos Cosh Cumprod Cumsum
    DataFormatVecPermute Diag Div DivNoNan Einsum Equal Erf Erfc Exp ExpandDims Expm1 Fill Floor
    FloorDiv FloorMod Gather GatherNd GatherV2 Greater GreaterEqual Identity Imag InvertPermutation
    IsFinite IsInf IsNan L2Loss Less LessEqual LinSpace ListDiff Log Log1p LogSoftmax LogicalAnd
    LogicalNot LogicalOr MatMul MatrixBandPart Max Maximum Mean Min Minimum MirrorPad Mod Mul
    MulNoNan Neg NotEqual OneHot OnesLike Pack Pad PadV2 Pow Prod Range Rank Real RealDiv Reciprocal
    Relu Relu6 Reshape ReverseV2 Rint Round Rsqrt Select SelectV2 Shape Sigmoid Sign Sin Sinh Size
    Slice Softmax Softplus Split SplitV Sqrt Square SquaredDifference Squeeze StridedSlice Sub Sum
    Tan Tanh Tile Transpose TruncateDiv TruncateMod Unpack ZerosLike
"""
_PURE = frozenset(_PURE_OPS.split())
# A result may be this large whatever its inputs are.
_SMALL_BYTES = 4096
_REPEATED_BYTES = 2**16
_MOST_WAITS = 16

Constants = dict[str, tuple[str, ...]]


def find_constants(job: Job, graph: Graph) -> Constants:
    """Each node that follows from constants, producers first, with the nodes that it waits for.

    A constant that takes its place must wait for those too, as they may order state or put it in a
    TF1 branch. A result that is larger than what its inputs store does not count as constant.
    """
    fed = {ref.node for ref in job.fed(graph)}
    found: Constants = {}
    sizes: dict[Ref, int] = {}
    shapes = None
    for name in graph.order:
        node = graph.nodes[name]
        if name in fed or any(ref.node not in found for ref in node.inputs):
            continue
        if (tensor := constant_tensor(node)) is not None:
            is_whole = tensor_bytes(tensor) <= _REPEATED_BYTES or _is_spelled_out(node)
            if not is_whole:
                continue
            sizes[Ref(name)] = tensor_bytes(tensor)
        elif node.op == "NoOp" and all(control in found for control in node.controls):
            pass
        elif _is_evaluable(node):
            shapes = shapes or infer_shapes(job.meta, graph, recorded=False)
            own = {ref: _size(shapes[ref].full_shape, graph.dtype(ref)) for ref in node.outputs()}
            if sum(own.values()) > max(sum(sizes[ref] for ref in node.inputs), _SMALL_BYTES):
                continue
            sizes |= {ref: int(size) for ref, size in own.items()}
        else:
            continue
        waits = dict.fromkeys(w for p in node.predecessors() for w in found.get(p, (p,)))
        if len(waits) <= _MOST_WAITS:
            found[name] = tuple(waits)
    return found


def _is_spelled_out(node: Node) -> bool:
    """A constant may list one element for all, and so stand for far more than the file holds."""
    tensor = node.attrs["value"].tensor
    return bool(tensor.ByteSize() * dtypes.size(tensor.dtype) >= tensor_bytes(tensor))


def _is_evaluable(node: Node) -> bool:
    if node.op not in _PURE or not node.inputs or "_kernel" in node.attrs:
        return False
    types = node.types.dtypes
    # The size of a string does not follow from its shape.
    return all(storage_dtype(t) is not None for t in types) and not kernel_obstacle(node, "CPU")


def _size(shape: tuple[int, ...] | None, dtype: int) -> float:
    return math.inf if shape is None else math.prod(shape) * dtypes.size(dtype)


def evaluate(job: Job, wanted: Mapping[Graph, Iterable[Ref]]) -> dict[Graph, dict[Ref, Array]]:
    """The values of tensors of `find_constants`, from a child process.

    One that TensorFlow cannot compute, such as a division by zero, is left out.
    """
    nodes: dict[str, Node] = {}
    fetches: dict[str, tuple[Graph, Ref]] = {}
    for index, (graph, refs) in enumerate(wanted.items()):
        names = {name: f"g{index}_{number}" for number, name in enumerate(graph.nodes)}
        pending = []
        for ref in refs:
            fetches[f"{names[ref.node]}:{ref.port}"] = graph, ref
            pending.append(ref.node)
        for name in pending:
            if names[name] not in nodes:
                node = graph.nodes[name]
                pending += (ref.node for ref in node.inputs)
                inputs = tuple(Ref(names[ref.node], ref.port) for ref in node.inputs)
                attrs = {k: v for k, v in node.attrs.items() if not k.startswith("_")}
                nodes[names[name]] = Node(names[name], node.op, inputs, (), "", attrs, node.spec)
    values: dict[Graph, dict[Ref, Array]] = {graph: {} for graph in wanted}
    for name, array in _run(job, nodes, list(fetches)).items() if fetches else ():
        graph, ref = fetches[name]
        values[graph][ref] = array
    return values


def _run(job: Job, nodes: Mapping[str, Node], fetches: list[str]) -> dict[str, Array]:
    empty = decode_model(GraphDef(versions={"producer": job.meta.graph_source.versions.producer}))
    meta = replace(empty.metagraphs[0], graph=Graph("", nodes))
    found: dict[str, Array] = {}
    with tempfile.TemporaryDirectory(prefix="graphpass-") as folder:
        path = Path(folder, "constants.pb")
        write_model(replace(empty, metagraphs=(meta,)), path)
        try:
            with Runner(Program("graphdef", str(path)), "v1", job.timeout) as runner:
                pending = [fetches]
                for names in pending:
                    try:
                        found |= {name: v.array for name, v in runner.run({}, names).items()}
                    except ChildLostError:
                        raise
                    except ChildError:
                        half = len(names) // 2
                        pending += [names[:half], names[half:]] if half else []
        except ChildError as error:
            kind = GraphpassError if isinstance(error, ChildLostError) else NotApplicableError
            raise kind(
                f"TensorFlow could not evaluate its constants ({printable(error)}); "
                "`graphpass audit` may find the cause"
            ) from error
    return found

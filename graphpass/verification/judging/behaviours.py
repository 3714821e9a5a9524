"""Which of its behaviours an op showed on each feed, as a clip that cut and one that did not."""

from collections.abc import Mapping, Sequence

import numpy as np

from graphpass.analysis.flow import FrameTensor
from graphpass.ir import ARG, Graph, MetaGraph, Node, Ref
from graphpass.ops import Trait, has
from graphpass.runtime import Array, ChildError
from graphpass.schema import dtypes
from graphpass.verification.running.probes import read_on_each, readable_tensors
from graphpass.verification.running.search import Trial
from graphpass.verification.running.subject import SelectedModel
from graphpass.verification.running.thresholds import CLIPS, COMPARISONS

SELECTS = ("Select", "SelectV2")
SLICES = ("StridedSlice", "Slice")
_SMOOTH_TRAITS = (
    (Trait.CONTRACTION | Trait.BATCH_NORM | Trait.COPY | Trait.RESHAPES | Trait.MOVES)
    | (Trait.JOINS | Trait.PICKS | Trait.SHAPE_ONLY | Trait.IGNORES_VALUES | Trait.INPUT)
    | (Trait.READS_VARIABLE | Trait.GATE | Trait.TPU_COPY)
)
_SMOOTH_NAMES = """
    Const Fill Range Add AddV2 AddN Sub Mul Div RealDiv Neg Reciprocal Inv Square Sqrt Rsqrt Pow
    SquaredDifference BiasAdd Exp Expm1 Log Log1p Sin Cos Tan Sinh Cosh Tanh Erf Erfc Sigmoid
    Softplus Softsign Softmax LogSoftmax Sum Mean Prod Cumsum AvgPool AvgPool3D L2Loss VarHandleOp
    VariableV2 BatchToSpaceND SpaceToBatchND
"""
_SMOOTH = frozenset((*_SMOOTH_NAMES.split(), ARG))
_WIDE_INTEGERS = (dtypes.INT32, dtypes.INT64, dtypes.UINT32, dtypes.UINT64)


def is_smooth(meta: MetaGraph, node: Node) -> bool:
    """Whether the op has one formula for all values, so that random ones speak for the rest."""
    if node.op == "Cast":
        # Large integers lose their last digits, and feeds hold none that large.
        rounds = node.attr("SrcT") in _WIDE_INTEGERS and node.attr("DstT") != dtypes.FLOAT64
        return node.attr("DstT") in dtypes.FLOATS and not rounds
    return node.op in _SMOOTH or has(node.op, _SMOOTH_TRAITS) or meta.callee(node) is not None


def behaviours_seen(
    subject: SelectedModel, graph: Graph, node: Node, trials: Sequence[Trial], timeout: float
) -> dict[str, set[Trial]] | None:
    """For each thing that the node can do, the trials on which it did. None if we cannot tell."""
    seen: dict[str, set[Trial]] = {}
    refs = [Ref(node.name), *node.inputs]
    for name in dict.fromkeys(trial.entry for trial in trials):
        readable = readable_tensors(subject.meta, subject.entries[name])
        frame = next((t.frame for t in readable if t.frame.graph is graph and t.node is node), None)
        if frame is None:
            continue
        own, tensors = [t for t in trials if t.entry == name], [FrameTensor(frame, r) for r in refs]
        try:
            for trial, values in zip(
                own, read_on_each(subject, own, tensors, timeout), strict=True
            ):
                for behaviour, where in _behaviours(
                    node, *(values[t].array for t in tensors)
                ).items():
                    seen.setdefault(behaviour, set()).update([trial] if np.any(where) else [])
        except ChildError:
            return None
    return seen or None


def _behaviours(node: Node, result: Array, *operands: Array) -> Mapping[str, Array]:
    first = operands[0]
    if node.op in SELECTS:
        return {"take its first operand": first, "take its second operand": ~first}
    if result.dtype == bool:
        ties = {"compare equal values": first == operands[1]} if node.op in COMPARISONS else {}
        return {"true": result, "false": ~result, **ties}
    if node.op in ("Relu6", "ClipByValue"):
        return {"raise a value": result > first, "lower a value": result < first}
    if node.op in CLIPS:
        return {"change a value": (result > first) | (result < first), "keep one": result == first}
    return {}

"""Working out indices that follow from positions alone, as those of T5's relative attention do.

If they fit their table in the longest bucket, they need no mend, so all requests can share them.
"""

from math import prod
from typing import Any

from graphpass.analysis.padding.step import Known, Step, lengths_in, rows_in
from graphpass.analysis.shapes import Dim, Symbolic
from graphpass.ir import Ref
from graphpass.ir.tensors import constant_values
from graphpass.ir.walks import reachable
from graphpass.ops import Trait, has
from graphpass.schema import dtypes

_MOST_ELEMENTS = 2**22
_IN_NUMPY = {
    **dict.fromkeys(("Add", "AddV2"), "add"),
    **{op: op.lower() for op in ("Abs", "Equal", "Floor", "Greater", "Less", "Log", "Sign")},
    "FloorDiv": "floor_divide",
    "FloorMod": "mod",
    "GreaterEqual": "greater_equal",
    "LessEqual": "less_equal",
    "Maximum": "maximum",
    "Minimum": "minimum",
    "Mul": "multiply",
    "Neg": "negative",
    "RealDiv": "divide",
    "SelectV2": "where",
    "Sub": "subtract",
    "ZerosLike": "zeros_like",
}


def stays_below(step: Step, slot: int, limit: int) -> bool:
    """Whether the operand is seen to hold only numbers from 0 to below `limit`."""
    if not step.axes(slot) or rows_in(step.shape(slot)):
        return False
    # A plan otherwise does without NumPy.
    import numpy as np

    known, values = step.known, dict[Ref, Any]()
    graph = known.graph

    def operands(ref: Ref) -> tuple[Ref, ...]:
        is_computed = ref in known.facts and known.facts[ref].value is None
        return graph.nodes[ref.node].inputs if is_computed else ()

    refs = reachable([step.node.inputs[slot]], operands)
    try:
        with np.errstate(all="ignore"):
            for ref in sorted(refs, key=lambda ref: graph.position[ref.node]):
                values[ref] = _value(np, known, ref, [values[one] for one in operands(ref)])
    except (LookupError, TypeError, ValueError):
        return False
    found = values[step.node.inputs[slot]]
    return bool(((found >= 0) & (found < limit)).all())


def _value(np: Any, known: Known, ref: Ref, inputs: list[Any]) -> Any:
    node, fact = known.graph.nodes[ref.node], known.facts[ref]
    shape = [_at_longest(known, dim) for dim in fact.shape or ()]
    if ref.node in known.mended or prod(shape) > _MOST_ELEMENTS or fact.shape is None:
        raise ValueError(ref)
    if fact.value is not None:
        found = [_at_longest(known, dim) for dim in fact.value]
    elif node.op == "Const":
        found = list(constant_values(node) or ())
    elif node.op == "Range":
        found = np.arange(*inputs)
    elif node.op in _IN_NUMPY:
        found = getattr(np, _IN_NUMPY[node.op])(*inputs)
    elif node.op in ("Cast", "Identity", "StridedSlice") or has(node.op, Trait.RESHAPES):
        # Only a slice that takes everything fits its shape, and it must go forward.
        if node.op == "StridedSlice" and (inputs[3] != 1).any():
            raise ValueError(ref)
        found = inputs[0]
    else:
        raise ValueError(ref)
    return np.reshape(found, shape).astype(dtypes.name(known.graph.dtype(ref)))


def _at_longest(known: Known, dim: Dim) -> int:
    if isinstance(dim, int):
        return dim
    lengths = lengths_in(dim)
    if not isinstance(dim, Symbolic) or len(lengths) < len(dim.symbols):
        raise ValueError(dim)
    return dim.factor * prod((known.buckets[-1] + one.offset) // one.stride for one in lengths)

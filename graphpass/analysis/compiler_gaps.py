"""What the TPU kernel table admits, and the compilers behind it then refuse.

Each entry was found by compiling the op for v5e.
"""

from graphpass.ir.op_types import OpTypes
from graphpass.schema import dtypes

_PRODUCTS = ("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum", "XlaEinsum")
_COMPLEX = frozenset({dtypes.COMPLEX64, dtypes.COMPLEX128})

# For each op, the dtypes that none of its inputs and outputs may have.
_REFUSED: dict[str, frozenset[int]] = {
    # A TPU emulates 64-bit types with pairs of 32-bit ones, and has no such rule for a product.
    **dict.fromkeys(_PRODUCTS, frozenset({dtypes.INT64, dtypes.UINT64})),
    # TensorFlow cannot lower these to XLA.
    "Round": dtypes.INTEGERS | _COMPLEX,
    **dict.fromkeys(("Inv", "Reciprocal"), dtypes.INTEGERS),
    "ApproximateEqual": frozenset({dtypes.UINT8, dtypes.UINT16, dtypes.UINT32, dtypes.UINT64}),
    "Bitcast": _COMPLEX,
    # The emulated series take minutes to compile.
    **dict.fromkeys(("Polygamma", "Zeta"), frozenset({dtypes.FLOAT64})),
}


def refused_dtype(op: str, types: OpTypes) -> int | None:
    """A dtype with which the op does not compile for a TPU."""
    # The table constrains only some attributes, so complex128 can slip through as a result.
    refused = _REFUSED.get(op, frozenset()) | {dtypes.COMPLEX128}
    return next((t for t in (*types.takes, *types.gives) if t in refused), None)

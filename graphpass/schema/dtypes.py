"""TensorFlow's data types, as the numbers of its DataType enum."""

from graphpass.schema.messages import POOL

UNKNOWN = 0
FLOAT32 = 1
FLOAT64 = 2
INT32 = 3
UINT8 = 4
INT16 = 5
INT8 = 6
STRING = 7
COMPLEX64 = 8
INT64 = 9
BOOL = 10
BFLOAT16 = 14
UINT16 = 17
COMPLEX128 = 18
FLOAT16 = 19
RESOURCE = 20
VARIANT = 21
UINT32 = 22
UINT64 = 23

FLOATS = frozenset({FLOAT16, BFLOAT16, FLOAT32, FLOAT64})
# The bits of each float's significand, with the one that is not stored.
PRECISION = {BFLOAT16: 8, FLOAT16: 11, FLOAT32: 24, FLOAT64: 53}
INTEGERS = frozenset({INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64})

_REF_OFFSET = 100
_NAMES = {
    value.number: value.name.removeprefix("DT_").lower()
    for value in POOL.FindEnumTypeByName("tensorflow.DataType").values
} | {UNKNOWN: "unknown", FLOAT32: "float32", FLOAT64: "float64", FLOAT16: "float16"}
_SIZES = {
    **dict.fromkeys((FLOAT16, BFLOAT16, INT16, UINT16), 2),
    **dict.fromkeys((FLOAT32, INT32, UINT32), 4),
    **dict.fromkeys((FLOAT64, INT64, UINT64, COMPLEX64), 8),
    COMPLEX128: 16,
}


def base(dtype: int) -> int:
    """`dtype` without the mark of a TF1 reference."""
    return dtype % _REF_OFFSET


def reference(dtype: int) -> int:
    """The type of a TF1 reference to `dtype`."""
    return base(dtype) + _REF_OFFSET


def is_handle(dtype: int) -> bool:
    """Whether a tensor stands for state: a resource, or a TF1 variable's reference."""
    return dtype == RESOURCE or is_reference(dtype)


def is_reference(dtype: int) -> bool:
    return dtype > _REF_OFFSET


def name(dtype: int) -> str:
    """The name that `tf.DType` uses, such as `float32`."""
    plain = _NAMES.get(base(dtype), f"dtype{base(dtype)}")
    return f"{plain}_ref" if is_reference(dtype) else plain


def named(text: str) -> int:
    """The inverse of `name`."""
    return next(dtype for dtype, known in _NAMES.items() if known == text)


def size(dtype: int) -> int:
    """Bytes per element; 1 for types with no fixed size."""
    return _SIZES.get(base(dtype), 1)

"""The arguments and results of saved functions, as `tf.saved_model.load` decodes and binds them.

This follows nested_structure_coder.py, function_deserialization.py and function_type.py.
"""

import keyword
from collections.abc import Iterable, Iterator
from inspect import Parameter, Signature
from typing import Any, NamedTuple

from graphpass.ir.objects import parameter_name
from graphpass.schema import dtypes
from graphpass.schema.messages import Message

# What `import tensorflow` registers (framework/type_spec_registry.py).
_OPERATORS = """Adjoint BlockDiag BlockLowerTriangular Circulant Circulant2D Circulant3D Composition
    Diag FullMatrix Householder Identity Inversion Kronecker LowRankUpdate LowerTriangular
    Permutation ScaledIdentity Toeplitz Tridiag Zeros"""
_OTHERS = """AnonymousExtensionType. BoundedTensor DynamicRaggedShape. EagerWeakTensor.
    GraphWeakTensor. NoneTensor RaggedTensor RowPartition SparseTensor StructuredTensor. Tensor
    TensorArray WeakTensor."""
REGISTERED_TYPES = frozenset(
    [f"tf.linalg.LinearOperator{name}Spec" for name in _OPERATORS.split()]
    + [f"tf.{name}Spec" for name in _OTHERS.split()]
)
_BUILT_IN_TYPES = range(1, 11)
_SPEC_FIELDS = {"args", "varargs", "varkw", "defaults", "kwonlyargs", "kwonlydefaults"}


class UnknownTypeError(ValueError):
    """The text names a type that stock TensorFlow does not have."""


class Spec(NamedTuple):
    """A tensor; without a dtype, several that belong together."""

    dtype: int = dtypes.UNKNOWN


def decoded(value: Message) -> Any:
    """A StructuredValue in plain Python. Raises `UnknownTypeError`, or another ValueError."""
    kind = value.WhichOneof("kind")
    if kind is None:
        raise UnknownTypeError("a kind of value that is missing, or newer than TensorFlow")
    held = getattr(value, kind)
    if kind in ("list_value", "tuple_value"):
        return [*map(decoded, held.values)]
    if kind == "dict_value":
        return {key: decoded(held.fields[key]) for key in sorted(held.fields)}
    if kind == "named_tuple_value":
        keys = [pair.key for pair in held.values]
        for key in (held.name, *keys):
            is_private = key in keys and key.startswith("_")
            if not _is_name(key) or is_private or keys.count(key) > 1:
                raise ValueError(f"Python's named tuples cannot have the name '{key}'")
        return {pair.key: decoded(pair.value) for pair in held.values}
    if kind == "type_spec_value":
        require_known_type(held)
        return Spec()
    if kind in ("tensor_spec_value", "bounded_tensor_spec_value"):
        return Spec(known_dtype(held.dtype))
    if kind == "tensor_dtype_value":
        known_dtype(held)
    return None if kind == "none_value" else held


def require_known_type(spec: Message) -> None:
    """An unknown `tf.experimental.ExtensionType` is fine: it comes back as an anonymous one."""
    kind, name = spec.type_spec_class, spec.type_spec_class_name
    if kind == spec.REGISTERED_TYPE_SPEC:
        if name not in REGISTERED_TYPES:
            package = "TensorFlow Probability" if name.startswith("tfp.") else "its own package"
            raise UnknownTypeError(f"the type {name}, which only {package} registers")
    elif kind not in _BUILT_IN_TYPES and kind != spec.EXTENSION_TYPE_SPEC:
        raise UnknownTypeError(f"the type {name}, which is newer than TensorFlow")
    decoded(spec.type_state)


def known_dtype(dtype: int) -> int:
    if dtypes.name(dtype).startswith(("dtype", "unknown")):
        raise UnknownTypeError(f"the dtype {dtype}, which TensorFlow does not have")
    return dtype


def specs_in(structure: Any) -> Iterator[Spec]:
    if isinstance(structure, Spec):
        yield structure
    elif isinstance(structure, list | dict):
        for item in structure.values() if isinstance(structure, dict) else structure:
            yield from specs_in(item)


def keywords_of(keys: Iterable[str]) -> list[str]:
    """The Python parameter for each key. Raises ValueError if there cannot be one."""
    found: dict[str, str] = {}
    for key in keys:
        name = parameter_name(key) if key else ""
        if not _is_name(name):
            raise ValueError(f"'{key}' cannot be the name of a Python argument")
        if name in found:
            raise ValueError(f"'{found[name]}' and '{key}' become one Python argument")
        found[name] = key
    return [*found]


def arguments_of(record: Message) -> tuple[list[Any], dict[str, Any]] | None:
    """Those of a SavedConcreteFunction, if it says. Raises ValueError."""
    match decoded(record.canonicalized_input_signature):
        case None:
            return None
        case [list(args), dict(keywords)] if not isinstance(args, Spec):
            return args, dict(zip(keywords_of(keywords), keywords.values(), strict=True))
    raise ValueError("its arguments are not recorded as positional ones and keywords")


def python_signature(spec: Message) -> Signature:
    """What a FunctionSpec says of the Python function. Raises ValueError."""
    fields, wanted = decoded(spec.fullargspec), decoded(spec.input_signature)
    if not spec.fullargspec.HasField("named_tuple_value") or not fields.keys() >= _SPEC_FIELDS:
        raise ValueError("its parameters are not recorded")
    try:
        signature = _signature(fields, spec.is_method)
    except (TypeError, IndexError) as error:
        raise ValueError("its parameters are malformed") from error
    named = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    if not (wanted and isinstance(wanted, list)) or any(p.kind is p.VAR_POSITIONAL for p in named):
        return signature
    if len(wanted) > len(named) or any(p.default is p.empty for p in named[len(wanted) :]):
        raise ValueError("its input signature does not fit its parameters")
    return signature


def _signature(fields: dict[str, Any], is_method: bool) -> Signature:
    args = fields["args"]
    if (is_method and args[0] is not None) or args[:1] == ["self"]:
        args = args[1:]
    optional = {*args[::-1][: len(fields["defaults"] or ())], *(fields["kwonlydefaults"] or ())}

    def named(keys: list[str], kind: Any) -> Iterator[Parameter]:
        for key, name in zip(keys, keywords_of(keys), strict=True):
            yield Parameter(name, kind, default=None if key in optional else Parameter.empty)

    def rest(field: str, kind: Any) -> list[Parameter]:
        return [] if fields[field] is None else [Parameter(fields[field], kind)]

    return Signature(
        [
            *named(args, Parameter.POSITIONAL_OR_KEYWORD),
            *rest("varargs", Parameter.VAR_POSITIONAL),
            *named(fields["kwonlyargs"], Parameter.KEYWORD_ONLY),
            *rest("varkw", Parameter.VAR_KEYWORD),
        ]
    )


def _is_name(text: str) -> bool:
    return text.isidentifier() and not keyword.iskeyword(text)

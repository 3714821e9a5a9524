"""A script that reads a StableHLO module on stdin, and writes it with seeded constants on stdout.

It fails if anything else in the module may hold a weight. Its argument is the version to write.
"""

import math
import re
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import chlo, mhlo, sdy, stablehlo

from graphpass.edit.seeding.stand_ins import StandIns, UnseedableError, is_setting

_MOST_INTEGERS, _LONGEST_TEXT = 64, 512
_TAKES_SIZES = re.compile(r"stablehlo\.((real_)?dynamic_(?!slice|update_slice)\w+)")
_FLOATS = re.compile(r"dense_resource|sparse<|array<b?f|quant\.|dense<[^>]*> : tensor<[\dx]*[fbc]")
_OPAQUE = re.compile(rf'^"0x|\d\.\d{{4}}|.{{{_LONGEST_TEXT}}}')


def _operations(op: Any) -> Iterator[Any]:
    yield op
    for block in (block for region in op.regions for block in region.blocks):
        for inner in block.operations:
            yield from _operations(inner.operation)


def _is_sizes(value: Any) -> bool:
    """Whether it only ever is a shape, or a part of one."""

    def takes_as_sizes(use: Any) -> bool:
        user = use.owner.operation
        if user.name == "stablehlo.concatenate":
            return _is_sizes(user.results[0])
        is_data = use.operand_number == 0 and user.name != "stablehlo.dynamic_iota"
        return bool(_TAKES_SIZES.fullmatch(user.name)) and not is_data

    return all(map(takes_as_sizes, value.uses))


def _numbers(value: Any) -> Any:
    """The elements. MLIR gives no array for a type that NumPy lacks, so those are made up."""
    kind, shape = str(value.type.element_type), value.type.shape
    if value.is_splat and kind[0] in "fb":
        one = ir.FloatAttr(value.get_splat_value()).value
        return np.broadcast_to(np.array(one, "f8" if kind == "f64" else "f4"), shape)
    if re.fullmatch(r"u?i(1|8|16|32|64)|f(16|32|64)", kind):
        return np.array(value).reshape(shape)
    if kind[0] in "fb":
        return np.full(shape, -1, "f4")
    if re.fullmatch(r"u?i\d", kind):
        return np.ones(shape, "i1") * (np.arange(math.prod(shape)).reshape(shape) % 2)
    raise UnseedableError(kind)


def _seed_constant(op: Any, stand_ins: StandIns) -> None:
    value = ir.DenseElementsAttr(op.attributes["value"])
    kind, count = str(value.type.element_type), math.prod(value.type.shape)
    is_float = kind[0] in "fbc"
    if not count or (not is_float and value.is_splat):
        return
    if not is_float and count <= _MOST_INTEGERS and _is_sizes(op.results[0]):
        return
    old = _numbers(value)
    if value.is_splat and is_setting(old.flat[:1], is_narrow=kind not in ("f32", "f64")):
        return
    new = stand_ins.like(old.flat[:1].reshape(()) if value.is_splat else old)
    if kind in ("f32", "f64") and new.ndim:
        text = f'"0x{new.tobytes().hex()}"'
    else:
        text = _literal(new.tolist())
    op.attributes["value"] = ir.Attribute.parse(f"dense<{text}> : {value.type}")


def _literal(values: Any) -> str:
    if isinstance(values, list):
        return f"[{','.join(map(_literal, values))}]"
    return f"{values:e}" if isinstance(values, float) else str(values).lower()


def _require_no_weights(op: Any) -> None:
    texts = [str(op.attributes[index].attr) for index in range(len(op.attributes))]
    for text in (*texts, *(str(result.type) for result in op.results)):
        strings = re.findall(r'"(?:[^"\\]|\\.)*"', text)
        if _FLOATS.search(text) or any(map(_OPAQUE.search, strings)):
            raise UnseedableError(op.name)


def _seeded(content: bytes, version: str) -> bytes:
    with ir.Context() as context, ir.Location.unknown():
        stablehlo.register_dialect(context)
        chlo.register_dialect(context)
        mhlo.register_mhlo_dialect(context)
        sdy.register_dialect(context)
        module, stand_ins = stablehlo.deserialize_portable_artifact(context, content), StandIns()
        for op in _operations(module.operation):
            if op.name == "stablehlo.constant":
                _seed_constant(op, stand_ins)
            else:
                _require_no_weights(op)
        # The text has no locations, which name the author's source files.
        bare = ir.Module.parse(module.operation.get_asm())
        return bytes(stablehlo.serialize_portable_artifact(bare, version))


if __name__ == "__main__":
    sys.stdout.buffer.write(_seeded(sys.stdin.buffer.read(), sys.argv[1]))

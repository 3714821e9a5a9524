"""What an input must look like, read from the ops that consume it."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from graphpass.analysis.flow import FrameTensor, Use, source, walk, weight_shape
from graphpass.ir import Node, Ref
from graphpass.ir.attrs import Shape
from graphpass.ir.tensors import constant_values
from graphpass.ops import Trait, describe, has
from graphpass.schema import dtypes

_COPIES = Trait.COPY | Trait.TAP | Trait.GATE | Trait.TPU_COPY | Trait.CONVERTS
_REARRANGING = _COPIES | Trait.RESHAPES | Trait.MOVES | Trait.LIST
# Ids that arrive as floats are still ids after these.
_KEEPING_IDS = ("Select", "SelectV2", "SparseToDense", "Floor", "Round")
_KEEPING_RANK = _COPIES | Trait.ELEMENTWISE | Trait.KEEPS_RANK
_MAX_KEYS = 100_000


@dataclass
class Hints:
    """What was learnt about one tensor. Any of it may be missing, and none of it is certain.

    Values index something of `bound` rows, or are looked up in the top-level `tables`. `shapes`
    are those that consumers suggest. Strings are read by `decoder`, after base64 if so marked, or
    are split into words, or are tf.Examples with these `features`. The indices of a sparse tensor
    have its values and dense shape as `sparse_parts`, and may be multiplied over `width` columns.
    """

    bound: int | None = None
    tables: list[str] = field(default_factory=list)
    shapes: list[tuple[int | None, ...]] = field(default_factory=list)
    decoder: Node | None = None
    base64: bool = False
    sentences: bool = False
    features: dict[bytes, "Feature"] = field(default_factory=dict)
    sparse_parts: tuple[Ref, ...] = ()
    width: int | None = None


@dataclass(frozen=True)
class Feature:
    """A feature of a tf.Example. `count` is its number of values, None where that is free."""

    dtype: str
    count: int | None
    in_sequence: bool
    hints: Hints


def hints_for(tensor: FrameTensor, *, nested: bool = False) -> Hints:
    """Follow a tensor to its consumers. A `nested` one is itself a feature of a tf.Example."""
    hints = Hints()
    walk([tensor], lambda use: _note_values(hints, use, nested))
    walk([tensor], lambda use: _note_shape(hints, use))
    return hints


def _note_values(hints: Hints, use: Use, nested: bool) -> Iterable[Ref]:
    node, op = use.node, use.node.op
    if has(op, Trait.IGNORES_VALUES | Trait.HASHES) or len(node.inputs) <= use.slot:
        return ()
    if "Sparse" in op:
        _note_sparse(hints, use)
    if (bound := _index_bound(use)) is not None:
        hints.bound = min(bound, hints.bound or bound)
        return ()
    if has(op, Trait.LOOKS_UP) and use.slot == 1:
        table = source(use.operand(0))
        if table.frame.parent is None and table.node.name not in hints.tables:
            hints.tables.append(table.node.name)
        return ()
    if has(op, Trait.PARSES_EXAMPLES):
        if use.slot == 0 and not nested:
            hints.features = dict(_features(use)) | hints.features
        return ()
    if has(op, Trait.DECODES):
        hints.decoder = hints.decoder or node
        return ()
    hints.base64 |= op == "DecodeBase64"
    hints.sentences |= has(op, Trait.SPLITS_TEXT)
    if has(op, _REARRANGING) or op in _KEEPING_IDS:
        return node.outputs()
    # Ids and text stay ids and text through arithmetic and cleaning; other numbers do not.
    taken = dtypes.base(use.frame.graph.dtype(node.inputs[use.slot]))
    kept = dtypes.INTEGERS if taken in dtypes.INTEGERS else {dtypes.STRING} & {taken}
    return [ref for ref in node.outputs() if use.frame.graph.dtype(ref) in kept]


def _note_sparse(hints: Hints, use: Use) -> None:
    """Ops take a sparse tensor as three operands, named like `a_indices`, `a_values`, `a_shape`."""
    node = use.node
    roles = [name.rpartition("_")[2] for name in node.types.input_names[use.slot : use.slot + 3]]
    if roles[:1] != ["indices"] or sorted(roles[1:]) != ["shape", "values"]:
        return
    parts = [source(use.operand(use.slot + roles.index(role))) for role in ("values", "shape")]
    if all(part.frame.parent is None for part in parts):
        hints.sparse_parts = hints.sparse_parts or tuple(part.ref for part in parts)
    if node.op == "SparseTensorDenseMatMul" and not node.attr("adjoint_a"):
        weights = weight_shape(use.operand(3)) or ()
        hints.width = weights[bool(node.attr("adjoint_b"))] if len(weights) == 2 else None


def _index_bound(use: Use) -> int | None:
    """The number of rows that the tensor indexes at this use, where it is an index."""
    node = use.node
    if node.op == "OneHot" and use.slot == 0:
        depth = next(iter(_constant(use, 1)), None)
        return depth if isinstance(depth, int) and depth > 0 else None
    if use.slot != 1 or not has(node.op, Trait.GATHERS):
        return None
    axis = next(iter(_constant(use, 2)), 0) if node.op == "GatherV2" else 0
    shape = weight_shape(use.operand(0)) or ()
    return shape[axis] or None if -len(shape) <= axis < len(shape) else None


def _note_shape(hints: Hints, use: Use) -> Iterable[Ref]:
    node = use.node
    if (shape := _suggested_shape(use)) is not None and shape not in hints.shapes:
        hints.shapes.append(shape)
    return node.outputs()[:2] if shape is None and has(node.op, _KEEPING_RANK) else ()


def _suggested_shape(use: Use) -> Shape:
    node = use.node
    if (node.op, use.slot) in (("Switch", 1), ("If", 0), ("StatelessIf", 0)):
        return ()
    if use.slot != 0 or len(node.inputs) < 2:
        return None
    if node.op == "Reshape" and (sizes := _constant(use, 1)):
        return tuple(size if size >= 0 else None for size in sizes)
    weights = weight_shape(use.operand(1)) or ()
    if node.op == "MatMul" and len(weights) == 2 and not node.attr("transpose_a"):
        return None, weights[bool(node.attr("transpose_b"))]
    if has(node.op, Trait.CONVOLUTION) and (rank := describe(node.op).rank):
        spatial = (None,) * (rank - 2)
        depth = weights[-2] if len(weights) > 2 else None
        first = str(node.attr("data_format")).startswith("NC")
        return (None, depth, *spatial) if first else (None, *spatial, depth)
    return None


def _features(use: Use) -> Iterator[tuple[bytes, Feature]]:
    """The features that a parse op reads. All such ops name their arguments by one pattern."""
    node = use.node
    port = 0
    for output in node.spec.outputs if node.spec else ():
        types = node.types.of(output)
        group = output.name.removesuffix("_values")
        if group != output.name:
            shapes = node.attr(f"{group}_shapes") or ()
            for index, key in enumerate(_keys(use, f"{group}_keys")[: len(types)]):
                shape = shapes[index] if index < len(shapes) else None
                count = None if shape is None else math.prod(size or 1 for size in shape)
                hints = hints_for(FrameTensor(use.frame, Ref(node.name, port + index)), nested=True)
                in_sequence = group.startswith("feature_list")
                yield key, Feature(dtypes.name(types[index]), count, in_sequence, hints)
        port += len(types)


def _keys(use: Use, name: str) -> list[bytes]:
    slots = [slot for slot, given in enumerate(use.node.types.input_names) if given == name]
    if slots:
        return [key for slot in slots for key in _constant(use, slot) if isinstance(key, bytes)]
    return [key.encode("utf-8", "surrogateescape") for key in use.node.attr(name) or ()]


def _constant(use: Use, slot: int) -> tuple[Any, ...]:
    if slot >= len(use.node.inputs):
        return ()
    return constant_values(source(use.operand(slot)).node, _MAX_KEYS) or ()

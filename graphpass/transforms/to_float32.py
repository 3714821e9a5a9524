"""The `to-float32` pass."""

import re
from typing import Any

import numpy as np

from graphpass import edit
from graphpass.analysis.exact_values import FunctionTensor, ValueFlow
from graphpass.devices.clusters import uses_tpu
from graphpass.edit import Node, Tensor
from graphpass.edit.context import PassContext
from graphpass.edit.views import ir_node, is_reference, is_selected, ref_of
from graphpass.io.tensor_data import as_numbers, constant_elements, tensor_attr
from graphpass.ir.tensors import constant_tensor, tensor_shape
from graphpass.messages.wording import counted
from graphpass.ops import Trait, has
from graphpass.schema import dtypes
from graphpass.schema.families import VARIABLE_OPS
from graphpass.schema.messages import Message
from graphpass.transforms.outcome import Outcome, left_alone

_NARROW = frozenset({"float16", "bfloat16"})
# The results of these depend on the bits of their type, not only on its precision.
_BY_BITS = re.compile("Bitcast|NextAfter|Fingerprint|Stateless|Stochastic|XlaRng|XlaCustomCall")
_OPAQUE = frozenset({dtypes.STRING, dtypes.VARIANT, dtypes.RESOURCE})


def to_float32(context: PassContext) -> Outcome:
    """Compute float16 and bfloat16 ops in float32. Signatures and variables keep their dtypes.

    So do function boundaries, random ops and bit casts. A value on its way to a comparison, an
    integer, a lookup or a bucket is still rounded as before. For TPU ops, follow with
    `graphpass lower`.
    """
    editors = edit.editors(context)
    meta = context.meta
    relied_on = ValueFlow(meta, meta.graph, meta.graph.nodes, called=meta.functions).relied_on()
    wideners = [_Widener(editor, relied_on) for editor in editors]
    widened = sum(widener.run() for widener in wideners)
    notes = []
    if rounded := sum(widener.rounded for widener in wideners):
        notes.append(f"kept the rounding of {counted(rounded, 'tensor')}, on which a choice rests")
    if any(n.op in VARIABLE_OPS and n.attr("dtype") in _NARROW for n in editors[0].order):
        notes.append("narrow variables are cast when read; `-p freeze` before this widens them")
    if uses_tpu(context.meta):
        notes.append("the model still has TPU ops; `graphpass lower` makes it run on a CPU")
    if not widened:
        notes += left_alone(
            (node.location, _why_narrow(node))
            for editor in editors
            for node in editor.order
            if node.inputs and node.op not in ("Cast", "Identity") and _widened_attrs(node)
        )
        return Outcome(context.model, "no op computes in float16 or bfloat16", tuple(notes))
    model, summary = edit.apply(context, editors), f"widened {counted(widened, 'node')} to float32"
    return Outcome(model, summary, tuple(notes), makes_runnable=True, adds_precision=True)


def _why_narrow(node: Node) -> str:
    if not is_selected(node) or any(tensor.is_fed for tensor in node.outputs):
        return "it is not selected, or a caller feeds it"
    return "it has state, works on bits, hands a tensor on, or has no float32 form"


def _chosen(editor: edit.Editor) -> set[Node]:
    """Ops that compute, and the constants, copies and casts from which those read."""
    chosen: set[Node] = set()
    wanted: set[Node] = set()
    for node in reversed(editor.order):
        if not is_selected(node) or not _can_widen(node) or any(t.is_fed for t in node.outputs):
            continue
        if node.op == "Cast" and node.attr("DstT") not in _NARROW:
            wanted.add(node.inputs[0].node)
        elif node.op == "Const" and node.is_exported:
            continue
        elif node in wanted or node.op not in ("Const", "Identity", "IdentityN", "Cast"):
            chosen.add(node)
            wanted.update(tensor.node for tensor in node.inputs)
    return chosen


def _widened_attrs(node: Node) -> dict[str, Any]:
    """Each type attribute that names a narrow type, with float32 in its place."""
    found: dict[str, Any] = {}
    for key, kind in spec.attr_kinds.items() if (spec := ir_node(node).spec) else ():
        if kind == "type" and node.attr(key) in _NARROW:
            found[key] = "float32"
        elif kind == "list(type)" and _NARROW.intersection(node.attr(key) or ()):
            found[key] = tuple("float32" if t in _NARROW else t for t in node.attr(key))
    return found


def _can_widen(node: Node) -> bool:
    if (spec := ir_node(node).spec) is None or not (keys := _widened_attrs(node)):
        return False
    if not node.is_removable or has(node.op, Trait.READS_VARIABLE) or _BY_BITS.match(node.op):
        return False
    if node.op == "Const":
        tensor = constant_tensor(ir_node(node))
        return tensor is not None and constant_elements(tensor) is not None
    if not node.inputs:
        # Such as ImmutableConst, whose dtype says how the bytes of a file are read.
        return False
    allowed = (a.allowed_values.list.type for a in spec.source.attr if a.name in keys)
    is_open = node.op == "IdentityN" or not ir_node(node).types.dtypes & _OPAQUE
    return is_open and all(not types or dtypes.FLOAT32 in types for types in allowed)


class _Widener:
    """A widened node gets a new name. Its old one gives the old type, while that is used."""

    def __init__(self, editor: edit.Editor, relied_on: set[FunctionTensor]) -> None:
        self.editor, self.relied_on, self.rounded = editor, relied_on, 0
        self.wide: dict[Tensor, Tensor] = {}
        self.casts: dict[object, Tensor] = {}

    def run(self) -> int:
        chosen = _chosen(self.editor)
        for node in self.editor.order:
            if node in chosen:
                self._widen(node)
            elif (
                node.op == "Cast"
                and node.attr("DstT") not in _NARROW
                and (wide := self.wide.get(node.inputs[0]))
            ):
                self.editor.replace(node, _cast(node, wide, node.attr("DstT")))
        return len(chosen)

    def _widen(self, node: Node) -> None:
        editor, takes = self.editor, map(dtypes.name, ir_node(node).input_dtypes())
        inputs = [
            self._read(node, tensor, dtype) if dtype in _NARROW else editor.redirected(tensor)
            for tensor, dtype in zip(node.inputs, takes, strict=True)
        ]
        new = node.copy(inputs=inputs, **_widened_attrs(node))
        if node.op == "Const":
            new = new.copy(value=_wide_value(node))
        elif node.op == "Cast":
            new = _cast(node, inputs[0], "float32", new.attr("SrcT"))
        new = editor.add(node, "float32", new)
        editor.redirect_controls(node, [new])
        types, narrowed = [tensor.dtype for tensor in node.outputs], []
        for old, tensor in zip(node.outputs, new.outputs, strict=True):
            if old.dtype in _NARROW:
                self.wide[old] = self._as_relied_on(old, tensor)
                if len(types) > 1:
                    cast = edit.op("Cast", tensor, DstT=old.dtype)
                    (tensor,) = editor.add(node, "narrow", cast).outputs
            narrowed.append(tensor)
        if len(types) == 1:
            back = _cast(node, narrowed[0], types[0])
        else:
            back = node.copy("IdentityN", inputs=narrowed, T=types)
        editor.replace(node, back.copy(controls=()))
        if not node.is_exported and (len(types) > 1 or types[0] not in _NARROW):
            for old, tensor in zip(node.outputs, narrowed, strict=True):
                editor.redirect(old, tensor)

    def _as_relied_on(self, old: Tensor, wide: Tensor) -> Tensor:
        """`wide`, rounded as `old` was if a choice rests on that: -999 is -1000 in bfloat16."""
        node = old.node
        is_exact = node.op == "Const" or has(node.op, Trait.COPY | Trait.RESHAPES | Trait.MOVES)
        if FunctionTensor(node.function, ref_of(old)) not in self.relied_on:
            return wide
        if is_exact and all(
            FunctionTensor(node.function, ref_of(tensor)) in self.relied_on
            for tensor in node.inputs
            if tensor.dtype in _NARROW
        ):
            return wide
        self.rounded += 1
        for suffix, dtype in (("rounded", old.dtype), ("rounded_float32", "float32")):
            (wide,) = self.editor.add(node, suffix, edit.op("Cast", wide, DstT=dtype)).outputs
        return wide

    def _read(self, node: Node, tensor: Tensor, dtype: str) -> Tensor:
        if tensor in self.wide:
            return self.wide[tensor]
        key = tensor, node if is_reference(tensor) else node.cluster
        if key not in self.casts:
            cast = edit.op("Cast", tensor, SrcT=dtype, DstT="float32")
            (self.casts[key],) = self.editor.add(node, "widen", cast).outputs
        return self.casts[key]


def _cast(node: Node, source: Tensor, wanted: str, given: str | None = None) -> Node:
    if (given := given or source.dtype) == wanted:
        return node.copy("Identity", inputs=[source], T=wanted)
    return node.copy("Cast", inputs=[source], SrcT=given, DstT=wanted)


def _wide_value(node: Node) -> Message:
    tensor = ir_node(node).attrs["value"].tensor
    stored = constant_elements(tensor)
    elements = as_numbers(np.zeros(0) if stored is None else stored, tensor.dtype).astype(
        np.float32
    )
    if tensor.tensor_content:
        return tensor_attr(elements.reshape(tensor_shape(tensor)), dtypes.FLOAT32)
    # The last element repeats to fill the shape, and need not be written out.
    value = tensor_attr(np.zeros(0), dtypes.FLOAT32)
    value.tensor.tensor_shape.CopyFrom(tensor.tensor_shape)
    value.tensor.float_val.extend(elements.tolist())
    return value

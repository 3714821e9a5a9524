"""The `to-float32` pass."""

import re
from dataclasses import replace

import numpy as np

from graphpass.devices.clusters import uses_tpu
from graphpass.io.tensor_data import as_numbers, constant_elements
from graphpass.ir import Graph, Node, Ref
from graphpass.ir.tensors import constant_tensor, tensor_shape
from graphpass.schema import dtypes
from graphpass.schema.families import READ_OPS, VARIABLE_OPS
from graphpass.schema.messages import Message
from graphpass.transforms.effects import is_removable
from graphpass.transforms.job import Job, Outcome
from graphpass.transforms.rewrite import Rewrite, marks, standing_for, tensor_attr
from graphpass.wording import counted

_NARROW = frozenset({dtypes.FLOAT16, dtypes.BFLOAT16})
# The results of these depend on the bits of their type, not only on its precision.
_BY_BITS = re.compile("Bitcast|NextAfter|Fingerprint|Stateless|Stochastic|XlaRng|XlaCustomCall")
_OPAQUE = frozenset({dtypes.STRING, dtypes.VARIANT, dtypes.RESOURCE})


def to_float32(job: Job) -> Outcome:
    """Compute float16 and bfloat16 ops in float32. Signatures and variables keep their dtypes."""
    widened = 0

    def wide(graph: Graph) -> Graph:
        nonlocal widened
        chosen = _chosen(job, graph)
        widened += len(chosen)
        return _Widener(job, graph, chosen).run() if chosen else graph

    model = job.rewritten(wide)
    notes = []
    if any(
        n.op in VARIABLE_OPS and n.attr("dtype") in _NARROW for n in job.meta.graph.nodes.values()
    ):
        notes.append("narrow variables are cast when read; `-p freeze` before this widens them")
    if uses_tpu(job.meta):
        notes.append("the model still has TPU ops; `graphpass lower` makes it run on a CPU")
    if not widened:
        return Outcome(job.model, "no op computes in float16 or bfloat16", tuple(notes))
    return Outcome(model, f"widened {counted(widened, 'node')} to float32", tuple(notes))


def _chosen(job: Job, graph: Graph) -> set[str]:
    """Ops that compute, and the constants, copies and casts from which those read."""
    chosen: set[str] = set()
    wanted: set[str] = set()
    held = {ref.node for ref in job.fed(graph)}
    for name in reversed(graph.order):
        node = graph.nodes[name]
        if name in held or not job.covers(graph, node) or not _can_widen(node):
            continue
        if node.op == "Cast" and node.attr("DstT") not in _NARROW:
            wanted.add(node.inputs[0].node)
        elif node.op == "Const" and name in job.pinned(graph):
            continue
        elif name in wanted or node.op not in ("Const", "Identity", "IdentityN", "Cast"):
            chosen.add(name)
            wanted.update(ref.node for ref in node.inputs)
    return chosen


def _narrow_attrs(node: Node) -> dict[str, int | tuple[int, ...]]:
    """Each type attribute that names a narrow type, with float32 in its place."""
    found: dict[str, int | tuple[int, ...]] = {}
    for key, kind in node.spec.attr_kinds.items() if node.spec else ():
        if kind == "type" and node.attr(key) in _NARROW:
            found[key] = dtypes.FLOAT32
        elif kind == "list(type)" and _NARROW.intersection(node.attr(key) or ()):
            found[key] = tuple(dtypes.FLOAT32 if t in _NARROW else t for t in node.attr(key))
    return found


def _can_widen(node: Node) -> bool:
    if node.spec is None or not (keys := _narrow_attrs(node)):
        return False
    if not is_removable(node) or node.op in READ_OPS or _BY_BITS.match(node.op):
        return False
    if node.op == "Const":
        tensor = constant_tensor(node)
        return tensor is not None and constant_elements(tensor) is not None
    if not node.inputs:
        # Such as ImmutableConst, whose dtype says how the bytes of a file are read.
        return False
    allowed = (a.allowed_values.list.type for a in node.spec.source.attr if a.name in keys)
    carried = node.types.dtypes
    is_open = node.op == "IdentityN" or not carried & _OPAQUE
    return is_open and all(not types or dtypes.FLOAT32 in types for types in allowed)


class _Widener:
    def __init__(self, job: Job, graph: Graph, chosen: set[str]) -> None:
        self.graph, self.chosen = graph, chosen
        self.rewrite = Rewrite(graph, job.pinned(graph))
        self.wide: dict[Ref, Ref] = {}
        self.casts: dict[tuple[Ref, str], Ref] = {}

    def run(self) -> Graph:
        """A widened node gets a new name. Its old one gives the old type, while that is used."""
        for name in self.graph.order:
            node = self.graph.nodes[name]
            if name in self.chosen:
                self._widen(node)
            elif (
                node.op == "Cast"
                and node.inputs[0] in self.wide
                and node.attr("DstT") not in _NARROW
            ):
                self.rewrite.put(
                    _cast(node, self.wide[node.inputs[0]], dtypes.FLOAT32, node.attr("DstT"))
                )
        return self.rewrite.finish()

    def _widen(self, node: Node) -> None:
        rewrite = self.rewrite
        inputs = tuple(
            self._read(node, ref, dtype) if dtype in _NARROW else rewrite.forward.get(ref, ref)
            for ref, dtype in zip(node.inputs, node.input_dtypes(), strict=True)
        )
        new = replace(node.with_attrs(**_narrow_attrs(node)), inputs=inputs, source=None)
        if node.op == "Const":
            new = new.with_attrs(value=_wide_value(node))
        elif node.op == "Cast":
            new = _cast(node, inputs[0], new.attr("SrcT"), dtypes.FLOAT32)
        name = rewrite.beside(node, "float32", new).node
        rewrite.waits[node.name] = (name,)
        types, narrowed = node.output_dtypes(), []
        for port, dtype in enumerate(types):
            ref = Ref(name, port)
            if dtype in _NARROW:
                self.wide[Ref(node.name, port)] = ref
                if len(types) > 1:
                    ref = rewrite.add(node, "narrow", "Cast", ref, SrcT=dtypes.FLOAT32, DstT=dtype)
            narrowed.append(ref)
        if len(types) == 1:
            given = dtypes.FLOAT32 if types[0] in _NARROW else types[0]
            old = _cast(node, narrowed[0], given, types[0])
        else:
            old = standing_for(node, "IdentityN", narrowed, T=types)
        rewrite.put(replace(old, controls=()))
        if node.name not in rewrite.pinned and (len(types) > 1 or types[0] not in _NARROW):
            rewrite.forward |= dict(zip(node.outputs(), narrowed, strict=True))

    def _read(self, node: Node, ref: Ref, dtype: int) -> Ref:
        if ref in self.wide:
            return self.wide[ref]
        key = ref, node.name if self.rewrite.is_variable(ref) else repr(marks(node))
        if key not in self.casts:
            self.casts[key] = self.rewrite.add(
                node, "widen", "Cast", ref, SrcT=dtype, DstT=dtypes.FLOAT32
            )
        return self.casts[key]


def _cast(node: Node, source: Ref, given: int, wanted: int) -> Node:
    if given == wanted:
        return standing_for(node, "Identity", [source], T=wanted)
    return standing_for(node, "Cast", [source], SrcT=given, DstT=wanted)


def _wide_value(node: Node) -> Message:
    tensor = node.attrs["value"].tensor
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

"""The `bind` pass."""

from collections.abc import Container
from dataclasses import replace
from typing import Any

import numpy as np

from graphpass import edit, ir
from graphpass.analysis.selection import declared_shape
from graphpass.edit.attributes import with_op
from graphpass.edit.context import PassContext, location
from graphpass.edit.metagraph_def import with_metagraph_def
from graphpass.edit.trimming import Saver, trimmed
from graphpass.edit.views import ir_node
from graphpass.ir import Ref, Signature
from graphpass.messages.errors import OptionError
from graphpass.messages.wording import listed, printable, shape_text
from graphpass.ops import Trait, has
from graphpass.schema import dtypes
from graphpass.schema.messages import Message
from graphpass.transforms.outcome import Outcome


def bind(context: PassContext, /, **values: Any) -> Outcome:
    """Fix inputs at constant values, as in `bind(phase_train=false, keep_prob=1.0)`.

    A name is a signature's key or a placeholder, with or without a default. It leaves every
    signature. A number fills an input of known shape. Follow with `fold-constants`, which removes
    the branches that are then dead, and with `freeze`.
    """
    if not values:
        raise OptionError("it names no input; write it like 'bind(phase_train=false)'")
    meta, graph = context.meta, context.meta.graph
    constants = {
        node.name: _constant(meta, node, name, value)
        for name, value in values.items()
        for node in _inputs(context, name)
    }
    graph = graph.with_nodes(constants.get(name, node) for name, node in graph.nodes.items())
    model = replace(context.model, metagraphs=(meta.with_graphs([graph]),))

    def drop_inputs(proto: Message) -> None:
        for name, signature in meta.signatures.items():
            for key in signature.inputs.keys() - unbound(signature, constants).inputs.keys():
                del proto.signature_def[name].inputs[key]

    if meta.signatures:
        model = with_metagraph_def(model, drop_inputs)
    if has_objects := bool(meta.source.object_graph_def.nodes):
        # Its functions would still take the input.
        saver = meta.source.saver_def
        kept = Saver(saver.save_tensor_name, saver.restore_op_name) if meta.restore_nodes else None
        model = trimmed(model, model.metagraphs[0], meta.signatures, kept)
    summary = f"fixed {listed(f'{name} at {value!r:.40}' for name, value in values.items())}"
    objects = context.model if has_objects else None
    return Outcome(model, summary, bound=tuple(constants), objects=objects)


def unbound(signature: Signature, bound: Container[str]) -> Signature:
    """`signature` without the inputs that these nodes were."""
    inputs = {k: i for k, i in signature.inputs.items() if not any(r.node in bound for r in i.refs)}
    return replace(signature, inputs=inputs)


def _inputs(context: PassContext, name: str) -> list[ir.Node]:
    meta, nodes = context.meta, context.meta.graph.nodes
    infos = [s.inputs[name] for s in context.signatures if name in s.inputs]
    refs = [ref for info in infos for ref in info.refs] or [Ref.parse(name)]
    fed = {ref for signature in context.signatures for ref in signature.fed}
    parts = {
        r for s in context.signatures for i in s.inputs.values() for r in i.refs[len(i.refs) == 1 :]
    }
    open_ = {Ref(n) for n, node in nodes.items() if has(node.op, Trait.INPUT)}
    open_ -= context.fed(meta.graph) - fed
    for ref in refs:
        if ref not in fed | open_ or ref.node not in nodes:
            keys = {key for signature in meta.signatures.values() for key in signature.inputs}
            known = sorted(keys | {ref.node for ref in open_ - (fed if keys else set())})
            raise OptionError(f"{printable(name)} is no input; the inputs are {listed(known, 20)}")
        if ref in parts or len(nodes[ref.node].output_dtypes()) != 1:
            where = location(meta.graph, nodes[ref.node])
            raise OptionError(f"{where} is one of several parts; only a dense input can be fixed")
    return [nodes[ref.node] for ref in refs]


def _constant(meta: ir.MetaGraph, node: ir.Node, name: str, value: Any) -> ir.Node:
    dtype, shape = dtypes.base(node.output_dtypes()[0]), declared_shape(meta, Ref(node.name))
    try:
        if dtype == dtypes.STRING and isinstance(value, int | float):
            raise TypeError("a string needs quotes")
        array = np.asarray(value, object if dtype == dtypes.STRING else None)
        if value is None or array.dtype.kind not in ("O" if dtype == dtypes.STRING else "biuf"):
            raise TypeError("no tensor")
        if not array.ndim and shape and None not in shape:
            array = np.broadcast_to(array, [size or 0 for size in shape])
        if shape is not None and any(
            a not in (None, b) for a, b in zip(shape, array.shape, strict=True)
        ):
            raise ValueError("another shape")
        with np.errstate(over="raise"):
            constant = ir_node(edit.constant(array, dtypes.name(dtype)))
    except (TypeError, ValueError, ArithmeticError) as error:
        raise OptionError(
            f"{printable(name)} takes {dtypes.name(dtype)}{shape_text(shape)}, and "
            f"{printable(repr(value)[:60])} is not that; write it like false, 0.5, 'a' or [1, 2]"
        ) from error
    return with_op(node, "Const", **constant.attrs)

"""Graphs as text that a reviewer can read, and running a pass as its contract demands."""

import inspect

import graphpass
from graphpass.ir.tensors import constant_tensor, tensor_shape
from graphpass.schema import dtypes


def listing(model, *attrs, function=None):
    """A line for each node, with the given attributes where it sets them."""
    meta = graphpass.load(model).metagraph()
    graph = meta.functions[function] if function else meta.graph
    lines = []
    for node in graph.nodes.values():
        parts = [str(ref).removesuffix(":0") for ref in node.inputs]
        parts += [f"^{name}" for name in node.controls]
        if (tensor := constant_tensor(node)) is not None:
            parts.insert(0, f"{dtypes.name(tensor.dtype)}{list(tensor_shape(tensor))}")
        for key in (key for key in attrs if key in node.attrs):
            value = node.attr(key)
            parts.append(f"{key}={dtypes.name(value) if key in ('T', 'DstT') else value}")
        lines.append(f"{node.name} = {node.op}({', '.join(parts)}) {node.device}".strip())
    return "\n".join(lines)


def text(lines):
    return inspect.cleandoc(lines)


def applied(model, *passes, **keywords):
    """The result of passes, the last of which must change the model and then find nothing more."""
    result = graphpass.transform(model, passes=passes, **{"verify": False, **keywords})
    assert result.passes[-1].changed, result.passes[-1]
    chosen = {k: v for k, v in keywords.items() if k in ("signature", "inputs", "outputs", "tags")}
    again = graphpass.transform(
        result.output or result.model, passes=passes[-1], verify=False, **chosen
    )
    assert not again.passes[0].changed, again.passes[0]
    return result


def ops_of(model):
    meta = graphpass.load(model).metagraph()
    return [node.op for graph in meta.graphs() for node in graph.nodes.values()]

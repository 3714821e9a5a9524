"""Serving: inputs and outputs that a server cannot carry, or whose rank varies."""

from collections.abc import Iterator

from graphpass.analysis.flow import Frame, FrameTensor, Use, walk
from graphpass.analysis.shapes import Symbolic
from graphpass.auditing.audited_graph import AuditedGraph
from graphpass.auditing.hit import Hit, at
from graphpass.auditing.rule import rule
from graphpass.ir import Node, Ref, TensorInfo
from graphpass.ops import Trait, describe, has
from graphpass.schema import dtypes
from graphpass.schema.families import BRANCH_OPS

_KEEPS_RANK = Trait.ELEMENTWISE | Trait.COPY | Trait.TAP | Trait.KEEPS_RANK | Trait.CONVERTS
_ALSO = ("Softmax", "LogSoftmax", "ExpandDims", "TopKV2", "Pack", "OneHot")


@rule("SRV014", "warning", "Use dense tensors: `.to_tensor()`, or the values and the row lengths.")
def port_not_served(subject: AuditedGraph) -> Iterator[Hit]:
    """A signature takes or returns what TF Serving cannot carry.

    A server feeds and fetches by a tensor's name. A ragged or a sparse tensor has none, and a
    handle or a variant holds no data. Each request fails there, although `tf.saved_model.load`
    answers.
    """
    for name, signature in subject.signatures.items() if "serve" in subject.meta.tags else ():
        for side, infos in (("input", signature.inputs), ("output", signature.outputs)):
            for key, info in infos.items():
                if what := _uncarried(subject, info):
                    message = f"TF Serving cannot carry {side} {key} of signature {name}"
                    yield Hit(
                        f"{message}, which is {what}", "", next(iter(info.refs), Ref("")).node
                    )


@rule("SRV015", "warning", "Name the axes to squeeze, and give every branch the same rank.")
def rank_varies(subject: AuditedGraph) -> Iterator[Hit]:
    """The rank of an output depends on the request.

    A `Squeeze` that names no axis also drops an open size that happens to be 1, so a batch of one
    loses its batch axis. Clients then get another shape, and a server's batching fails. Branches
    that return different ranks have the same effect.
    """
    fetched = {
        ref: key
        for s in subject.signatures.values()
        for key, i in s.outputs.items()
        for ref in i.refs
    }

    def onward(use: Use) -> Iterator[Ref]:
        if describe(use.node.op).rank or use.node.op == "MatMul":
            refusing.append(use.node)
        elif has(use.node.op, _KEEPS_RANK) or use.node.op in _ALSO:
            ports = [use.slot] if use.node.op == "IdentityN" else range(len(use.node.outputs()))
            yield from (Ref(use.node.name, port) for port in ports)

    for frame, node in subject.serving.runs({"Squeeze", *BRANCH_OPS}.__contains__):
        for ref, cause in _varying(subject, frame, node):
            refusing: list[Node] = []
            reached = (t.ref for t in walk([FrameTensor(frame, ref)], onward) if not t.frame.parent)
            if keys := sorted(fetched[ref] for ref in reached if ref in fetched):
                yield at(frame.graph, node, f"{cause}, so the rank of output {keys[0]} varies")
            elif refusing and node.op == "Squeeze":
                yield at(frame.graph, node, f"{cause}, and {refusing[0].op} takes only one rank")


def _varying(subject: AuditedGraph, frame: Frame, node: Node) -> Iterator[tuple[Ref, str]]:
    if node.op == "Squeeze":
        shape = () if node.attr("squeeze_dims") else subject.shapes.input(frame, node, 0).shape
        for axis, size in enumerate(shape or ()):
            if isinstance(size, Symbolic) and size.factor == 1:
                lost = (
                    "a batch of one loses its batch axis"
                    if axis == 0
                    else f"axis {axis} goes when it is 1"
                )
                yield Ref(node.name), f"this Squeeze names no axis: {lost}"
                return
        return
    branches = [(subject.shapes.of(inner), inner.graph) for inner in frame.entered_by(node)]
    for ref in node.outputs():
        results = (facts[r.ref] for facts, graph in branches for r in graph.results[ref.port :][:1])
        ranks = {len(fact.shape) for fact in results if fact.shape is not None}
        if len(ranks) > 1 and subject.shapes.input(frame, node, 0).value is None:
            yield ref, "these branches return different ranks"


def _uncarried(subject: AuditedGraph, info: TensorInfo) -> str:
    if info.encoding == "composite" and info.source is not None:
        kind = info.source.composite_tensor.type_spec.type_spec_class_name.removesuffix("Spec")
        return f"a {kind}" if kind else "made of several tensors"
    if info.encoding != "dense":
        return "a SparseTensor"
    dtype = subject.meta.graph.dtype(info.refs[0])
    return f"a {dtypes.name(dtype)}" * (dtype in (dtypes.RESOURCE, dtypes.VARIANT))

"""Serving: what a model does, or carries, that an inference server should not."""

import math
import re
from collections.abc import Iterator
from functools import partial

from graphpass.analysis.control_flow import inside_control_flow
from graphpass.analysis.flow import origin
from graphpass.analysis.variables import is_mirror
from graphpass.analysis.write_backs import is_write_back
from graphpass.auditing.audited_graph import AuditedGraph
from graphpass.auditing.hit import Hit, at
from graphpass.auditing.rule import rule, transform
from graphpass.io.checkpoint import CheckpointIndex
from graphpass.ir import Graph, Node
from graphpass.ir.tensors import constant_bytes
from graphpass.ops import Trait, has
from graphpass.schema import dtypes
from graphpass.schema.families import VARIABLE_OPS

GRAPH_LIMIT_BYTES = 2**31
# Smaller weights are not worth a finding.
_LARGE_BYTES = 2**16
_LISTED_BYTES = 2**10

_INFERENCE = "Export the model with `training=False`, and serve only its inference signatures."
_GRADIENT = re.compile(r"\w+(Grad(V\d)?|BackpropFilter(V2)?)$|SymbolicGradient")


@rule("SRV001", "warning", _INFERENCE)
def live_dropout(subject: AuditedGraph) -> Iterator[Hit]:
    """A request runs dropout, or draws other random numbers.

    The same request then gets different answers. It is a note inside a conditional, which may be a
    learning phase that is off. Seed variables that nothing uses are not a finding.
    """
    guarded: dict[Graph, set[str]] = {}
    for frame, node in (
        subject.serving.runs(partial(has, traits=Trait.RANDOM)) if _serves(subject) else ()
    ):
        graph = frame.graph
        if graph not in guarded:
            guarded[graph] = inside_control_flow(graph)
        dropout = "dropout" in f"{graph.name}/{node.name}".lower()
        message = "dropout is live" if dropout else f"{node.op} draws random numbers"
        if node.name in guarded[graph] or frame.is_conditional:
            yield at(graph, node, f"{message} in a request that takes this branch", "note")
        else:
            yield at(graph, node, f"{message} in each request")


@rule("SRV002", "warning", _INFERENCE)
def training_op(subject: AuditedGraph) -> Iterator[Hit]:
    """A request runs an optimiser, a gradient, or batch normalisation in training mode.

    The weights then drift, or an answer depends on the other rows of its batch. Gradients alone,
    which explanations use, are a note.
    """
    training = Trait.OPTIMISER | Trait.BATCH_NORM
    ops = {op for op in subject.by_op if has(op, training) or _GRADIENT.match(op)}
    for graph, node in subject.serving.nodes if ops and _serves(subject) else ():
        if node.op not in ops or node.op in subject.meta.functions:
            continue
        if has(node.op, Trait.OPTIMISER):
            yield at(graph, node, f"a request trains the model with {node.op}")
        elif _GRADIENT.match(node.op):
            yield at(graph, node, "a request computes gradients", "note")
        elif node.attr("is_training") and not _has_no_statistics(graph, node):
            yield at(graph, node, "batch normalisation uses the statistics of the request's batch")


@rule("SRV003", "warning", "Keep state outside the model, or accept this in a baseline.")
def writes_state(subject: AuditedGraph) -> Iterator[Hit]:
    """A request writes a variable or a table.

    Answers then depend on earlier and concurrent requests, and on which server took them.
    """
    for frame, node in subject.serving.runs(_writes_state) if _serves(subject) else ():
        handle = origin(frame, node, 0)
        if is_write_back(frame.graph, node):
            continue
        if handle is None or not is_mirror(handle.node):
            yield at(frame.graph, node, f"a request changes the model's state with {node.op}")


@rule("SRV004", "note", f"Run {transform('prune')}, or export without the optimiser.")
def unused_weights(subject: AuditedGraph) -> Iterator[Hit]:
    """The variables and constants that no request uses take 64 KiB or more in all.

    A server loads them all the same. Optimiser slots are the usual case. Tensors under 1 KiB count
    towards the total, and are listed only if there is no larger one.
    """
    top, loaded = subject.meta.graph, subject.loading.names
    places = subject.nodes_of(*sorted(VARIABLE_OPS), "Const") if _serves(subject) else ()
    sizes = {
        node: _size(node)
        for graph, node in places
        if graph is top and node.name not in subject.served
        if (node.op == "Const") != (node.name in loaded) and node.attr("dtype") != dtypes.STRING
    }
    if (total := sum(sizes.values())) < _LARGE_BYTES:
        return
    largest = sorted(sizes, key=lambda node: -sizes[node])
    # Without a signature, prune would have nothing to keep.
    repair = "prune" if subject.meta.signatures or subject.model.kind != "savedmodel" else ""
    fix = f"Run {transform('prune')}, or export without the optimiser."
    for node in [node for node in largest if sizes[node] >= _LISTED_BYTES] or largest:
        message = "this variable is loaded, and no request uses it"
        if node.op == "Const":
            message = "no request uses this constant"
        yield at(top, node, f"{message} ({total:,} bytes in all)", fix=fix, repair=repair)


@rule("SRV005", "note", "Share one variable or constant between its users.")
def duplicated_weights(subject: AuditedGraph) -> Iterator[Hit]:
    """A tensor of 64 KiB or more is stored more than once.

    Constants are compared by content, and checkpoint entries by shape and checksum.
    """
    alike: dict[tuple[int, int], list[tuple[Graph, Node]]] = {}
    for graph, node in subject.nodes_of("Const"):
        if (size := _size(node)) >= _LARGE_BYTES:
            alike.setdefault((node.attr("dtype"), size), []).append((graph, node))
    for places in alike.values():
        seen = set()
        for graph, node in places if len(places) > 1 else ():
            content = node.attrs["value"].tensor.tensor_content
            if (digest := hash(content)) in seen and content:
                yield at(graph, node, "another constant has the same content")
            seen.add(digest)
    if isinstance(subject.checkpoint, CheckpointIndex):
        first: dict[tuple[int, int, int], str] = {}
        for key, entry in subject.checkpoint.entries.items():
            mark = (entry.dtype, entry.size, entry.crc32c)
            if entry.size >= _LARGE_BYTES and first.setdefault(mark, key) != key:
                yield Hit("another tensor of the checkpoint has the same content", "", key)


@rule("SRV006", "warning", "Keep the weights in variables instead of freezing them.")
def graph_near_limit(subject: AuditedGraph) -> Iterator[Hit]:
    """The graph takes more than three quarters of the 2 GiB that a protobuf may have.

    Optimisers copy and fold constants while loading, and fail when the graph passes the limit.
    """
    model = subject.model
    if subject.first:
        on_disk = model.files.proto if not model.text else None
        size = on_disk.stat().st_size if on_disk else subject.meta.graph_source.ByteSize()
        if size > 0.75 * GRAPH_LIMIT_BYTES:
            yield Hit(f"the graph takes {size / GRAPH_LIMIT_BYTES:.0%} of the 2 GiB limit")


@rule("SRV007", "warning", "Export the model with `signatures=`, or with `model.export`.")
def no_signature(subject: AuditedGraph) -> Iterator[Hit]:
    """A SavedModel that is tagged for serving has no signature.

    TF Serving loads it, and has nothing to call.
    """
    if "serve" in subject.meta.tags and subject.model.kind == "savedmodel":
        yield from () if subject.meta.signatures else [Hit("the model has no signature")]


def _serves(subject: AuditedGraph) -> bool:
    return "serve" in subject.meta.tags or not {"train", "eval"} & set(subject.meta.tags)


def _writes_state(op: str) -> bool:
    """Optimisers and random draws are other rules', and filling a table again changes nothing."""
    return has(op, Trait.CHANGES_STATE) and not has(
        op, Trait.OPTIMISER | Trait.RANDOM | Trait.FILLS_TABLE
    )


def _has_no_statistics(graph: Graph, node: Node) -> bool:
    """Keras 2 computes layer normalisation as a training batch norm over [1, rows, width, 1]."""
    source = graph.nodes.get(node.inputs[0].node) if node.inputs else None
    return node.attr("data_format") == "NCHW" and source is not None and source.op == "Reshape"


def _size(node: Node) -> int:
    if node.op == "Const":
        return constant_bytes(node)
    shape, dtype = node.attr("shape"), node.attr("dtype")
    if not isinstance(shape, tuple) or None in shape or not isinstance(dtype, int):
        return 0
    return int(math.prod(shape)) * dtypes.size(dtype)

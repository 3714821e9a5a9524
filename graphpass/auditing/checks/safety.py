"""Safety: what a model could do to the machine that loads it."""

import os
from collections.abc import Iterator
from pathlib import Path

from graphpass.auditing.audited_graph import AuditedGraph
from graphpass.auditing.hit import Hit, at
from graphpass.auditing.paths import fixed_path
from graphpass.auditing.rule import REVIVE, rule
from graphpass.ops import Trait, describe, has
from graphpass.schema.ops import op_defs
from graphpass.schema.releases import releases_lacking

_DISTRUST = "Do not load the model unless you trust its author; export it without this op."
_AS_ASSET = "Export the file as an asset, with `tf.saved_model.Asset` or `assets_collection`."


@rule("SAF001", "error", _DISTRUST)
def writes_files(subject: AuditedGraph) -> Iterator[Hit]:
    """An op can write files, in any function, reachable or not.

    A model runs with the rights of its server. A standard saver is not a finding: a checkpoint op
    counts only if loading or a request can run it, or if it writes elsewhere than it is told.
    """
    yield from _hazards(subject, "write")


@rule("SAF002", "error", _DISTRUST)
def reads_files(subject: AuditedGraph) -> Iterator[Hit]:
    """An op can read files other than the model's own assets and checkpoint.

    It can return any file of the server to a client. A path that was fixed at export is also
    unlikely to exist where the model is deployed.
    """
    for hit in _hazards(subject, "read"):
        path, is_table = _fixed_path(subject, hit)
        if path:
            fix = (
                _AS_ASSET if is_table else f"{_AS_ASSET} If it is not the model's own: {_DISTRUST}"
            )
            hit = hit._replace(message=f"{hit.message}: the fixed path {path}", fix=fix)
        yield hit


@rule("SAF003", "error", "Replace the `tf.py_function` or `tf.numpy_function` by TensorFlow ops.")
def calls_python(subject: AuditedGraph) -> Iterator[Hit]:
    """An op calls back into Python.

    The callback is not saved with the model. In another process the op fails, or calls whichever
    function is registered there under the same token.
    """
    yield from _hazards(subject, "python")


@rule("SAF004", "error", _DISTRUST)
def uses_network(subject: AuditedGraph) -> Iterator[Hit]:
    """An op can open network connections.

    It can send requests and weights to another machine, or accept work from one.
    """
    yield from _hazards(subject, "network")


@rule("SAF005", "error", _DISTRUST)
def hidden_graph(subject: AuditedGraph) -> Iterator[Hit]:
    """An op runs a graph that is held in a tensor.

    No static check can see what that graph does.
    """
    yield from _hazards(subject, "opaque")


@rule("SAF006", "error", "Link the op's library into the server, and accept it in a baseline.")
def unknown_op(subject: AuditedGraph) -> Iterator[Hit]:
    """An op is neither part of stock TensorFlow nor a function of the model.

    The model loads only where a library registers the op, and nothing is known of what it does.
    """
    for op, places in subject.by_op.items():
        # An op that was removed is known to the releases before; RUN001 covers the others.
        known = op in op_defs() or (subject.runtime is not None and releases_lacking(op))
        if not known and op not in subject.meta.functions:
            is_idle = all(g.name and g.name not in subject.anything.paths for g, _ in places)
            repair = REVIVE * (is_idle and subject.model.kind == "savedmodel")
            message = f"{op} is not an op of stock TensorFlow"
            yield from (at(graph, node, message, repair=repair) for graph, node in places)


@rule("SAF007", "error", "Replace the link or the path by a copy of the file inside the model.")
def leaves_folder(subject: AuditedGraph) -> Iterator[Hit]:
    """An asset's path, or a symbolic link among the model's files, leads out of its folder.

    Loading the model then reads a file of the author's choosing on the server.
    """
    for hazard in subject.hazards:
        if hazard.op == "asset":
            yield Hit(f"the asset path {hazard.node} leaves the assets folder")
    folder = subject.model.files.folder
    if folder is None or not subject.first:
        return
    inside = os.path.realpath(folder)
    for parent, folders, files in os.walk(folder):
        folders.sort()
        for path in (Path(parent, name) for name in sorted((*folders, *files))):
            if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(inside):
                yield Hit(f"{path.relative_to(folder)} is a link to {path.readlink()}")


@rule("SAF008", "error", _DISTRUST)
def ends_process(subject: AuditedGraph) -> Iterator[Hit]:
    """An Abort op can end the process that runs the model.

    That takes every other model of the server down too. An `Assert` fails only its request.
    """
    yield from _hazards(subject, "abort")


def _fixed_path(subject: AuditedGraph, hit: Hit) -> tuple[str, bool]:
    """The file that the op reads if a constant names it, and whether that only fills a table."""
    node = subject.meta.functions.get(hit.function, subject.meta.graph).nodes.get(hit.node)
    if node is None or not (slots := describe(node.op).paths):
        return "", False
    frames = (frame for frame, one in subject.anything.runs(node.op.__eq__) if one is node)
    paths = (fixed_path(subject, frame, node, slots[0]) for frame in frames)
    return next(filter(None, paths), ""), has(node.op, Trait.FILLS_TABLE)


def _hazards(subject: AuditedGraph, kind: str) -> Iterator[Hit]:
    for hazard in subject.hazards:
        if hazard.kind == kind and hazard.op != "asset":
            yield Hit(f"{hazard.op} {hazard.effect}", hazard.function, hazard.node)

"""Which file an op's operand names: one of the model's assets, or a path fixed at export."""

import os
from pathlib import Path

from graphpass.analysis.flow import Frame, FrameTensor, origin, trace
from graphpass.auditing.audited_graph import AuditedGraph
from graphpass.ir import Node
from graphpass.ir.tensors import constant_values
from graphpass.ops import Trait, has
from graphpass.schema.families import VARIABLE_OPS

_MOST_STEPS = 8


def asset_file(subject: AuditedGraph, frame: Frame, node: Node, slot: int) -> Path | None:
    """The asset, if it is a plain file inside the model's folder."""
    found, folder = _behind(subject, frame, node, slot), subject.model.files.folder
    name = dict(subject.meta.assets).get(found.ref) if found and not found.frame.parent else None
    if name is None or folder is None or "\0" in name:
        return None
    path = folder / "assets" / name
    is_inside = Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))
    return path if is_inside and path.is_file() else None


def fixed_path(subject: AuditedGraph, frame: Frame, node: Node, slot: int) -> str:
    """The text of the constant, if no loader replaces it."""
    found = _behind(subject, frame, node, slot)
    if found is None or (not found.frame.parent and found.ref in dict(subject.meta.assets)):
        return ""
    (text, *_) = constant_values(found.node) or (None,)
    return text.decode(errors="replace") if isinstance(text, bytes) else ""


def _behind(subject: AuditedGraph, frame: Frame, node: Node, slot: int) -> FrameTensor | None:
    """Where the operand comes from, also through a variable that loading assigns once."""
    assets = dict(subject.meta.assets)
    for _ in range(_MOST_STEPS):
        if slot >= len(node.inputs):
            break
        for found in trace(FrameTensor(frame, node.inputs[slot]), exact=False):
            if found.ref in assets and not found.frame.parent:
                break
        if found.ref.node not in found.frame.graph.nodes:
            break
        if found.node.op not in VARIABLE_OPS:
            return found
        writers = [
            (inner, writer)
            for inner, writer in subject.loading.runs(lambda op: has(op, Trait.ASSIGNS))
            if (target := origin(inner, writer, 0)) and target.node is found.node
        ]
        if len(writers) != 1:
            break
        (frame, node), slot = writers[0], 1
    return None

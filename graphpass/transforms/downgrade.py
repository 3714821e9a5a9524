"""The `downgrade` pass."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from graphpass.errors import NotApplicableError, OptionError
from graphpass.ir import Graph, Node, Ref
from graphpass.ir.attrs import decode_attr
from graphpass.rules.runtime import is_hint, span
from graphpass.schema import dtypes
from graphpass.schema.releases import releases, releases_lacking
from graphpass.transforms.job import Job, Outcome, place
from graphpass.transforms.rewrite import Rewrite, standing_for
from graphpass.wording import counted, listed, printable


def downgrade(job: Job, *, runtime: str) -> Outcome:
    """Rewrite the ops and attributes that an older TensorFlow lacks, or say which cannot be."""
    release = ".".join(runtime.removeprefix("v").split(".")[:2])
    if release not in releases():
        raise OptionError(
            f"runtime is {printable(runtime)}; give a release from {releases()[0]} to "
            f"{releases()[-1]}"
        )
    ops: Counter[str] = Counter()
    attrs: Counter[str] = Counter()
    obstacles: dict[str, str] = {}

    def older(graph: Graph) -> Graph:
        rewrite = Rewrite(graph, job.pinned(graph))
        for node in graph.nodes.values():
            new = None if node.op in job.meta.functions else node
            if new and release in releases_lacking(node.op):
                ops[node.op] += 1
                if (new := _OLDER_OPS.get(node.op, lambda _: None)(node)) is None:
                    cause = f"the op {node.op} ({span(releases_lacking(node.op))})"
                    obstacles.setdefault(cause, place(graph, node))
            if new is None:
                continue
            lacking = [key for key in new.attrs if release in releases_lacking(new.op, key)]
            needed = [key for key in lacking if not _is_idle(new, key)]
            attrs.update(f"{node.op}.{key}" for key in lacking)
            if needed and new.op == "TopKV2" and node.name not in job.pinned(graph):
                new = _top_k_in_int32(rewrite, new)
            elif needed:
                cause = f"the attribute {needed[0]} of {new.op}, set to {new.attr(needed[0])}"
                obstacles.setdefault(printable(cause), place(graph, node))
            if (new := new.without_attrs(*lacking)) is not node:
                rewrite.put(new)
        return rewrite.finish()

    model = job.rewritten(older)
    if obstacles:
        causes = listed((f"{cause}, at {where}" for cause, where in obstacles.items()), 5)
        raise NotApplicableError(
            f"TensorFlow {release} lacks, and has no equal for, {causes}; serve with a newer "
            "release, or export the model without that"
        )
    if model is job.model:
        return Outcome(model, f"TensorFlow {release} has every op and attribute of the model")
    done = [f"replaced {counted(ops.total(), 'node')} ({listed(ops, 4)})"] if ops else []
    done += [f"removed {counted(attrs.total(), 'attribute')} ({listed(attrs, 4)})"] if attrs else []
    return Outcome(model, " and ".join(done))


def _is_idle(node: Node, key: str) -> bool:
    """Whether the node computes the same without the attribute."""
    default = node.spec.defaults.get(key) if node.spec else None
    if key == "bad_indices_policy" and node.attr(key) == "DEFAULT":
        return True
    return is_hint(node.op, key) or (default is not None and decode_attr(default) == node.attr(key))


def _top_k_in_int32(rewrite: Rewrite, node: Node) -> Node:
    values, k = node.inputs
    if node.attr("Tk") != dtypes.INT32:
        k = rewrite.add(node, "k", "Cast", k, SrcT=node.attr("Tk"), DstT=dtypes.INT32)
    if (wanted := node.attr("index_type")) != dtypes.INT32:
        indices = Ref(node.name, 1)
        cast = rewrite.add(node, "indices", "Cast", indices, SrcT=dtypes.INT32, DstT=wanted)
        rewrite.forward[indices] = cast
    return replace(node, inputs=(values, k))


def _no_op(node: Node) -> Node:
    """It keeps its place among the control edges."""
    return standing_for(node, "NoOp")


def _unsorted(node: Node) -> Node:
    types = {key: node.attr(key) for key in ("T", "Tindices", "Tnumsegments")}
    return standing_for(node, f"Unsorted{node.op.removesuffix('V2')}", node.inputs, **types)


def _plain_convolution(node: Node) -> Node | None:
    strides, first = node.attr("strides"), node.attr("data_format") == "CHANNELS_FIRST"
    if len(strides) != 4 or node.attr("batch_dims") != 1 or node.attr("groups") != 1:
        return None
    return standing_for(
        node,
        "Conv2D",
        node.inputs,
        data_format="NCHW" if first else "NHWC",
        dilations=node.attr("dilations") or (1, 1, 1, 1),
        **{key: node.attr(key) for key in ("T", "strides", "padding", "explicit_paddings")},
    )


_OLDER_OPS: dict[str, Callable[[Node], Node | None]] = {
    "DisableCopyOnRead": _no_op,
    "SyncDevice": _no_op,
    "SegmentSumV2": _unsorted,
    "SegmentProdV2": _unsorted,
    "Conv": _plain_convolution,
}

"""The `downgrade` pass."""

from collections import Counter
from collections.abc import Callable

from graphpass import edit
from graphpass.auditing.checks.runtime import is_hint, span
from graphpass.edit.context import PassContext
from graphpass.edit.views import ir_node
from graphpass.ir.attrs import decode_attr
from graphpass.messages.errors import NotApplicableError, OptionError
from graphpass.messages.wording import counted, listed, printable
from graphpass.schema.releases import releases, releases_lacking
from graphpass.transforms.outcome import Outcome


def downgrade(context: PassContext, *, runtime: str) -> Outcome:
    """Rewrite the ops and attributes that an older TensorFlow lacks, or say which cannot be.

    `runtime` is a release, such as 2.8. Attributes that it lacks are removed where they change
    nothing. `DisableCopyOnRead`, `SyncDevice`, `SegmentSumV2`, `SegmentProdV2`, a plain `Conv`, and
    `TopKV2` with other index types are rewritten. Anything else that `audit --runtime` finds is
    refused by name.
    """
    release = ".".join(runtime.removeprefix("v").split(".")[:2])
    if release not in releases():
        raise OptionError(
            f"runtime is {printable(runtime)}; give a release from {releases()[0]} to "
            f"{releases()[-1]}"
        )
    ops: Counter[str] = Counter()
    attrs: Counter[str] = Counter()
    obstacles: dict[str, str] = {}
    editors = edit.editors(context)
    for editor in editors:
        for node in editor.nodes.values():
            new = None if node.op in context.meta.functions else node
            if new and release in releases_lacking(node.op):
                ops[node.op] += 1
                if (new := _OLDER_OPS.get(node.op, lambda _: None)(node)) is None:
                    cause = f"the op {node.op} ({span(releases_lacking(node.op))})"
                    obstacles.setdefault(cause, node.location)
            if new is None:
                continue
            lacking = [k for k in ir_node(new).attrs if release in releases_lacking(new.op, k)]
            needed = [key for key in lacking if not _is_redundant(new, key)]
            attrs.update(f"{node.op}.{key}" for key in lacking)
            if needed and new.op == "TopKV2" and not node.is_exported:
                new = _top_k_in_int32(editor, node)
            elif needed:
                cause = f"the attribute {needed[0]} of {new.op}, set to {new.attr(needed[0])}"
                obstacles.setdefault(printable(cause), node.location)
            editor.replace(node, new.copy(without=lacking) if lacking else new)
    if obstacles:
        causes = listed((f"{cause}, at {where}" for cause, where in obstacles.items()), 5)
        raise NotApplicableError(
            f"TensorFlow {release} lacks, and has no equal for, {causes}; serve with a newer "
            "release, or export the model without that"
        )
    if (model := edit.apply(context, editors)) is context.model:
        return Outcome(model, f"TensorFlow {release} has every op and attribute of the model")
    done = [f"replaced {counted(ops.total(), 'node')} ({listed(ops, 4)})"] if ops else []
    done += [f"removed {counted(attrs.total(), 'attribute')} ({listed(attrs, 4)})"] if attrs else []
    return Outcome(model, " and ".join(done))


def _is_redundant(view: edit.Node, key: str) -> bool:
    """Whether the node computes the same without the attribute."""
    node = ir_node(view)
    default = node.spec.defaults.get(key) if node.spec else None
    if key == "bad_indices_policy" and node.attr(key) == "DEFAULT":
        return True
    return is_hint(node.op, key) or (default is not None and decode_attr(default) == node.attr(key))


def _top_k_in_int32(editor: edit.Editor, node: edit.Node) -> edit.Node:
    values, k = node.inputs
    if (given := node.attr("Tk")) != "int32":
        (k,) = editor.add(node, "k", edit.op("Cast", k, SrcT=given, DstT="int32")).outputs
    if (wanted := node.attr("index_type")) != "int32":
        indices = node.outputs[1]
        cast = edit.op("Cast", indices, DstT=wanted).copy(SrcT="int32")
        editor.redirect(indices, editor.add(node, "indices", cast))
    return node.copy(inputs=(values, k))


def _no_op(node: edit.Node) -> edit.Node:
    """It keeps its place among the control edges."""
    return node.copy("NoOp", inputs=())


def _unsorted(node: edit.Node) -> edit.Node:
    types = {key: node.attr(key) for key in ("T", "Tindices", "Tnumsegments")}
    return node.copy(f"Unsorted{node.op.removesuffix('V2')}", **types)


def _plain_convolution(node: edit.Node) -> edit.Node | None:
    strides, first = node.attr("strides"), node.attr("data_format") == "CHANNELS_FIRST"
    if len(strides) != 4 or node.attr("batch_dims") != 1 or node.attr("groups") != 1:
        return None
    return node.copy(
        "Conv2D",
        data_format="NCHW" if first else "NHWC",
        dilations=node.attr("dilations") or (1, 1, 1, 1),
        **{key: node.attr(key) for key in ("T", "strides", "padding", "explicit_paddings")},
    )


_OLDER_OPS: dict[str, Callable[[edit.Node], edit.Node | None]] = {
    "DisableCopyOnRead": _no_op,
    "SyncDevice": _no_op,
    "SegmentSumV2": _unsorted,
    "SegmentProdV2": _unsorted,
    "Conv": _plain_convolution,
}

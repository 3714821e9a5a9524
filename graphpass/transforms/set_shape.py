"""The `set-shape` pass."""

from collections.abc import Iterator, Mapping
from typing import Any

from graphpass import edit
from graphpass.analysis.control_flow import inside_control_flow
from graphpass.analysis.shapes import (
    Dims,
    Fact,
    Shapes,
    divide,
    equal,
    infer_shapes,
    product,
    symbol,
)
from graphpass.auditing.requirements import unmet_by
from graphpass.edit import Interface
from graphpass.edit.context import PassContext
from graphpass.edit.interface import flat_view
from graphpass.edit.views import ref_of
from graphpass.ir import Node
from graphpass.ir.attrs import Shape, admits
from graphpass.messages.errors import NotApplicableError, OptionError
from graphpass.messages.wording import listed, printable, shape_text
from graphpass.transforms.batch_opening import open_rows
from graphpass.transforms.choosing import chosen, inputs, require_some, scope_text, with_key
from graphpass.transforms.outcome import Outcome


def set_shape(context: PassContext, /, signature: str = "", **shapes: Any) -> Outcome:
    """Change or fix the sizes of inputs, as in `set-shape(x=(None, 384, 384, 3))`.

    None leaves a size open. A fixed batch that changes is opened as by `open-batch`. A node that
    has an old size built in, such as the reshape before a dense layer, is refused by name.
    """
    require_some(shapes, "set-shape(x=(None, 384, 384, 3))")
    faces, wanted = chosen(context, signature), dict[Interface, dict[str, Shape]]()
    for name, value in shapes.items():
        for face, key in with_key(faces, inputs, name):
            old, new = face.inputs[key].shape, _shape(name, value)
            if old is not None and len(old) != len(new):
                raise OptionError(
                    f"{printable(key)} has the shape {shape_text(old)}; give {len(old)} sizes"
                )
            if new != old:
                wanted.setdefault(face, {})[key] = new
    for face, own in wanted.items():
        _resize(face, own)
    if not wanted:
        return Outcome(context.model, "the inputs have those shapes")
    told = listed(f"{key} to {shape_text(shape)}" for key, shape in own.items())
    return Outcome(edit.apply_interfaces(context, wanted), f"set {told}{scope_text(wanted)}")


def _shape(name: str, value: Any) -> tuple[int | None, ...]:
    sizes = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not all(size is None or (type(size) is int and -1 <= size < 2**31) for size in sizes):
        raise OptionError(f"{printable(name)} is {printable(value)}; write it like (None, 384, 3)")
    return tuple(None if size == -1 else size for size in sizes)


def _resize(face: Interface, shapes: Mapping[str, Shape]) -> None:
    old = {key: face.inputs[key].shape for key in shapes}
    pairs = [(was, now) for key, now in shapes.items() if (was := old[key]) and now]
    if any(not admits(was[1:], now[1:]) for was, now in pairs):
        _require_free_sizes(face, shapes)
    if batch := next((was[0] for was, now in pairs if was[0] not in (None, now[0])), None):
        rows = [key for key, one in face.inputs.items() if one.shape and one.shape[0] == batch]
        if any(not admits(was[1:], now[1:]) for was, now in pairs) or {*rows} - {*shapes}:
            raise NotApplicableError(
                "a fixed batch changes for all inputs at once, and apart from other sizes; put "
                "`-p open-batch` first"
            )
        open_rows(face, rows, batch)
    else:
        _require_taken(face, shapes)
    for key, shape in shapes.items():
        face.set_shape(key, shape)


def _require_free_sizes(face: Interface, shapes: Mapping[str, Shape]) -> None:
    """A reshape to built-in sizes would fail, or, far worse, make other rows of the same data."""
    before, after = _facts(face, {}), _facts(face, shapes)
    for node in (node for node in face.nodes if node.op in ("Reshape", "EnsureShape")):
        data, sizes, result = map(ref_of, (node.inputs[0], node.inputs[-1], node.outputs[0]))
        was, now, gave = before[data].shape, after[data].shape, before[result].shape
        if was == now or was is None or gave is None:
            continue
        if node.op == "EnsureShape":
            fits = admits(node.attr("shape"), after[data].sizes)
        elif (told := after[sizes].value) is None or told != before[sizes].value:
            continue
        else:
            fits = now is not None and -1 in told and _takes_change(was, now, gave, told.index(-1))
        if not fits:
            raise NotApplicableError(
                f"{node.location} has the sizes {shape_text(before[result].sizes)} built in, and "
                f"would get {shape_text(after[data].sizes)}; cut before it with `-p expose` and "
                "`-p prune --outputs KEY`"
            )


def _require_taken(face: Interface, shapes: Mapping[str, Shape]) -> None:
    """A node in a branch is left to the audit, as the branch may be for other sizes."""
    before, after, graph = _facts(face, {}), _facts(face, shapes), flat_view(face).graph
    inside = inside_control_flow(graph)
    for view in (view for view in face.nodes if view.name not in inside):
        node = graph.nodes[view.name]
        for fault in _faults(node, after):
            if not any(_faults(node, before)):
                raise NotApplicableError(
                    f"at those sizes, {view.location} {fault}; give sizes that it takes, or cut "
                    "before it with `-p expose` and `-p prune --outputs KEY`"
                )


def _faults(node: Node, known: Shapes) -> Iterator[str]:
    for found in unmet_by(node, known):
        if isinstance(found, str):
            yield found
        elif isinstance(found.first, int) and isinstance(found.second, int):
            yield f"needs equal {found.what}, and gets {found.first} and {found.second}"


def _facts(face: Interface, given: Mapping[str, Shape]) -> Shapes:
    view = flat_view(face)
    stated = {key: given.get(key, tensor.shape) for key, tensor in face.inputs.items()}
    known = {
        ref_of(face.inputs[key]): Fact(_symbolic(key, shape))
        for key, shape in stated.items()
        if shape is not None
    }
    return infer_shapes(view.context.meta, view.graph, known, recorded=False)


def _symbolic(key: str, shape: tuple[int | None, ...]) -> Dims:
    return tuple(symbol(f"{key}[{at}]") if size is None else size for at, size in enumerate(shape))


def _takes_change(was: Dims, now: Dims, gave: Dims, free: int) -> bool:
    """Whether the axes that change are among those that the one free size is made of."""
    changed = [at for at, pair in enumerate(zip(was, now, strict=False)) if not equal(*pair)]
    if not changed:
        return True
    ahead, behind = product(was[: changed[0]]), product(was[changed[-1] + 1 :])
    return None not in (
        divide(ahead, product(gave[:free])),
        divide(behind, product(gave[free + 1 :])),
    )

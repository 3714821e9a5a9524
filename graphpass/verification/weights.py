"""Finding changed weights directly, since no feed reaches every row of an embedding."""

import contextlib
import filecmp
import zlib
from collections.abc import Iterator
from pathlib import Path

from graphpass.io.tensor_data import constant_array
from graphpass.io.write import companions
from graphpass.ir import Model, Node, Origin
from graphpass.ir.tensors import constant_tensor, tensor_shape
from graphpass.runtime import ChildError
from graphpass.schema.families import VARIABLE_OPS
from graphpass.verification.pairing import counterparts
from graphpass.verification.subject import Subject, loaded


def changed_weights(before: Subject, after: Subject, timeout: float) -> list[str]:
    """The constants, variables and assets in use that kept their name but not their value.

    A value that merely went to another name, as happens between two exports, does not count.
    """
    changed = [f"constant {name}" for name in _constants(before, after)]
    old, new = _data_files(before.model), _data_files(after.model)
    differing = {
        path
        for path in old.keys() | new.keys()
        if not (path in old and path in new and filecmp.cmp(old[path], new[path], shallow=False))
    }
    assets = {Path("model", "assets", name) for _, name in before.meta.assets}
    changed += [f"asset {path.name}" for path in sorted(differing & assets & new.keys())]
    if differing - assets:
        # A v1 loader that refuses the model has been reported already.
        with contextlib.suppress(ChildError):
            changed += [f"variable {name}" for name in _variables(before, after, timeout)]
    return changed


def _constants(before: Subject, after: Subject) -> Iterator[str]:
    old, new = (
        {Origin(graph.name, n.name): n for graph, n in subject.nodes() if n.op == "Const"}
        for subject in (before, after)
    )
    pairs = counterparts(before.meta, after.meta)
    suspects = {}
    for place, node in new.items():
        original = old.get(pairs.get(place, place))
        if original and original.attrs.get("value") != node.attrs.get("value"):
            was, now = _digest(original), _digest(node)
            if was[:2] == now[:2] and was != now:
                suspects[original.name] = was
    if suspects:
        # One value may stand in many constants, so it is the counts that must hold.
        olds, news = ([_digest(node) for node in side.values()] for side in (old, new))
        yield from (name for name, was in suspects.items() if news.count(was) < olds.count(was))


def _digest(node: Node) -> tuple[int, tuple[int, ...], int]:
    tensor = constant_tensor(node)
    if tensor is None:
        return 0, (), 0
    array = constant_array(tensor)
    if array is None:
        content = tensor.SerializeToString(deterministic=True)
    else:
        content = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
    return tensor.dtype, tensor_shape(tensor), zlib.crc32(content)


def _data_files(model: Model) -> dict[Path, Path]:
    return {
        place: path for place, path in companions(model, Path("model")).items() if path.is_file()
    }


def _variables(before: Subject, after: Subject, timeout: float) -> list[str]:
    digests = []
    for subject in (before, after):
        names = [n.name for graph, n in subject.nodes() if n.op in VARIABLE_OPS and not graph.name]
        # TF2 keeps an asset's path in a variable, and each model is loaded from its own folder.
        top = subject.meta.graph
        users = (
            top.nodes[u] for ref, _ in subject.meta.assets for u in top.consumers.get(ref.node, ())
        )
        paths = {node.inputs[0].node for node in users if node.op == "AssignVariableOp"}
        names = [name for name in names if name not in paths]
        with loaded(subject, "v1", timeout) as model:
            digests.append(model.runner.digests(names))
    old, new = digests
    moved = sorted(old.values()) == sorted(new.values())
    return [] if moved else [name for name in old if new.get(name, old[name]) != old[name]]

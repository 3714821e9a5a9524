"""For each node of a page, the name by which a command takes its tensors."""

from graphpass.analysis.tensor_paths import TensorPaths
from graphpass.pictures.scene import NOT_SERVING, Scene


def tensor_prefixes(scene: Scene) -> dict[int, str | None]:
    """What goes before an item's name, or None inside a loop or branch. Others are not served."""
    top = scene.tops[0]
    if top not in scene.metas:
        return {}
    members = scene.sheets[top].items.items()
    paths = TensorPaths(
        scene.metas[top], {name for name, at in members if scene.items[at].frame != NOT_SERVING}
    )
    found: dict[int, str | None] = {}
    for path, frame, node, inside in paths.nodes.values():
        index = scene.find(top, frame.graph.name, node.name)
        if index is not None and found.get(index) is None:
            found[index] = None if inside else paths.unique(path).removesuffix(node.name)
    return found

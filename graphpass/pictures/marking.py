"""The scene of a diff: AFTER, marked with what changed."""

from collections import Counter
from collections.abc import Mapping

from graphpass.diffing import Change, Detail, Diff, Place
from graphpass.diffing.align import Alignment
from graphpass.diffing.compare import UNUSED as UNUSED_DETAIL
from graphpass.diffing.grouping import is_only_waiting
from graphpass.diffing.labelled_graph import CONTROL
from graphpass.diffing.minor_changes import side_effects
from graphpass.diffing.result import alignments_of
from graphpass.ir import Node
from graphpass.pictures.replicas import placement_attrs
from graphpass.pictures.scene import (
    UNUSED,
    Item,
    Link,
    Scene,
    Sheet,
    add_metagraph,
    fixed_nodes,
    new_item,
)
from graphpass.pictures.weights import mark_weights
from graphpass.render.changes import weight_kind


def diff_scene(diff: Diff) -> tuple[Scene, Mapping[tuple[object, ...], int]]:
    """AFTER with the nodes that BEFORE lost, and the item for each `change_key` of a node."""
    scene = Scene()
    found: dict[tuple[object, ...], int] = {}
    alignments = sorted(alignments_of(diff), key=lambda a: "serve" not in a.after.meta.tags)
    for alignment in alignments:
        meta = alignment.after.meta
        suffix = f" [{','.join(meta.tags)}]" if len(alignments) > 1 else ""
        sheets = add_metagraph(scene, meta, suffix)
        news = {
            vertex: sheets[function].items[name]
            for function, members in alignment.after.nodes.items()
            for name, vertex in members.items()
        }
        olds = _add_removed(scene, alignment, sheets, news)
        for function, members in alignment.before.nodes.items():
            scene.was |= {
                (meta.tags, function, n): olds[v] for n, v in members.items() if v in olds
            }
        for new, old in enumerate(alignment.backward):
            if old >= 0 and new in news:
                item, name = scene.items[news[new]], alignment.before.vertices[old].name
                item.old_name = name * (name != item.node.name)
        for old, new, change in alignment.findings:
            if change.subject == "node":
                index = news[new] if new >= 0 else olds[old]
                found[meta.tags, change.before, change.after] = index
                _mark(scene, index, change)
                if change.kind == "changed":
                    _mark_links(scene, alignment, old, index, olds)
                if old >= 0 and new >= 0:
                    _spell_out(scene.items[index], alignment.before.node(old))
            elif change.subject == "function" and change.kind == "added":
                sheets[change.place.name].status = "added"
    for change, aside in zip(diff.changes, side_effects(diff), strict=True):
        if aside and change.subject == "node":
            scene.items[found[change_key(change)]].minor = True
    _weigh_as_planned(scene)
    if diff.weights and alignments:
        mark_weights(scene, diff.weights, alignments[0].before.meta, alignments[0].after.meta)
    scene.changes = Counter({kind: count for kind, count in diff.counts.items() if kind != "same"})
    scene.changes.update(map(weight_kind, diff.weights))
    return scene, found


def change_key(change: Change) -> tuple[tuple[str, ...], Place | None, Place | None]:
    return change.tags, change.before, change.after


def _weigh_as_planned(scene: Scene) -> None:
    """What a conversion adds on the host is no part of the model's work, as in its plan."""
    if any(sheet.cluster and sheet.status == "added" for sheet in scene.sheets):
        for item in scene.items:
            if item.status == "added" and not scene.sheets[item.sheet].cluster:
                scene.total_work, item.work = scene.total_work - item.work, 0


def _mark(scene: Scene, index: int, change: Change) -> None:
    item = scene.items[index]
    item.kinds += (change.kind,)
    if change.kind != "changed" or item.status != "moved" or not is_only_waiting(change):
        item.status, item.minor = change.kind, is_only_waiting(change)
    if UNUSED_DETAIL in change.details:
        item.frame, item.minor = UNUSED, True
        item.notes += ("No result depended on it.",)
    else:
        item.details += change.details
    if (was := change.before) and change.kind == "moved":
        item.moved, item.moving_details = True, len(item.details)
        item.notes += (f"Moved from {was.function or 'the top-level graph'}.",)


def _spell_out(item: Item, before: Node) -> None:
    """Give placements in words, and all control inputs where a change has only the difference."""
    old, new = (
        placement_attrs(node) | {CONTROL: "\n".join(node.controls) or None}
        for node in (before, item.node)
    )
    item.details = tuple(
        Detail(d.field, old.get(d.field, d.before), new.get(d.field, d.after)) for d in item.details
    )


def _add_removed(
    scene: Scene, alignment: Alignment, sheets: dict[str, Sheet], news: Mapping[int, int]
) -> dict[int, int]:
    """Add the nodes that are gone, and return the item that stands for each node of BEFORE."""
    before, forward = alignment.before, alignment.forward
    olds = {old: news[new] for old, new in enumerate(forward) if new in news}
    numbers = {sheet: number for number, sheet in enumerate(scene.sheets)}
    removed = []
    for graph in before.meta.graphs():
        gone = [v for v in before.nodes[graph.name].values() if forward[v] < 0]
        if not gone:
            continue
        if (partner := forward[before.functions[graph.name]]) >= 0:
            sheet = sheets[alignment.after.vertices[partner].name]
        else:
            sheet = Sheet(graph.name, graph.name, status="removed")
            numbers[sheet] = len(scene.sheets)
            scene.sheets.append(sheet)
        fixed = fixed_nodes(graph)
        for vertex in gone:
            node = before.node(vertex)
            olds[vertex] = scene.add(new_item(node, numbers[sheet], node.name in fixed))
            sheet.removed.append(olds[vertex])
        removed += gone
    for vertex in removed:
        _mark_links(scene, alignment, vertex, olds[vertex], olds)
    return olds


def _mark_links(
    scene: Scene, alignment: Alignment, old: int, index: int, olds: Mapping[int, int]
) -> None:
    """Mark the edges that an item gained, and add those that it lost within its sheet."""
    item, node = scene.items[index], alignment.before.node(old)
    members = alignment.before.nodes[alignment.before.function_of(old)]
    was = [(olds[members[ref.node]], False) for ref in node.inputs if ref.node in members]
    was += [(olds[members[name]], True) for name in node.controls if name in members]
    had, has = set(was), {(link.source, link.tensor is None) for link in item.links}
    item.links = [
        link if (link.source, link.tensor is None) in had else link._replace(status="added")
        for link in item.links
    ]
    item.links += [
        Link(source, None if control else "", "removed")
        for source, control in was
        if (source, control) not in has and scene.items[source].sheet == item.sheet
    ]

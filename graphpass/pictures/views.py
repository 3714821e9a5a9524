"""Choose what one picture shows: changes and clusters in full, and the rest folded."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from typing import NamedTuple

from graphpass.messages.wording import counted
from graphpass.pictures.boxes import Box, Boxes, clipped, count_lines
from graphpass.pictures.edge_shapes import crossing_text
from graphpass.pictures.modules import add_modules
from graphpass.pictures.scene import NOT_SERVING, Item, Link, Scene, replica_of
from graphpass.pictures.tree import Group, Part, Tree, leaves_of

MOST_BOXES = 300

_COMFORTABLE = 14
_MOST_IN_DETAIL = 16
_MOST_OUTSIDE = 4


class Arrow(NamedTuple):
    """All edges between two boxes. `label` is None where they are only control edges."""

    source: int
    target: int
    label: str | None
    status: str


@dataclass(frozen=True)
class View:
    """`hidden` says what the picture leaves out."""

    sheet: int
    title: str
    boxes: Sequence[Box]
    arrows: Sequence[Arrow]
    hidden: str

    @property
    def row(self) -> tuple[int, ...]:
        """The boxes that belong side by side in this order: the replicas of one cluster."""
        replicas = [at for at, box in enumerate(self.boxes) if box.replica]
        return tuple(replicas) if len({self.boxes[at].lines[1:2] for at in replicas}) == 1 else ()

    @property
    def asides(self) -> tuple[int, ...]:
        """The boxes that belong below all others."""
        return tuple(at for at, box in enumerate(self.boxes) if box.kind == "aside")


class Viewer:
    """Makes the views of one scene."""

    def __init__(self, scene: Scene) -> None:
        add_modules(scene)
        self.scene, self.boxes = scene, Boxes(scene)
        self._trees: dict[int, Tree] = {}

    def tree(self, sheet: int) -> Tree:
        if sheet not in self._trees:
            self._trees[sheet] = Tree(self.scene, sheet)
        return self._trees[sheet]

    def of_group(self, sheet: int, group: Group, depth: int | None = None) -> View:
        """With `depth`, that many levels of groups are shown, whatever they hold."""
        tree, parts = self.tree(sheet), list(group.children)
        for _ in range(1, depth or 1):
            opened = [c for p in parts for c in (p.children if isinstance(p, Group) else [p])]
            if len(opened) > MOST_BOXES or opened == parts:
                break
            parts = opened
        if depth is None:
            parts = self._chosen(tree, parts)
        return self.of_parts(sheet, group.label, parts)

    def of_parts(self, sheet: int, title: str, parts: Sequence[Part]) -> View:
        tree = self.tree(sheet)
        scope = self._scope(parts)
        boxes = self.boxes.side_by_side(tree, parts, scope)
        inside = {leaf: at for at, part in enumerate(parts) for leaf in leaves_of(part)}
        edges: dict[tuple[int, int], list[Link]] = {}
        outside: tuple[dict[int, int], dict[int, int]] = ({}, {})
        rest: dict[int, int] = {}

        def box(item: int, side: int) -> int:
            if item not in inside and item not in outside[side]:
                if len(outside[side]) < _MOST_OUTSIDE:
                    name = clipped(self.scene.items[item].node.name, 32)
                    boxes.append(Box(item, "outside", (name,)))
                elif len(outside[side]) == _MOST_OUTSIDE:
                    boxes.append(Box(None, "outside", ("more outside",)))
                    rest[side] = len(boxes) - 1
                outside[side][item] = rest.get(side, len(boxes) - 1)
            return inside[item] if item in inside else outside[side][item]

        arriving = ((leaf, link) for leaf in inside for link in self.scene.items[leaf].links)
        leaving = (pair for leaf in inside for pair in tree.uses[leaf] if pair[0] not in inside)
        for target, link in chain(arriving, leaving):
            source, tensor = link.source, link.tensor
            hidden_end = source in tree.host or target in tree.host
            if not hidden_end and (tensor is not None or (source in inside and target in inside)):
                ends = box(source, 0), box(target, 1)
                if ends[0] != ends[1]:
                    edges.setdefault(ends, []).append(link)
        arrows = [_arrow(self.scene, boxes, ends, found) for ends, found in edges.items()]
        hidden = self._account(tree, title, parts)
        elsewhere = self.scene.changes - sum((box.changes for box in boxes), Counter[str]())
        if lines := count_lines(elsewhere):
            hidden += f" Changes outside the view: {'  '.join(lines)}"
        return View(sheet, title, boxes, [a for a in arrows if a is not None], hidden)

    def _account(self, tree: Tree, title: str, parts: Sequence[Part]) -> str:
        """How many nodes a view holds, in figures that add up to those on the box that opens it."""
        drawn = [index for part in parts for index in tree.items_of(part)]
        own = [index for index in drawn if not tree.is_guest(index)]
        if not all(self.scene.items[index].frame in self.scene.frames for index in own):
            own = drawn
        copies = len(set(self.scene.planned.get(title, ())).difference(own))
        text = counted(len(own) + copies, "node")
        text += f" in {len(parts)} {'box' if len(parts) == 1 else 'boxes'}."
        if folded := sum(index in tree.host for index in own):
            text += f" Folded into their users: {folded:,} (constants, variable reads, waits)."
        if copies:
            text += f" Copies that are drawn elsewhere: {copies:,}."
        if elsewhere := len(tree.rank) - len(own) - copies:
            text += f" Outside the view: {counted(elsewhere, 'node')} of this graph."
        return text

    def _scope(self, parts: Sequence[Part]) -> str:
        """The scope that most of the names share, which the boxes can leave out."""
        names = [
            self.scene.items[p].node.name if isinstance(p, int) else p.scope
            for p in parts
            if (not self.scene.items[p].role if isinstance(p, int) else p.kind == "scope")
        ]
        scope = names[len(names) // 2].rpartition("/")[0] if names else ""
        while scope and sum(name.startswith(f"{scope}/") for name in names) < 0.75 * len(names):
            scope = scope.rpartition("/")[0]
        return scope

    def _is_change(self, item: Item) -> bool:
        if self.scene.sheets[item.sheet].status != "same" and item.status != "changed":
            return False  # In a function that is new or gone, everything is.
        if item.status != "same":
            return not item.minor
        return not self.boxes.affected.isdisjoint(item.opens)

    def _stands_out(self, part: Part) -> bool:
        items = (self.scene.items[leaf] for leaf in leaves_of(part))
        if isinstance(part, Group) and part.label in self.scene.frames:
            return True
        return any(i.role == "cluster" or i.hue is not None or self._is_change(i) for i in items)

    def _urge(self, group: Group, alone: bool) -> int:
        """How much there is to gain by opening a group: 0 for nothing."""
        items = [self.scene.items[leaf] for leaf in group.leaves]
        if any(item.role == "cluster" for item in items):
            return 3
        if group.kind == "frame" or group.is_loop:
            return 0
        if len({item.status for item in items}) == 1 and items[0].status in ("added", "removed"):
            return int(alone)
        telling = any(map(self._is_change, items)) or len({item.hue for item in items}) > 1
        return 2 if telling else 1

    def _chosen(self, tree: Tree, parts: list[Part]) -> list[Part]:
        urges: dict[Group, int] = {}
        standing: dict[Part, bool] = {}

        def count_standing(found: Sequence[Part]) -> int:
            for part in found:
                if part not in standing:
                    standing[part] = self._stands_out(part)
            return sum(standing[part] for part in found)

        closed: set[Group] = set()
        while groups := [p for p in parts if isinstance(p, Group) and p not in closed]:
            for group in groups:
                if group not in urges:
                    urges[group] = self._urge(group, len(parts) == 1)
            group = max(groups, key=lambda g: (urges[g], len(g.leaves)))
            opened = [c for p in parts for c in (group.children if p is group else [p])]
            notable = count_standing(opened)
            if len(parts) == 1:
                fits = True
            elif urges[group] >= 2:
                fits = notable <= _MOST_IN_DETAIL * (urges[group] - 1) and (
                    notable > 0 or len(opened) <= 2 * _COMFORTABLE
                )
            else:
                # The bulk of a model is worth opening even if that makes a long picture.
                total = sum(len(leaves_of(part)) for part in parts)
                share = len(group.leaves) / total
                most = 2 * _COMFORTABLE if share > 0.7 else _COMFORTABLE
                worth = urges[group] > 0 and (share > 0.45 or total <= _COMFORTABLE)
                fits = worth and not notable and len(opened) <= most
            if fits:
                parts = opened
            else:
                closed.add(group)
        parts.sort(key=tree.last_rank)
        if not count_standing(parts) or len(parts) <= _COMFORTABLE * 2 // 3:
            return parts
        return self._with_runs(tree, parts, [part for part in parts if standing[part]])

    def _with_runs(self, tree: Tree, parts: list[Part], notable: list[Part]) -> list[Part]:
        """Keep what stands out with one hop around it, and fold each stretch between into a box."""
        near: set[int] = set()
        for leaf in (leaf for part in notable for leaf in leaves_of(part)):
            near.update(tree.users[leaf], (link.source for link in self.scene.items[leaf].links))

        def stays(part: Part) -> bool:
            if isinstance(part, Group) and (part.kind == "frame" or part.is_loop):
                return True
            end = isinstance(part, int) and self.scene.items[part].role
            return bool(end) or part in notable or not near.isdisjoint(leaves_of(part))

        kept: list[Part] = []
        for keep, stretch in groupby(parts, stays):
            run = list(stretch)
            kept += run if keep else [tree.run(run)]
        return kept

    def overview(self) -> int:
        """The sheet to open with: where most changed or is clustered, else where work is done."""
        scene, boxes = self.scene, self.boxes
        serving, seen = list(scene.tops), set(scene.tops)
        for number in serving:
            serving += (fresh := [n for n in self._called(number) if n not in seen])
            seen.update(fresh)

        def changes(number: int) -> int:
            sheet = scene.sheets[number]
            if sheet.status != "same" or (sheet.cluster and boxes.converted):
                return 0
            items = (scene.items[index] for index in sheet.members())
            shown = (i for i in items if i.frame != NOT_SERVING and not i.fixed and not i.minor)
            own = sum(item.status != "same" for item in shown)
            calls = (scene.items[index] for index in sheet.items.values())
            inner = {call.cluster for call in calls if call.cluster is not None and boxes.converted}
            return own + sum(boxes.changes[n].total() for n in inner)

        # Replicas on the host stand in a function of their own.
        replicas = Counter(i.sheet for i in scene.items if replica_of(i.node) and i.role)
        if boxes.converted and replicas[best := max(serving, key=replicas.__getitem__)]:
            return best
        for candidates in (serving, range(len(scene.sheets))):
            if changes(best := max(candidates, key=changes)):
                return best
        clustered = Counter(item.sheet for item in scene.items if item.frame in scene.frames)
        if clustered[best := max(serving, key=clustered.__getitem__)]:
            return best
        path = [scene.tops[0]]
        while (inner := self._wrapped(path[-1])) is not None and inner not in path:
            path.append(inner)
        return path[-1]

    def _called(self, number: int) -> list[int]:
        items = (self.scene.items[index] for index in self.scene.sheets[number].items.values())
        return list(dict.fromkeys(n for i in items if i.frame != NOT_SERVING for n in i.opens))

    def _wrapped(self, number: int) -> int | None:
        """The function that does the work of a sheet which only calls it."""
        items = [self.scene.items[index] for index in self.scene.sheets[number].items.values()]
        work = [
            item
            for item in items
            if not item.fixed
            and item.frame != NOT_SERVING
            and item.role != "input"
            and item.node.op not in ("Identity", "NoOp")
        ]
        plain = all(
            item.node.op.endswith("PartitionedCall") and item.opens and not item.role
            for item in work
        )
        if not work or not plain or (len(work) > 1 and number not in self.scene.tops):
            return None

        # Of several signatures, the default one leads.
        def is_default(call: Item) -> bool:
            return any(ref.node.startswith("serving_default") for ref in call.node.inputs)

        return max(work, key=is_default).opens[0]


def _arrow(
    scene: Scene, boxes: Sequence[Box], ends: tuple[int, int], edges: list[Link]
) -> Arrow | None:
    source, target = (boxes[end] for end in ends)
    if "aside" in (source.kind, target.kind):
        return None
    data = [edge for edge in edges if edge.tensor is not None] or edges
    live = [edge for edge in data if edge.status != "removed"] or data
    statuses = {edge.status for edge in live}
    status = statuses.pop() if len(statuses) == 1 else "same"
    for kind in ("added", "removed"):
        status = kind if kind in (source.status, target.status) else status
    if live[0].tensor is None:
        return Arrow(*ends, None, status)
    types = list({(edge.source, edge.port): edge.tensor or "" for edge in live}.values())
    label = clipped(types[0], 32)
    if len(types) > 1:
        alike = label and len(set(types)) == 1
        label = f"{len(types):,} x {label}" if alike else f"{len(types):,} tensors"
    if "cluster" in (source.kind, target.kind) and status != "removed":
        sizes = [scene.sizes.get(text) for text in types if text != "resource"]
        if sizes and None not in sizes:
            label += f", {crossing_text([size for size in sizes if size])}"
    return Arrow(*ends, label, status)

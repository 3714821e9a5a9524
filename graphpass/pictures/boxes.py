"""What one box says, whether it stands for a node, a group or a cluster."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from graphpass.diffing.grouping import retyping
from graphpass.diffing.labelled_graph import CONTROL
from graphpass.ir.walks import reachable
from graphpass.messages.wording import counted, printable
from graphpass.pictures.evidence import weakest
from graphpass.pictures.scene import Item, Scene, replica_of
from graphpass.pictures.tree import Group, Part, Tree
from graphpass.render.changes import MARKS, detail_line
from graphpass.render.op_tally import op_tally
from graphpass.render.text import percent

_WIDEST = 46
_LEAST_SHARE_SHOWN = 0.01
# The scopes that `convert` adds beside a cluster.
_PURPOSES = {
    "batch": "pads and splits the batch",
    "weights": "keeps copies of the weights right",
    "batching": "readies the request for batching",
    "join": "gathers the results",
    "indices": "checks the request's indices",
    "loader": "chooses the way for the loader",
}


@dataclass(frozen=True)
class Box:
    """`kind` is "node", "input", "output", "call", "group", "cluster", "aside" or "outside".

    `status` is a kind of change, "same", or "mixed" for a box with changes somewhere inside.
    `hue` stands for the reason why it stays on the host. The first line is the title.
    """

    part: Part | None
    kind: str
    lines: tuple[str, ...]
    status: str = "same"
    hue: int | None = None
    replica: bool = False
    evidence: str = ""
    changes: Counter[str] = field(default_factory=Counter)


def clipped(text: str, most: int = _WIDEST) -> str:
    """On one line, with the middle left out, since names differ at their ends."""
    text = printable(text)
    return text if len(text) <= most else f"{text[: most // 3]}…{text[most // 3 + 1 - most :]}"


class Boxes:
    """Makes the boxes of one scene, and remembers the changes within each sheet."""

    def __init__(self, scene: Scene) -> None:
        self.scene = scene
        self.changes = [_changes(scene.items[i] for i in s.members()) for s in scene.sheets]
        self.callees = [
            list(dict.fromkeys(n for i in sheet.members() for n in scene.items[i].opens))
            for sheet in scene.sheets
        ]
        callers: dict[int, list[int]] = {}
        for number, callees in enumerate(self.callees):
            for callee in callees:
                callers.setdefault(callee, []).append(number)
        changed = (number for number, changes in enumerate(self.changes) if changes)
        # The sheets with a change in them, or in anything that they run.
        self.affected = set(reachable(changed, lambda number: callers.get(number, ())))
        self.converted = any(sheet.cluster and sheet.status == "added" for sheet in scene.sheets)
        self._clusters = {sheet.name for sheet in scene.sheets if sheet.cluster}
        sheets = [[scene.items[index] for index in sheet.members()] for sheet in scene.sheets]
        self._work = [sum(item.work for item in items) for items in sheets]
        self._evidence = [weakest(*{item.evidence for item in items}) for items in sheets]

    def side_by_side(self, tree: Tree, parts: Sequence[Part], scope: str) -> list[Box]:
        """Each change is counted once: that of a function in the first box that runs it."""
        boxes = [self._plain(tree, part, scope) for part in parts]
        counted_sheets = {tree.sheet}
        for at in sorted(range(len(parts)), key=lambda at: boxes[at].kind == "aside"):
            box, held = boxes[at], [self.scene.items[i] for i in tree.items_of(parts[at])]
            run = self._run_by(held)
            changes = _changes(held)
            for number in run - counted_sheets:
                changes.update(self.changes[number])
            lines = [*box.lines, *count_lines(changes)]
            if any(self.changes[number] for number in run & counted_sheets):
                lines.append("shares changes with another box")
            counted_sheets |= run
            box = replace(box, lines=tuple(lines), changes=changes)
            boxes[at] = box if box.kind == "aside" else self._weighed(box, tree, parts[at])
        return boxes

    def _run_by(self, items: Iterable[Item]) -> set[int]:
        """The sheets that these run, at any depth."""
        return set(reachable({n for item in items for n in item.opens}, self.callees.__getitem__))

    def _weighed(self, box: Box, tree: Tree, part: Part) -> Box:
        """With its share of the work and its evidence, which take in the functions that it runs."""
        items = self._items(tree, part)
        run = self._run_by(items)
        work = sum(item.work for item in items) + sum(self._work[number] for number in run)
        share, lines = min(work / max(self.scene.total_work, 1), 1), box.lines
        if share >= _LEAST_SHARE_SHOWN or (share and box.kind == "cluster"):
            what = "time" if self.scene.is_timed else "work"
            lines += (f"{'its part of ' * box.replica}{percent(share)} of the {what}",)
        levels = {*(item.evidence for item in items), *(self._evidence[number] for number in run)}
        return replace(box, lines=lines, evidence=weakest(*levels))

    def _items(self, tree: Tree, part: Part) -> list[Item]:
        """What a box stands for. A cluster's leave out the host's nodes that are folded into it."""
        items = self.scene.items
        if isinstance(part, Group) and part.kind == "frame" and part.label in self.scene.frames:
            own = (index for index in tree.rank if items[index].frame == part.label)
            return [items[index] for index in self.scene.planned.get(part.label) or own]
        return [items[index] for index in tree.items_of(part) if not tree.is_guest(index)]

    def _plain(self, tree: Tree, part: Part, scope: str) -> Box:
        label = tree.label(part, scope)
        if isinstance(part, Group):
            return self._group(tree, part, label)
        item = self.scene.items[part]
        if item.cluster is not None:
            return self._cluster_call(part, item, item.cluster)
        op = item.role if item.node.op == "_Arg" and item.role else item.node.op
        lines = [label] if label == op else [label, op]
        if item.role == "output":
            lines = [item.key or label, "output" if op == "Identity" else f"output: {op}"]
        cluster, step, *_ = (*label.split("/"), "")
        if item.opens and cluster in self._clusters and step in _PURPOSES:
            lines[0] = _PURPOSES[step]
        # A rewrite redraws the edges around what it inserts, which is not worth a colour.
        rewired = all(detail.field.startswith(("input ", "control ")) for detail in item.details)
        gained = (link.source for link in item.links if link.status == "added")
        rewired &= all(self.scene.items[source].status == "added" for source in gained)
        status = "same" if self.converted and item.status == "changed" and rewired else item.status
        if item.opens:
            sheets = [self.scene.sheets[number] for number in item.opens]
            size = counted(sum(len(sheet.members()) for sheet in sheets), "node")
            size += f" in {len(sheets)} functions" * (len(sheets) > 1)
            lines[1:] = [f"{op}: {size}", sheets[0].name]
            if status == "same" and not self.affected.isdisjoint(item.opens):
                status = "mixed"
        lines += _devices([item])
        if item.status == "changed" and item.details:
            lines.append(self._detail(item) if status != "same" else "rewired")
        lines += [f"host: {item.reason}"] if item.hue is not None else []
        kind = "call" if item.opens else item.role or "node"
        return Box(part, kind, tuple(map(clipped, lines)), status, item.hue)

    def _detail(self, item: Item) -> str:
        """What changed in a node, in a few words."""
        # What moving entails is told by the cluster around the box.
        details = item.details[item.moving_details :] or item.details
        if retyped := next(filter(None, map(retyping, details)), None):
            rest = [
                d.field for d in details if not retyping(d) and not d.field.startswith("input ")
            ]
            return ", ".join([" to ".join(retyped), *rest[:2]])
        line = detail_line(details[0]).replace(" -> ", " → ")
        if len(details) == 1 and len(line) < _WIDEST and details[0].field != CONTROL:
            return line
        return ", ".join(detail.field for detail in details[:3])

    def _cluster_call(self, part: int, item: Item, number: int) -> Box:
        sheet = self.scene.sheets[number]
        members = [self.scene.items[index] for index in sheet.members()]
        replica = replica_of(item.node)
        title = (
            sheet.cluster if replica is None else f"replica {replica} on {_short(item.node.device)}"
        )
        title += ", batched" if item.node.op in ("BatchFunction", "Case") else ""
        moved = [member for member in members if member.moved]
        lines = [
            title,
            sheet.name,
            _tally((m.node.op for m in moved or members), 3 if replica is None else 2),
        ]
        lines.append(counted(len(members), "node"))
        retyped = Counter(filter(None, (_new_precision(member) for member in members)))
        lines += [f"{count:,} now in {dtype}" for dtype, count in retyped.items()]
        status = (
            "moved"
            if moved
            else "mixed"
            if item.status == "same" and number in self.affected
            else item.status
        )
        return Box(part, "cluster", tuple(map(clipped, lines)), status, None, replica is not None)

    def _group(self, tree: Tree, group: Group, label: str) -> Box:
        items = self._items(tree, group)
        leaves = [self.scene.items[index] for index in group.leaves]
        kind, lines = "group", [label]
        if group.kind == "frame" and label in self.scene.frames:
            kind, lines = "cluster", [self.scene.frames[label], label]
        elif group.kind == "frame":
            kind, lines = (
                "aside",
                [label.partition(" and ")[0] + (", …" if " and " in label else "")],
            )
        cluster, _, step = group.scope.partition("/")
        if group.kind == "scope" and cluster in self._clusters and step in _PURPOSES:
            lines = [_PURPOSES[step]]
        elif group.kind == "scope" and cluster == "length_buckets" and step.startswith("pad"):
            lines = ["cuts the padding off" if "_cut_" in step else "pads to a length bucket"]
        lines += ["TF1 loop"] * group.is_loop
        size = counted(len(items), "node")
        lines.append(f"{size}: {_tally((item.node.op for item in items), 3, len(size) + 2)}")
        lines += _devices(leaves) if kind != "aside" else []
        statuses, changes = {leaf.status for leaf in leaves}, _changes(items)
        status = "same"
        if len(statuses) == 1 and statuses != {"same"}:
            status = statuses.pop()
        elif changes or any(not self.affected.isdisjoint(leaf.opens) for leaf in leaves):
            status = "mixed"
        hosted = Counter((leaf.reason, leaf.hue) for leaf in leaves if leaf.hue is not None)
        reasons = [pair for pair, _ in hosted.most_common(3) if kind == "group"]
        lines += [f"host: {', '.join(reason for reason, _ in reasons)}"] if reasons else []
        hue = reasons[0][1] if reasons else None
        return Box(group, kind, tuple(map(clipped, lines)), status, hue)


def count_lines(changes: Counter[str]) -> list[str]:
    """Such as "+ 3 added  ~ 1 weight changed". A node that moved and changed counts as both."""
    lines = [""]
    for noun in ("", "weight"):
        for kind, mark in MARKS.items():
            if count := changes[f"{noun} {kind}".lstrip()]:
                told = f"{mark} {counted(count, noun) if noun else f'{count:,}'} {kind}"
                if len(lines[-1]) + len(told) + 2 > _WIDEST:
                    lines.append("")
                lines[-1] = f"{lines[-1]}  {told}".lstrip()
    return [line for line in lines if line]


def _changes(items: Iterable[Item]) -> Counter[str]:
    return Counter(kind for item in items for kind in item.kinds)


def _new_precision(item: Item) -> str | None:
    return next((found[1] for found in map(retyping, item.details) if found), None)


def _tally(ops: Iterable[str], most: int, taken: int = 0) -> str:
    """As many of the telling ops as fit on a line."""
    parts = op_tally(ops, most).removesuffix(", ...").split(", ")
    while len(parts) > 1 and len(", ".join(parts)) + taken > _WIDEST:
        parts.pop()
    return ", ".join(parts)


def _short(device: str) -> str:
    return device.replace("/device:", "/").replace("/replica:0", "").lstrip("/") or "any device"


def _devices(items: Sequence[Item]) -> list[str]:
    devices = list(dict.fromkeys(_short(i.node.device) for i in items if i.node.device))
    if not devices:
        return []
    where = f"on {len(devices)} devices" if len(devices) > 4 else f"on {', '.join(devices)}"
    return [where if len(devices) > 1 or all(i.node.device for i in items) else f"partly {where}"]

"""Every view of a scene, laid out, with its nodes: the data that the page's script works on."""

from collections.abc import Mapping, Sequence
from typing import Any

from graphpass.diffing.keys import Numbering
from graphpass.diffing.labelled_graph import CONTROL
from graphpass.diffing.values import attr_text
from graphpass.messages.wording import printable
from graphpass.ops import Trait, has
from graphpass.pictures.boxes import Box
from graphpass.pictures.evidence import LEVELS
from graphpass.pictures.layout import Layouts
from graphpass.pictures.replicas import placement_attrs
from graphpass.pictures.scene import Item
from graphpass.pictures.tensor_names import tensor_prefixes
from graphpass.pictures.tree import Group
from graphpass.pictures.views import View, Viewer
from graphpass.render.changes import MARKS
from graphpass.render.text import joined, percent

_FLOATS = ("float", "bfloat")
_MOVING = Trait.COPY | Trait.GATE | Trait.TPU_COPY | Trait.CONVERTS


class Atlas:
    """View 0 is `first`. `home` is the first view in which each item, or its host, has a box."""

    def __init__(self, viewer: Viewer, first: View) -> None:
        self.viewer, self.scene = viewer, viewer.scene
        self.views, self.parents = [first], [-1]
        self.home: dict[int, int] = {}
        self.sheet_views: dict[int, int] = {}
        self._numbers: dict[Group, int] = {}
        # Most nodes repeat one another's text, so each distinct value is held once.
        self._table = Numbering()
        self._attr_texts: dict[bytes, str] = {}
        self._done = 0
        root = viewer.tree(first.sheet).root
        if first.title == root.label:
            self.sheet_views[first.sheet] = 0
        self._follow()
        for sheet in range(len(self.scene.sheets)):
            self._open_sheet(sheet, -1)
            self._follow()

    def _open_sheet(self, sheet: int, parent: int) -> None:
        if sheet not in self.sheet_views:
            self.sheet_views[sheet] = len(self.views)
            self.views.append(self.viewer.of_group(sheet, self.viewer.tree(sheet).root))
            self.parents.append(parent)

    def _follow(self) -> None:
        """Add the view behind each box of the views that are new."""
        while self._done < len(self.views):
            view = self.views[self._done]
            for box in view.boxes:
                if isinstance(box.part, Group) and box.part not in self._numbers:
                    self._numbers[box.part] = len(self.views)
                    self.views.append(self.viewer.of_group(view.sheet, box.part))
                    self.parents.append(self._done)
                elif isinstance(box.part, int) and box.kind != "outside":
                    self.home.setdefault(box.part, self._done)
                    for sheet in self.scene.items[box.part].doors:
                        self._open_sheet(sheet, self._done)
            self._done += 1

    def host(self, item: int) -> int:
        return self.viewer.tree(self.scene.items[item].sheet).host.get(item, item)

    def locate(self, items: Sequence[int]) -> tuple[int, list[int]]:
        """The deepest view that shows all of `items` that it can, and the boxes that hold them."""
        hosts = {self.host(item) for item in items}
        sheet = self.scene.items[items[0]].sheet
        if self.scene.sheets[sheet].cluster and len(items) > 1:
            for number, view in enumerate(self.views):
                if calls := [
                    at
                    for at, box in enumerate(view.boxes)
                    if box.kind == "cluster"
                    and isinstance(box.part, int)
                    and self.scene.items[box.part].cluster == sheet
                ]:
                    return number, calls
        number = self.home[self.host(items[0])] if len(hosts) == 1 else self.sheet_views[sheet]
        boxes = [
            at
            for at, box in enumerate(self.views[number].boxes)
            if box.kind != "outside"
            and (
                not hosts.isdisjoint(box.part.leaves)
                if isinstance(box.part, Group)
                else box.part in hosts
            )
        ]
        return number, boxes

    def data(self) -> dict[str, Any]:
        layouts = Layouts()
        views = [
            self._view(view, parent, layouts)
            for view, parent in zip(self.views, self.parents, strict=True)
        ]
        prefixes = tensor_prefixes(self.scene)
        nodes = [self._node(index, item, prefixes) for index, item in enumerate(self.scene.items)]
        sheets = [
            {
                "title": printable(sheet.title),
                "view": self.sheet_views[number],
                "nodes": len(sheet.members()),
                "served": any(self.scene.items[at].is_served for at in sheet.items.values()),
                "mark": MARKS.get(sheet.status)
                or ("~" if self.viewer.boxes.changes[number] else ""),
            }
            for number, sheet in enumerate(self.scene.sheets)
        ]
        return {
            "views": views,
            "nodes": nodes,
            "sheets": sheets,
            "table": list(self._table.numbers),
        }

    def _view(self, view: View, parent: int, layouts: Layouts) -> Mapping[str, Any]:
        layout, table = layouts.of(view), self._table
        return {
            "title": printable(view.title),
            "sheet": view.sheet,
            "parent": parent,
            "hidden": view.hidden,
            "size": layout.size,
            "boxes": [
                self._box(box, place) for box, place in zip(view.boxes, layout.boxes, strict=True)
            ],
            "arrows": [
                [
                    arrow.source,
                    arrow.target,
                    table(arrow.label),
                    table(arrow.status),
                    table(tuple(route)),
                ]
                for arrow, route in zip(view.arrows, layout.arrows, strict=True)
            ],
        }

    def _box(self, box: Box, place: Sequence[int]) -> list[Any]:
        """Place, classes, lines, the item or -1, the view it opens or -1, hue or -1, evidence."""
        item, opens = -1, -1
        if isinstance(box.part, Group):
            opens = self._numbers[box.part]
        elif box.part is not None:
            item = box.part
            if (sheets := self.scene.items[item].doors) and box.kind != "outside":
                opens = self.sheet_views[sheets[0]]
        hue = -1 if box.hue is None else box.hue
        lines = [self._table(line) for line in box.lines]
        classes = self._table(f"{box.kind} {box.status}")
        return [*place, classes, lines, item, opens, hue, self._table(box.evidence)]

    def _node(self, index: int, item: Item, prefixes: Mapping[int, str | None]) -> list[Any]:
        """The fields that `nodeOf` in panels.js names."""
        table, node, host = self._table, item.node, self.host(index)
        attrs = [("device", printable(node.device))] if node.device else []
        decoded = placement_attrs(node)
        for key in sorted({*node.attrs, *item.texts} - {"_output_shapes", "config_proto"}):
            text = printable(item.texts[key]) if key in item.texts else decoded.get(key)
            attrs.append(
                (printable(key), self._attr_text(node.attrs[key]) if text is None else text)
            )
        in_lines = {*decoded, CONTROL}
        details = tuple(
            tuple(_lines(text, d.field in in_lines) for text in (d.field, d.before, d.after))
            for d in (*item.details[item.moving_details :], *item.details[: item.moving_details])
        )
        links = [one for one in item.links if one.status != "removed" or item.status == "removed"]
        inputs = [~link.source if link.tensor is None else link.source for link in links]
        share = item.work / max(self.scene.total_work, 1)
        what = "measured time" if self.scene.is_timed else "estimated work"
        notes = [*item.notes, *([f"{percent(share)} of the {what}."] if share else [])]
        notes += [LEVELS[item.evidence]] if item.evidence else []
        sheet, prefix = self.scene.sheets[item.sheet], prefixes.get(index)
        if prefix is None and index in prefixes:
            notes.append("It is in a loop or a branch, so no command can name its tensors.")
        cluster = item.frame if item.frame in self.scene.frames else sheet.cluster and sheet.name
        labels = {
            "host": item.reason,
            "evidence": item.evidence,
            "precision": _precision(item),
            "key": item.key,
            "cluster": cluster,
        }
        return [
            printable(node.name),
            table(printable(node.op)),
            table(item.status),
            item.sheet,
            self.home[host],
            host,
            inputs,
            table(tuple(attrs)),
            table(details),
            table(tuple(map(printable, notes))),
            table(item.opens),
            table(tuple((link.tensor, link.port) for link in links)),
            table(tuple(printable(f"{kind}:{word}") for kind, word in labels.items() if word)),
            round(share * 1000) if item.is_served else -1,
            table(item.outputs),
            table(prefix and printable(prefix)),
            table(printable(item.old_name)),
        ]

    def _attr_text(self, value: Any) -> str:
        if value.HasField("tensor"):
            return printable(attr_text(value))
        if (key := value.SerializeToString()) not in self._attr_texts:
            self._attr_texts[key] = printable(attr_text(value))
        return self._attr_texts[key]


def _precision(item: Item) -> str:
    """The floats that a node computes in. A cast, a copy, a call or a weight computes in none."""
    if (
        item.fixed
        or item.opens
        or not item.node.inputs
        or not item.outputs
        or has(item.node.op, _MOVING)
    ):
        return ""
    types = (*item.outputs[:1], *(link.tensor or "" for link in item.links))
    return next((text.partition("[")[0] for text in types if text.startswith(_FLOATS)), "")


def _lines(text: str | None, has_lines: bool) -> str | None:
    return text and (joined(text.split("\n")) if has_lines else printable(text))

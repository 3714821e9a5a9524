"""The lists beside a picture whose entries each search for a kind of node."""

from collections import Counter

from graphpass.messages.wording import counted
from graphpass.pictures.evidence import LEVELS
from graphpass.pictures.markup import Markup, tag
from graphpass.pictures.scene import Scene
from graphpass.pictures.sections import reason_chip
from graphpass.planning.plan import Plan
from graphpass.render.plan import telling_first


def host_list(scene: Scene, plan: Plan) -> Markup:
    counts = Counter(item.reason for item in scene.items)
    entries = [
        _entry(f"host:{g.reason}", reason_chip(plan, g.reason), count, f"Each {g.explanation}.")
        for g in telling_first(plan.host)
        if (count := counts[g.reason])
    ]
    return _list("On the host", entries)


def evidence_list(scene: Scene) -> Markup:
    counts = Counter(item.evidence for item in scene.items)
    entries = [
        _entry(f"evidence:{level}", tag("span", level, class_=f"key {level}"), counts[level], text)
        for level, text in reversed(LEVELS.items())
        if counts[level]
    ]
    return _list("Evidence", entries)


def _entry(query: str, chip: Markup, count: int, text: str) -> Markup:
    button = tag("button", chip, f" {counted(count, 'node')}", tag("small", text), data_query=query)
    return tag("li", button)


def _list(title: str, entries: list[Markup]) -> Markup:
    whole = tag("details", tag("summary", title), tag("ol", *entries), open="")
    return whole if entries else Markup()

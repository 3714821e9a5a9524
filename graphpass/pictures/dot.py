"""One view as DOT, from which the SVG, PNG and PDF are made."""

import html
from collections.abc import Sequence

import graphviz

from graphpass.messages.wording import printable
from graphpass.pictures.boxes import Box
from graphpass.pictures.layout import arrange, effort
from graphpass.pictures.views import View

# Line colour, fill and line style. Each change also has a mark and a word in its box.
_STATUS = {
    "same": ("#7b8794", "#ffffff", "solid"),
    "added": ("#16794c", "#e2f6ea", "solid"),
    "removed": ("#c0302b", "#fde9e7", "dashed"),
    "changed": ("#9a6200", "#fff2cf", "bold"),
    "mixed": ("#9a6200", "#fffaeb", "solid"),
    "moved": ("#2456c9", "#e4edff", "bold"),
}
_FONT = "Helvetica"


def dot_source(view: View, heading: Sequence[str], direction: str) -> str:
    title = [f"<b>{_text(heading[0])}</b>", *map(_text, (*heading[1:], view.title))]
    title.append(f'<font color="#5b6673" point-size="10">{_text(view.hidden)}</font>')
    dot = graphviz.Digraph(
        "graphpass",
        graph_attr={
            "label": _label([*title, " "]),
            "labelloc": "t",
            "fontname": _FONT,
            "fontsize": "12",
            "rankdir": direction,
            "ranksep": "0.3",
            "pad": "0.25",
            **effort(len(view.arrows)),
        },
        node_attr={"shape": "box", "fontname": _FONT, "fontsize": "11", "margin": "0.16,0.07"},
        edge_attr={"fontname": _FONT, "fontsize": "9", "fontcolor": "#5b6673", "arrowsize": "0.7"},
    )
    for at, box in enumerate(view.boxes):
        lines = [f"<b>{_text(box.lines[0])}</b>", *map(_text, box.lines[1:])]
        dot.node(str(at), _label(lines), **_style(box))
    labelled = not effort(len(view.arrows))
    for arrow in view.arrows:
        style = (
            "dashed" if arrow.status == "removed" else "dotted" if arrow.label is None else "solid"
        )
        label = f"<  {_text(arrow.label)}>" if arrow.label and labelled else None
        colour = _STATUS[arrow.status][0]
        dot.edge(str(arrow.source), str(arrow.target), label, color=colour, style=style)
    arrange(
        dot, view.row, view.asides, len(view.boxes), [(a.source, a.target) for a in view.arrows]
    )
    source: str = dot.source
    return source


def _label(lines: Sequence[str]) -> str:
    rows = "".join(f"<tr><td>{line}</td></tr>" for line in lines)
    return f'<<table border="0" cellspacing="0" cellpadding="1">{rows}</table>>'


def _text(text: str) -> str:
    """Text within an HTML-like label, where Graphviz also expands escapes such as `\\N`."""
    return html.escape(printable(text), quote=False).replace("\\", "\\\\") or " "


def _style(box: Box) -> dict[str, str]:
    cluster = box.kind == "cluster"
    colour, fill, line = _STATUS["moved" if cluster and box.status == "same" else box.status]
    if box.hue is not None:
        hue = box.hue / 360
        colour, fill = f"{hue:.3f} 0.8 0.55", f"{hue:.3f} 0.16 1"
    if box.kind in ("outside", "aside") and box.status in ("same", "removed"):
        return {"style": "dashed,rounded", "color": colour, "fontcolor": "#5b6673"}
    rounded = ",rounded" if box.kind in ("input", "output", "node") else ""
    shape = "box3d" if box.kind in ("group", "call") else "box"
    style = {"style": f"filled,{line}{rounded}", "color": colour, "fillcolor": fill, "shape": shape}
    return style | ({"peripheries": "2"} if cluster else {})

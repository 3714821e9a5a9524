"""One HTML file that needs nothing else: the viewer, and any sections below it."""

import base64
import hashlib
import json
from collections.abc import Mapping, Sequence
from string import Template
from typing import Any

from graphpass.pictures.markup import Markup, asset, tag, together

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_SCRIPTS = ("canvas.js", "tensors.js", "panels.js", "search.js", "main.js", "address.js")


def page_html(
    title: str,
    summary: Sequence[str],
    data: Mapping[str, Any],
    about: Sequence[str],
    sections: Sequence[str],
    lists: Sequence[str],
) -> str:
    """`about` stays below the details, and `lists` beside the changes. Plain text is escaped."""
    script = '"use strict";\n' + "\n".join(map(asset, _SCRIPTS))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # Without a `<`, nothing in the data can end its element or open a comment.
    content = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    below = together(sections)
    return Template(asset("page.html")).substitute(
        policy=f"{_POLICY}; script-src 'sha256-{digest}'",
        title=together([title]),
        summary=together(summary),
        about=together(about),
        lists=together(lists),
        sections=tag("div", below, class_="graphpass sections") if below else Markup(),
        style=asset("viewer.css") + asset("sections.css"),
        data=content,
        script=script,
    )

"""Write docs/passes.md from the passes' docstrings.

python -m tools.generate.pass_docs
"""

import inspect
from pathlib import Path

import graphpass
from graphpass.transforms.registry import built_in_passes

PAGE = Path(__file__).resolve().parents[2] / "docs" / "passes.md"
_INTRODUCTION = """# Built-in passes

What [`graphpass transform -p NAME`](transform.md) runs. This page is written by
`python -m tools.generate.pass_docs`."""


def page() -> str:
    blocks = [_INTRODUCTION]
    for found in graphpass.passes():
        options = ", ".join(f"{key}=..." for key in found.options)
        blocks.append(f"## `{found.name}({options})`" if options else f"## `{found.name}`")
        blocks.append(inspect.getdoc(built_in_passes()[found.name]) or "")
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

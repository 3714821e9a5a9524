"""Write docs/rules.md from the rules' own text.

python tools/generate/rule_docs.py
"""

import textwrap
from pathlib import Path

import graphpass

PAGE = Path(__file__).resolve().parents[2] / "docs" / "rules.md"
_INTRODUCTION = (
    "What [`graphpass audit`](audit.md) looks for; `graphpass explain CODE` prints the same text. "
    "Each rule is listed with the gravest severity that it reports. A code is never reused. This "
    "page is written by `python tools/generate/rule_docs.py`."
)


def page() -> str:
    blocks, family = ["# Audit rules", _filled(_INTRODUCTION)], ""
    for rule in graphpass.explain().rules:
        if rule.family != family:
            family = rule.family
            blocks.append(f"## {family}")
        text = f"**{rule.severity.capitalize()}.** {rule.summary} {rule.explanation}"
        blocks += [f"### {rule.code} {rule.name}", _filled(text), _filled(f"Fix: {rule.fix}")]
    return "\n\n".join(blocks) + "\n"


def _filled(text: str) -> str:
    return textwrap.fill(text, 100, break_on_hyphens=False, break_long_words=False)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

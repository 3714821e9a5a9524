"""What `transform` and `passes` print."""

from collections.abc import Sequence

from graphpass.api.passes import Pass
from graphpass.api.transform import Transformation
from graphpass.render.rewriting import audit_summary
from graphpass.render.text import joined
from graphpass.render.verification import verification_text
from graphpass.wording import printable


def transformation_text(result: Transformation) -> str:
    lines = []
    for done in result.passes:
        lines.append(f"{done.name}: {'' if done.changed else 'nothing to do: '}{done.summary}")
        lines += [f"  note: {note}" for note in done.notes]
    evidence = "not verified, as asked by --no-verify"
    if result.verification is not None:
        evidence = verification_text(result.verification)
    audit = audit_summary(result.audit)
    return f"{joined(lines)}\n\n{audit}\n{evidence}\nwrote {printable(result.output)}"


def passes_text(passes: Sequence[Pass]) -> str:
    calls = [
        found.name + (f"({', '.join(f'{key}=...' for key in found.options)})" * bool(found.options))
        for found in passes
    ]
    width = max(map(len, calls))
    lines = [f"{call:{width}}  {found.summary}" for call, found in zip(calls, passes, strict=True)]
    return joined([*lines, "", "A pass of your own runs as -p package.module:name."])

"""What a rule is."""

import inspect
import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from graphpass.auditing.audited_graph import AuditedGraph
from graphpass.auditing.hit import Hit, Severity

FAMILIES = {
    "STR": "Structure",
    "LDR": "Loader",
    "SAF": "Safety",
    "TGT": "Target",
    "RUN": "Runtime",
    "TPU": "TPU",
    "COL": "Collectives",
    "SRV": "Serving",
    "EXE": "Execution",
}
REVIVE = "revive"
EXPORT_AGAIN = "Export the model again, or undo the edit that broke it."


def transform(name: str) -> str:
    """The command that applies one pass; MODEL becomes the model's path in a finding."""
    return f"`graphpass transform MODEL -o OUT -p {shlex.quote(name)}`"


@dataclass(frozen=True)
class Rule:
    """One rule of the audit. Its code is never reused; `severity` is the gravest it reports."""

    code: str
    name: str
    family: str
    severity: Severity
    summary: str
    explanation: str
    fix: str


@dataclass(frozen=True)
class Explanation:
    """Rules of the audit, in the order of the manual."""

    rules: tuple[Rule, ...]


@dataclass(frozen=True)
class Check:
    """A rule with the function that looks for its defect in one MetaGraph.

    `verify` also applies the `wiring` rules, to each TPU cluster.
    """

    rule: Rule
    find: Callable[[AuditedGraph], Iterable[Hit]] = field(repr=False)
    wiring: bool = False


def rule(
    code: str, severity: Severity, fix: str, *, wiring: bool = False
) -> Callable[[Callable[[AuditedGraph], Iterable[Hit]]], Check]:
    """Make a rule of a function that is named after the defect. Its docstring is the manual."""

    def describe(find: Callable[[AuditedGraph], Iterable[Hit]]) -> Check:
        summary, _, explanation = inspect.cleandoc(find.__doc__ or "").partition("\n\n")
        name, family = find.__name__.replace("_", "-"), FAMILIES[code[:3]]
        text = " ".join(explanation.split())
        return Check(Rule(code, name, family, severity, summary, text, fix), find, wiring)

    return describe

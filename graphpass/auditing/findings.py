"""The result of an audit."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from graphpass.auditing.hit import Severity
from graphpass.messages.display import Displayed

Target: TypeAlias = Literal["cpu", "gpu", "tpu"]
TARGETS: tuple[Target, ...] = ("cpu", "gpu", "tpu")


@dataclass(frozen=True)
class Place:
    """A node; `function` is empty for the top-level graph, and `node` for the model as a whole.

    `call_path` starts at the top-level node that leads here, and lists each function on the way.
    It is empty where nothing calls the function.
    """

    function: str
    node: str
    call_path: tuple[str, ...]


@dataclass(frozen=True)
class Finding:
    """A defect at its first place (see `Place`), with its further places in `repeats`.

    `repair` is the pass that mends it, as `-p` takes it, or empty.
    """

    code: str
    name: str
    severity: Severity
    model: str
    tags: tuple[str, ...]
    function: str
    node: str
    op: str
    call_path: tuple[str, ...]
    message: str
    fix: str
    repeats: tuple[Place, ...] = ()
    repair: str = ""

    @property
    def places(self) -> tuple[Place, ...]:
        return (Place(self.function, self.node, self.call_path), *self.repeats)


@dataclass(frozen=True)
class Audited:
    """One MetaGraph that was examined, the file that holds it, and the target it was judged for."""

    model: str
    file: str | None
    tags: tuple[str, ...]
    target: Target


@dataclass(frozen=True)
class Unreadable:
    """A model, among several, that could not be examined."""

    model: str
    error: str


@dataclass(frozen=True)
class Audit(Displayed):
    """Findings by model, gravest first. `accepted` counts the places that the baseline hid."""

    findings: tuple[Finding, ...]
    audited: tuple[Audited, ...]
    passed: bool
    fail_on: Severity = "error"
    runtime: str | None = None
    accepted: int = 0
    unreadable: tuple[Unreadable, ...] = ()

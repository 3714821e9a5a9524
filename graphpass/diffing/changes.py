"""One difference between two models. The field names are public: they are the JSON report's."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

ChangeKind: TypeAlias = Literal["added", "removed", "changed", "moved", "inlined"]


@dataclass(frozen=True)
class Place:
    """Something in one model. Only a node has a `function`, an `op` and perhaps a `cluster`."""

    name: str
    function: str = ""
    op: str = ""
    cluster: str = ""


@dataclass(frozen=True)
class Detail:
    """One property as text, before and after; None where it is absent."""

    field: str
    before: str | None
    after: str | None


@dataclass(frozen=True)
class Change:
    """One difference in structure, in the MetaGraph that has `tags`.

    `subject` is "node", "function", "signature", "tags", "asset", "file", "object", "collection",
    "saver", "gradient", "metagraph" or "model". The details of a move are what moving entails:
    device, control edges, and inputs that now come from added nodes. A moved node that differs
    in any other way has a second change, of kind "changed".
    """

    kind: ChangeKind
    subject: str
    before: Place | None
    after: Place | None
    details: tuple[Detail, ...] = ()
    tags: tuple[str, ...] = ()

    @property
    def place(self) -> Place:
        """Where the subject is now, or else where it was."""
        return self.after or self.before or Place("")


@dataclass(frozen=True)
class WeightChange:
    """A tensor that differs. `before` and `after` are its dtype and shape; None where absent.

    `key` is its checkpoint key, and None for a constant, which is the node `name` of `function`.
    `differing` counts elements. `relative` is the norm of the difference over the norm before.
    The figures are None where they cannot be had, as between two shapes.
    """

    name: str
    key: str | None
    function: str
    before: str | None
    after: str | None
    elements: int | None = None
    differing: int | None = None
    max_abs: float | None = None
    relative: float | None = None

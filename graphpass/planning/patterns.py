"""The patterns by which flags name nodes and weights."""

import fnmatch
import re
from collections.abc import Callable, Sequence

from graphpass.ir import Node
from graphpass.messages.errors import OptionError
from graphpass.messages.wording import printable


class Patterns:
    """The patterns of one flag. It remembers which have matched nothing yet."""

    def __init__(self, flag: str, patterns: Sequence[str]) -> None:
        self._flag = flag
        self._matchers = {pattern: _matcher(flag, pattern) for pattern in patterns}
        self._unmatched = dict.fromkeys(patterns)

    def __bool__(self) -> bool:
        return bool(self._matchers)

    def first(self, names: Sequence[str]) -> str | None:
        """The first pattern that matches one of the names."""
        found = [p for p, matches in self._matchers.items() if any(map(matches, names))]
        for pattern in found:
            self._unmatched.pop(pattern, None)
        return found[0] if found else None

    def of_node(self, node: Node) -> str | None:
        """The first pattern that matches the node's op, its name, or its name before inlining."""
        return self.first((node.name, node.op, *(node.origin or ())[1:]))

    def require_used(self, label: str, what: str) -> None:
        """A pattern that touches nothing is a typing mistake, not a wish."""
        for pattern in self._unmatched:
            raise OptionError(f"{label}: {self._flag} {printable(pattern)} matches no {what}")


def _matcher(flag: str, pattern: str) -> Callable[[str], object]:
    """A glob over whole parts of a name; with regex syntax, a regex search."""
    if re.search(r"[\\^$|()+{]|\.[*?]", pattern):
        try:
            return re.compile(pattern).search
        except (re.error, OverflowError, RecursionError) as error:
            raise OptionError(
                f"{flag} {printable(pattern)} is not a valid regular expression: {error}"
            ) from error
    glob = pattern.strip("/").removesuffix(":0")
    in_name = re.compile(fnmatch.translate(f"*/{glob}/*")).match
    return lambda name: in_name(f"/{name}/")

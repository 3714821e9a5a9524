"""What --keep-on-host and --function mean for each node."""

import re
from collections.abc import Iterator, Sequence

from graphpass.analysis.reasons import Cause, Reason
from graphpass.analysis.sites import Site
from graphpass.ir import MetaGraph
from graphpass.messages.errors import OptionError
from graphpass.messages.wording import listed, printable
from graphpass.planning.patterns import Patterns


class Steering:
    """The user's choices, checked against one MetaGraph."""

    def __init__(
        self, label: str, meta: MetaGraph, patterns: Sequence[str], functions: Sequence[str]
    ) -> None:
        self._label, self._meta = label, meta
        self._patterns = Patterns("--keep-on-host", patterns)
        self._chosen = {name: self._resolve(name) for name in functions}
        self.functions = frozenset().union(*self._chosen.values())

    def reasons(self, site: Site) -> Iterator[tuple[str, Reason]]:
        meta = self._meta
        inside = not self.functions or not self.functions.isdisjoint(site.path)
        for name in site.demands if self._patterns or not inside else ():
            node = site.graph.nodes[name]
            within = [n.name for n in meta.nodes_under([node]) if self._patterns.of_node(n)]
            if (pattern := self._patterns.of_node(node)) is not None:
                yield name, Reason(Cause.KEPT_ON_HOST, pattern)
            elif within:
                yield name, Reason(Cause.FUNCTION_BODY, f"{within[0]} matches --keep-on-host")
            elif not inside and self.functions.isdisjoint(site.stacks.get(name, ())):
                yield name, Reason(Cause.OUTSIDE_FUNCTION)

    def require_used(self, sites: Sequence[Site]) -> None:
        """A pattern or a function that touches nothing is a typing mistake, not a wish."""
        self._patterns.require_used(
            self._label,
            "node that the chosen signatures run; `graphpass plan --format json` lists the nodes",
        )
        reached = {
            name for site in sites for stack in (site.path, *site.stacks.values()) for name in stack
        }
        for name, functions in self._chosen.items():
            if reached.isdisjoint(functions):
                raise OptionError(
                    f"{self._label}: the chosen signatures never call --function "
                    f"{printable(name)}; they call {listed(sorted(reached))}"
                )

    def _resolve(self, name: str) -> frozenset[str]:
        """By alias, else by full name, else by the name it had in Python."""
        meta = self._meta
        traced = re.compile(rf"__inference_{re.escape(name)}_\d+")
        for found in (
            {function for function, alias in meta.aliases.items() if alias == name},
            {name} & meta.functions.keys(),
            set(filter(traced.fullmatch, meta.functions)),
        ):
            if found:
                return frozenset(found)
        known = [*dict.fromkeys(meta.aliases.values()), *meta.functions]
        raise OptionError(
            f"{self._label} has no function or alias {printable(name)}; it has {listed(known)}"
        )

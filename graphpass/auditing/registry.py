"""Every rule, and the choice among them by code, prefix or name."""

import difflib
import importlib
import pkgutil
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from graphpass.auditing import checks
from graphpass.auditing.rule import FAMILIES, Check, Rule
from graphpass.messages.errors import OptionError
from graphpass.messages.wording import listed, printable


def _discovered() -> set[Check]:
    """Whatever `@rule` made, in any module of `checks`."""
    found = pkgutil.iter_modules(checks.__path__, f"{checks.__name__}.")
    modules = (importlib.import_module(module.name) for module in found)
    return {item for module in modules for item in vars(module).values() if isinstance(item, Check)}


CHECKS: tuple[Check, ...] = tuple(
    sorted(_discovered(), key=lambda c: (list(FAMILIES).index(c.rule.code[:3]), c.rule.code))
)
INCOMPLETE = Rule(
    "STR000",
    "incomplete-audit",
    FAMILIES["STR"],
    "error",
    "A rule could not be applied, so it may have missed something.",
    "The model is malformed in a way that the rule cannot read past. This is an error for a "
    "Structure or Safety rule and a warning for others, and is reported whatever is selected.",
    "Mend the other findings first; if there are none, please report this.",
)
RULES: tuple[Rule, ...] = (INCOMPLETE, *(check.rule for check in CHECKS))


class Choice(NamedTuple):
    """Selectors from one source. `select` replaces what earlier sources chose; None leaves it."""

    source: str
    select: Sequence[str] | None = None
    extend_select: Sequence[str] = ()
    ignore: Sequence[str] = ()


def chosen_checks(choices: Iterable[Choice]) -> list[Check]:
    """Later sources win. Within one the more specific selector does, and `ignore` wins a tie."""
    codes = {rule.code for rule in RULES}
    for choice in choices:
        if choice.select is not None:
            codes = set()
        steps = [(text, False) for text in (*(choice.select or ()), *choice.extend_select)]
        steps += [(text, True) for text in choice.ignore]
        for text, ignored in sorted(steps, key=lambda step: (_specificity(step[0]), step[1])):
            named = {rule.code for rule in matching(text, choice.source)}
            codes = codes - named if ignored else codes | named
    return [check for check in CHECKS if check.rule.code in codes]


def matching(selector: str, source: str = "") -> list[Rule]:
    """The rules that a code, a prefix, a name, a family or ALL stands for. Raises `OptionError`."""
    text = selector.strip().lower()
    found = [
        rule
        for rule in RULES
        if text in ("all", rule.name, rule.family.lower())
        or (text and rule.code.lower().startswith(text))
    ]
    if not found:
        known = {word.lower(): word for rule in RULES for word in (rule.code, rule.name)}
        close = [known[word] for word in difflib.get_close_matches(text, known, 3)]
        step = f"did you mean {listed(close)}?" if close else "`graphpass explain` lists them"
        where = f" in {source}" if source else ""
        raise OptionError(f"'{printable(selector)}'{where} names no rule; {step}")
    return found


def _specificity(selector: str) -> int:
    """The length of the prefix of codes that the selector equals."""
    text = selector.strip().lower()
    if any(text == rule.name for rule in RULES):
        return len(INCOMPLETE.code)
    return 0 if text == "all" else 3 if text in map(str.lower, FAMILIES.values()) else len(text)

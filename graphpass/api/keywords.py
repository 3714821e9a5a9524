"""From the declarations in `options.py` to functions' keywords, and on to typed options."""

import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

from graphpass.api.values import repeated

_P = ParamSpec("_P")
_R = TypeVar("_R")


@dataclass(frozen=True)
class Flag:
    """How an option appears as a keyword and on the command line.

    `type` is that of the flag's text, or its choices; None for a keyword that has no flag. A flag
    that `repeats` may be given several times. `required` is the short name of one that the command
    needs. `parse` makes the typed value, which goes to `field` if that is not the keyword's name.
    """

    help: str
    metavar: str | None = None
    default: Any = None
    type: Any = str
    repeats: bool = False
    required: str = ""
    parse: Callable[[Any], Any] | None = None
    field: str = ""


@functools.cache
def declared(group: type) -> Mapping[str, tuple[Any, Flag]]:
    """The type and the flag of each keyword of a group."""
    hints = typing.get_type_hints(group, include_extras=True)
    return {name: typing.get_args(hint)[:2] for name, hint in hints.items()}


class Keywords:
    """The keywords of one call. Raises `TypeError` for one that `group` lacks, as Python would."""

    def __init__(self, group: type, given: Mapping[str, Any]) -> None:
        self._flags = {name: flag for name, (_, flag) in declared(group).items()}
        for name in given.keys() - self._flags.keys():
            raise TypeError(f"got an unexpected keyword argument {name!r}")
        self.given = given

    def fields_of(self, options: type) -> dict[str, Any]:
        """The typed values for the fields of a dataclass, less those that were left unset."""
        fields, found = {field.name for field in dataclasses.fields(options)}, {}
        for name, flag in self._flags.items():
            value = self.given.get(name, flag.default)
            if (flag.field or name) in fields and value is not None:
                parse = flag.parse or (repeated if flag.repeats else lambda plain: plain)
                found[flag.field or name] = parse(value)
        return found


def takes_keywords(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Give a function that ends in `**given: Unpack[Group]` a signature with each keyword."""
    plain = inspect.signature(function)
    *own, rest = plain.parameters.values()
    (group,) = typing.get_args(rest.annotation)
    shared = (
        inspect.Parameter(name, rest.KEYWORD_ONLY, default=flag.default, annotation=kind)
        for name, (kind, flag) in declared(group).items()
    )
    signature = plain.replace(parameters=[*own, *shared])

    @functools.wraps(function)
    def checked(*args: _P.args, **keywords: _P.kwargs) -> _R:
        try:
            signature.bind(*args, **keywords)
        except TypeError as error:
            raise TypeError(f"{function.__name__}() {error}") from None
        return function(*args, **keywords)

    vars(checked)["__signature__"] = signature
    return checked

"""The passes by name, and the text of `-p`: `name`, `name(key=value)`, `package.module:name`."""

import ast
import difflib
import importlib
import inspect
import pkgutil
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from graphpass.messages.errors import OptionError
from graphpass.messages.wording import listed, printable

_CALL = re.compile(r"\s*(?P<name>[^\s()]+)\s*(?:\((?P<options>.*)\))?\s*", re.DOTALL)
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_LIST = rf"\[(?:{_QUOTED}|[^='\"])*\]|\((?:{_QUOTED}|[^='\"])*\)"
_OPTION = re.compile(
    rf"\s*(?P<key>{_QUOTED}|[\w.][\w./:>-]*)\s*=\s*"
    rf"(?P<value>{_QUOTED}|\w*(?:{_LIST})|[^,'\"[]+?)\s*(?:,|$)"
)
_WORDS = {"true": True, "false": False, "none": None, "?": None}


@cache
def built_in_passes() -> Mapping[str, Callable[..., Any]]:
    """A file of this folder is a pass if it has a function of its own name."""
    found = {}
    for file in pkgutil.iter_modules([str(Path(__file__).parent)]):
        module = importlib.import_module(f"{__package__}.{file.name}")
        if inspect.isfunction(function := getattr(module, file.name, None)):
            found[file.name.replace("_", "-")] = function
    return found


@dataclass(frozen=True)
class PassCall:
    """A pass with its options. A built-in one takes a `PassContext`, and any other a `Model`."""

    name: str
    function: Callable[..., Any]
    options: Mapping[str, Any]

    @property
    def built_in(self) -> bool:
        return self.function in built_in_passes().values()


def parse_pass(given: str | Callable[..., Any]) -> PassCall:
    """Raises `OptionError` for a pass that cannot be found, or that does not take the options."""
    if callable(given):
        name = getattr(getattr(given, "func", given), "__name__", type(given).__name__)
        return _checked(name, given, {})
    if not isinstance(given, str) or not (call := _CALL.fullmatch(given)):
        raise OptionError(
            f"{printable(given)} is not a pass; write it like prune, 'downgrade(runtime=2.8)' or "
            "package.module:name"
        )
    name = call["name"]
    function = _imported(name) if ":" in name else built_in_passes().get(name.replace("_", "-"))
    if function is None:
        close = difflib.get_close_matches(name, built_in_passes(), 1)
        step = "give each pass its own -p" if "," in name else "`graphpass passes` lists them"
        step = f"did you mean {close[0]}?" if close and "," not in name else step
        raise OptionError(f"there is no pass {printable(name)}; {step}")
    name = name if ":" in name else name.replace("_", "-")
    return _checked(name, function, _options(name, (call["options"] or "").strip(), function))


def _options(name: str, text: str, function: Callable[..., Any]) -> dict[str, str]:
    found, at = {}, 0
    # A pass that takes any key takes the model's own names.
    declared = (
        inspect.signature(function).parameters if function in built_in_passes().values() else {}
    )
    takes_names = any(one.kind is one.VAR_KEYWORD for one in declared.values())
    while at < len(text):
        option = _OPTION.match(text, at)
        key = str(_value(option["key"], is_string=True)) if option else ""
        key = (
            key if takes_names and key.replace("-", "_") not in declared else key.replace("-", "_")
        )
        if option is None or key in found:
            raise OptionError(
                f"the options of {printable(name)} cannot be read at `{printable(text[at:])}`; "
                "write each once, as key=value, with commas between, and odd keys in quotes"
            )
        found[key], at = option["value"], option.end()
    return found


def _checked(name: str, function: Callable[..., Any], texts: Mapping[str, str]) -> PassCall:
    try:
        signature = inspect.signature(function)
    except ValueError as error:
        raise OptionError(
            f"{printable(name)} is not a Python function that takes a model"
        ) from error
    try:
        signature.bind(None, **texts)
    except TypeError as error:
        if not signature.parameters:
            raise OptionError(
                f"pass {printable(name)} must take the model as its first argument"
            ) from error
        if len(signature.parameters) == 1:
            raise OptionError(
                f"pass {printable(name)} takes no options; --signature, --inputs and --outputs "
                "choose what it works on"
            ) from error
        takes = listed(f"{key}=..." for key in list(signature.parameters)[1:])
        raise OptionError(
            f"pass {printable(name)}: {printable(error)}; its options, which go in brackets after "
            f"its name, are: {takes}"
        ) from error
    strings = {key for key, p in signature.parameters.items() if p.annotation in (str, "str")}
    rest = {key for key, p in signature.parameters.items() if p.kind is p.VAR_KEYWORD}
    strings.update(texts.keys() - signature.parameters.keys() if rest & strings else ())
    return PassCall(
        name, function, {k: _value(text, is_string=k in strings) for k, text in texts.items()}
    )


def _value(text: str, *, is_string: bool) -> Any:
    """A Python literal, else the text. An option declared as `str` keeps 2.10 apart from 2.1."""
    if is_string and text[0] not in "'\"":
        return text
    try:
        return _WORDS[text.lower()] if text.lower() in _WORDS else ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        items = text[1:-1].split(",") if text.startswith(("[", "(")) else None
        return (
            [_value(item.strip(), is_string=False) for item in items if item.strip()]
            if items
            else text
        )


def _imported(name: str) -> Callable[..., Any]:
    module, _, attribute = name.rpartition(":")
    if not all(part.isidentifier() for part in module.split(".")) or module.endswith(".py"):
        raise OptionError(
            f"pass {printable(name)} must name a module, not a file: for passes.py in the working "
            "directory, write passes:name"
        )
    # A console script, unlike `python -m`, does not search the working directory.
    if str(Path.cwd()) not in sys.path and "" not in sys.path:
        sys.path.append(str(Path.cwd()))
    importlib.invalidate_caches()
    try:
        found = getattr(importlib.import_module(module), attribute, None)
    except (Exception, SystemExit) as error:
        raise OptionError(
            f"pass {printable(name)} cannot be imported ({type(error).__name__}: "
            f"{printable(error)}); its module must import from the working directory or PYTHONPATH"
        ) from error
    if not callable(found):
        raise OptionError(f"module {module} has no function {printable(attribute)}; check the name")
    function: Callable[..., Any] = found
    return function

"""Print what programs may rely on, one fact a line: python -m tools.generate.public_surface

tests/public_surface.txt holds this text. A release may add lines to it, and never drop one.
"""

import dataclasses
import inspect
import typing
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import click

import graphpass
import graphpass.edit
import graphpass.results
from graphpass.analysis.reasons import Cause
from graphpass.cli import COMMANDS, group

MODEL_MEMBERS = ("save", "to_graph_def", "to_networkx")


def _parameters(name: str, function: Any) -> Iterator[str]:
    yield f"function {name}"
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"position {position}"
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        if parameter.name != "self":
            yield f"parameter {name}({stars}{parameter.name}{default}), {place}"


def _fields(path: str, kind: Any) -> Iterator[str]:
    """A result's fields are those of its JSON, at any depth."""
    if typing.get_origin(kind) is typing.Literal:
        yield from (f"value {path} = {value}" for value in typing.get_args(kind))
    elif dataclasses.is_dataclass(kind) and kind is not graphpass.Model:
        name = getattr(kind, "__name__", "")
        if path != name and getattr(graphpass, name, None) is kind:
            yield f"type {path} is {name}"
            return
        hints = typing.get_type_hints(kind)
        for field in dataclasses.fields(kind):
            if not field.name.startswith("_"):
                yield f"field {path}.{field.name}"
                yield from _fields(f"{path}.{field.name}", hints[field.name])
    else:
        for argument in typing.get_args(kind):
            yield from _fields(path, argument)


def _members(path: str, kind: type) -> Iterator[str]:
    for name, member in vars(kind).items():
        if not name.startswith("_"):
            is_method = inspect.isfunction(member)
            yield from (
                _parameters(f"{path}.{name}", member) if is_method else [f"field {path}.{name}"]
            )


def _names(module: ModuleType, prefix: str) -> Iterator[str]:
    for name in module.__all__:
        value, path = getattr(module, name), prefix + name
        if not inspect.isclass(value):
            yield from _parameters(path, value)
        elif issubclass(value, graphpass.GraphpassError):
            yield f"exception {path}({value.__base__.__name__}) exits {value.exit_code}"
        else:
            yield f"class {path}"
            yield from _fields(path, value) if module is graphpass else _members(path, value)


def _flags(name: str) -> Iterator[str]:
    yield f"command {name}"
    command = group.get_command(click.Context(group), name)
    for parameter in command.params if command else ():
        repeats = " repeatable" if parameter.multiple or parameter.nargs < 0 else ""
        for flag in (*parameter.opts, *parameter.secondary_opts):
            yield f"{parameter.param_type_name} {name} {flag}{repeats}"
        for choice in getattr(parameter.type, "choices", ()):
            yield f"choice {name} {parameter.opts[-1]} {choice}"


def surface() -> list[str]:
    lines = [*_names(graphpass, ""), *_names(graphpass.edit, "edit.")]
    lines += (f"class results.{name}" for name in graphpass.results.__all__)
    for member in MODEL_MEMBERS:
        lines += _parameters(f"Model.{member}", getattr(graphpass.Model, member))
    lines += (line for name in COMMANDS for line in _flags(name))
    lines += (f"rule {rule.code} {rule.name}" for rule in graphpass.explain().rules)
    lines += (f"pass {one.name}({', '.join(one.options)})" for one in graphpass.passes())
    lines += (f"reason {code}" for code in Cause)
    return sorted(set(lines))


if __name__ == "__main__":
    print("\n".join(surface()))

"""What is released stays: names, signatures, flags, exit codes, rule codes and JSON fields."""

import dataclasses
import inspect
import typing
from pathlib import Path

import click
import pytest

import graphpass
from graphpass.cli import COMMANDS, group
from graphpass.ir.walks import reachable
from tools.generate import option_docs as generate_option_docs
from tools.generate.public_surface import surface

PINNED = set(Path(__file__).with_name("public_surface.txt").read_text().splitlines())


def test_nothing_that_was_released_has_gone():
    assert sorted(PINNED - set(surface())) == []


def test_nothing_becomes_public_by_accident():
    """To release an addition: python -m tools.generate.public_surface > tests/public_surface.txt"""
    assert sorted(set(surface()) - PINNED) == []


@pytest.mark.parametrize("name", COMMANDS)
def test_each_flag_is_a_keyword_of_the_function_of_the_same_name(name):
    functions = [getattr(graphpass, name), *[graphpass.plan] * (name == "draw")]
    parameters = {key: p for f in functions for key, p in inspect.signature(f).parameters.items()}
    options = group.get_command(click.Context(group), name).params
    flags = {option.name for option in options if isinstance(option, click.Option)}
    assert flags - {"style", "install"} <= parameters.keys()


def test_each_keyword_is_in_the_manual():
    """After a change: python -m tools.generate.option_docs"""
    assert generate_option_docs.PAGE.read_text(encoding="utf-8") == generate_option_docs.page()


def test_each_type_in_a_result_can_be_imported():
    def parts(kind):
        if dataclasses.is_dataclass(kind) and kind is not graphpass.Model:
            return [t for name, t in typing.get_type_hints(kind).items() if name[0] != "_"]
        return [part for part in typing.get_args(kind) if not isinstance(part, str)]

    public = [getattr(m, name) for m in (graphpass, graphpass.results) for name in m.__all__]
    returned = [inspect.signature(f).return_annotation for f in public if inspect.isfunction(f)]
    held = [kind for kind in reachable(returned, parts) if dataclasses.is_dataclass(kind)]
    assert graphpass.results.Difference in held
    assert [kind for kind in held if kind not in public] == []

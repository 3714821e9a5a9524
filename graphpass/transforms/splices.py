"""What the passes that splice in a function or a model share."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from graphpass import edit
from graphpass.edit import Interface, Tensor
from graphpass.edit.context import PassContext
from graphpass.edit.interface import guest_ports, main_signature
from graphpass.io.read import read_model
from graphpass.io.shards import require_shards
from graphpass.ir import Model
from graphpass.ir.validate import require_valid
from graphpass.messages.errors import GraphpassError, NotApplicableError, OptionError
from graphpass.messages.wording import listed, printable
from graphpass.runtime import ChildError
from graphpass.runtime.functions import Spec, Tracing, traced
from graphpass.schema import dtypes
from graphpass.transforms.choosing import Side, chosen, outputs, scope_text
from graphpass.transforms.outcome import Outcome

_SPEC = re.compile(r"(\w+)(?:\[([^\]]*)\])?")


def function_model(context: PassContext, tracing: Tracing) -> Model:
    try:
        folder = traced(tracing, context.model.files.op_libraries, context.timeout)
    except ChildError as error:
        name = printable(tracing.function)
        raise GraphpassError(f"{name} cannot be traced, as {printable(error)}") from error
    model = read_model(folder)
    return replace(
        model,
        files=replace(
            model.files, given=Path(tracing.function), readers=context.model.files.readers
        ),
    )


def joined(giving: Iterable[str], taking: Iterable[str]) -> dict[str, str]:
    """The key that gives for each that takes: the same one, or the only one to the only one."""
    gives, takes = list(giving), list(taking)
    if len(gives) == len(takes) == 1:
        return {takes[0]: gives[0]}
    return {key: key for key in takes if key in gives}


# Joins a model, whose inputs and outputs are given, to a signature. Gives the keys that it joined.
Join = Callable[[Interface, Model, list[str], list[str]], Iterable[str]]


def spliced(
    context: PassContext,
    side: Side,
    join: Join,
    *,
    function: str,
    model: str,
    model_signature: str,
    signature: str,
    types: Mapping[str, str],
) -> Outcome:
    """`side` is that of the signatures which the function or the model is joined to."""
    if bool(function) == bool(model) or (function and ":" not in function):
        raise OptionError("give function=MODULE:NAME or model=PATH")
    if model and types:
        raise OptionError(
            f"it has no option {listed(types)}; only a function's types can be stated"
        )
    stated = {key: _spec(key, text) for key, text in types.items()}
    faces, models, keys = chosen(context, signature), dict[str, Model](), dict[Interface, str]()
    misses: list[GraphpassError] = []

    def guest(face: Interface) -> tuple[Model, list[str], list[str]]:
        known = {key: (one.dtype, one.shape) for key, one in (face.inputs | side(face)).items()}
        sole = known[next(iter(side(face)))] if len(side(face)) == 1 else None
        tracing = Tracing(function, stated, known, sole)
        if (source := model or repr(tracing)) not in models:
            models[source] = _read(model) if model else function_model(context, tracing)
        meta, theirs = main_signature(models[source], model_signature or None)
        takes, gives = ([*guest_ports(meta, i, theirs)] for i in (theirs.inputs, theirs.outputs))
        return models[source], takes, gives

    guests = {}
    for face in faces:
        try:
            guests[face] = guest(face)
        except GraphpassError as error:
            misses.append(error)
    # Where one signature has the key, another's only tensor is not what was meant.
    by_key = {
        face
        for face, (_, takes, gives) in guests.items()
        if side(face).keys() & (takes if side is outputs else gives)
    }
    for face, (other, takes, gives) in guests.items():
        try:
            may_join = face in by_key or not by_key or context.is_narrowed
            if not (found := [*join(face, other, takes, gives)] if may_join else []):
                raise NotApplicableError(
                    f"{other.label} takes {listed(takes)} and gives {listed(gives)}, "
                    f"which joins none of the {side.__name__} {listed(side(face))}; put "
                    f"`-p rename-{side.__name__}` first"
                )
            keys[face] = listed(found)
        except GraphpassError as error:
            misses.append(error)
    if not keys or (misses and context.is_narrowed):
        raise misses[0]
    left = [face.name for face in faces if face not in keys]
    notes = [f"left {listed(left)}: {misses[0]}"] if left else []
    summary = f"joined {printable(function or model)} at {next(iter(keys.values()))}"
    return Outcome(edit.apply_interfaces(context, keys), summary + scope_text(keys), tuple(notes))


def add_outputs(face: Interface, new: Mapping[str, Tensor]) -> None:
    for key in new.keys() & face.outputs.keys():
        raise NotApplicableError(
            f"two outputs would be {printable(key)}; put `-p rename-outputs` first"
        )
    face.outputs.update(new)


def _read(path: str) -> Model:
    require_valid(model := read_model(path))
    require_shards(model)
    return model


def _spec(key: str, text: str) -> Spec:
    found = _SPEC.fullmatch(text.strip())
    sizes = (
        [size.strip().lower() for size in (found[2] or "").split(",") if size.strip()]
        if found
        else []
    )
    is_known = found and found[1] in map(dtypes.name, range(1, 30))
    if (
        not found
        or not is_known
        or not all(s.isdecimal() or s in ("none", "?", "-1") for s in sizes)
    ):
        raise OptionError(
            f"{printable(key)} is {printable(text)}; state a parameter's type like uint8[None, 3]"
        )
    shape = tuple(int(size) if size.isdecimal() else None for size in sizes)
    return found[1], None if found[2] is None else shape

"""From the keywords that `plan` and `convert` share to the options of a conversion."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from graphpass.api.keywords import Keywords
from graphpass.api.typed import selection
from graphpass.conversion.convert_options import ConvertOptions
from graphpass.conversion.converter_options import converter_choices
from graphpass.conversion.forms.batching import Batching
from graphpass.io.text import read_text
from graphpass.ir import Model
from graphpass.messages.errors import OptionError
from graphpass.messages.wording import printable


def convert_options(
    model: Model, keywords: Keywords, converter_options: str | os.PathLike[str] | None
) -> ConvertOptions:
    """A keyword that is set overrides `converter_options`."""
    chosen = selection(keywords)
    stated: dict[str, Any] = {"selection": chosen}
    if converter_options is not None:
        text, source = _converter_text(converter_options)
        stated = converter_choices(text, source, model.metagraph(chosen.tags), chosen)
    given = keywords.fields_of(ConvertOptions)
    # An empty list or a switch that is off sets nothing, unless it is --no-bfloat16.
    given = {k: v for k, v in given.items() if v or k not in stated or k == "bfloat16"}
    given["tpu_metadata"] = {**stated.get("tpu_metadata", {}), **given.get("tpu_metadata", {})}
    given["batching"] = batching_of(keywords.fields_of(Batching), stated.get("batching"))
    return ConvertOptions(**stated | given)


def batching_of(given: dict[str, Any], stated: Batching | None) -> Batching | None:
    if "sizes" in given:
        given |= {"limit": None, "splits": True}
        return replace(stated, **given) if stated else Batching(**given)
    for field in () if stated else given:
        flag = f"--batch-{field.replace('_', '-')}"
        raise OptionError(f"{flag} tunes batching; add --batch-sizes, such as 1,8,32")
    return stated and replace(stated, **given)


def _converter_text(value: str | os.PathLike[str]) -> tuple[str, str]:
    """The options, and how a message names them."""
    # Options have a colon or a brace. So may a path, but then that file exists.
    text = os.fspath(value)
    is_text = isinstance(value, str) and (not text.strip() or any(c in text for c in ":{<"))
    if is_text and not os.path.exists(text):  # noqa: PTH110 (Path.exists raises for a long name)
        return text, "--converter-options"
    return read_text(Path(text)), printable(text)

"""The names of a model's classes, from a file as people save it."""

import ast
import json
from pathlib import Path
from typing import Any

from graphpass.io.text import read_text
from graphpass.messages.errors import OptionError
from graphpass.messages.wording import printable


def read_labels(path: Path) -> list[str]:
    """One on each line; or a list, or a mapping by class number, in JSON or as Python prints it."""
    text = read_text(path)
    if (listing := _structured(text)) is None:
        lines = [line.strip() for line in text.strip("\n").split("\n")]
        while lines and not lines[-1]:
            lines.pop()
        if "" in lines:
            raise OptionError(
                f"line {lines.index('') + 1} of {printable(path)} is empty; remove it, or give "
                "that class a name"
            )
        return lines
    listing = listing.get("id2label", listing) if isinstance(listing, dict) else listing
    if isinstance(listing, dict):
        by_number = {str(key): name for key, name in listing.items()}
        if by_number.keys() != set(numbers := [str(n) for n in range(len(listing))]):
            by_number = {str(number): name for name, number in listing.items()}
        if by_number.keys() != set(numbers):
            raise OptionError(
                f"{printable(path)} does not number its classes from 0 on; write one label on "
                "each line"
            )
        listing = [by_number[number] for number in numbers]
    # Keras's index of ImageNet has each name after its synset.
    return [str(one[-1] if isinstance(one, list | tuple) and one else one) for one in listing]


def _structured(text: str) -> Any:
    """None for lines, the first of which may be a label such as [UNK]."""
    for parse in (json.loads, ast.literal_eval) if text.lstrip().startswith(("[", "{")) else ():
        try:
            found = parse(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError):
            continue
        if isinstance(found, list | dict):
            return found
    return None

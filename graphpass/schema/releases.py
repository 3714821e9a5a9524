"""What older TensorFlow releases lack, from a table made by tools/generate/releases.py."""

import json
from functools import cache
from pathlib import Path
from typing import Any


def releases() -> tuple[str, ...]:
    """The minor releases that the table covers, oldest first."""
    return tuple(_table()["releases"])


def releases_lacking(op: str, attr: str = "") -> tuple[str, ...]:
    """The releases without the op; with `attr`, those that have the op without that attribute.

    Empty too for an op that no release offers to Python, of which nothing is known.
    """
    return tuple(_table()["lacking"].get(f"{op}.{attr}" if attr else op, "").split())


def stablehlo_versions(release: str) -> list[tuple[int, ...]]:
    """The oldest and the newest that a release reads; none if it does not say."""
    return [tuple(version) for version in _table()["stablehlo"].get(release, ())]


@cache
def _table() -> dict[str, Any]:
    table: dict[str, Any] = json.loads((Path(__file__).parent / "data/releases.json").read_bytes())
    return table

"""Where a path really leads."""

import os
from pathlib import Path


def resolved(path: Path) -> Path:
    """`Path.resolve`, which before Python 3.13 raises RuntimeError for a loop of links."""
    return Path(os.path.realpath(path))


def resolved_above(path: Path) -> Path:
    """`path` with links resolved in all but its last part."""
    return resolved(path) if path.name in ("", "..") else resolved(path.parent) / path.name

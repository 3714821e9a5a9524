"""Naming what is being done, for a terminal's status line."""

import logging

_log = logging.getLogger(__name__)


def begin(step: str) -> None:
    """Say that a step starts which is slow on a large model. It lasts until the next one."""
    _log.debug("%s", step)

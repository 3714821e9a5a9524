"""Results to stdout, progress and errors to stderr, and the exit status."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import click

from graphpass.cli.progress import progress
from graphpass.messages.errors import GraphpassError
from graphpass.messages.wording import printable


def finish(result: Any, style: str, text: Callable[[Any], str], status: int = 0) -> NoReturn:
    """Print a result in the chosen format, and exit."""
    from graphpass.render.json import json_text

    with progress("putting the result into words"):
        printed = json_text(result) if style == "json" else text(result)
    try:
        click.echo(printed)
    except BrokenPipeError:
        # The reader left early, as `head` does. The job was done all the same.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(status)


@contextlib.contextmanager
def reported(style: str, **fields: Any) -> Iterator[Callable[[str], None]]:
    """Yield a function that shows progress, and turn any failure into one message and a status.

    `fields` join the message in JSON.
    """
    try:
        with progress() as show:
            yield show
    except GraphpassError as error:
        _fail(error, str(error), error.exit_code, style, fields)
    except KeyboardInterrupt as error:
        _fail(error, "interrupted", 130, style, fields)
    except MemoryError as error:
        _fail(error, "out of memory; try a machine with more", 2, style, fields)
    except Exception as error:
        if os.environ.get("GRAPHPASS_TRACEBACK"):
            raise
        cause = printable(f"{type(error).__name__}: {error}")
        step = "set GRAPHPASS_TRACEBACK=1 for the traceback, and please report it"
        _fail(error, f"graphpass itself failed ({cause}); {step}", 2, style, fields)


def _fail(
    error: BaseException, message: str, status: int, style: str, fields: dict[str, Any]
) -> NoReturn:
    """A refusal may carry the plan or the verification that led to it; those are results too."""
    keys = ("plan", "verification", "rehearsal")
    evidence = {key: vars(error)[key] for key in keys if key in vars(error)}
    if style == "json":
        from graphpass.render.json import json_text

        click.echo(json_text({"error": message, **fields, **evidence}))
    elif "plan" in evidence:
        from graphpass.render.plan import plan_text

        click.echo(plan_text(evidence["plan"]))
    elif "verification" in evidence:
        from graphpass.render.verification import verification_text

        click.echo(verification_text(evidence["verification"]))
    elif "rehearsal" in evidence:
        from graphpass.render.rehearsal import rehearsal_text

        click.echo(rehearsal_text(evidence["rehearsal"]))
    if "plan" in evidence and style != "json":
        from graphpass.render.plan import refusal_text

        click.echo(refusal_text(evidence["plan"], f"error: {evidence['plan'].model}"), err=True)
    else:
        click.echo(f"error: {printable(message)}", err=True)
    sys.exit(status)

"""`graphpass verify`."""

from typing import Any

import click

import graphpass
from graphpass.api.verify import VerifyKeywords
from graphpass.cli import options
from graphpass.cli.help import Command
from graphpass.cli.reporting import finish, reported
from graphpass.messages.wording import printable

_STATUS = {"equal": 0, "close": 0, "weak": 0, "different": 1, "not-run": 2}


@click.command("verify", cls=Command)
@click.argument("before")
@click.argument("after")
@options.flags(VerifyKeywords)
@options.format_option()
def command(before: str, after: str, style: str, **keywords: Any) -> None:
    """Prove two models equal, and compare them on the same inputs.

    TPU clusters are emulated on CPU, and given to TensorFlow's TPU bridge and to XLA.

    \b
    Examples:
      graphpass verify my_model my_model_tpu
      graphpass verify a.pb b.pb --feed inputs.npz --rtol 1e-3 --format json
    """
    from graphpass.render.verification import verification_text

    with reported(style, verdict="not-run") as progress:
        result = graphpass.verify(before, after, progress=progress, **options.given(keywords))
    if result.verdict in ("weak", "not-run"):
        word = "warning: the comparison is weak" if result.verdict == "weak" else "error"
        click.echo(f"{word}: {printable(result.reason)}", err=True)
    is_refused = result.verdict == "weak" and keywords["strict"]
    finish(result, style, verification_text, 1 if is_refused else _STATUS[result.verdict])

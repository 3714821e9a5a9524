"""`graphpass lower`."""

from typing import Any

import click

import graphpass
from graphpass.api.lower import LowerKeywords
from graphpass.cli import options
from graphpass.cli.help import Command
from graphpass.cli.reporting import finish, reported
from graphpass.messages.wording import counted
from graphpass.render.rewriting import audit_summary
from graphpass.render.text import joined
from graphpass.render.verification import verification_text


@click.command("lower", cls=Command)
@click.argument("model")
@click.option(
    "--verify/--no-verify",
    default=False,
    help="Run the result, and compare it with MODEL's emulation. Default: no.",
)
@options.flags(LowerKeywords)
@options.format_option()
def command(model: str, style: str, **keywords: Any) -> None:
    """Turn a TPU model into one that runs on a CPU.

    A MetaGraph is lowered whole; the other selection flags only choose what --verify runs.

    \b
    Examples:
      graphpass lower my_model_tpu -o my_model_cpu
      graphpass lower my_model_tpu -o my_model_cpu --force --format json
    """
    with reported(style) as progress:
        result = graphpass.lower(model, progress=progress, **options.given(keywords))
    finish(result, style, _text)


def _text(result: "graphpass.Lowering") -> str:
    tags = "; ".join(",".join(tags) for tags in result.tags if tags)
    lines = [joined([f"{counted(len(result.clusters), 'TPU cluster')} now emulated on CPU"])]
    if result.audit is not None and not result.audit.passed:
        lines.append(audit_summary(result.audit))
    if result.verification is not None:
        lines.append(verification_text(result.verification))
    lines.append(joined([f"wrote {result.output}" + (f" (tags: {tags})" if tags else "")]))
    return "\n".join(lines)

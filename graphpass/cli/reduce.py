"""`graphpass reduce`."""

from typing import Any

import click

import graphpass
from graphpass.api.reduce import ReduceKeywords, Reduction
from graphpass.cli import options
from graphpass.cli.help import Command
from graphpass.cli.reporting import finish, reported
from graphpass.messages.wording import counted
from graphpass.render.text import joined


@click.command("reduce", cls=Command)
@click.argument("model")
@click.option("-o", "--output", required=True, metavar="SMALL", help="Where to write the result.")
@click.option(
    "--check",
    required=True,
    metavar="COMMAND",
    help="A command that fails on the model {}; or audit:RULE, convert, compile or rehearse.",
)
@click.option("--match", metavar="REGEX", help="What the failure's text must hold.")
@click.option("--seed-weights", is_flag=True, help="Replace the weights with seeded numbers.")
@click.option("--force", is_flag=True, help="Replace SMALL if it exists.")
@click.option("--tags", metavar="A,B", help="The MetaGraph to use, where there are several.")
@click.option("--runtime", metavar="2.15", help="The TensorFlow release, for audit:RULE.")
@click.option(
    "--timeout", type=float, metavar="SECONDS", help="The deadline for each check. Default: 300."
)
@options.flags(ReduceKeywords)
@options.format_option()
def command(model: str, style: str, **keywords: Any) -> None:
    """Shrink a model to a small one on which a check still fails.

    The flags of `convert` go to the built-in checks.

    \b
    Examples:
      graphpass reduce my_model -o small --check 'python serve_once.py {}' --match 'No OpKernel'
      graphpass reduce my_model -o small --check audit:TGT002 --seed-weights
      graphpass reduce my_model -o small --check convert --target cpu --replicas 2
      graphpass reduce my_model -o small --check compile --topology v5e-4
    """
    with reported(style) as progress:
        result = graphpass.reduce(model, progress=progress, **options.given(keywords))
    finish(result, style, _text)


def _text(result: Reduction) -> str:
    sizes = f"{counted(result.nodes_before, 'node')} became {result.nodes:,}"
    return joined(
        [
            f"{sizes} in {counted(result.checks, 'check')}; still {result.failure}",
            *(f"note: {note}" for note in result.notes),
            f"wrote {result.output}{', with seeded weights' * result.seeded}",
        ]
    )

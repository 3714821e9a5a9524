"""`graphpass transform`."""

from typing import Any

import click

import graphpass
from graphpass.api.transform import TransformKeywords
from graphpass.cli import options
from graphpass.cli.help import Command
from graphpass.cli.reporting import finish, reported
from graphpass.render.rewriting import evidence_text, outcome_text
from graphpass.render.text import paragraphs
from graphpass.render.transform import pass_results_text


@click.command("transform", cls=Command)
@click.argument("model")
@click.option(
    "-p",
    "--pass",
    "passes",
    multiple=True,
    metavar="PASS",
    help="NAME, 'NAME(key=value)' or package.module:name; repeatable, and run in order.",
)
@options.flags(TransformKeywords)
@options.format_option()
def command(model: str, style: str, **keywords: Any) -> None:
    """Run passes on a model, and verify the result.

    `graphpass passes` lists the passes. OUT is written only if the command exits 0.

    \b
    Examples:
      graphpass transform my_model -o small -p fold-weights -p 'narrow-weights(to=int8)'
      graphpass transform my_model -o for_2_8 -p 'downgrade(runtime=2.8)'
      graphpass transform graph.pb -o small.pb -p prune --outputs logits:0
      graphpass transform my_model -o out -p my_package.passes:fuse
    """
    with reported(style) as progress:
        result = graphpass.transform(model, progress=progress, **options.given(keywords))
    written = result.output, keywords["report"]
    outcome = outcome_text(result.audit, result.verification, None, *written)
    parts = pass_results_text(result.passes), outcome, evidence_text(result.verification, None)
    finish(result, style, lambda _: paragraphs(*parts))

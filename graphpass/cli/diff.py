"""`graphpass diff`."""

from typing import Any

import click

import graphpass
from graphpass.api.options import Opening
from graphpass.cli import options
from graphpass.cli.draw import viewing
from graphpass.cli.help import Command
from graphpass.cli.reporting import finish, reported
from graphpass.messages.wording import printable


@click.command("diff", cls=Command)
@click.argument("before")
@click.argument("after")
@click.option("-o", "--output", metavar="FILE", help="A picture: .html, .svg, .png, .pdf or .dot.")
@viewing
@click.option("--tags", metavar="A,B", help="Compare only this MetaGraph of BEFORE. Default: all.")
@options.flags(Opening)
@options.format_option()
def command(before: str, after: str, style: str, **keywords: Any) -> None:
    """Show what changed between two models, by structure.

    Generated names, order and stripped defaults are no change. Exits 0 when the models are equal
    and 1 when they are not, with -o too.

    \b
    Examples:
      graphpass diff export_1 export_2
      graphpass diff my_model my_model_tpu -o changes.html
      graphpass diff old.pb new.pb -o block3.svg --focus conv3_block1
    """
    from graphpass.render.diff import diff_text

    with reported(style):
        result = graphpass.diff(before, after, **options.given(keywords))
    wrote = f"\n\nwrote {printable(keywords['output'])}" if keywords["output"] else ""
    finish(result, style, lambda diff: diff_text(diff) + wrote, 0 if result.equal else 1)

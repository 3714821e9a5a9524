"""`graphpass draw`."""

from typing import Any

import click

import graphpass
from graphpass.api.options import Opening, Planning
from graphpass.cli import options
from graphpass.cli.help import Command
from graphpass.cli.reporting import finish, reported
from graphpass.messages.wording import printable

viewing = options.together(
    click.option("--focus", metavar="NAME", help="Show this function, cluster, scope or node."),
    click.option(
        "--depth",
        type=int,
        metavar="N",
        help="Levels of scopes to open, or hops around a node. Default: what fits.",
    ),
)


@click.command("draw", cls=Command)
@click.argument("model")
@click.option(
    "-o", "--output", required=True, metavar="FILE", help="An .html, .svg, .png, .pdf or .dot file."
)
@viewing
@options.flags(Planning, Opening)
@options.format_option()
def command(model: str, style: str, **keywords: Any) -> None:
    """Draw a model, with its clusters and devices.

    The model is drawn as it is, unless --target is given: then the picture shows what convert
    would do, with host nodes coloured by reason.

    \b
    Examples:
      graphpass draw my_model -o model.html
      graphpass draw my_model -o plan.svg --target tpu
      graphpass draw frozen.pb -o encoder.png --focus encoder --depth 2
    """
    with reported(style):
        result = graphpass.draw(model, **options.given(keywords))
    finish(result, style, _text)


def _text(result: "graphpass.Drawing") -> str:
    return f"{printable(result.view)}: {result.hidden}\nwrote {printable(result.output)}"

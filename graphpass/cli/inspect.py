"""`graphpass inspect`."""

from typing import Any

import click

import graphpass
from graphpass.api.options import Listing, Opening, Selecting
from graphpass.cli import options
from graphpass.cli.help import Command
from graphpass.cli.reporting import finish, reported


@click.command("inspect", cls=Command)
@click.argument("model")
@options.flags(Selecting, Listing, Opening)
@options.format_option()
def command(model: str, style: str, **keywords: Any) -> None:
    """Describe a model's signatures, ops, weights and clusters.

    \b
    Examples:
      graphpass inspect my_model
      graphpass inspect my_model --tensors pool
      graphpass inspect frozen.pb --format json
    """
    from graphpass.render.inspection import inspection_text

    with reported(style):
        result = graphpass.inspect(model, **options.given(keywords))
    finish(result, style, inspection_text)

"""`graphpass profile`."""

from typing import Any

import click

import graphpass
from graphpass.api.profile import ProfileKeywords
from graphpass.cli import options
from graphpass.cli.help import Command
from graphpass.cli.reporting import finish, reported
from graphpass.render.measuring import profile_text


@click.command("profile", cls=Command)
@click.argument("model")
@click.option("--report", metavar="FILE.html", help="Write the graph with the times drawn on it.")
@options.flags(ProfileKeywords)
@options.format_option()
def command(model: str, style: str, **keywords: Any) -> None:
    """Show where a request's time and memory go, by layer.

    \b
    Examples:
      graphpass profile my_model
      graphpass profile my_model --feed photos --test-batches 8 --report profile.html
    """
    with reported(style) as progress:
        result = graphpass.profile(model, progress=progress, **options.given(keywords))
    finish(result, style, profile_text)

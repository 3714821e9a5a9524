"""`graphpass lower`."""

from typing import Any

import click

import graphpass
from graphpass.cli import options
from graphpass.cli.reporting import finish, reported
from graphpass.render.text import joined
from graphpass.wording import counted


@click.command("lower")
@click.argument("model")
@options.writing
@options.selecting
@options.test_data
@click.option(
    "--no-verify", "verify", flag_value=False, default=False, help="No effect: lower runs nothing."
)
@options.format_option()
def command(model: str, style: str, **keywords: Any) -> None:
    """Turn a TPU model into one that runs on a CPU.

    A MetaGraph is lowered whole, so of the selection and test flags only --tags has an effect.
    To check the result, verify it against the model from before its conversion.

    \b
    Examples:
      graphpass lower my_model_tpu -o my_model_cpu
      graphpass lower my_model_tpu -o my_model_cpu --force --format json
    """
    with reported(style):
        result = graphpass.lower(model, **options.given(keywords))
    finish(result, style, _text)


def _text(result: "graphpass.Lowering") -> str:
    tags = "; ".join(",".join(tags) for tags in result.tags if tags)
    return joined(
        [
            f"{counted(len(result.clusters), 'TPU cluster')} now emulated on CPU",
            f"wrote {result.output}" + (f" (tags: {tags})" if tags else ""),
        ]
    )

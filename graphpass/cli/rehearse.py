"""`graphpass rehearse`."""

from typing import Any

import click

import graphpass
from graphpass.api.rehearse import RehearseKeywords
from graphpass.cli import options
from graphpass.cli.help import Command
from graphpass.cli.reporting import finish, reported
from graphpass.messages.wording import printable

_STATUS = {"equal": 0, "close": 0, "weak": 0, "different": 1, "failed": 1, "not-checked": 2}


@click.command("rehearse", cls=Command)
@click.argument("model", required=False)
@click.option(
    "--against",
    metavar="ORIGINAL",
    help="The model whose answers to expect. Default: MODEL, lowered for a CPU.",
)
@click.option(
    "--install", is_flag=True, help="Download TensorFlow's TPU runtime and build the host, once."
)
@click.option(
    "--topology",
    metavar="SLICE_OR_FILE",
    help="The host to simulate, such as v5e-8. Default: the model's own, else v5e-4.",
)
@options.flags(RehearseKeywords)
@options.format_option()
def command(model: str | None, install: bool, style: str, **keywords: Any) -> None:
    """Serve a TPU model on a simulated TPU host.

    TensorFlow's own TPU runtime loads MODEL as it is, and each signature is sent requests, also
    concurrently. Exit status: 1 for a failed or wrong request, 2 if it could not be checked.

    \b
    Examples:
      graphpass rehearse --install
      graphpass rehearse my_model_tpu --against my_model
      graphpass rehearse my_model_tpu --feed inputs.npz --format json
    """
    from graphpass.render.rehearsal import rehearsal_text
    from graphpass.runtime.tpu_host.install import intention

    if model is None and not install:
        raise click.UsageError("Give a MODEL, or --install.")
    with reported(style, verdict="not-checked") as progress:
        if install:
            if download := intention():
                click.echo(download, err=True)
            folder = graphpass.install_tpu_host(progress=progress)
        if model is not None:
            result = graphpass.rehearse(model, progress=progress, **options.given(keywords))
    if model is None:
        finish({"folder": folder}, style, lambda _: f"the host is ready in {printable(folder)}")
    finish(result, style, rehearsal_text, _STATUS[result.verdict])

"""`graphpass audit`."""

from typing import Any

import click

import graphpass
from graphpass.api.audit import AuditKeywords
from graphpass.cli import options
from graphpass.cli.help import Command
from graphpass.cli.reporting import finish, reported
from graphpass.messages.wording import printable
from graphpass.render.audit import audit_json, audit_text


@click.command("audit", cls=Command)
@click.argument("models", nargs=-1, required=True, metavar="MODEL...")
@click.option(
    "--target",
    type=click.Choice(["cpu", "gpu", "tpu"], case_sensitive=False),
    help="Where the model will be served. Default: inferred from it.",
)
@click.option("--runtime", metavar="2.15", help="The TensorFlow release that will serve it.")
@click.option(
    "--topology", metavar="T", help="A TPU slice, such as v5e-8, or a file with a TopologyProto."
)
@click.option(
    "--select", multiple=True, metavar="RULES", help="Only these codes, prefixes or names."
)
@click.option("--extend-select", multiple=True, metavar="RULES", help="These rules as well.")
@click.option("--ignore", multiple=True, metavar="RULES", help="Not these rules.")
@click.option(
    "--fail-on",
    type=click.Choice(["error", "warning", "note"], case_sensitive=False),
    help="Exit 1 at or above this severity. Default: error.",
)
@click.option("--baseline", metavar="FILE", help="Report only what this file does not accept.")
@click.option("--write-baseline", metavar="FILE", help="Accept all present findings in this file.")
@click.option("--config", metavar="FILE", help="Settings. Default: the nearest pyproject.toml.")
@click.option("--isolated", is_flag=True, help="Read no settings.")
@click.option("--run", is_flag=True, help="Also send the model requests, under both loaders.")
@click.option("--fix", is_flag=True, help="Run the passes that the findings name, verified.")
@click.option("-o", "--output", metavar="OUT", help="Where --fix writes the repaired model.")
@click.option("--force", is_flag=True, help="Replace OUT if it exists.")
@click.option(
    "--timeout",
    type=float,
    metavar="SECONDS",
    help="The deadline for each load and request. Default: 60 for --run, 300 for --fix.",
)
@options.flags(AuditKeywords)
@options.format_option("sarif")
def command(models: tuple[str, ...], style: str, **keywords: Any) -> None:
    """Find what would stop a model from loading or serving.

    It checks structure, safety, kernels and devices, older runtimes, TPU clusters, collectives and
    serving. `graphpass explain` lists the rules. Nothing is executed without --run or --fix.

    \b
    Examples:
      graphpass audit my_model
      graphpass audit my_model --target cpu --runtime 2.15
      graphpass audit my_model_tpu --topology v5e-4 --fail-on warning
      graphpass audit models/* --select SAF --format sarif
      graphpass audit my_model --write-baseline audit.json
      graphpass audit my_model --run
      graphpass audit my_model --runtime 2.8 --fix -o mended
    """
    with reported(style) as progress:
        if keywords["fix"] and keywords["output"] is None:
            raise graphpass.OptionError("--fix writes a new model; add -o OUT")
        result = graphpass.audit(models, progress=progress, **options.given(keywords))
    for model in result.unreadable:
        click.echo(f"error: {printable(model.error)}", err=True)
    status = 2 if result.unreadable else int(not result.passed)
    if style == "sarif":
        from graphpass.render.sarif import sarif_log

        finish(sarif_log(result, graphpass.__version__), "json", str, status)
    if style == "text" and not result.audited:
        raise SystemExit(status)
    text = _repair_text if keywords["fix"] else audit_text
    finish(audit_json(result) if style == "json" else result, style, text, status)


def _repair_text(repair: Any) -> str:
    from graphpass.render.transform import pass_results_text
    from graphpass.render.verification import verification_text

    done = ["no finding names a pass, so the model is unchanged"]
    if repair.passes:
        done = [pass_results_text(repair.passes), verification_text(repair.verification)]
    return "\n".join([*done, f"wrote {printable(repair.output)}", "", audit_text(repair)])

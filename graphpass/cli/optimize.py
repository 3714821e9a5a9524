"""`graphpass optimize`."""

from typing import Any

import click

import graphpass
from graphpass.api.optimize import OptimizeKeywords
from graphpass.api.recipes import FIGURES
from graphpass.cli import options
from graphpass.cli.help import Command
from graphpass.cli.reporting import finish, reported
from graphpass.render.measuring import candidates_text, change_table, measured_on
from graphpass.render.rewriting import outcome_text
from graphpass.render.text import joined, paragraphs, shortened
from graphpass.render.transform import pass_results_text


@click.command("optimize", cls=Command)
@click.argument("model")
@click.option(
    "--for",
    "goal",
    type=click.Choice([*FIGURES]),
    help="What to improve. Default: startup, or size with --weights.",
)
@options.flags(OptimizeKeywords)
@options.format_option()
def command(model: str, style: str, **keywords: Any) -> None:
    """Make a model smaller and quicker on a CPU or a GPU, as measured here.

    It is lossless unless you allow otherwise, and never worse than the original at what you ask
    for. OUT is written only if the command exits 0.

    \b
    Examples:
      graphpass optimize my_model -o out
      graphpass optimize my_model -o out --weights int8 --feed rows.csv
      graphpass optimize my_model -o out --for latency --batch-sizes 1,8 --warmup
    """
    with reported(style) as progress:
        result = graphpass.optimize(model, progress=progress, **options.given(keywords))
    finish(result, style, lambda _: _text(result, keywords["report"]))


def _text(result: "graphpass.Optimization", report: str | None) -> str:
    table = ""
    if result.before and result.after:
        table = change_table(result.before, result.after, result.ratios)
        table += "\n" + joined([measured_on(result.cpu, result.signature)])
    notes = joined(f"note: {note}" for note in result.notes)
    done = pass_results_text([one for one in result.passes if one.changed or one.notes])
    return paragraphs(
        table,
        outcome_text(result.audit, result.verification, None, result.output, report),
        "\n".join(filter(None, (notes, candidates_text(result.candidates), shortened(done)))),
    )

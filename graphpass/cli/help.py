"""Help with its flags grouped by task."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import click

from graphpass.cli.completion import add_completion

_MOST_UNGROUPED = 10


class Command(click.Command):
    """A command whose values complete in a shell, and whose long help has headings."""

    def __init__(self, *args: Any, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        for parameter in self.params:
            add_completion(parameter)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows = {
            str(parameter.name): row
            for parameter in self.get_params(ctx)
            if isinstance(parameter, click.Option) and (row := parameter.get_help_record(ctx))
        }
        if len(rows) <= _MOST_UNGROUPED:
            super().format_options(ctx, formatter)
            return
        tasks = dict(_tasks())
        grouped = {name for names in tasks.values() for name in names}
        # A command's own flags lead, with those for its output.
        sections = {"Options": [name for name in rows if name not in grouped]}
        sections |= {title: [n for n in rows if n in names] for title, names in tasks.items()}
        write_sections(formatter, {t: [rows[n] for n in names] for t, names in sections.items()})


def write_sections(
    formatter: click.HelpFormatter, sections: Mapping[str, Sequence[tuple[str, str]]]
) -> None:
    """All with their texts in one column."""
    widths = (len(term) for rows in sections.values() for term, _ in rows)
    width = max(width for width in widths if width <= 28)
    for title, rows in sections.items():
        if rows:
            with formatter.section(title):
                formatter.write_dl([(term.ljust(width), text) for term, text in rows], width)


def _tasks() -> Iterator[tuple[str, set[str]]]:
    """Each heading, with the keywords under it: those of a declared group, or one by name."""
    from graphpass.api import options

    tasks: dict[str, tuple[type | str, ...]] = {
        "Rules": ("select", "extend_select", "ignore", "fail_on", "config", "isolated"),
        "Baselines": ("baseline", "write_baseline"),
        "Where it runs": (options.Placing, "runtime", "topology", "generation"),
        "Replicas": (options.Replicating,),
        "Batching and padding": (options.Batching, options.WarmingUp),
        "Precision": (options.Narrowing, options.Optimizing, options.Gating),
        "Checks": (options.Proving, options.Rehearsing, options.Connecting, "verify", "run"),
        "Test data and tolerances": (options.Feeding, "rtol", "atol", "timeout"),
        "Reading the model": (options.Selecting, options.Opening),
    }
    taken: set[str] = set()
    for title, parts in tasks.items():
        names = {n for p in parts for n in ([p] if isinstance(p, str) else p.__annotations__)}
        yield title, names - taken
        taken |= names

"""The `graphpass` command. Only this package prints or exits."""

import gc
import importlib
import io
import os
import signal
import sys
from collections.abc import Callable

import click

import graphpass

_TASKS = {
    "Rewrite a model": ("optimize", "plan", "convert", "transform", "passes", "lower", "assign"),
    "Check it": ("verify", "audit", "explain", "rehearse", "compile", "reduce"),
    "Look at it": ("inspect", "diff", "draw", "profile"),
}
COMMANDS = tuple(name for names in _TASKS.values() for name in names)


class _Commands(click.Group):
    """Each command lives in the module of its name, which is imported when it is needed."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"graphpass.cli.{cmd_name}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """By task, and with whole summaries, which Click would cut to a line."""
        from graphpass.cli.help import write_sections

        def row(name: str) -> tuple[str, str]:
            command = self.get_command(ctx, name)
            return name, command.get_short_help_str(sys.maxsize) if command else ""

        write_sections(formatter, {task: list(map(row, names)) for task, names in _TASKS.items()})


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(graphpass.__version__, prog_name="graphpass")
def group() -> None:
    """Rewrite TensorFlow models for TPUs, and show that they compute the same.

    \b
    Examples:
      graphpass inspect my_model
      graphpass optimize my_model -o my_model_quick
      graphpass plan my_model --target tpu
      graphpass convert my_model -o my_model_tpu --target tpu

    Exit status: 0 when done and clean; 1 for findings, differences, or a rewrite that does not
    apply; 2 when the job could not be done.

    \b
    Completion in bash; for zsh, write zsh_source:
      eval "$(_GRAPHPASS_COMPLETE=bash_source graphpass)"
    """
    from graphpass.io.scratch import remove_abandoned

    remove_abandoned()


def _leave(number: int, _: object) -> None:
    """An exit, unlike the default action, removes temporary and half-written files on its way."""
    from graphpass.io.scratch import drop_feeds

    _handle_endings(signal.SIG_IGN)
    drop_feeds()
    sys.exit(128 + number)


def _handle_endings(handler: Callable[[int, object], None] | signal.Handlers) -> None:
    """A signal that is ignored, as under `nohup`, stays so."""
    for name in ("SIGTERM", "SIGHUP", "SIGQUIT"):
        if (number := getattr(signal, name, None)) and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, handler)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    _handle_endings(_leave)
    # NumPy multiplies no matrices here, and starting its threads doubles the cost of importing it.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # A model is millions of long-lived objects, which each full collection would walk in vain.
    gc.set_threshold(200_000, 500, 1000)
    try:
        group(prog_name="graphpass")
    finally:
        # A closing terminal hangs up twice, which must not cut the cleaning short.
        _handle_endings(signal.SIG_IGN)
        gc.freeze()

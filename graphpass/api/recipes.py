"""The ways in which `optimize` rewrites a model, and what it holds each to."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from graphpass import ir
from graphpass.api.pass_run import PassRun
from graphpass.api.pipeline import Pipeline
from graphpass.conversion.apply import apply_conversion
from graphpass.conversion.convert_options import ConvertOptions
from graphpass.conversion.prepare import prepare_conversion
from graphpass.messages.errors import NotApplicableError, OptionError
from graphpass.transforms.registry import PassCall, parse_pass
from graphpass.transforms.result import PassResult

# The figure that each goal is about comes first, and then those that must not get worse for it.
FIGURES = {
    "startup": ("ready", "size", "latency", "memory"),
    "latency": ("latency",),
    "size": ("size",),
}
_FLAT = ("prune(objects=false)", "inline", "merge-duplicates")
_FOLDS = ("fold-constants", "fold-batch-norms", "merge-duplicates")


class Recipe(NamedTuple):
    """`passes`, then narrow weights if those were asked for, then `last`, and then `bfloat16`."""

    name: str
    passes: tuple[str, ...]
    last: tuple[str, ...] = ()
    bfloat16: bool = False


class Built(NamedTuple):
    model: ir.Model
    passes: tuple[PassResult, ...]


def recipes(
    source: ir.Model, goal: str, *, narrow: bool, xla: bool, bfloat16: bool
) -> list[list[Recipe]]:
    """Those of one group compete. A later group is for when none of an earlier one will do."""
    is_saved = source.kind == "savedmodel"
    folded = Recipe("folded", (*_FLAT, *(["fold-weights"] if is_saved else _FOLDS)))
    plainer = [Recipe("inlined", _FLAT), Recipe("pruned", _FLAT[:1])]
    if goal == "size" and not narrow:
        return [[folded, *plainer]]
    group = [folded]
    if goal == "latency":
        constants = Recipe("constants", (*_FLAT, "freeze", *_FOLDS))
        group += [constants] * (source.kind != "graphdef" and not narrow)
        group += [folded._replace(name="XLA", last=("compile-xla",))] * xla
        group += [
            (folded if narrow else constants)._replace(name="bfloat16", bfloat16=True)
        ] * bfloat16
    return [group, *([one] for one in plainer[: 1 if narrow else None])]


def built(pipeline: Pipeline, recipe: Recipe, narrowing: Mapping[str, Any] | None) -> Built:
    """`narrowing` has the options of `narrow-weights`. Raises `NotApplicableError`."""
    steps: Sequence[PassCall] = [
        *map(parse_pass, recipe.passes),
        *([replace(parse_pass("narrow-weights"), options=narrowing)] if narrowing else ()),
        *map(parse_pass, recipe.last),
    ]
    model = (run := PassRun(pipeline)).passes(steps)
    if run.edits:
        raise OptionError(
            "optimize keeps a signature's inputs and outputs; cut it first, with `graphpass "
            "transform -p prune`"
        )
    for step in (one for one in run.results if one.name in recipe.last and not one.changed):
        raise NotApplicableError(step.summary)
    if recipe.bfloat16:
        options = ConvertOptions("cpu", pipeline.options.checks.selection, bfloat16=True)
        model = converted(model, options)[0]
    return Built(model, tuple(run.results))


def converted(model: ir.Model, options: ConvertOptions) -> tuple[ir.Model, tuple[str, ...]]:
    """With the plan's notes. Raises `NotApplicableError`."""
    prepared = prepare_conversion(model, options)
    if prepared.plan.refusal is not None:
        raise NotApplicableError(f"{model.label}: {prepared.plan.refusal}")
    return apply_conversion(prepared), prepared.plan.notes

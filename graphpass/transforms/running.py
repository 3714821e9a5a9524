"""Run one pass, and hold it to its contract: a well-formed model that keeps its interface."""

import sys
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path

from graphpass.edit.context import PassContext, location
from graphpass.ir import MetaGraph, Model
from graphpass.ir.validate import call_faults, wiring_faults
from graphpass.messages.errors import GraphpassError, InternalError, NotApplicableError, OptionError
from graphpass.messages.wording import counted, printable
from graphpass.schema import dtypes
from graphpass.transforms.outcome import Outcome
from graphpass.transforms.registry import PassCall

_PACKAGE = Path(__file__).parents[1]


class PassError(GraphpassError):
    """Someone else's pass raised an exception, or returned something that is no valid model."""


def run_pass(call: PassCall, context: PassContext) -> Outcome:
    """Raises `NotApplicableError` where the pass refuses, and `PassError` where it is at fault."""
    label, name = context.model.label, printable(call.name)
    try:
        outcome: Outcome = (
            call.function(context, **call.options)
            if call.built_in
            else _run_external(call, context)
        )
    except NotApplicableError as error:
        raise NotApplicableError(f"{label}: {name} does not apply: {printable(error)}") from error
    except OptionError as error:
        raise OptionError(f"pass {name}: {error}") from error
    if outcome.model is not context.model:
        for fault in _new_faults(context, outcome.model):
            message = f"{label}: pass {name} returned an invalid model: {fault}"
            raise (
                InternalError(message) if call.built_in else PassError(f"{message}; mend the pass")
            )
    return outcome


def _run_external(call: PassCall, context: PassContext) -> Outcome:
    start = f"{context.model.label}: pass {printable(call.name)}"
    try:
        # Standard output is for the result, which may be JSON.
        with redirect_stdout(sys.stderr):
            model = call.function(context.model, **call.options)
    except NotApplicableError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames if not Path(f.filename).is_relative_to(_PACKAGE)]
        where = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
        cause = printable(f"{type(error).__name__}{where}: {error}")
        raise PassError(f"{start} raised {cause}; mend the pass") from error
    if (
        not isinstance(model, Model)
        or len(model.metagraphs) != 1
        or model.kind != context.model.kind
    ):
        given = "another kind of model" if isinstance(model, Model) else type(model).__name__
        given = "None" if model is None else given
        raise PassError(f"{start} returned {given}; it must return the model, edited or not")
    if model is context.model:
        return Outcome(model, "it returned the model as it was")
    old, new = _ops(context.meta), _ops(model.metagraphs[0])
    if old == new:
        return Outcome(model, "it edited the model, which has the same ops as before")
    return Outcome(
        model, f"removed {counted((old - new).total(), 'op')} and added {(new - old).total():,}"
    )


def _ops(meta: MetaGraph) -> Counter[str]:
    return Counter(n.op for g in meta.graphs() for n in g.nodes.values() if n.name not in g.args)


def _new_faults(context: PassContext, model: Model) -> Iterator[str]:
    """The faults of `model` that it did not have before the pass."""
    meta, is_edited = model.metagraphs[0], model.edits != context.model.edits
    for graph in meta.graphs():
        yield from map(str, wiring_faults(graph)) if graph.edited else ()
    if found := _soft_faults(meta):
        known = Counter(kind for kind, _ in _soft_faults(context.meta))
        yield from (text for kind, text in found if not known[kind])
    named = [meta.signatures[s.name] for s in context.chosen if s.name in meta.signatures]
    for signature in (*named, *(s for s in context.chosen if not s.name and not is_edited)):
        for ref in (*signature.fed, *signature.fetched):
            if ref.node not in meta.graph.nodes:
                yield f"{printable(ref)}, an input or output of the model, is gone"


def _soft_faults(meta: MetaGraph) -> list[tuple[str, str]]:
    """Faults that a model may have and still be read, each with its cause less its place."""
    found = []
    for graph in meta.graphs():
        found += [(fault.cause, str(fault)) for fault in call_faults(meta, graph)]
        for node in graph.nodes.values():
            for ref, wanted in zip(node.inputs, node.input_dtypes(), strict=False):
                given = dtypes.base(graph.dtype(ref))
                if given and wanted and given != dtypes.base(wanted):
                    cause = f"takes {dtypes.name(wanted)} and is given {dtypes.name(given)}"
                    found.append((f"{node.op} {cause}", f"{location(graph, node)} {cause}"))
        for result in graph.results:
            if (given := dtypes.base(graph.dtype(result.ref))) and result.dtype not in (0, given):
                cause = f"returns {dtypes.name(given)} for {dtypes.name(result.dtype)}"
                found.append((cause, f"function {printable(graph.name)} {cause}"))
    return found

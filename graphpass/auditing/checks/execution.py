"""Execution: what went wrong when `--run` loaded the model and sent it requests."""

from collections.abc import Iterator

from graphpass.auditing.audited_graph import AuditedGraph
from graphpass.auditing.hit import Hit, Stage
from graphpass.auditing.rule import rule

_OTHERS = "Mend the other findings first; `graphpass reduce` cuts the model down to the cause."


@rule("EXE001", "error", _OTHERS)
def fails_to_load(subject: AuditedGraph) -> Iterator[Hit]:
    """With `--run`, TensorFlow refuses the model, crashes or hangs while loading it.

    A session restores the checkpoint and runs the init op, as TF Serving does. It is a warning
    where only `tf.saved_model.load` fails.
    """
    return _failures(subject, "load")


@rule("EXE002", "error", _OTHERS)
def request_fails(subject: AuditedGraph) -> Iterator[Hit]:
    """With `--run`, a signature refuses every request, crashes or hangs.

    Requests go through the C++ session, with the default optimisations. It is a warning where the
    generated integers or strings may be at fault, where only some batch sizes fail, where an
    output is always NaN, and where only the function that `tf.saved_model.load` gives fails.
    """
    return _failures(subject, "request")


def _failures(subject: AuditedGraph, stage: Stage) -> Iterator[Hit]:
    return (hit for at_stage, hit in subject.failures if at_stage == stage)

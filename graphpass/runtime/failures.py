"""Why a child refused or was lost. This is the one place that reads TensorFlow's error texts."""

import re
from enum import Enum
from typing import Any, Self

from graphpass.schema.op_packages import how_to_load

_MAX_LENGTH = 500
_NOISE = re.compile(
    r"Graph execution error:"
    r"|Detected at node .*"
    r"|<stack traces unavailable>"
    r"|in user code:"
    r"|^\s*\(\d+\) CANCELLED:.*"
    r"|^\s*File \".*"
    r"|\[Op:__inference.*?\]"
    r"|\{\{function_node \S+\}\}"
    r"|<unknown>:0: (error: )?"
    r"|(?s:(Original stack trace|Registered devices:|Stack trace for op definition|"
    r"\d+ successful operations|[^\n]*note: see current operation| in binary running on ).*)",
    re.MULTILINE,
)
_NODE = re.compile(r"\[*\{\{node (\S+?)\}\}\]*")
_NAMED_NODE = re.compile(
    r"\{\{node (\S+?)\}\}|to node `([^`]+)`|for operation (\S+):|[Nn]ode '([^']+)'"
    r'|op_name="([^"]+)"|loc\("([^"]+)"'
)


class Cause(Enum):
    """The kinds of failure that call for different next steps."""

    BAD_REQUEST = "bad-request"
    """Another feed might be accepted."""
    UNKNOWN_OP = "unknown-op"
    """This TensorFlow does not have the op."""
    CANNOT_RUN = "cannot-run"
    """A kernel or a resource is missing, so no feed would help."""
    ONLY_AS_SERVED = "only-as-served"
    """A fused kernel or the C++ session refuses what Python would run with fusion off."""
    DAMAGED = "damaged"
    UNREACHABLE = "unreachable"
    """A worker of the user's cluster is down."""
    LATE = "late"
    CRASHED = "crashed"
    NOT_STARTED = "not-started"
    NOT_SIMULATED = "not-simulated"
    """The simulated TPU host lacks something that a real one has."""
    OTHER = "other"


# The first that matches "NameOfError: text" holds.
_CAUSES = {
    Cause.UNKNOWN_OP: "Op type not registered",
    Cause.ONLY_AS_SERVED: "is both fed and fetched|^Unimplemented.*(Fus(ed|ion) |_Fused|_Mkl)",
    Cause.CANNOT_RUN: "No OpKernel|No registered|^FailedPrecondition|^NotFound|^KeyError",
    Cause.DAMAGED: "DataLoss",
    Cause.UNREACHABLE: "(Connection|Unavailable|Aborted|DeadlineExceeded)Error",
    Cause.BAD_REQUEST: "^InvalidArgument|^ValueError: Cannot feed",
}


class ChildError(Exception):
    """TensorFlow refused a request. The message gives its cause, and the child is still usable."""

    def __init__(self, message: str, cause: Cause = Cause.OTHER, node: str | None = None) -> None:
        super().__init__(message)
        self.cause, self.node = cause, node

    def reworded(self, message: str) -> Self:
        return type(self)(message, self.cause, self.node)

    def fields(self) -> dict[str, Any]:
        """The error as a child's reply."""
        return {"error": str(self), "cause": self.cause.value, "node": self.node}


class ChildLostError(ChildError):
    """The child crashed, missed its deadline or never started."""


def refusal(kind: str, text: str) -> ChildError:
    """TensorFlow's long text as one line. `kind` is such as InvalidArgumentError."""
    line = _NODE.sub(r"(node \1)", " ".join(_NOISE.sub("", text).split()))
    line = f"{kind}: {line[:_MAX_LENGTH]}{'...' if len(line) > _MAX_LENGTH else ''}"
    cause = next((cause for cause, sign in _CAUSES.items() if re.search(sign, line)), Cause.OTHER)
    if unknown := re.search(r"Op type not registered '([^']+)'", line):
        line += f"; {how_to_load([unknown[1]])}"
    return ChildError(line, cause, named_node(text))


def named_node(text: str) -> str | None:
    """The first node that an error of TensorFlow or XLA names."""
    match = _NAMED_NODE.search(text)
    return match and next(filter(None, match.groups()))

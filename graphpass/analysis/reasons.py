"""Why a node stays on the host."""

from enum import StrEnum
from typing import NamedTuple, Self

from graphpass.ir import ARG


class Cause(StrEnum):
    """The values are public: they stand in the JSON of `plan`."""

    text: str
    """What is true of the node, as a predicate."""

    def __new__(cls, code: str, text: str) -> Self:
        cause = str.__new__(cls, code)
        cause._value_, cause.text = code, text
        return cause

    INPUT = "input", "is an input of the model"
    CAPTURED = "captured", "is a constant that the function receives as an argument"
    STRING = "string", "handles strings, which an accelerator cannot hold"
    TABLE = "table", "uses a lookup table or another resource that lives on the host"
    VARIABLE = "variable", "is a variable's handle; the cluster reads the variable through it"
    REFERENCE_VARIABLE = (
        "reference-variable",
        "is or reads a TF1 reference variable, which crosses on each request",
    )
    VARIABLE_WRITE = "variable-write", "writes a variable"
    WRITTEN_VARIABLE = (
        "written-variable",
        "reads a variable that the model may write, so its value crosses instead",
    )
    TF1_CONTROL_FLOW = "tf1-control-flow", "is part of TF1 control flow (Switch, Merge, Enter)"
    DYNAMIC_SHAPE = "dynamic-shape", "has a shape that depends on the values in a request"
    NO_KERNEL = "no-kernel", "has no kernel on the target for this op and dtype"
    PLATFORM = "platform", "is a JAX module that was built for another platform"
    UNKNOWN_OP = "unknown-op", "is not an op of stock TensorFlow"
    RANDOM = "random", "draws random numbers, and another device would draw different ones"
    SIDE_EFFECT = "side-effect", "checks, prints or keeps state, which a cluster would not do"
    FUNCTION_BODY = "function-body", "runs a function that holds an op which must stay on the host"
    TIED = "tied", "shares a tensor list or a handle with a node on the host"
    MIXES_ROWS = "mixes-rows", "mixes the rows of the batch, so it runs unsplit"
    UNKNOWN_BATCH_AXIS = (
        "unknown-batch-axis",
        "cannot be shown to treat the batch's rows apart, so it runs unsplit",
    )
    OUTSIDE_BATCH = "outside-batch", "runs for each request, outside the shared batch"
    CHECKED = "checked", "leads to a check of the request, which the host makes first"
    INDEX = "index", "must refuse an index of the request that is out of range, which XLA does not"
    BATCH_SIZE = "batch-size", "computes the size of the whole batch for the host"
    LENGTH_BUCKET = "length-bucket", "pads a request to its bucket, or cuts a result back"
    KEPT_ON_HOST = "kept-on-host", "matches --keep-on-host"
    OUTSIDE_FUNCTION = "outside-function", "is outside the functions named by --function"
    NO_INPUT = "no-input", "depends on no input, and no cluster needs it"
    RIM = "rim", "only copies or reshapes at the edge of a cluster"
    TOO_SMALL = "too-small", "would form a cluster with less work than its transfer costs"
    NOT_SPLIT = "not-split", "would form a cluster in which nothing is split by batch"


# These nodes do no work, so they explain no poor plan.
GIVEN = (Cause.INPUT, Cause.CAPTURED, Cause.LENGTH_BUCKET, Cause.NO_INPUT, Cause.VARIABLE)


class Reason(NamedTuple):
    """A cause, and what is particular to one node."""

    code: Cause
    detail: str = ""


def named(name: str, op: str) -> str:
    """A node for people to read. JSON keeps TensorFlow's own op for a function's argument."""
    return f"{name} ({'argument' if op == ARG else op})"

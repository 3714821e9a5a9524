"""Why a node stays on the host."""

from typing import NamedTuple

# The codes are public: they stand in the JSON of `plan`.
REASONS = {
    "input": "is an input of the model",
    "captured": "is a constant that the function receives as an argument",
    "string": "handles strings, which an accelerator cannot hold",
    "table": "uses a lookup table or another resource that lives on the host",
    "variable": "is a variable's handle; the cluster reads the variable through it",
    "reference-variable": "is or reads a TF1 reference variable, which crosses on each request",
    "variable-write": "writes a variable",
    "written-variable": "reads a variable that a request may write, so its value crosses instead",
    "tf1-control-flow": "is part of TF1 control flow (Switch, Merge, Enter)",
    "dynamic-shape": "has a shape that depends on the values in a request",
    "no-kernel": "has no kernel on the target for this op and dtype",
    "unknown-op": "is not an op of stock TensorFlow",
    "random": "draws random numbers, and another device would draw different ones",
    "side-effect": "checks, prints or keeps state, which a cluster would not do",
    "function-body": "runs a function that holds an op which must stay on the host",
    "tied": "shares a tensor list or a handle with a node on the host",
    "mixes-rows": "mixes the rows of the batch, so it runs unsplit",
    "unknown-batch-axis": "cannot be shown to treat the batch's rows apart, so it runs unsplit",
    "batch-size": "computes the size of the whole batch for the host",
    "kept-on-host": "matches --keep-on-host",
    "outside-function": "is outside the functions named by --function",
    "no-input": "depends on no input, and no cluster needs it",
    "rim": "only copies or reshapes at the edge of a cluster",
    "too-small": "would form a cluster with less work than its transfer costs",
    "not-split": "would form a cluster in which nothing is split by batch",
}
# These nodes do no work, so they explain no poor plan.
GIVEN = ("input", "captured", "no-input", "variable")


class Reason(NamedTuple):
    """A key of REASONS, and what is particular to one node."""

    code: str
    detail: str = ""

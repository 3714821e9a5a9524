"""What a node does besides computing its outputs from its inputs.

The table's traits and TensorFlow's own definition of the op decide. An op that neither knows is
opaque: it has effects, may vary, and is never dropped. What the functions of a node do is for the
caller to add, by `ops.calls`.
"""

from graphpass.ir import ARG, Node
from graphpass.ops import Trait, describe, has
from graphpass.ops.stablehlo.call import is_pure_module
from graphpass.schema import dtypes
from graphpass.schema.families import VARIABLE_OPS, is_tpu_op

_OUTWARD = (
    (Trait.STATEFUL | Trait.CHECKS | Trait.PRINTS | Trait.CHECKPOINT | Trait.OWN_CLUSTER)
    | (Trait.READS_FILES | Trait.WRITES_FILES)
    | (Trait.NETWORK | Trait.PYTHON | Trait.HIDDEN_GRAPH)
)
_PLACED = Trait.RANDOM | Trait.SEEDS | Trait.TF1_FLOW | Trait.TPU_COPY | Trait.INPUT
READS_STATE = Trait.READS_VARIABLE | Trait.INSPECTS_VARIABLE | Trait.READS_TABLE
_STEADY = READS_STATE | Trait.TABLE | Trait.LOOKS_UP | Trait.LIST | Trait.TF1_FLOW
# The writes of queues, barriers and accumulators, which the table does not list.
_OTHER_WRITES = ("Insert", "Enqueue", "AccumulatorApply")


def is_pure(op: str) -> bool:
    """Whether the table knows the op to compute the same wherever and whenever it runs."""
    return describe(op).shape is not None and not has(op, _OUTWARD | _PLACED)


def has_effect(node: Node) -> bool:
    """Whether it reads or changes state, reaches outside the model, or may refuse a request."""
    return has(node.op, _OUTWARD) and not is_pure_module(node)


def acts(node: Node) -> bool:
    """Whether it does more than compute and read variables, so it matters how often it runs."""
    is_exempt = node.op == ARG or node.function_attrs() or has(node.op, Trait.READS_VARIABLE)
    return not is_exempt and (has_effect(node) or has(node.op, Trait.RANDOM))


def writes(node: Node) -> bool:
    """Whether it changes a variable, a table or a queue."""
    is_listed = has(node.op, Trait.WRITES_VARIABLE | Trait.WRITES_TABLE)
    return is_listed or any(word in node.op for word in _OTHER_WRITES)


def may_vary(node: Node) -> bool:
    """Whether its outputs may differ between two runs, even if nothing `writes`."""
    if node.op in VARIABLE_OPS or node.op == ARG or is_pure_module(node):
        return False
    is_steady = has(node.op, _STEADY | Trait.CHECKS | Trait.PRINTS)
    return has(node.op, Trait.RANDOM) or (has(node.op, Trait.STATEFUL) and not is_steady)


def is_removable(node: Node) -> bool:
    """Whether the node can go once nothing uses it. An input cannot, as callers still feed it."""
    if node.spec is None or not node.spec.stock or node.spec.takes_functions:
        return False
    if has(node.op, Trait.INPUT | Trait.TF1_FLOW) or node.op == ARG or is_tpu_op(node.op):
        return False
    takes_variable = any(map(dtypes.is_reference, node.input_dtypes()))
    is_idle = not (has(node.op, Trait.STATEFUL) or takes_variable)
    return is_idle or has(node.op, Trait.READS_VARIABLE)

"""The families of ops that several analyses must tell apart in the same way.

They give a graph its structure, or the IR needs them. What an op does is in `graphpass.ops`.
"""

PLACEHOLDER_OPS = frozenset({"Placeholder", "PlaceholderV2", "_Arg"})

# XLA compiles these to nothing, so a request that they would refuse passes.
CHECK_OPS = frozenset({"Assert", "CheckNumerics", "CheckNumericsV2"})

CALL_OPS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
# These also run one function on their inputs, but elsewhere or later.
LAUNCH_OPS = frozenset({"TPUPartitionedCall", "BatchFunction"})
WHILE_OPS = frozenset({"While", "StatelessWhile"})
IF_OPS = frozenset({"If", "StatelessIf"})
BRANCH_OPS = IF_OPS | {"Case", "StatelessCase"}

SWITCH_OPS = frozenset({"Switch", "RefSwitch", "_SwitchN"})
MERGE_OPS = frozenset({"Merge", "RefMerge"})
ENTER_OPS = frozenset({"Enter", "RefEnter"})
EXIT_OPS = frozenset({"Exit", "RefExit"})
NEXT_ITERATION_OPS = frozenset({"NextIteration", "RefNextIteration"})
TF1_CONTROL_FLOW_OPS = SWITCH_OPS.union(
    MERGE_OPS, ENTER_OPS, EXIT_OPS, NEXT_ITERATION_OPS, {"LoopCond", "ControlTrigger"}
)

REFERENCE_VARIABLE_OPS = frozenset({"Variable", "VariableV2"})
VARIABLE_OPS = REFERENCE_VARIABLE_OPS | {"VarHandleOp"}
READ_OPS = frozenset({"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"})


def is_tpu_op(op: str) -> bool:
    """Whether an op only means something on, or in talking to, a TPU."""
    return (
        "TPU" in op
        or op.startswith(("Infeed", "Outfeed", "XlaSparse", "Prelinearize"))
        or op in ("CrossReplicaSum", "AllToAll", "CollectivePermute")
    )

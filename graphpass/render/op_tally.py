"""A group of nodes, told by its ops."""

from collections import Counter
from collections.abc import Iterable, Mapping

from graphpass.ir import ARG
from graphpass.render.text import example_counts

# What tells most about a group of nodes comes first, and what tells least comes last.
_TELLING = (
    "CollectiveGather",
    "CollectiveReduce",
    "TPUPartitionedCall",
    "BatchFunction",
    "AllReduce",
    "CrossReplica",
    "Conv",
    "MatMul",
    "Einsum",
    "convolution",
    "dot_general",
    "While",
    "Lookup",
)
_DULL = frozenset(
    {
        "Const",
        "Identity",
        "NoOp",
        "ReadVariableOp",
        "VarHandleOp",
        "_Arg",
        "Cast",
        "Reshape",
        "Pack",
        *("constant", "reshape", "concatenate", "broadcast_in_dim", "dynamic_broadcast_in_dim"),
    }
)


def op_tally(ops: Iterable[str] | Mapping[str, int], most: int = 5) -> str:
    counts = Counter(ops)

    def rank(op: str) -> tuple[int, bool, int]:
        telling = next((at for at, word in enumerate(_TELLING) if word in op), len(_TELLING))
        return telling, op in _DULL, -counts[op]

    ranked = sorted(counts, key=rank)
    return example_counts({"argument" if op == ARG else op: counts[op] for op in ranked}, most)

"""The table of ops: each one's traits, cost, shape rule and batch rule.

An op that is not listed fails safe. Its outputs are unknown, it is never split by batch, it passes
nothing on, it is not pure, and it counts as writing any variable that it takes.
"""

from dataclasses import replace
from functools import lru_cache

from graphpass.ir import Node, Ref
from graphpass.ops.cost_rule import unknown_cost
from graphpass.ops.entry import Op, Trait
from graphpass.ops.families import ENTRIES
from graphpass.schema import dtypes
from graphpass.schema.ops import op_spec

__all__ = ["Op", "Trait", "describe", "has", "passed_input"]

_NAMED = {name: entry for entry in ENTRIES for name in entry.names.split()}
_PREFIXES = sorted((name[:-1] for name in _NAMED if name.endswith("*")), key=len, reverse=True)
_UNLISTED = Op("", cost=unknown_cost)
# These act, though their definitions do not say so.
_UNMARKED = ("Abort", "Batch", "InfeedEnqueuePrelinearizedBuffer", "Unbatch", "UnbatchGrad")


@lru_cache(maxsize=4096)
def describe(op: str) -> Op:
    """The op's entry, with the traits that its OpDef implies. An unlisted op's has no `names`."""
    entry, spec = _NAMED.get(op), op_spec(op)
    if spec is None:
        entry = entry or _UNLISTED
        return replace(entry, traits=entry.traits | Trait.STATEFUL)
    entry = entry or next((_NAMED[f"{p}*"] for p in _PREFIXES if op.startswith(p)), _UNLISTED)
    takes_state = any(arg.is_ref or arg.dtype == dtypes.RESOURCE for arg in spec.inputs)
    if spec.stateful or takes_state or op in _UNMARKED:
        return replace(entry, traits=entry.traits | Trait.STATEFUL)
    return entry


@lru_cache(maxsize=16384)
def has(op: str, traits: Trait) -> bool:
    """Whether the op has any of these traits."""
    return bool(describe(op).traits & traits)


def passed_input(node: Node, port: int = 0, through: Trait = Trait.COPY) -> Ref | None:
    """The input that an output hands on, if the op has a trait in `through` and there is one."""
    if not has(node.op, through):
        return None
    if node.op in ("Merge", "RefMerge", "TPUReplicatedInput") and len(set(node.inputs)) > 1:
        return None
    if node.op in ("Merge", "RefMerge") and port:
        return None
    slot = port if node.op == "IdentityN" else 0
    return node.inputs[slot] if slot < len(node.inputs) else None

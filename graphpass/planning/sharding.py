"""Which weights of a cluster are split over the cores of a replica, and along which dimension."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from graphpass.analysis.variables import resource_name
from graphpass.ir import MetaGraph
from graphpass.messages.errors import OptionError
from graphpass.messages.wording import printable
from graphpass.planning.clusters import Subgraph
from graphpass.planning.patterns import Patterns
from graphpass.planning.placement import Placement
from graphpass.planning.weights import Weight, weights_of
from graphpass.schema import dtypes

# Below this, the exchange between cores costs more than the memory is worth.
LARGE_WEIGHT_BYTES = 2**18


POLICIES = ("FIXED_DIM", "FIRST_DIM", "LAST_DIM", "ALTERNATE_FIRST_AND_LAST_DIM", "LARGEST_DIM")


class Policy(NamedTuple):
    """A rule for all weights, as the Cloud TPU Inference Converter has; `kind` is in POLICIES."""

    kind: str
    dimension: int
    min_rank: int
    min_size: int


class Split(NamedTuple):
    weight: Weight
    dimension: int


class _Read(NamedTuple):
    """One cluster's use of a weight, and the names that it goes by there."""

    subgraph: Subgraph
    weight: Weight
    names: list[str]


def choose_splits(
    label: str,
    meta: MetaGraph,
    placements: Sequence[Placement],
    cores: int,
    dimensions: Mapping[str, int],
    policy: Policy | None = None,
) -> dict[Subgraph, list[Split]]:
    """The weights that the patterns in `dimensions` name, and those that `policy` takes.

    With neither, the large ones. A core holds one copy of a variable for all clusters
    (tpu_functional_ops.cc), so each variable is split in one way everywhere, or nowhere.
    """
    patterns = Patterns("--shard", tuple(dimensions))
    found: dict[Subgraph, list[Split]] = {
        subgraph: [] for p in placements for subgraph in p.subgraphs
    }
    taken = 0
    for reads in _candidates(meta, placements):
        weight, splits = reads[0].weight, []
        if (pattern := patterns.first([name for r in reads for name in r.names])) is not None:
            splits = [_named(label, weight, dimensions[pattern], cores)]
        elif policy is not None:
            splits = _by_policy(weight, policy, cores, taken)
        elif not dimensions:
            splits = _automatic(weight, cores)
        taken += len(splits)
        for read in reads:
            found[read.subgraph] += (Split(read.weight, split.dimension) for split in splits)
    patterns.require_used(
        label,
        "weight that can be split; a variable that a loop or a branch of any cluster reads stays "
        "whole. Without --shard, `graphpass plan` lists the large ones",
    )
    if dimensions or policy:
        return found
    largest = max((split.weight.bytes for splits in found.values() for split in splits), default=0)
    floor = min(largest, LARGE_WEIGHT_BYTES)
    return {
        subgraph: [s for s in splits if s.weight.bytes >= floor]
        for subgraph, splits in found.items()
    }


def _candidates(meta: MetaGraph, placements: Sequence[Placement]) -> list[list[_Read]]:
    """The uses of each weight that every cluster can take in parts."""
    reads: dict[Hashable, list[_Read]] = {}
    whole: set[Hashable] = set()
    for placement in placements:
        site = placement.site
        for subgraph in placement.subgraphs:
            able = {read.weight.ref: read for read in _divisible(placement, subgraph)}
            for ref in (ref for ref in subgraph.inputs if ref.node in site.variables):
                behind = {
                    resource_name(meta.graph.nodes[n]) for n in site.variables_behind(ref.node)
                }
                if ref in able and len(behind) == 1:
                    reads.setdefault(behind.pop(), []).append(able[ref])
                else:
                    whole |= behind
            reads |= {
                (subgraph, r): [read] for r, read in able.items() if r.node not in site.variables
            }
    return [found for key, found in reads.items() if key not in whole]


def _divisible(placement: Placement, subgraph: Subgraph) -> Iterator[_Read]:
    """A variable that enters a loop stays whole."""
    graph, members = placement.site.graph, set(subgraph.nodes)
    for weight in weights_of(placement, subgraph):
        users = [graph.nodes[name] for name in graph.consumers[weight.ref.node] if name in members]
        if weight.dtype not in dtypes.FLOATS or any(u.name in placement.outside for u in users):
            continue
        if graph.dtype(weight.ref) != dtypes.RESOURCE:
            yield _Read(subgraph, weight, [weight.name])
        elif all(user.op in ("ReadVariableOp", "ResourceGather") for user in users):
            yield _Read(subgraph, weight, [weight.name, *(user.name for user in users)])


def _named(label: str, weight: Weight, dimension: int, cores: int) -> Split:
    rank = len(weight.shape)
    if not -rank <= dimension < rank or weight.shape[dimension] % cores:
        raise OptionError(
            f"{label}: --shard cannot split {printable(weight.name)}, of shape "
            f"{list(weight.shape)}, evenly over {cores} cores along dimension {dimension}; "
            "choose another dimension, or a narrower pattern"
        )
    return Split(weight, dimension % rank)


def _by_policy(weight: Weight, policy: Policy, cores: int, taken: int) -> list[Split]:
    shape = weight.shape
    if len(shape) < max(policy.min_rank, 1):
        return []
    axes = (policy.dimension, 0, -1, -(taken % 2), shape.index(max(shape)))
    axis = axes[POLICIES.index(policy.kind)]
    fits = -len(shape) <= axis < len(shape) and shape[axis] >= max(policy.min_size, 1)
    return [Split(weight, axis % len(shape))] if fits and not shape[axis] % cores else []


def _automatic(weight: Weight, cores: int) -> list[Split]:
    """The largest dimension splits a widening layer by columns and the next one by rows.

    Such a pair, as in a transformer's feed-forward block, needs only one all-reduce.
    """
    even = [(size, axis) for axis, size in enumerate(weight.shape) if size and not size % cores]
    return [Split(weight, max(even)[1])] if even and len(weight.shape) > 1 else []

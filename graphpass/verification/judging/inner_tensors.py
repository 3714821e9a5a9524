"""Comparing tensors inside two models: the first that differs, and the clusters' own outputs."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from graphpass.analysis.flow import FrameTensor
from graphpass.devices.clusters import tpu_clusters
from graphpass.ir import ARG, MetaGraph, Origin
from graphpass.runtime import ChildError, Value
from graphpass.schema import dtypes
from graphpass.support.background import started
from graphpass.verification.compare import Gap, compare, is_inexact
from graphpass.verification.options import VerifyOptions
from graphpass.verification.result import FirstDifference
from graphpass.verification.running.counterparts import counterparts
from graphpass.verification.running.probes import read_tensors, readable_tensors
from graphpass.verification.running.search import Trial
from graphpass.verification.running.seeds import seed_alike
from graphpass.verification.running.subject import SelectedModel, is_small

_Key = tuple[Origin, int]


def first_difference(
    before: SelectedModel, after: SelectedModel, trial: Trial, options: VerifyOptions
) -> FirstDifference | None:
    """The first tensor that differs on `trial`, of those that can be paired and read."""
    return earliest(_paired_gaps(before, after, trial, options, None))


def first_nan(subject: SelectedModel, trial: Trial, timeout: float) -> FrameTensor | None:
    """The first tensor that holds a NaN on `trial`, of those that can be read."""
    tensors = readable_tensors(subject.meta, subject.entries[trial.entry])
    floats = [t for t in tensors if t.frame.graph.dtype(t.ref) in dtypes.FLOATS]
    try:
        values = read_tensors(subject, trial, floats, timeout)
    except ChildError:
        return None
    return next((tensor for tensor in floats if np.isnan(values[tensor].array).any()), None)


def cluster_output_gaps(
    before: SelectedModel,
    after: SelectedModel,
    unlowered: MetaGraph,
    trial: Trial,
    options: VerifyOptions,
) -> dict[FrameTensor, Gap]:
    """The tensors of BEFORE that AFTER's clusters return, each compared on `trial`."""
    pairs = counterparts(before.meta, unlowered)
    wanted = {(pairs[place], port) for place, port in _cluster_outputs(unlowered) if place in pairs}
    return _paired_gaps(before, after, trial, options, wanted.__contains__) if wanted else {}


def earliest(found: dict[FrameTensor, Gap]) -> FirstDifference | None:
    """The first gap that is a problem."""
    for tensor, gap in found.items():
        if gap.problem:
            function = tensor.frame.graph.name or None
            return FirstDifference(str(tensor.ref), tensor.node.op, function, gap.problem)
    return None


def _cluster_outputs(meta: MetaGraph) -> Iterator[_Key]:
    """What each TPUReplicatedOutput returns, and each tensor that this is a copy of."""
    for graph in dict.fromkeys(cluster.graph for cluster in tpu_clusters(meta)):
        for node in graph.nodes.values():
            if node.op == "TPUReplicatedOutput":
                while node.op in ("TPUReplicatedOutput", "Identity") and node.inputs:
                    yield Origin(graph.name, node.inputs[0].node), node.inputs[0].port
                    node = graph.nodes[node.inputs[0].node]


def _paired_gaps(
    before: SelectedModel,
    after: SelectedModel,
    trial: Trial,
    options: VerifyOptions,
    keep: Callable[[_Key], bool] | None,
) -> dict[FrameTensor, Gap]:
    """The gaps in BEFORE's order, without unrepeatable tensors; empty if they cannot be read.

    Without `keep` all are compared, and one that AFTER only has under another name is left out.
    """
    if trial.entry not in after.entries:
        return {}
    if metas := seed_alike(before.meta, before.nodes(), after.meta, after.nodes()):
        before, after = before.with_meta(metas[0]), after.with_meta(metas[1])
    places = counterparts(before.meta, after.meta)
    old, every = (_computed(side, trial) for side in (before, after))
    new = _by_key(every, places.get)
    keyed = _by_key(old, lambda place: place).items()
    pairs = {tensor: new[key] for key, tensor in keyed if key in new and (not keep or keep(key))}
    if not pairs:
        return {}
    read_new = started(
        partial(read_tensors, after, trial, [*pairs.values()] if keep else every, options.timeout),
        now=is_small(before.model) and is_small(after.model),
    )
    try:
        old_values = read_tensors(before, trial, list(pairs), options.timeout)
        if before.may_vary:
            again = read_tensors(before, trial, list(pairs), options.timeout)
            for tensor in list(pairs):
                if compare(old_values[tensor], again.pop(tensor), options.tolerance).problem:
                    del pairs[tensor]
        new_values = read_new()
    except ChildError:
        return {}
    if options.narrow:
        # A rounded tensor has another type, and may turn the near ties in what follows from it.
        pairs = {t: new for t, new in pairs.items() if is_inexact(old_values[t])}
        new_values = {t: _widened(value) for t, value in new_values.items()}
    gaps = {t: compare(old_values[t], new_values[pairs[t]], options.tolerance) for t in pairs}
    # Exporters number their constants and layers anew each time.
    taken = {pairs[tensor] for tensor, gap in gaps.items() if not gap.problem}
    spare = [] if keep else [value for tensor, value in new_values.items() if tensor not in taken]
    for tensor in [tensor for tensor, gap in gaps.items() if gap.problem]:
        if all(compare(old_values[tensor], other, options.tolerance).problem for other in spare):
            break
        del gaps[tensor]
    return gaps


def _widened(value: Value) -> Value:
    return Value("float32", value.array) if value.dtype == "bfloat16" else value


def _computed(subject: SelectedModel, trial: Trial) -> list[FrameTensor]:
    tensors = readable_tensors(subject.meta, subject.entries[trial.entry])
    return [tensor for tensor in tensors if tensor.node.op != ARG]


def _by_key(
    tensors: list[FrameTensor], place_of: Callable[[Origin], Origin | None]
) -> dict[_Key, FrameTensor]:
    """By place in BEFORE. A function that runs twice gives none."""
    keyed = [
        ((place, tensor.ref.port), tensor)
        for tensor in tensors
        if (place := place_of(Origin(tensor.frame.graph.name, tensor.ref.node)))
    ]
    counts = Counter(key for key, _ in keyed)
    return {key: tensor for key, tensor in keyed if counts[key] == 1}

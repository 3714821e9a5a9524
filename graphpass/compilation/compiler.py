"""The steps of a compilation, from the user's selection to a verdict."""

from collections.abc import Callable, Iterator, Sequence

from graphpass.compilation.programs import Programs
from graphpass.compilation.requests import Requests
from graphpass.compilation.result import Compilation, MaxBatch, Program, Status
from graphpass.compilation.signature import SignatureCompiler
from graphpass.devices.clusters import TpuCluster, cluster_nodes, formed_clusters
from graphpass.devices.topology import Topology
from graphpass.ir import MetaGraph, Model
from graphpass.messages.errors import GraphpassError, OptionError
from graphpass.messages.wording import listed, printable
from graphpass.runtime import ChildError, warm_up
from graphpass.runtime.tpu import Target, TpuCompiler, is_installed
from graphpass.schema.families import WHILE_OPS
from graphpass.verification.feeds import given
from graphpass.verification.options import VerifyOptions
from graphpass.verification.running import sides

DEFAULT_TIMEOUT = 900.0

_WORST_FIRST: tuple[Status, ...] = ("failed", "too-large", "not-checked", "compiled")


def compile_model(
    model: Model,
    topology: Topology,
    target: Target,
    options: VerifyOptions,
    *,
    find_max_batch: bool,
    progress: Callable[[str], None],
) -> Compilation:
    """Compile each cluster that the selected signatures launch. Raises `GraphpassError`."""
    if 0 in (options.test_batches or ()):
        raise OptionError("--test-batches 0 leaves nothing to compile; give sizes such as 1,8")
    subject = sides.selected(model, sides.for_tpu(model, options.selection))
    clusters = formed_clusters(subject.meta)
    if not clusters:
        raise OptionError(
            f"{model.label} has no TPU cluster to compile; "
            "`graphpass convert --target tpu` makes one"
        )
    every = [
        Requests(subject, maker.entry, maker.shapes, feed, options)
        for maker in given.makers(subject.meta, subject.entries.values(), options)
        for feed in (maker.fixed, *maker.further)
    ]
    if not is_installed():
        raise GraphpassError(
            "the TPU compiler is not installed; on x86-64 Linux, "
            "`pip install '.[tpu-compiler]'` in a clone of graphpass installs it"
        )
    warm_up()
    with TpuCompiler(target, options.timeout) as compiler:
        progress("starting the TPU compiler")
        try:
            limit = compiler.hbm_limit()
        except ChildError as error:
            raise GraphpassError(
                f"the TPU compiler cannot be started for {topology} ({printable(error)}); check "
                "--topology and --timeout, or install the extra `tpu-compiler` again"
            ) from error
        builder = Programs(subject.meta, topology, compiler, limit, options.timeout)
        signatures = [SignatureCompiler(one, clusters, builder, progress) for one in every]
        signatures = [signature for signature in signatures if signature.reached]
        if not signatures:
            raise OptionError(
                f"{model.label}: nothing that is selected runs a TPU cluster; "
                "choose what does with --signature or --outputs"
            )
        programs, largest = _compile(signatures, options.test_batches, find_max_batch)
        warnings = tuple(_warnings(signatures, clusters, programs, options))
    statuses = {program.status for program in programs}
    verdict = next(status for status in _WORST_FIRST if status in statuses)
    return Compilation(
        verdict, topology.name, target.generation, limit, tuple(programs), tuple(largest), warnings
    )


def _compile(
    signatures: Sequence[SignatureCompiler], batches: Sequence[int] | None, find_max_batch: bool
) -> tuple[list[Program], list[MaxBatch]]:
    programs: list[Program] = []
    largest = []
    for signature in signatures:
        if batches or not find_max_batch:
            sizes = batches or signature.default_batches
            for batch in dict.fromkeys(sizes) if signature.requests.is_batched else [None]:
                programs += signature.at(batch)
        if find_max_batch:
            found, own = signature.largest()
            largest.append(found)
            programs += [program for program in own if program not in programs]
    return programs, largest


def _warnings(
    signatures: Sequence[SignatureCompiler],
    clusters: Sequence[TpuCluster],
    programs: Sequence[Program],
    options: VerifyOptions,
) -> Iterator[str]:
    for signature in signatures:
        requests, label = signature.requests, signature.requests.entry.label
        name = requests.entry.name or None
        if options.test_batches and not requests.is_batched:
            yield f"{label} leaves no batch size open, so --test-batches does not apply to it"
        batches = {program.batch for program in programs if program.signature == name}
        if missed := [str(size) for size in signature.formed if size not in batches]:
            yield f"{label} also forms batches of {listed(missed)}, which were not compiled"
        if not requests.is_declared and len(requests.given) < len(requests.entry.inputs):
            yield f"{label} leaves more than the batch open; set the sizes with --shape or --feed"
        if signature.was_observed and not requests.fixed:
            yield (
                f"the shapes that {label} brings to its clusters may depend on the data, "
                "which was generated; pass yours with --feed"
            )
    reached = {cluster.name for signature in signatures for cluster in signature.reached}
    meta = signatures[0].programs.meta
    if looping := [c.name for c in clusters if c.name in reached and _has_loop(meta, c)]:
        yield f"work and time count only one iteration of each loop in {listed(looping)}"
    if others := [cluster.name for cluster in clusters if cluster.name not in reached]:
        yield f"no selected signature runs {listed(others)}, which was not compiled"


def _has_loop(meta: MetaGraph, cluster: TpuCluster) -> bool:
    return any(n.op in WHILE_OPS | {"XlaWhile"} for n in cluster_nodes(meta, cluster))

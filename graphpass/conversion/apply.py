"""Apply the plan of a conversion: build each cluster's call, with the options wrapped around it."""

import hashlib
import re
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from graphpass.analysis.sites import serving_nodes
from graphpass.analysis.variables import loading_nodes, variable_writers
from graphpass.conversion.forms.batching import call_batched
from graphpass.conversion.forms.bfloat16 import call_in_bfloat16, call_with_copies
from graphpass.conversion.forms.collectives import Collectives
from graphpass.conversion.forms.host_replicas import HostCaller, with_inlinable_callers
from graphpass.conversion.forms.sharding import call_sharded
from graphpass.conversion.forms.tpu_replicas import TpuReplicaCaller
from graphpass.conversion.forms.tpu_serving import call_on_tpu
from graphpass.conversion.index_checks import call_checked
from graphpass.conversion.jit import has_compiled_calls, with_compilation_settled
from graphpass.conversion.mirrored_weights import MirroredWeights, with_copies_loaded_anew
from graphpass.conversion.outline import Call, Caller, CallSite, outline_clusters
from graphpass.conversion.prepare import PreparedConversion
from graphpass.conversion.routes import call_by_loader
from graphpass.conversion.watched_weights import call_watched
from graphpass.io.read import checkpoint_files
from graphpass.io.serialize import serialized_parts
from graphpass.ir import MetaGraph, Model
from graphpass.planning.indices import index_checks
from graphpass.planning.precision import Bfloat16Choice
from graphpass.planning.weights import is_weight

_GPU = re.compile(r"(^|/)(device:)?(xla_)?gpu(:|/|$)", re.IGNORECASE)


def apply_conversion(prepared: PreparedConversion) -> Model:
    calls, old = _Calls(prepared), prepared.meta
    # A padded site is written even if it has no cluster.
    meta = old.with_graphs(p.site.graph for p in prepared.placements if p.is_padded)
    meta = outline_clusters(meta, prepared.signatures, prepared.placements, prepared.names, calls)
    if has_compiled_calls(old):
        on_tpu = prepared.options.target == "tpu"
        meta = with_compilation_settled(
            meta, prepared.signatures, prepared.names.values(), on_tpu=on_tpu
        )
    if calls.mirrors:
        writers = variable_writers(old, serving_nodes(old, prepared.signatures))
        loaders = loading_nodes(old).intersection(name for name, _ in writers)
        meta = with_copies_loaded_anew(meta, calls.mirrors, loaders)
    if prepared.options.target == "tpu":
        meta = _without_gpu_pins(meta)
    else:
        meta = with_inlinable_callers(meta, prepared.names.values())
    return prepared.model.with_metagraph(old, replace(meta, tags=prepared.tags))


def _without_gpu_pins(meta: MetaGraph) -> MetaGraph:
    """A TPU's host has no GPU, and without soft placement one such pin fails the whole load."""
    return meta.with_each_node(lambda n: replace(n, device="") if _GPU.search(n.device) else n)


@dataclass
class _Calls:
    """The caller of every cluster. It collects the copies of weights that the calls keep."""

    prepared: PreparedConversion
    mirrors: list[MirroredWeights] = field(default_factory=list)

    def __call__(self, at: CallSite) -> Call:
        options, caller = self.prepared.options, self._plain
        bfloat16 = self.prepared.bfloat16_choices.get(at.subgraph)
        if bfloat16:
            caller = partial(call_in_bfloat16, self.prepared.meta, bfloat16, caller)
        if splits := self.prepared.splits.get(at.subgraph):
            caller = partial(call_sharded, splits, options.cores, caller)
        narrowed = bfloat16.variables if bfloat16 else ()
        if narrowed and not options.keeps_weights_on_devices:
            copies = MirroredWeights(
                at.placement, at.name, self._key, narrowed, [""], set(narrowed)
            )
            self.mirrors.append(copies)
            caller = partial(call_with_copies, copies, caller)
        if self.prepared.model.kind == "savedmodel" and options.host_devices != ("",):
            caller = self._for_python(at, bfloat16, caller)
        if options.batching:
            caller = partial(
                call_batched, options.batching, options.length_buckets, self._key, caller
            )
        if options.batching or options.target == "tpu":
            site, shapes, batched = at.placement.site, at.placement.shapes, bool(options.batching)
            if checks := list(index_checks(site, shapes, at.subgraph, batched=batched)):
                caller = partial(call_checked, checks, caller)
        return caller(at)

    def _for_python(self, at: CallSite, bfloat16: Bfloat16Choice | None, caller: Caller) -> Caller:
        """Under `tf.saved_model.load` any variable can be assigned, and all requests would meet
        in one collective."""
        options, site = self.prepared.options, at.placement.site
        has_variables = any(ref.node in site.variables for ref in at.subgraph.inputs)
        if options.target == "tpu":
            has_mirrors = options.keeps_weights_on_devices or bool(bfloat16 and bfloat16.variables)
            is_copied = has_variables and (has_mirrors or options.count is None)
            return partial(call_watched, self._key, has_mirrors, caller) if is_copied else caller
        if not (has_variables or options.collectives):
            return caller
        direct: Caller = HostCaller(options.host_devices, self._key, None, {}, None)
        if bfloat16:
            reads = {user for ref in bfloat16.variables for user in site.graph.consumers[ref.node]}
            wide = replace(bfloat16, nodes=bfloat16.nodes - reads)
            direct = partial(call_in_bfloat16, self.prepared.meta, wide, direct)
        # Without weights to copy, both ways call one function.
        name = at.name + "_direct" * any(is_weight(site, ref) for ref in at.subgraph.inputs)
        return partial(call_by_loader, caller, lambda way: direct(way._replace(name=name)))

    @cached_property
    def _plain(self) -> Caller:
        options = self.prepared.options
        if options.count is None:
            return partial(call_on_tpu, options.metadata)
        narrowed = {
            self.prepared.names[subgraph]: bfloat16.variables
            for subgraph, bfloat16 in self.prepared.bfloat16_choices.items()
        }
        if options.target == "tpu":
            return TpuReplicaCaller(options.metadata, self._key, narrowed, self.mirrors)
        if (devices := options.host_devices) == ("",):
            return HostCaller(devices, self._key, None, {}, None)
        collectives = Collectives(devices, self._key) if options.collectives else None
        return HostCaller(devices, self._key, collectives, narrowed, self.mirrors)

    @cached_property
    def _key(self) -> str:
        """Sets this conversion apart from any other in the same process or on the same workers."""
        model, options = self.prepared.model, self.prepared.options
        choices = options.selection, options.batching, replace(self.prepared.plan, model="")
        digest = hashlib.sha256(repr(choices).encode(errors="replace"))
        for part in serialized_parts(replace(model, text=False)):
            digest.update(part)
        # A checkpoint's index has a checksum of every weight.
        files = checkpoint_files(model)
        for path in [path for path in files if path.suffix == ".index"] or files:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()[:16]

"""One side of a comparison: a model in the form that runs here, and running it."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from graphpass.analysis import startup
from graphpass.analysis.flow import nodes_behind
from graphpass.analysis.safety import find_hazards
from graphpass.analysis.variables import is_mirror
from graphpass.analysis.write_backs import is_write_back
from graphpass.conversion.lower import lower_model
from graphpass.devices.clusters import uses_tpu
from graphpass.io.read import OLD_SHARDS, checkpoint_files, checkpoint_prefix
from graphpass.io.scratch import temporary_folder
from graphpass.io.write import write_model
from graphpass.ir import Graph, MetaGraph, Model, Node, Signature
from graphpass.ir.edit import alone
from graphpass.messages.errors import GraphpassError, OutputError
from graphpass.messages.wording import printable
from graphpass.ops.effects import may_vary, writes
from graphpass.ops.stablehlo.call import emulated, is_tpu_only
from graphpass.runtime import ChildError, Loader, Program, Runner, Value
from graphpass.runtime.tpu_host.process import TpuHost
from graphpass.verification.feeds.ports import Entry, Feed, entry_of
from graphpass.verification.running.devices import cpu_count, on_logical_cpus
from graphpass.verification.running.seeds import unseeded, with_seeds

# A loaded model takes several times its size, so larger ones are loaded one at a time.
_MAX_BYTES_TO_OVERLAP = 2**29


class UntrustedModelError(GraphpassError):
    """Running the model could affect this machine, and the user has not allowed that."""


@dataclass(frozen=True)
class SelectedModel:
    """A model of one MetaGraph, with its entries by name and the ops to run after loading.

    `master` is the address of the user's cluster, if the model is to run there, and `host` a
    simulated TPU host. `folder` holds this very SavedModel, which is then loaded from there.
    `as_served` and `threads` are as in `Program`.
    """

    model: Model
    entries: Mapping[str, Entry]
    initializers: tuple[str, ...]
    master: str | None = None
    host: TpuHost | None = None
    folder: Path | None = None
    as_served: bool = True
    threads: int = 0

    @property
    def meta(self) -> MetaGraph:
        return self.model.metagraphs[0]

    @property
    def loaders(self) -> tuple[Loader, ...]:
        by_signature = self.model.kind == "savedmodel" and "" not in self.entries
        return ("v1", "v2") if by_signature and not (self.master or self.host) else ("v1",)

    @cached_property
    def writing_outputs(self) -> Mapping[str, set[str]]:
        """For each entry, the outputs whose computation changes a variable, a table or a queue."""
        idle = {n for g in self.meta.graphs() for n in g.nodes.values() if is_write_back(g, n)}
        for graph in self.meta.graphs():
            tables = filter(is_mirror, graph.nodes_of("HashTableV2".__eq__))
            idle.update(graph.nodes[n] for table in tables for n in graph.consumers[table.name])
        writing = self.meta.nodes_running(lambda node: writes(node) and node not in idle)
        after = self.meta.graph.downstream(writing)
        return {
            name: {key for key, port in entry.outputs.items() if port.ref.node in after}
            for name, entry in self.entries.items()
        }

    @cached_property
    def may_vary(self) -> bool:
        """Whether an answer may depend on more than the request: on chance, time or state."""
        return any(self.writing_outputs.values()) or any(
            may_vary(node) and not (self.meta.callees(node) or is_write_back(graph, node))
            for graph, node in self.nodes(*self.entries.values())
        )

    def with_meta(self, meta: MetaGraph) -> "SelectedModel":
        return replace(self, model=replace(self.model, metagraphs=(meta,)), folder=None)

    def nodes(self, *entries: Entry) -> list[tuple[Graph, Node]]:
        """The nodes that these entries run; with none given, those of loading and every entry."""
        roots = [] if entries else [*self.initializers, *self.meta.init_nodes]
        chosen = entries or self.entries.values()
        roots += [port.ref.node for entry in chosen for port in entry.outputs.values()]
        # A tensor that one entry is fed may be computed by another.
        fed = [port.ref for e in chosen for port in e.inputs.values() if len(chosen) == 1]
        return nodes_behind(self.meta, roots, fed)


def subject_of(model: Model, meta: MetaGraph, signatures: Sequence[Signature]) -> SelectedModel:
    """`meta` alone, as it was given."""
    entries = [entry_of(meta, signature) for signature in signatures]
    return SelectedModel(
        replace(alone(model, meta), text=False),
        {entry.name: entry for entry in entries},
        tuple(startup.initializers(model, meta, signatures)),
    )


def require_harmless(subject: SelectedModel) -> None:
    """Raise `UntrustedModelError` if running the subject could reach outside it."""
    roots = [port.ref.node for e in subject.entries.values() for port in e.outputs.values()]
    roots += [name for name in subject.initializers if name not in subject.meta.init_nodes]
    if hazards := find_hazards(subject.model, subject.meta, roots):
        first = hazards[0]
        where = f" in function {printable(first.function)}" if first.function else ""
        more = f", and {len(hazards) - 1} more" if len(hazards) > 1 else ""
        raise UntrustedModelError(
            f"{subject.model.label} {first.effect} ({first.op} {printable(first.node)}{where}"
            f"{more}), so it was not run; pass --trust if you trust where it came from"
        )


def runnable(subject: SelectedModel, master: str | None = None) -> SelectedModel:
    """The subject with TPU clusters lowered and initial values seeded.

    Without a `master`, logical CPUs stand in for its devices.
    """
    if uses_tpu(subject.meta):
        subject = replace(subject, model=lower_model(subject.model))
    elif any(map(is_tpu_only, subject.meta.nodes())):
        meta = subject.meta.with_each_node(lambda n: emulated(n) if is_tpu_only(n) else n)
        subject = subject.with_meta(meta)
    subject = replace(subject, master=master)
    return seeded_start(subject if master else subject.with_meta(on_logical_cpus(subject.meta)))


def seeded_start(subject: SelectedModel) -> SelectedModel:
    """The subject with seeds for the initial values that no checkpoint gives."""
    if initial := unseeded(nodes_behind(subject.meta, subject.initializers)):
        return subject.with_meta(with_seeds(subject.meta, {place: place for place in initial}))
    return subject


@contextlib.contextmanager
def _as_files(subject: SelectedModel) -> Iterator[Program]:
    """The subject as files in a temporary folder, with its weights and assets linked.

    TensorFlow thus loads the very graph that was scanned for hazards, whatever lies beside it.
    """
    model, meta = subject.model, subject.meta
    with contextlib.ExitStack() as stack:
        try:
            folder = stack.enter_context(temporary_folder())
            path = subject.folder or Path(folder, "model")
            if not subject.folder:
                write_model(model, path, link=True)
        except OSError as error:
            raise OutputError(
                f"{model.label} cannot be staged for running: {printable(error)}; "
                "free some space, or set TMPDIR to another folder"
            ) from error
        checkpoint = None
        if model.kind == "metagraph" and model.files.checkpoint:
            pattern = "" if ".index" in model.files.shards else OLD_SHARDS
            checkpoint = f"{checkpoint_prefix(path)}{pattern}"
        assets = meta.assets if model.kind == "savedmodel" else ()
        yield Program(
            model.kind,
            str(path),
            meta.tags,
            checkpoint,
            subject.initializers,
            {str(ref): str(path / "assets" / filename) for ref, filename in assets},
            1 if subject.master else cpu_count(meta),
            subject.master or "",
            subject.as_served,
            model.files.op_libraries,
            subject.threads,
        )


@dataclass(frozen=True)
class Loaded:
    """A subject in a child process."""

    subject: SelectedModel
    loader: Loader
    runner: Runner

    def answer(self, name: str, feed: Feed) -> Feed:
        """The outputs of an entry by key. Raises `ChildError`."""
        if self.loader == "v2":
            return self.runner.call(name, feed)
        outputs = self.subject.entries[name].outputs
        # A metric's value and its update race when fetched together, and either order is right.
        # Fetching what only reads first gives both models the same order.
        writing = self.subject.writing_outputs[name]
        found: dict[str, Value] = {}
        for keys in (outputs.keys() - writing, writing):
            if keys:
                found |= self.fetch(name, feed, sorted(str(outputs[key].ref) for key in keys))
        return {key: found[str(p.ref)] for key, p in outputs.items() if str(p.ref) in found}

    def fetch(self, name: str, feed: Feed, tensors: Sequence[str]) -> Feed:
        """Any top-level tensors, given a feed for an entry. Raises `ChildError`."""
        return self.runner.run(self._by_tensor(name, feed), tensors)

    def answer_together(self, name: str, feeds: Sequence[Feed], threads: int) -> list[Feed]:
        """The answers to requests that are sent at once. Raises `ChildError` if any fails."""
        if self.loader == "v2":
            return self.runner.together(feeds, threads, signature=name)
        outputs = {key: str(port.ref) for key, port in self.subject.entries[name].outputs.items()}
        feeds = [self._by_tensor(name, feed) for feed in feeds]
        found = self.runner.together(feeds, threads, fetches=sorted(outputs.values()))
        return [{key: one[ref] for key, ref in outputs.items() if ref in one} for one in found]

    def trace(self, name: str, feed: Feed) -> Mapping[str, str]:
        """The device on which each computing op of a request runs. Raises `ChildError`."""
        return self.runner.trace(*self.ends(name, feed))

    def ends(self, name: str, feed: Feed) -> tuple[Feed, list[str]]:
        """What a session is fed for a request, and what it fetches."""
        outputs = self.subject.entries[name].outputs.values()
        return self._by_tensor(name, feed), [str(port.ref) for port in outputs]

    def _by_tensor(self, name: str, feed: Feed) -> Feed:
        inputs = self.subject.entries[name].inputs
        if missing := [key for key in feed if key not in inputs]:
            raise ChildError(f"it has no input {missing[0]}")
        return {str(inputs[key].ref): feed[key] for key in feed}


@contextlib.contextmanager
def loaded(subject: SelectedModel, loader: Loader, timeout: float) -> Iterator[Loaded]:
    """Load a runnable subject in a fresh process. Raises `ChildError`."""
    with _as_files(subject) as program:
        try:
            runner = Runner(program, loader, timeout, subject.host)
        except ChildError as error:
            raise error.reworded(str(error).replace(program.path, subject.model.label)) from error
        with runner:
            yield Loaded(subject, loader, runner)


def is_small(model: Model) -> bool:
    files = [*checkpoint_files(model), *filter(None, [model.files.proto])]
    return sum(path.stat().st_size for path in files if path.is_file()) <= _MAX_BYTES_TO_OVERLAP

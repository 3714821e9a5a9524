"""The steps of a rehearsal, and how their findings add up to a verdict."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from graphpass.devices.clusters import formed_clusters
from graphpass.devices.topology import Topology
from graphpass.io.read import served_folder
from graphpass.ir import Model
from graphpass.messages.errors import NotApplicableError, OptionError
from graphpass.messages.wording import listed
from graphpass.rehearsal.hosts import beyond_simulation, host_for
from graphpass.rehearsal.result import ClusterRuns, Rehearsal, Verdict
from graphpass.runtime import Cause, ChildError, warm_up
from graphpass.runtime.tpu_host.install import require_installed
from graphpass.runtime.tpu_host.process import Launch, TpuHost
from graphpass.verification.feeds import given
from graphpass.verification.feeds.batches import telling_batches, telling_lengths
from graphpass.verification.feeds.maker import FeedMaker
from graphpass.verification.judging.duplicates import duplicates
from graphpass.verification.judging.loss import loss_of
from graphpass.verification.judging.rounding import allowing_for_rounding, loses_precision
from graphpass.verification.judging.rounds import Round, Trials, run_concurrent_round, run_round
from graphpass.verification.judging.weakness import doubts
from graphpass.verification.options import VerifyOptions
from graphpass.verification.result import Comparison, Loss
from graphpass.verification.running import sides
from graphpass.verification.running.subject import (
    SelectedModel,
    require_harmless,
    runnable,
    seeded_start,
)

_WORST_FIRST: tuple[Verdict, ...] = ("failed", "different", "not-checked", "weak")
_OF_A_CLUSTER = (Cause.OTHER, Cause.CRASHED, Cause.LATE)
_NOT_THE_MODELS_FAULT = (Cause.NOT_SIMULATED, Cause.NOT_STARTED)
_LOST = (Cause.CRASHED, Cause.LATE)
_RACES = 3
# A race that can be run again is given up after this many seconds, plus this many first rounds.
_PATIENCE_SECONDS, _PATIENCE_ROUNDS = 10, 4


def rehearse_model(
    model: Model,
    original: Model | None,
    options: VerifyOptions,
    *,
    topology: Topology | None = None,
    on_disk: bool = False,
    progress: Callable[[str], None],
) -> Rehearsal:
    """Serve `model`, and compare its answers with the original's, or else its own when lowered.

    `on_disk` says that `model` is as it was read, so that its own files are what gets loaded.
    Raises `GraphpassError` as `verify_models` does, and where the host is not installed.
    """
    if original is None:
        served = expected = sides.selected(model, sides.for_tpu(model, options.selection))
    else:
        expected = sides.selected(original, options.selection)
        if (found := sides.counterpart(expected, model)) is None:
            tags = listed(expected.meta.tags)
            raise OptionError(
                f"{model.label} has no MetaGraph for the one tagged {tags} in {original.label}; "
                "choose another with --tags"
            )
        served = found
    if not formed_clusters(served.meta):
        raise OptionError(
            f"{model.label} has no TPU cluster to rehearse; `graphpass convert --target tpu` "
            "makes one"
        )
    if not options.trust:
        require_harmless(served)
        require_harmless(expected)
    made = given.makers(expected.meta, expected.entries.values(), options)
    require_installed()

    topology = topology or host_for(served.meta)
    against = "the lowered model" if original is None else original.label
    blank = Rehearsal("not-checked", topology=str(topology), against=against)
    if missing := [name for name in expected.entries if name not in served.entries]:
        reason = f"{model.label} lacks signature {listed(missing)}, which {against} has"
        return replace(blank, verdict="failed", reason=reason)
    for reason in beyond_simulation(served, topology):
        return replace(blank, reason=reason)
    warm_up()
    options = replace(options, test_batches=options.test_batches or telling_batches(served.meta))
    makers = {maker.entry.name: maker for maker in made}
    with TpuHost(topology.serialize(), options.timeout) as host:
        folder = served_folder(model) if on_disk else None
        served = seeded_start(replace(served, host=host, folder=folder))
        run = _Rehearser(served, host, against, original is not None, options, progress)
        run.all(expected, makers)
    clusters = _cluster_runs(served, host.launches)
    run.findings += (Rehearsal("weak", gap) for gap in _unexercised(run, expected, clusters))
    worst = min(run.findings, key=lambda one: _WORST_FIRST.index(one.verdict), default=None)
    others = [*run.notes, *(str(one.reason) for one in run.findings if one is not worst)]
    return replace(
        worst or Rehearsal("close" if run.loss else "equal"),
        loss=run.loss,
        topology=blank.topology,
        against=against,
        comparisons=tuple(run.comparisons),
        clusters=clusters,
        sent_bytes=min(host.sent_bytes, default=None),
        warnings=() if worst and worst.verdict == "failed" else tuple(dict.fromkeys(others)),
        tolerance=str(run.options.tolerance) if run.options.narrow else None,
    )


@dataclass
class _Rehearser:
    """Sends the requests, and collects all that speaks against the verdict "equal"."""

    served: SelectedModel
    host: TpuHost
    against: str
    has_original: bool
    options: VerifyOptions
    progress: Callable[[str], None]
    findings: list[Rehearsal] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    loss: Loss | None = None

    def all(self, expected: SelectedModel, makers: dict[str, FeedMaker]) -> None:
        try:
            expected = runnable(expected)
        except NotApplicableError as error:
            unanswered = dict.fromkeys(makers, ChildError(str(error)))
        else:
            self.options = allowing_for_rounding(self.options, expected, self.served)
            is_given = self.options.feeds or self.options.shapes
            trials = Trials(makers, {} if is_given else duplicates(expected, self.served))
            trials.lengths = telling_lengths(self.served.meta)
            self.progress(f"sending requests to {self.against} and to the simulated TPU host")
            unanswered = self._rounds(expected, trials).skipped
        if unanswered:
            self._uncompared(unanswered, Trials({name: makers[name] for name in unanswered}, {}))

    def _rounds(self, expected: SelectedModel, trials: Trials) -> Round:
        started = time.monotonic()
        first = run_round(expected, self.served, "v1", trials, self.options)
        patience = _PATIENCE_SECONDS + _PATIENCE_ROUNDS * (time.monotonic() - started)
        self._judge(first)
        if (keys := sorted({key for _, key in first.rounded})) and not first.mismatch:
            self.notes.append(
                f"the error in {listed(keys)} is of the size of the rounding in {self.against}"
            )
        if first.expected and not first.mismatch and loses_precision(expected, self.served):
            self.loss = loss_of([first], generated=not self.options.feeds)
        if first.expected and not first.mismatch:
            self.progress("loading the model again, and sending its first requests all at once")
            self._judge(self._race(expected, first, patience))
        found = doubts(expected, [first], trials, self.options.tolerance, self.against)
        self.findings += (Rehearsal("weak", reason) for reason in found.values())
        return first

    def _race(self, expected: SelectedModel, first: Round, patience: float) -> Round:
        """The concurrent round, repeated if it crashes or hangs the host.

        TPUPartitionedCall reads its table of functions after giving up the lock, while another
        first request may be growing it. That goes wrong rarely, and with any model.
        """
        for left in reversed(range(_RACES)):
            self.host.timeout = min(self.options.timeout, patience if left else math.inf)
            one = run_concurrent_round(expected, self.served, first, self.options)
            errors = [failure.error for failure in one.failures.values()]
            is_wrong = any(output.problem for c in one.comparisons for output in c.outputs)
            if is_wrong or not (left and errors and all(e and e.cause in _LOST for e in errors)):
                break
            self.notes.append(
                f"concurrent first requests were sent again, as {errors[0]}; TensorFlow's "
                "TPUPartitionedCall has a race of its own there, so warm a server up with one "
                "request at a time"
            )
        self.host.timeout = self.options.timeout
        return one

    def _uncompared(self, unanswered: dict[str, ChildError], trials: Trials) -> None:
        """With no answers to expect, the host can still fail, or contradict itself."""
        self.progress("sending requests to the simulated TPU host alone")
        refused = self._rounds(self.served, trials).skipped
        for name, error in unanswered.items():
            label, own = self.served.entries[name].label, refused.get(name)
            reason = f"{self.against} cannot run {label} here ({error})"
            if own is None:
                verdict: Verdict = "not-checked" if self.has_original else "weak"
                self.findings.append(Rehearsal(verdict, f"{reason}, so its answers are unjudged"))
            elif own.cause is error.cause is Cause.BAD_REQUEST:
                step = "if the test data is at fault, pass --feed or --shape"
                self.findings.append(Rehearsal("not-checked", f"{reason}; {step}"))
            elif own.cause is error.cause and (self.has_original or own.cause is Cause.UNKNOWN_OP):
                self.findings.append(Rehearsal("not-checked", reason))
            else:
                self.findings.append(self._failure(name, own))

    def _judge(self, one: Round) -> None:
        when = " under concurrent requests" if one.threads > 1 else ""
        for comparison in one.comparisons:
            name = comparison.signature or ""
            wrong = next((output for output in comparison.outputs if output.problem), None)
            finding = None
            if failure := one.failures.get(name):
                finding = self._failure(name, failure.error or ChildError(str(failure)), when)
                comparison = replace(comparison, problem=finding.verdict.replace("-", " "))
            elif wrong:
                label = f"signature {name}" if name else "the graph"
                reason = f"output {wrong.name} of {label}{when} {wrong.problem}"
                finding = Rehearsal("different", reason)
            if finding is not None:
                trial = one.mismatch
                if trial and trial.entry == name and finding.verdict != "not-checked":
                    finding = replace(finding, saved_feed=given.saved(trial.feed))
                self.findings.append(finding)
            self.comparisons.append(comparison)

    def _failure(self, name: str, error: ChildError, when: str = "") -> Rehearsal:
        label = f"signature {name}" if name else "the graph"
        if error.cause in _NOT_THE_MODELS_FAULT:
            return Rehearsal("not-checked", f"{label} was not run, as {error}")
        if error.cause is Cause.UNKNOWN_OP and self.served.model.files.op_libraries:
            reason = f"{label} was not run, as the simulated host cannot load an --op-library"
            return Rehearsal("not-checked", reason)
        meta, node = self.served.meta, error.node
        # Where the runtime names no node, or only the signature's own call, the cluster says more.
        if node is None or (node in meta.graph.nodes and meta.callee(meta.graph.nodes[node])):
            suspects = _reached(self.served, name)
            node = suspects[0] if len(suspects) == 1 and error.cause in _OF_A_CLUSTER else node
        return Rehearsal("failed", f"{label} fails{when}: {error}", node)


def _unexercised(
    run: _Rehearser, expected: SelectedModel, clusters: Sequence[ClusterRuns]
) -> Iterator[str]:
    """What of the model the requests said nothing about."""
    if idle := [runs.cluster for runs in clusters if not runs.runs]:
        yield f"no request ran {listed(idle)}"
    if not clusters:
        yield "nothing that was requested runs a TPU cluster"
    if "" not in expected.entries and not run.options.selection.narrows:
        for name in run.served.meta.signatures:
            if name not in expected.entries:
                yield (
                    f"signature {name} got no request, as {run.against} lacks it; "
                    "rehearse it without --against"
                )


def _reached(served: SelectedModel, *names: str) -> list[str]:
    """The clusters that these signatures, or with none all that are selected, may run."""
    nodes = {node for _, node in served.nodes(*(served.entries[name] for name in names))}
    clusters = formed_clusters(served.meta)
    return [c.name for c in clusters if any(c.graph.nodes[n] in nodes for n in c.members)]


def _cluster_runs(served: SelectedModel, launches: Sequence[Launch]) -> tuple[ClusterRuns, ...]:
    """The runtime adds to a cluster's name, so a launch belongs to the longest that it holds."""
    found: dict[str, list[Launch]] = {name: [] for name in _reached(served)}
    for launch in launches:
        if names := [name for name in found if name in launch.function]:
            found[max(names, key=len)].append(launch)
    return tuple(
        ClusterRuns(
            name,
            len(own),
            tuple(sorted({device for launch in own for device in launch.devices})),
            max((launch.argument_bytes for launch in own), default=0),
        )
        for name, own in found.items()
    )

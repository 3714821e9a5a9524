"""`graphpass.audit`."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, Unpack, cast

from graphpass.api.keywords import Keywords, takes_keywords
from graphpass.api.load import ModelSource, opening, read
from graphpass.api.options import Feeding, Opening, Selecting
from graphpass.api.typed import selection, verify_options
from graphpass.api.values import Names, OptionalPath, Progress, comma_separated
from graphpass.auditing.engine import examine
from graphpass.auditing.findings import TARGETS, Audit, Audited, Finding, Unreadable
from graphpass.auditing.hit import SEVERITIES
from graphpass.auditing.registry import Choice, chosen_checks
from graphpass.auditing.rule import Check
from graphpass.auditing.settings import Settings, nearest_settings, read_settings
from graphpass.ir.model import Readers
from graphpass.messages import steps
from graphpass.messages.errors import GraphpassError, OptionError
from graphpass.messages.wording import listed, printable
from graphpass.schema.releases import releases

if TYPE_CHECKING:
    from graphpass.devices.topology import Topology

_Word = TypeVar("_Word", bound=str)
_RUN_SECONDS = 60.0


class AuditKeywords(Selecting, Opening, Feeding, total=False):
    pass


@takes_keywords
def audit(
    model: ModelSource | Sequence[ModelSource],
    *,
    target: str | None = None,
    runtime: str | None = None,
    topology: OptionalPath = None,
    select: Names = None,
    extend_select: Names = None,
    ignore: Names = None,
    fail_on: str | None = None,
    baseline: OptionalPath = None,
    write_baseline: OptionalPath = None,
    config: OptionalPath = None,
    isolated: bool = False,
    run: bool = False,
    fix: bool = False,
    output: OptionalPath = None,
    force: bool = False,
    timeout: float | None = None,
    progress: Progress = None,
    **given: Unpack[AuditKeywords],
) -> Audit:
    """Find what would stop a model from loading or serving, or make it unsafe.

    Nothing is executed without `run`, which loads the model and sends each signature requests, or
    `fix`, which runs the passes that the findings name, verifies them as `transform` does, and
    returns the audit of the result as a `graphpass.results.Repair`.

    Keywords override `[tool.graphpass]` in `config`, or else in the pyproject.toml nearest to the
    working directory; `isolated` reads neither. One model that cannot be read raises `ModelError`.
    In a list it is recorded in `unreadable`, and the others are still audited.
    """
    settings = _settings(config, isolated)
    checks = _checks(settings, select, extend_select, ignore)
    threshold = _one_of(SEVERITIES, "fail-on", fail_on, settings) or "error"
    device = _one_of(TARGETS, "target", target, settings)
    release = _release(runtime, settings)
    if topology is not None and device not in (None, "tpu"):
        if target is not None:
            raise OptionError(f"--topology describes a TPU, and the target is {device}; drop one")
        device = None
    mesh = _topology(topology, settings) if device in (None, "tpu") else None
    chosen = selection(keywords := Keywords(AuditKeywords, given))
    known = settings.path("baseline") if baseline is None else Path(baseline)
    if known is not None or write_baseline:
        from graphpass.auditing import baseline as baselines
    accepting = None if known is None or write_baseline else baselines.read_baseline(known)

    several = isinstance(model, list | tuple)
    sources = list(model) if isinstance(model, list | tuple) else [model]
    if not sources:
        raise OptionError("there is no model to audit; pass at least one")
    if fix and (len(sources) > 1 or write_baseline):
        raise OptionError("--fix takes one model and no --write-baseline; run those separately")
    if not fix and (output is not None or force):
        raise OptionError("-o and --force are for the repaired model; add --fix")
    running = timeout is not None or any(map(given.get, Feeding.__annotations__))
    if running and not (run or fix):
        raise OptionError("without --run or --fix nothing is executed; add one, or drop its flags")
    deadline = _RUN_SECONDS if timeout is None else timeout
    static = [check for check in checks if not check.rule.code.startswith("EXE")]
    executing = [check for check in checks if check.rule.code.startswith("EXE")]
    if run and not executing:
        raise OptionError("the chosen rules leave --run nothing to report; add --extend-select EXE")
    judged = partial(
        examine,
        target=device or (None if mesh is None else "tpu"),
        runtime=release,
        topology=mesh,
        selection=chosen,
    )

    readers = Readers()

    def examined(source: object, runs: bool) -> Iterator[tuple[list[Finding], list[Audited]]]:
        """The static findings come first, so that they stand even if the model may not be run."""
        nonlocal readers
        opened = read(cast(ModelSource, source), **opening(given))
        readers &= opened.files.readers
        steps.begin(f"auditing {opened.label}")
        yield judged(opened, static)
        if runs:
            from graphpass.verification.serving import serving_failures

            options = replace(verify_options(keywords), timeout=deadline)
            (progress or str)(f"loading {opened.label} and sending it requests")
            yield judged(opened, executing, run=partial(serving_failures, options=options))

    def audited(each: Sequence[object], *, runs: bool = run, raises: bool = not several) -> Audit:
        found: dict[str, list[Finding]] = {}
        seen: dict[Audited, None] = {}
        unreadable = []
        for source in _once_each(each):
            try:
                for findings, graphs in examined(source, runs):
                    found.setdefault(graphs[0].model, []).extend(findings)
                    seen |= dict.fromkeys(graphs)
            except GraphpassError as error:
                if raises:
                    raise
                is_path = isinstance(source, str | os.PathLike)
                unreadable.append(
                    Unreadable(str(source) if is_path else "a given model", str(error))
                )
        total = sum(len(finding.places) for findings in found.values() for finding in findings)
        if write_baseline and not unreadable:
            baselines.write_baseline(Path(write_baseline), found, readers)
            found = {}
        elif accepting is not None:
            alone = len(sources) == 1
            found = {name: accepting.sift(name, own, alone=alone) for name, own in found.items()}
        kept = tuple(
            finding
            for findings in found.values()
            for finding in sorted(findings, key=lambda f: SEVERITIES.index(f.severity))
        )
        failing = SEVERITIES[: SEVERITIES.index(threshold) + 1]
        return Audit(
            findings=kept,
            audited=tuple(seen),
            passed=not unreadable and not any(finding.severity in failing for finding in kept),
            fail_on=threshold,
            runtime=release,
            accepted=total - sum(len(finding.places) for finding in kept),
            unreadable=tuple(unreadable),
        )

    if not fix:
        return audited(sources)
    from graphpass.api.repair import repair

    passed_on: dict[str, Any] = {"output": output, "force": force, **given}
    passed_on |= {"timeout": timeout, "progress": progress}
    before = audited(sources, runs=False, raises=True)

    def again(new: ModelSource, must_load: bool) -> Audit:
        return audited([new], runs=run or (must_load and bool(executing)))

    return repair(cast(ModelSource, sources[0]), before, again, **passed_on)


def _settings(config: OptionalPath, isolated: bool) -> Settings:
    if config is not None and isolated:
        raise OptionError("--config cannot be combined with --isolated; use one")
    if config is not None:
        return read_settings(Path(config))
    # Never from the model's own folder: a download could then switch off the rules that catch it.
    return Settings() if isolated else nearest_settings(Path.cwd())


def _checks(settings: Settings, select: Names, extend_select: Names, ignore: Names) -> list[Check]:
    stored = map(settings.lists.get, ("select", "extend-select", "ignore"))
    if select is not None and not comma_separated(select):
        raise OptionError("--select names no rule; pass codes or prefixes, such as SAF,TPU003")
    return chosen_checks(
        [_choice(printable(settings.file), *stored), _choice("", select, extend_select, ignore)]
    )


def _choice(source: str, select: Names, extend_select: Names, ignore: Names) -> Choice:
    chosen = None if select is None else comma_separated(select)
    return Choice(source, chosen, comma_separated(extend_select), comma_separated(ignore))


def _setting(key: str, given: object, settings: Settings) -> tuple[str | None, str]:
    """A value, and how a message names where it came from."""
    if given is not None:
        return str(given), f"--{key}"
    return settings.texts.get(key), f"{key} in {printable(settings.file)}"


def _one_of(
    words: Sequence[_Word], key: str, given: str | None, settings: Settings
) -> _Word | None:
    text, where = _setting(key, given, settings)
    found = next((word for word in words if word == str(text).lower()), None)
    if text is not None and found is None:
        raise OptionError(f"{where} cannot be {printable(text)}; use {listed(words)}")
    return found


def _release(runtime: str | None, settings: Settings) -> str | None:
    text, where = _setting("runtime", runtime, settings)
    if text is None:
        return None
    match = re.fullmatch(r"v?(\d+\.\d+)(?:\.\w[\w.+-]*)?", text.strip())
    if match is None or match[1] not in releases():
        raise OptionError(
            f"{where} cannot be {printable(text)}; name a TensorFlow release from "
            f"{releases()[0]} to {releases()[-1]}"
        )
    return match[1]


def _topology(given: OptionalPath, settings: Settings) -> "Topology | None":
    if given is None and (stored := settings.path("topology")) is not None:
        given = stored if stored.is_file() else settings.texts["topology"]
    if given is None:
        return None
    from graphpass.devices.topology import load_topology

    return load_topology(given)


def _once_each(sources: Iterable[object]) -> list[object]:
    """Shell patterns overlap, and a repeat would use up what a baseline accepts."""
    keyed = {Path(s) if isinstance(s, str | os.PathLike) else id(s): s for s in sources}
    return list(keyed.values())

"""A compilation as plain text."""

import itertools
from collections.abc import Iterator

from graphpass.compilation import Compilation, MaxBatch, Program
from graphpass.messages.wording import counted, in_binary_units
from graphpass.render.text import joined, percent
from graphpass.render.verification import WHICH_BRIDGE

_OUTCOMES = {
    "too-large": "does not fit",
    "failed": "does not compile",
    "not-checked": "not checked",
}
_MOST_DEVICES = 8


def compilation_text(c: Compilation) -> str:
    """Each request with its clusters, then the warnings, then the verdict."""
    lines = []
    for heading, programs in itertools.groupby(c.programs, _request):
        lines.append(heading)
        for program in programs:
            lines += _program_lines(program, c.hbm_limit_bytes)
    lines += map(_largest, c.max_batches)
    lines.append(WHICH_BRIDGE)
    lines += [f"warning: {warning}" for warning in c.warnings]
    if c.verdict == "compiled":
        return joined([*lines, f"verdict: compiled for {c.generation}; nothing was run on a TPU"])
    joint = "on" if c.verdict == "too-large" else "for"
    return joined([*lines, f"verdict: {_OUTCOMES[c.verdict]} {joint} {c.topology}"])


def _subject(signature: str | None) -> str:
    return f"signature {signature}" if signature else "graph"


def _request(p: Program) -> str:
    batch = "" if p.batch is None else f", batch {p.batch:,}"
    shapes = " ".join(f"{key}={list(shape)}".replace(" ", "") for key, shape in p.inputs.items())
    return f"{_subject(p.signature)}{batch}" + (f": {shapes}" if shapes else "")


def _program_lines(p: Program, limit: int) -> Iterator[str]:
    size = counted(p.replicas, "replica")
    size += f" of {p.cores_per_replica} cores" if p.cores_per_replica > 1 else ""
    if p.device_ids and p.replicas * p.cores_per_replica > 1:
        ids = ["+".join(map(str, cores)) for cores in p.device_ids[:_MOST_DEVICES]]
        size += f" on devices {', '.join(ids)}{', ...' if p.replicas > _MOST_DEVICES else ''}"
    yield f"  cluster {p.cluster}, {size}: {_OUTCOMES.get(p.status, 'compiled')}"
    if p.problem:
        yield f"    {f'node {p.node}: ' if p.node else ''}{p.problem}"
    if p.status != "compiled" or p.hbm_bytes is None:
        return
    yield (
        f"    HBM per core    {in_binary_units(p.hbm_bytes)} of {in_binary_units(limit)} "
        f"({percent(p.hbm_bytes / limit)}), {in_binary_units(p.argument_bytes or 0)} of it "
        "weights and inputs"
    )
    yield f"    work per core   {'not given' if p.flops is None else _scaled(p.flops, 'FLOP')}"
    seconds = p.estimated_seconds
    estimate = "not given" if seconds is None else f"{_scaled(seconds, 's')}, the compiler's own"
    yield f"    time estimate   {estimate}"


def _largest(found: MaxBatch) -> str:
    size = "not found" if found.batch is None else f"{found.batch:,}"
    return f"largest batch for {_subject(found.signature)}: {size} ({found.limit})"


def _scaled(value: float, unit: str) -> str:
    prefixes = ("n", "u", "m", "", "k", "M", "G", "T", "P")
    for power, prefix in enumerate(prefixes, -3):
        if 0 < value < 999.5 * 1000.0**power:
            return f"{value / 1000.0**power:.3g} {prefix}{unit}"
    return f"{value:.3g} {unit}"

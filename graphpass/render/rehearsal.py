"""A rehearsal as plain text."""

from graphpass.messages.wording import counted, in_binary_units
from graphpass.rehearsal.result import ClusterRuns, Rehearsal
from graphpass.render.text import joined, paragraphs
from graphpass.render.verification import comparison_lines, loss_text


def rehearsal_text(r: Rehearsal) -> str:
    """The verdict and the warnings, then the evidence. There is no final newline."""
    return paragraphs(rehearsal_lead(r), rehearsal_details(r))


def rehearsal_lead(r: Rehearsal) -> str:
    verdict = f"rehearsal: {r.verdict.replace('-', ' ')} (on a simulated TPU host, {r.topology})"
    verdict += f", {loss_text(r.loss)}" if r.loss else ""
    lines = [f"{verdict}: {r.reason}" if r.reason else verdict]
    if r.node:
        lines.append(f"at node {r.node}")
    if r.saved_feed:
        lines.append(f"to reproduce: --feed {r.saved_feed}")
    return joined([*lines, *(f"warning: {warning}" for warning in r.warnings)])


def rehearsal_details(r: Rehearsal) -> str:
    how = f"on the simulated host against {r.against}"
    lines = [line for comparison in r.comparisons for line in comparison_lines(comparison, how)]
    lines += (_cluster_line(runs) for runs in r.clusters if runs.runs)
    if r.sent_bytes is not None:
        lines.append(f"the lightest request sent {in_binary_units(r.sent_bytes)} to the cores")
    if r.tolerance:
        lines.append(f"tolerance {r.tolerance}")
    return joined(lines)


def _cluster_line(runs: ClusterRuns) -> str:
    return (
        f"cluster {runs.cluster}: {counted(runs.runs, 'run')} on "
        f"{counted(len(runs.devices), 'core')}, each with up to "
        f"{in_binary_units(runs.argument_bytes)} of weights and inputs"
    )

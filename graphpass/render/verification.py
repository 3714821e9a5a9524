"""A verification as plain text."""

from collections.abc import Iterator, Mapping

from graphpass.messages.wording import counted, listed, shape_text
from graphpass.render.text import joined, paragraphs
from graphpass.verification import ClusterCheck, Comparison, OutputComparison, Verification
from graphpass.verification.result import CHECK_NAMES, LOADER_NAMES, Loss, Relation

WHICH_BRIDGE = (
    "the TPU bridge asked is the MLIR one; other passes serve a model, and `rehearse` runs those"
)
_PASSED = {
    "wiring": "wiring is sound",
    "bridge": "accepted by TensorFlow's TPU bridge",
    "xla": "lowers through XLA",
    "placement": "each replica ran on its own device",
}
_PURPOSES = {"plain": "", "aimed": ", aimed at the differences"}
# A tolerance beyond this share of an output's values would let a wrong model pass.
_MOST_ADVISED = 0.05


def verification_text(v: Verification) -> str:
    """The verdict and the warnings, then the evidence. There is no final newline."""
    return paragraphs(verification_lead(v), verification_details(v))


def verification_lead(v: Verification) -> str:
    lines = [f"verdict: {verdict_text(v)}" + (f": {v.reason}" if v.reason else "")]
    if first := v.first_difference:
        where = f" in function {first.function}" if first.function else ""
        lines.append(f"first difference: {first.tensor} ({first.op}){where} {first.problem}")
    if v.saved_feed:
        lines.append(f"to reproduce: --feed {v.saved_feed}")
    for row in v.worst_rows if v.verdict != "equal" else ():
        change = "another top class" if row.changes_class else ""
        how = ", ".join(filter(None, [f"error {row.error:.2g}" * bool(row.error), change]))
        lines.append(f"differs most: {row.place} of {row.feed}, in {row.output}: {how}")
    if v.tolerance:
        lines.append(f"tolerance {v.tolerance}")
    return joined([*lines, *(f"warning: {warning}" for warning in v.warnings)])


def verification_details(v: Verification) -> str:
    lines = [*map(_relation_line, v.relations)]
    seen: set[tuple[str | None, str]] = set()
    for one in v.comparisons:
        lines += comparison_lines(one, is_repeat=(one.signature, one.purpose) in seen)
        seen.add((one.signature, one.purpose))
    if any(check.check == "bridge" for check in v.cluster_checks):
        lines.append(WHICH_BRIDGE)
    for cluster in dict.fromkeys(check.cluster for check in v.cluster_checks):
        phrases = dict.fromkeys(_phrase(c) for c in v.cluster_checks if c.cluster == cluster)
        lines.append(f"cluster {cluster}: {'; '.join(phrases)}")
    return joined(lines)


def verdict_text(v: Verification) -> str:
    """The verdict, and what it rests on."""
    verdict = v.verdict + (" (TPU clusters emulated on CPU)" if v.emulated else "")
    if v.relations and v.verdict in ("equal", "close", "weak"):
        verdict += _edit_text(v)
    elif v.verdict == "equal" and v.proof and v.proof.status == "proved":
        verdict += ", proved for all inputs"
    elif v.verdict in ("equal", "close", "weak") and v.feeds and not v.rows:
        verdict += f", tested on {counted(v.feeds, 'feed')}"
    if v.rows and not _has_new_parts(v):
        verdict += f", compared on {_rows_text(v)}"
    return f"{verdict}, {loss_text(v.loss)}" if v.loss else verdict


def _edit_text(v: Verification) -> str:
    is_proved = v.proof is not None and v.proof.status == "proved"
    feeds = counted(v.feeds, "feed")
    text = ", the core is " + (
        "proved unchanged for all inputs" if is_proved else f"tested on {feeds}"
    )
    if _has_new_parts(v):
        data = _rows_text(v) if v.rows else feeds
        text += f"; what is new was run on {data}" if v.feeds else "; what is new was not run"
    return text


def _has_new_parts(v: Verification) -> bool:
    """Nothing is there to compare those with."""
    return any(one.new_parts or one.resized for one in v.relations)


def _rows_text(v: Verification) -> str:
    return f"{counted(v.rows, 'row')} of your data"


def _relation_line(one: Relation) -> str:
    def ends(side: Mapping[str, str | None], joined: str) -> str:
        inner = [old for old, new in side.items() if new is None]
        inner = [counted(len(inner), "tensor")] if inner[2:] else inner
        kept = (old + f" as {new}" * (new != old) for old, new in side.items() if new is not None)
        return listed([*kept, *(name + joined for name in inner)])

    subject = f"signature {one.signature}" if one.signature else "graph"
    source = f"{one.original or 'the graph'}'s " if one.original != one.signature else "the "
    line = f"{subject}: {source}core takes {ends(one.takes, ' from a new part')}"
    line += f", and gives {ends(one.gives, ' to a new part')}"
    sizes = listed(f"{key}{shape_text(shape)}" for key, shape in one.resized.items())
    line += f"; the same ops at the new sizes {sizes}" * bool(one.resized)
    return line + f"; new: {listed(one.new_parts)}" * bool(one.new_parts)


def loss_text(loss: Loss) -> str:
    text = f"worst error {loss.max_abs_error:.2g}"
    if loss.top1_agreement is not None:
        text += f", {loss.top1_agreement:.1%} of {counted(loss.rows, 'row')} keep their top class"
    return f"{text} ({'generated feeds' if loss.generated else 'your feeds'})"


def comparison_lines(
    comparison: Comparison, how: str = "", is_repeat: bool = False
) -> Iterator[str]:
    """A feed that runs again is not counted again, so the counts add up to the verdict's."""
    feeds = (
        f"{comparison.feeds:,} of them again" if is_repeat else counted(comparison.feeds, "feed")
    )
    if comparison.batches:
        feeds += f" at batch {', '.join(map(str, comparison.batches))}"
    if comparison.threads > 1:
        feeds += f", from {comparison.threads} threads at once"
    feeds += _PURPOSES[comparison.purpose]
    subject = f"signature {comparison.signature}" if comparison.signature else "graph"
    yield f"{subject}, {how or f'through {LOADER_NAMES[comparison.loader]}'}, {feeds}"
    if comparison.problem:
        yield f"  {comparison.problem}"
    width = max((len(output.name) for output in comparison.outputs), default=0)
    for output in comparison.outputs:
        share = output.top1_agreement
        top = "" if share is None else f"; top-1 agreement {share:.1%}"
        yield f"  {output.name:{width}}  {_outcome(output)}{top}"


def _outcome(output: OutputComparison) -> str:
    if output.status == "unrepeatable":
        return "not repeatable"
    absolute, relative = output.max_abs_error, output.max_rel_error
    if output.status == "equal" and not absolute:
        return "mostly equal" if absolute is None else "identical"
    if absolute is None:
        return str(output.problem)
    if output.status == "equal":
        return f"equal, worst error {absolute:.2g}"
    flags = []
    if absolute <= _MOST_ADVISED * (output.typical_magnitude or 0):
        flags.append(f"--atol {_rounded_up(absolute)}")
    if relative is not None and relative <= _MOST_ADVISED:
        flags.append(f"--rtol {_rounded_up(relative)}")
    advice = f", would pass with {' or '.join(flags)}" if flags else ""
    return f"{output.problem}; worst error {absolute:.2g}{advice}"


def _rounded_up(error: float) -> str:
    """Two digits that are not below `error`, so that the tolerance shown does pass."""
    shown = f"{error:.2g}"
    return shown if float(shown) > error else f"{error * 1.06:.2g}"


def _phrase(check: ClusterCheck) -> str:
    if check.status == "passed":
        return _PASSED[check.check]
    return f"{'fails' if check.status == 'failed' else 'not checked by'} {CHECK_NAMES[check.check]}"

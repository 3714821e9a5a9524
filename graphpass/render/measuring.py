"""What `optimize` and `profile` print."""

from collections.abc import Mapping, Sequence

from graphpass.measuring.result import Candidate, Layer, Measurement, Profile
from graphpass.messages.wording import counted, listed, shape_text
from graphpass.render.text import in_bytes, in_seconds, joined, paragraphs, percent, shortened

LAYER_HEADINGS = ("layer", "time", "share", "outputs", "parameters", "multiply-adds", "ops")
_MOST_LAYERS = 20
_ROWS = {
    "size": ("size", "smaller", "larger"),
    "load": ("load", "sooner", "later"),
    "first": ("first request", "sooner", "later"),
    "ready": ("both", "sooner", "later"),
    "latency": ("latency", "faster", "slower"),
    "memory": ("memory", "less", "more"),
}


def measured_on(cpu: str, signature: str | None) -> str:
    return (
        f"measured {f'signature {signature} ' * bool(signature)}in CPU time, on one thread of {cpu}"
    )


def change_table(before: Measurement, after: Measurement, ratios: Mapping[str, float]) -> str:
    rows, old, new = [("", "before", "after", "")], _figures(before), _figures(after)
    for figure, (title, better, worse) in _ROWS.items():
        ratio = ratios[figure]
        times = max(ratio, 1 / ratio) if ratio else 0
        change = f"{times:.2f} times {better if ratio < 1 else worse}"
        rows.append(
            (title, old[figure], new[figure], change if times >= 1.005 else "no difference")
        )
    return joined(_aligned(rows))


def candidates_text(candidates: Sequence[Candidate]) -> str:
    """Nothing where there was no choice."""

    def line(one: Candidate) -> str:
        if one.measurement is None:
            return f"candidate {one.name}: {one.outcome}"
        own = _figures(one.measurement)
        figures = f"{own['size']}, ready in {own['ready']}, latency {own['latency']}"
        return f"candidate {one.name} ({figures}): {one.outcome}"

    return joined(map(line, candidates if any(c.outcome != "kept" for c in candidates) else ()))


def profile_text(profile: Profile) -> str:
    shown, rest = profile.layers[:_MOST_LAYERS], profile.layers[_MOST_LAYERS:]
    rows = [(shortened(name), *cells) for name, *cells in map(layer_cells, shown)]
    lines = _aligned([LAYER_HEADINGS, *rows])
    if rest:
        share = percent(sum(layer.share for layer in rest))
        lines.append(
            f"and {counted(len(rest), 'more layer')} with {share}; --format json lists all"
        )
    return paragraphs(joined(profile_lead(profile)), joined(lines))


def profile_lead(profile: Profile) -> list[str]:
    own = _figures(profile.measurement)
    request = listed(f"{key}{shape_text(shape)}" for key, shape in profile.shapes.items())
    return [
        f"{own['latency']} for a request of {request}; {counted(profile.parameters, 'parameter')}, "
        f"{counted(profile.multiply_adds, 'multiply-add')} for one example",
        f"load {own['load']}, first request {own['first']}, memory {own['memory']}",
        measured_on(profile.cpu, profile.signature),
        *(f"note: {note}" for note in profile.notes),
    ]


def layer_cells(layer: Layer) -> tuple[str, ...]:
    return (
        layer.name,
        in_seconds(layer.seconds),
        percent(layer.share),
        in_bytes(layer.output_bytes),
        f"{layer.parameters:,}",
        f"{layer.multiply_adds:,}",
        ", ".join(layer.ops[:3]),
    )


def _figures(one: Measurement) -> dict[str, str]:
    return {
        "size": in_bytes(one.size_bytes),
        "load": in_seconds(one.load_seconds),
        "first": in_seconds(one.first_request_seconds),
        "ready": in_seconds(one.load_seconds + one.first_request_seconds),
        "latency": in_seconds(one.latency_seconds),
        "memory": in_bytes(one.memory_bytes),
    }


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """The first and the last column hold words, and the others figures."""
    first, *widths, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths), last])
        for name, *cells, last in rows
    ]

"""Fused recurrent cells, and the audio front ends that usually feed them."""

from graphpass.analysis.shapes.dims import best
from graphpass.analysis.shapes.facts import SCALAR, Fact, shaped
from graphpass.analysis.shapes.site import Rule, Site, each


def cell(site: Site) -> list[Fact]:
    batch, units = site.ranked(1, 2)
    return [shaped(best(site.ranked(0, 2)[0], batch), units)] * site.outputs


def block_lstm(site: Site) -> list[Fact]:
    steps, batch, _ = site.ranked(1, 3)
    return [shaped(steps, batch, site.ranked(2, 2)[1])] * site.outputs


def decode_wav(site: Site) -> list[Fact]:
    wanted = site.number("desired_samples"), site.number("desired_channels")
    return [shaped(*(size if size > 0 else None for size in wanted)), SCALAR]


def spectrogram(site: Site) -> Fact:
    samples, channels = site.ranked(0, 2)
    window = site.number("window_size")
    frames = None
    if isinstance(samples, int):
        frames = max(0, 1 + (samples - window) // site.number("stride"))
    return shaped(channels, frames, 1 + (1 << (window - 1).bit_length()) // 2)


RULES: dict[str, Rule] = {
    **each("GRUBlockCell LSTMBlockCell", cell),
    **each("BlockLSTM BlockLSTMV2", block_lstm),
    "DecodeWav": decode_wav,
    "AudioSpectrogram": spectrogram,
    "Mfcc": lambda site: shaped(*site.ranked(0, 3)[:2], site.number("dct_coefficient_count")),
}

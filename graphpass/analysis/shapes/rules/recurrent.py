"""Fused recurrent cells, and the audio front ends that usually feed them."""

from graphpass.analysis.shapes.dims import best
from graphpass.analysis.shapes.facts import SCALAR, Fact, shaped
from graphpass.analysis.shapes.step import Rule, Step, each


def cell(step: Step) -> list[Fact]:
    batch, units = step.ranked(1, 2)
    return [shaped(best(step.ranked(0, 2)[0], batch), units)] * step.outputs


def block_lstm(step: Step) -> list[Fact]:
    time, batch, _ = step.ranked(1, 3)
    return [shaped(time, batch, step.ranked(2, 2)[1])] * step.outputs


def decode_wav(step: Step) -> list[Fact]:
    wanted = step.number("desired_samples"), step.number("desired_channels")
    return [shaped(*(size if size > 0 else None for size in wanted)), SCALAR]


def spectrogram(step: Step) -> Fact:
    samples, channels = step.ranked(0, 2)
    window = step.number("window_size")
    frames = None
    if isinstance(samples, int):
        frames = max(0, 1 + (samples - window) // step.number("stride"))
    return shaped(channels, frames, 1 + (1 << (window - 1).bit_length()) // 2)


RULES: dict[str, Rule] = {
    **each("GRUBlockCell LSTMBlockCell", cell),
    **each("BlockLSTM BlockLSTMV2", block_lstm),
    "DecodeWav": decode_wav,
    "AudioSpectrogram": spectrogram,
    "Mfcc": lambda step: shaped(*step.ranked(0, 3)[:2], step.number("dct_coefficient_count")),
}

"""Convert the spectrogram and MFCC ops of speech models. Like TensorFlow's kernels, these compute in float64."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np
from tvm import relax

from ...base.errors import Error
from ...ir.folding import constant
from ...schedules.tensor import fourier
from ...sizes.symbolic import at_least, ceil_div, index, is_static, is_zero, product
from ..emit.builder import Tensor, cast, emit, emit_te, like, number, shape
from ..emit.checks import expect_rank, expect_shape
from ..emit.registry import converter
from ..emit.tensors import full, reshape
from .fourier import real_transform
from .slicing import Span, sliced

# Keeps the logarithm of a silent band finite.
LEAST_ENERGY = 1e-12


@converter("AudioSpectrogram")
def spectrogram(audio: Tensor, *, window_size: int, stride: int, magnitude_squared: bool) -> Tensor:
    expect_rank(audio, 2, "the audio")
    if window_size < 2 or stride < 1:
        raise Error(f"window_size must be at least 2 and stride at least 1, but they are {window_size} and {stride}")
    (samples, channels), length = shape(audio), 1 << (window_size - 1).bit_length()
    count = ceil_div(at_least(samples - (window_size - 1), 0), stride)
    if is_zero(count * channels):
        return full((channels, count, length // 2 + 1), like(audio, 0))
    frames = emit_te(partial(fourier.frames, size=window_size, stride=stride), audio, index(count), name="frames")
    hann = constant(0.5 - 0.5 * np.cos(2 * np.pi * np.arange(window_size) / window_size))
    z = real_transform(emit(cast(frames, "float64") * hann), length)
    power = cast(relax.op.square(z.real) + relax.op.square(z.imag), "float32")
    return power if magnitude_squared else relax.op.sqrt(power)


@dataclass(frozen=True)
class Bands:
    lower_frequency_limit: float
    upper_frequency_limit: float
    filterbank_channel_count: int
    dct_coefficient_count: int


@converter("Mfcc")
def mfcc(power: Tensor, sample_rate: Tensor, *, given: Bands) -> Tensor:
    expect_rank(power, 3, "the spectrogram")
    expect_shape(sample_rate, (), "the sample rate")
    if (rate := number(sample_rate)) is None:
        raise Error("the sample rate must be known at compile time; pin it with --constant")
    *leading, bins = shape(power)
    bands, count = given.filterbank_channel_count, given.dct_coefficient_count
    if not 1 <= count <= bands:
        raise Error(f"dct_coefficient_count must lie between 1 and filterbank_channel_count, {bands}, but is {count}")
    if not is_static(bins) or bins < 2 or rate < 1:
        raise Error(f"it needs a fixed number of bins above 1 and a positive sample rate, but has {bins} and {rate}")
    first, filters = _filterbank(bins, int(rate), given)
    used = sliced(reshape(power, (product(leading), bins)), {1: Span(first, len(filters))})
    magnitudes = relax.op.sqrt(cast(used, "float64"))
    if len(filters):
        energies = emit(relax.op.matmul(magnitudes, constant(filters)))
    else:
        energies = full((product(leading), bands), constant(0.0))
    logarithms = relax.op.log(relax.op.maximum(energies, like(energies, LEAST_ENERGY)))
    cosines = np.sqrt(2 / bands) * np.cos(np.pi / bands * np.outer(np.arange(bands) + 0.5, np.arange(count)))
    return reshape(cast(relax.op.matmul(logarithms, constant(cosines)), "float32"), (*leading, count))


def _filterbank(bins: int, rate: int, given: Bands) -> tuple[int, np.ndarray]:
    """Return the first bin that counts, and each bin's weight in each band from there: even mel-scale triangles."""
    low, high, spacing = given.lower_frequency_limit, given.upper_frequency_limit, 0.5 * rate / (bins - 1)
    if not 0 <= low < high or high / spacing >= bins:
        raise Error(f"its frequency limits must rise from 0 to half the sample rate, {rate}, but are {low} and {high}")
    first, last = int(1.5 + low / spacing), int(high / spacing)
    mel_low, mel_high, mels = (np.log1p(np.divide(hz, 700)) for hz in (low, high, np.arange(first, last + 1) * spacing))
    # Band `n` peaks at `n + 1`.
    positions = (mels - mel_low) / (mel_high - mel_low) * (given.filterbank_channel_count + 1)
    distances = np.abs(positions[:, None] - 1 - np.arange(given.filterbank_channel_count))
    return min(first, bins), np.maximum(1 - distances, 0)

"""Cases for complex numbers, Fourier transforms and the features of speech models."""

import numpy as np
from harness import normal, tf, uniform

from . import control_flow
from .table import case, refusal


def parts(*values):
    return [part(z) for z in values for part in (tf.math.real, tf.math.imag)]


def arithmetic(a, b):
    z, w = tf.complex(a, b), tf.complex(b[:, :1], a[:, :1] + 4)
    return parts(z + w, z - 2j, -z, z * w, z / w, tf.square(z), tf.math.conj(z), tf.exp(z))


def arranging(a, b):
    z = tf.complex(a, b)
    moved = tf.pad(tf.concat([z[:, ::-1], tf.gather(z, [2, 0], axis=1)], 1), [[0, 0], [1, 2]])
    chosen = tf.where(a > 0, z, tf.zeros_like(z))
    return [*parts(moved, tf.stack(tf.split(chosen, 2, 1)), tf.transpose(z)), tf.shape(z)]


def casts(a):
    z = tf.cast(a, "complex64")
    return [*parts(tf.cast(z + 1j, "complex128")), tf.raw_ops.Cast(x=z, DstT="float64")]


def products(a, b):
    z = tf.complex(a, b)
    return parts(tf.matmul(z, z, adjoint_b=True), tf.matmul(z[0], z[0], transpose_a=True), tf.reduce_sum(z, 1))


def flowing(a, b):
    (z,) = control_flow.count_to(3, lambda i, z: z * z + 1j, tf.complex(a, b))
    return parts(tf.cond(a[0, 0] > 0, lambda: z + 1, lambda: tf.math.conj(z)))


def polar(a, b):
    return [tf.abs(tf.complex(a, b)), tf.math.angle(tf.complex(a, b))]


case("complex-arithmetic", arithmetic, normal(3, 5), normal(3, 5), batched=2)
case("complex-arranging", arranging, normal(3, 4), normal(3, 4), batched=2)
control_flow.case("complex-flowing", flowing, uniform(-1, 1, 2, 3), uniform(-1, 1, 2, 3), batched=2)
case("complex-casts", casts, normal(3, 4), batched=1)
case("complex-products", products, normal(2, 3, 4), normal(2, 3, 4))
case("complex-polar", polar, normal(3, 20, dtype="float64"), normal(3, 20, dtype="float64"), batched=2)
case(
    "complex-polar-extremes",
    polar,
    np.float32([0, -1, -1, 3e30, 3e-30, np.inf, np.nan]),
    np.float32([0, 0, -0.0, 4e30, 4e-30, 1, 1]),
)

# One stage or none, mixed radices, and a prime that takes Bluestein's method.
for length, dtype in ((1, "float32"), (2, "float64"), (64, "float32"), (105, "float64"), (37, "float32")):
    case(
        f"rfft-{length}",
        lambda x, length=length: parts(tf.signal.rfft(x, [length])),
        normal(2, 3, 70, dtype=dtype),
        batched=1,
    )
for length in (1, 15, 40):
    case(
        f"irfft-{length}",
        lambda a, b, length=length: tf.signal.irfft(tf.complex(a, b), [length]),
        *[normal(3, 12)] * 2,
        batched=2,
    )
case("fft", lambda a, b: parts(tf.signal.fft(z := tf.complex(a, b)), tf.signal.ifft(z)), normal(12), normal(12))
case(
    "stft-and-back",
    lambda x: [tf.abs(z := tf.signal.stft(x, 12, 4, pad_end=True)), tf.signal.inverse_stft(z, 12, 4)],
    normal(2, 50),
    batched=1,
)


def spectrogram(audio, window_size=12, stride=5, squared=True):
    return tf.raw_ops.AudioSpectrogram(input=audio, window_size=window_size, stride=stride, magnitude_squared=squared)


def mfcc(power, rate=16000, **options):
    return tf.raw_ops.Mfcc(spectrogram=power, sample_rate=rate, **options)


# The length of the audio takes the place of the batch.
case("spectrogram", lambda x: spectrogram(x, 6, 2), normal(23, 2), batched=1)
case("spectrogram-gaps", lambda x: [spectrogram(x, 4, 7, squared=False), spectrogram(x, 31)], normal(30, 1))
case("mfcc", mfcc, uniform(0, 9, 2, 3, 129), batched=1)
case(
    "mfcc-of-audio",
    lambda x: mfcc(spectrogram(x, 10, 1), 8000, filterbank_channel_count=7, dct_coefficient_count=7),
    normal(14, 1),
    batched=1,
)
case("mfcc-silence", lambda x: mfcc(x, dct_coefficient_count=1, lower_frequency_limit=0), np.zeros((1, 2, 33), "f"))

refusal("complex-output", "is complex.*tf.math.real", tf.signal.rfft, normal(8))
refusal("complex-op", "Tanh.*complex", lambda x: tf.abs(tf.tanh(tf.complex(x, x))), normal(8))
refusal("rfft-short", "at least 16", lambda x: tf.abs(tf.raw_ops.RFFT(input=x, fft_length=[16])), normal(8))
refusal("mfcc-fed-rate", "pin it with constants=", mfcc, uniform(0, 1, 1, 2, 33), np.int32(16000))
refusal("mfcc-limits", "half the sample rate", lambda x: mfcc(x, 4000), uniform(0, 1, 1, 2, 33))
refusal(
    "decode-wav",
    r"Add shape={'DecodeWav:0': \[800, 1\]}, constants={'DecodeWav:1': 16000}",
    lambda: mfcc(spectrogram((wav := tf.audio.decode_wav("", 1, 800)).audio), wav.sample_rate),
)
refusal("decode-png", r"Add shape={'DecodePng:0': \[None, None, 4\]}$", lambda: tf.io.decode_png("", 4) + 1)

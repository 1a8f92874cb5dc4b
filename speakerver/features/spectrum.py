"""Short-time spectra and mel bands."""

import functools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from speakerver.arrays import FloatArray
from speakerver.audio import SAMPLE_RATE

FFT_SIZE = 512
HOP = 160
FRAMES_PER_SECOND = SAMPLE_RATE // HOP
BIN_FREQUENCIES = np.fft.rfftfreq(FFT_SIZE, 1 / SAMPLE_RATE)

# The floor of the log is relative to the mean band energy, so dither, digital silence and gain have no effect.
LOG_FLOOR = 3e-5
_BLOCK_FRAMES = 32  # larger temporary arrays cost more in page faults than the FFT does


@functools.cache
def _create_window(length: int) -> FloatArray:
    return np.pad(np.hanning(length), (0, FFT_SIZE - length)).astype(np.float32)


def compute_power_spectrum(samples: FloatArray, *, window: int = FFT_SIZE, hop: int = HOP) -> FloatArray:
    """Return the power spectra of `samples`, shape (frames, 257). `window` is the Hann window's length."""
    if len(samples) < FFT_SIZE:
        return np.zeros((0, len(BIN_FREQUENCIES)), np.float32)
    frames = sliding_window_view(samples, FFT_SIZE)[::hop]
    power = np.empty((len(frames), len(BIN_FREQUENCIES)), np.float32)
    for start in range(0, len(frames), _BLOCK_FRAMES):
        # "forward" keeps NumPy in single precision, which is twice as fast.
        bins = np.fft.rfft(frames[start : start + _BLOCK_FRAMES] * _create_window(window), norm="forward")
        np.add(bins.real**2, bins.imag**2, out=power[start : start + _BLOCK_FRAMES])
    return power


def compute_log_mel(power: FloatArray, filters: FloatArray) -> FloatArray:
    """Return the log band energies relative to their overall mean, shape (frames, bands)."""
    # In single precision the last bit would depend on BLAS's threads, and an 8-bit encoder magnifies that.
    bands = np.matmul(power, filters, dtype=np.float64).astype(np.float32)
    return np.log(bands / (bands.mean() + np.float32(1e-30)) + np.float32(LOG_FLOOR))


def create_mel_filters(band_count: int, min_frequency: float, max_frequency: float) -> FloatArray:
    """Return triangular, area-normalized filters on the HTK mel scale, with pre-emphasis, shape (257, bands)."""
    low_mel, high_mel = 2595 * np.log10(1 + np.array([min_frequency, max_frequency]) / 700)
    mels = np.linspace(low_mel, high_mel, band_count + 2)
    edges = 700 * (10 ** (mels[:, None] / 2595) - 1)
    lower, center, upper = edges[:-2], edges[1:-1], edges[2:]
    slopes = np.minimum((BIN_FREQUENCIES - lower) / (center - lower), (upper - BIN_FREQUENCIES) / (upper - center))
    filters = np.maximum(slopes, 0).astype(np.float32)
    filters *= 2 / (upper - lower)
    emphasis = np.abs(1 - 0.97 * np.exp(-2j * np.pi * BIN_FREQUENCIES / SAMPLE_RATE)) ** 2
    return np.ascontiguousarray((filters * emphasis).T * 100, dtype=np.float32)

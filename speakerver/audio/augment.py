"""Data augmentation: simulated reverberation, noise, microphones, telephone channels and pitch shifts.

Filters are gains on the bins of one FFT of the whole recording, so any number of them costs one transform.
"""

import functools

import numpy as np

from speakerver.arrays import FloatArray
from speakerver.audio import SAMPLE_RATE

_RESPONSE_KNOTS = np.geomspace(300, SAMPLE_RATE / 2 + 300, 10) - 300  # Hz
_ENVELOPE_BANDS = 128
_SHIFT_STEP = 2560  # its multiples have fast FFTs also at 4/5 and 5/4 of their length
_FFT_STEP = 4096  # its multiples have fast FFTs


@functools.lru_cache(maxsize=32)
def _get_bin_frequencies(size: int) -> FloatArray:
    return np.fft.rfftfreq(size, 1 / SAMPLE_RATE).astype(np.float32)


def draw_microphone_response(size: int, spread_db: float, rng: np.random.Generator) -> FloatArray:
    """Return a random microphone's gains for an FFT of `size`: a tilt, smooth peaks and dips, and a bass roll-off."""
    frequencies, knots = _get_bin_frequencies(size), _RESPONSE_KNOTS
    decibels = spread_db * (rng.normal(size=len(knots)) + rng.normal() * np.linspace(-1, 1, len(knots)))
    gains = np.interp(frequencies, knots, 10 ** (decibels / 20)).astype(np.float32)
    return gains * frequencies**2 / (frequencies**2 + np.float32(rng.uniform(1, 30 * spread_db + 1)) ** 2)


def compute_bandpass_gains(size: int, low: float, high: float) -> FloatArray:
    """Return a band-pass filter's gains for an FFT of `size`. `low` and `high` are in Hz."""
    edges = [0.4 * low, low + 1, high - 250, high]
    return (np.interp(_get_bin_frequencies(size), edges, [0, 1, 1, 0]) ** 2).astype(np.float32)


def draw_room_response(rng: np.random.Generator) -> FloatArray:
    """Return a random room impulse response, in which high frequencies decay fastest."""
    decay_seconds = rng.uniform(0.15, 0.9)
    time = np.arange(int(0.7 * decay_seconds * SAMPLE_RATE), dtype=np.float32) / SAMPLE_RATE
    echoes = rng.standard_normal(len(time), dtype=np.float32)
    echoes *= rng.random(len(time), dtype=np.float32) < 0.02 + (time / 0.05) ** 2
    bass = np.convolve(echoes, np.full(5, 0.2, np.float32), "same")
    envelope = np.exp(-6.9 * time / decay_seconds)
    response: FloatArray = bass * envelope + (echoes - bass) * envelope ** rng.uniform(1, 2)
    response[: rng.integers(20, 120)] = 0
    response *= 10 ** (rng.uniform(-12, 6) / 20) / np.linalg.norm(response)
    response[0] = 1
    return response


def draw_noise(size: int, rng: np.random.Generator) -> FloatArray:
    """Return `size` samples of stationary noise with a random spectral slope between white and brown."""
    slope = (1 + _get_bin_frequencies(size) / 100) ** -rng.uniform(0, 1)
    bins = rng.standard_normal(2 * len(slope), dtype=np.float32).view(np.complex64)
    return np.fft.irfft(bins * (slope * draw_microphone_response(size, 4, rng)), size)


def mix_at_snr(speech: FloatArray, interference: FloatArray, snr_db: float) -> FloatArray:
    """Return `speech` plus `interference` of the same length, scaled to a signal-to-noise ratio of `snr_db`."""
    ratio = float(speech @ speech) / (float(interference @ interference) + 1e-12)
    return speech + interference * float(np.sqrt(ratio) * 10 ** (-snr_db / 20))


def shift_voice(samples: FloatArray, factor: float) -> FloatArray:
    """Multiply pitch and formants by `factor`. The long-term spectrum, and thus the channel, is preserved."""
    size = -(-len(samples) // _SHIFT_STEP) * _SHIFT_STEP
    bins, shifted_size = np.fft.rfft(samples, size, norm="forward"), round(size / factor)
    power = (bins.real**2 + bins.imag**2)[:-1].reshape(_ENVELOPE_BANDS, -1).mean(1)
    log_magnitude = np.log(power + 1e-10 * power.max() + 1e-30) / 2
    log_magnitude = np.convolve(np.pad(log_magnitude, 2, "edge"), np.full(5, 0.2), "valid")
    # An inverse FFT of another length scales all frequencies, so each band is given the level at its new frequency.
    band_indices = np.arange(_ENVELOPE_BANDS)
    gains = np.exp(np.interp((band_indices + 0.5) * factor - 0.5, band_indices, log_magnitude) - log_magnitude)
    bins *= np.interp(np.linspace(-0.5, _ENVELOPE_BANDS - 0.5, len(bins)), band_indices, gains).astype(np.float32)
    return np.fft.irfft(bins, shifted_size, norm="forward")[: round(len(samples) / factor)]


def simulate_channel(samples: FloatArray, effects: str, rng: np.random.Generator) -> FloatArray:
    """Apply a random microphone response, and those of "room", "telephone" and "noise" that `effects` contains."""
    size = -(-len(samples) // _FFT_STEP) * _FFT_STEP
    bins = np.fft.rfft(samples, size, norm="forward") * draw_microphone_response(size, 3.0, rng)
    if "room" in effects:
        bins *= np.fft.rfft(draw_room_response(rng), size, norm="forward") * size
    if "telephone" in effects:
        bins *= compute_bandpass_gains(size, float(rng.choice([0, 300])), rng.uniform(3500, 4050))
    degraded: FloatArray = np.fft.irfft(bins, size, norm="forward")
    if "noise" in effects:
        degraded = mix_at_snr(degraded, draw_noise(size, rng), rng.uniform(6, 20))
    return degraded[: len(samples)]

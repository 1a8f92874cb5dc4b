"""Remove beeps and DTMF tones from a recording.

VAD and level normalization are relative to the loudest frame, so a loud tone would mask quiet speech.
Unlike a vowel, a tone has few partials and a stationary spectrum.
"""

from typing import NamedTuple

import numpy as np

from speakerver.arrays import BoolArray, FloatArray, IntArray
from speakerver.audio import SAMPLE_RATE

_HOP_LENGTH = 256  # a frame is two hops, so a tone of 64 ms always fills two frames
_WINDOW = np.hanning(2 * _HOP_LENGTH).astype(np.float32)
_MIN_RELATIVE_ENERGY = 0.03  # relative to the loudest frame; a weaker tone masks nothing
_MIN_ENERGY_RATIO = 0.65  # between consecutive frames; a decaying chime still meets it
_MIN_BIN = 10  # 300 Hz. A hummed "m" is nearly a pure tone, but below this.
_PARTIAL_BINS = 12
# Fractions of the power: flux changes between frames, and the residual lies outside the partials.
_STATIONARY_MAX_FLUX, _STATIONARY_MAX_RESIDUAL = 0.006, 0.1
_PURE_MAX_FLUX, _PURE_MAX_RESIDUAL = 0.04, 0.0006  # a codec makes a pure tone fluctuate
_BATCH_FRAMES = 4 * SAMPLE_RATE // _HOP_LENGTH
_MAX_PASSES = 3  # each pass finds tones that were weak relative to those already removed


class IndexedWaveform(NamedTuple):
    """Samples from which hops were removed."""

    samples: FloatArray
    hop_indices: IntArray  # the original index of each remaining hop
    offset: int = 0  # the index in the recording of the original first sample

    def get_positions(self, sample_indices: IntArray) -> IntArray:
        """Return the index in the recording of each of `sample_indices`."""
        hops, remainders = np.divmod(sample_indices, _HOP_LENGTH)
        return self.offset + self.hop_indices[hops] * _HOP_LENGTH + remainders


def remove_tones(samples: FloatArray) -> IndexedWaveform:
    """Return `samples` without loud tones. The same array is returned if it has no tones, or only tones."""
    hop_indices = np.arange(len(samples) // _HOP_LENGTH + 1)
    for _ in range(_MAX_PASSES):
        hops = samples[: len(samples) // _HOP_LENGTH * _HOP_LENGTH].reshape(-1, _HOP_LENGTH)
        energy = np.einsum("ij,ij->i", hops, hops)
        is_tone = _find_tone_hops(hops, energy)
        if not is_tone.any() or energy[~is_tone].max(initial=0) < 1e-6 * energy.max():
            break
        samples, hop_indices = hops[~is_tone].ravel(), hop_indices[: len(hops)][~is_tone]
        samples -= samples.mean()
    return IndexedWaveform(samples, hop_indices)


def _find_tone_hops(hops: FloatArray, energy: FloatArray) -> BoolArray:
    is_tone = np.zeros(len(hops), bool)
    frames = energy[:-1] + energy[1:]
    min_energy, max_energy = np.minimum(frames[:-1], frames[1:]), np.maximum(frames[:-1], frames[1:])
    candidates = np.flatnonzero(
        (min_energy > _MIN_RELATIVE_ENERGY * frames.max(initial=0)) & (min_energy > _MIN_ENERGY_RATIO * max_energy)
    )
    for start in range(0, len(candidates), _BATCH_FRAMES):
        for frame in _find_tone_frames(hops, candidates[start : start + _BATCH_FRAMES]):
            if not is_tone[frame + 1]:
                is_tone[_find_tone_extent(hops, frame)] = True
    return is_tone


def _find_tone_frames(hops: FloatArray, candidates: IntArray) -> IntArray:
    """Return the frame indices in `candidates` that contain the same tone as the next frame."""
    needed = np.flatnonzero(np.bincount(np.append(candidates, candidates + 1)))  # union1d would import numpy.ma
    spectra, rows = _compute_normalized_spectra(hops, needed), needed.searchsorted(candidates)
    flux = np.abs(np.diff(spectra, axis=0)).sum(1)[rows] / 2
    is_stationary = flux < _PURE_MAX_FLUX
    if not is_stationary.any():
        return candidates[is_stationary]
    spectra, flux = spectra[rows[is_stationary]], flux[is_stationary]
    residual = np.sort(spectra, 1)[:, :-_PARTIAL_BINS].sum(1)
    is_tone = (residual < _PURE_MAX_RESIDUAL) | ((flux < _STATIONARY_MAX_FLUX) & (residual < _STATIONARY_MAX_RESIDUAL))
    return candidates[is_stationary][is_tone & (spectra[:, :_MIN_BIN].sum(1) < 0.05)]


def _find_tone_extent(hops: FloatArray, frame: int) -> slice:
    """Return the hops around `frame` in which its partials have most of the power: the tone and its echo."""
    partials = np.convolve(_compute_normalized_spectra(hops, np.array([frame]))[0] > 0.02, np.ones(5), "same") > 0

    def find_last_frame(step: int) -> int:
        current = frame
        while True:
            next_frames = current + step * np.arange(1, 17)
            next_frames = next_frames[(next_frames >= 0) & (next_frames < len(hops) - 1)]
            count = int(np.cumprod(_compute_normalized_spectra(hops, next_frames)[:, partials].sum(1) > 0.6).sum())
            current += step * count
            if count < 16:
                return current

    return slice(find_last_frame(-1), find_last_frame(1) + 2)


def _compute_normalized_spectra(hops: FloatArray, frames: IntArray) -> FloatArray:
    """Return the power spectrum of each of `frames`, normalized to sum to 1."""
    # "forward" keeps NumPy in single precision.
    bins = np.fft.rfft(
        hops[np.column_stack([frames, frames + 1])].reshape(-1, 2 * _HOP_LENGTH) * _WINDOW, norm="forward"
    )
    power = bins.real**2 + bins.imag**2
    return power / (power.sum(1, keepdims=True) + np.float32(1e-30))

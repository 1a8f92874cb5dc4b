"""Features for digit recognition: level-normalized power in 24 mel bands, every 15 ms."""

import functools
import math

import numpy as np

from speakerver.arrays import BoolArray, FloatArray
from speakerver.audio import SAMPLE_RATE
from speakerver.features.spectrum import FFT_SIZE, compute_power_spectrum, create_mel_filters
from speakerver.features.vad import compute_periodicity

_HOP, _WINDOW = 240, 480
FRAMES_PER_SECOND = SAMPLE_RATE / _HOP

# 43 dB below the peak level. It keeps low-level background noise out of the word models.
POWER_FLOOR = 5e-5

_BATCH_SAMPLES = 4000 * _HOP  # bounds the memory that the spectra of a long recording take
_PAUSE_FRAMES = 13
_SPLICE_FRAMES = 4
_WORD_FRAMES = 25
_LOW_BAND_BINS = slice(6, 48)  # 190 to 1,500 Hz, where vowels are strongest
_VOWEL_BANDS = slice(2, 13)  # where hiss is weak
_MIN_VOICED_PERIODICITY = 0.22
_VOWEL_POWER_RATIO = 0.025  # of the peak level in the low band, above which a frame is a vowel even if unvoiced
_GAIN_CONTROL_FLOOR = 5e-3  # of the peak level
_BLOCK_FRAMES = 12
# Local noise is a morphological opening: `_NOISE_SPAN` means, each of `_NOISE_FRAMES` frames.
_NOISE_FRAMES, _NOISE_SPAN = 4, 13


@functools.cache
def get_mel_filters() -> FloatArray:
    """Return the mel filters without their empty upper bins, in the half precision that stored profiles assume."""
    return np.trim_zeros(create_mel_filters(24, 100, 6500), "b", axis=0).astype(np.float16)


def compute_mel_power(samples: FloatArray) -> FloatArray:
    """Return the mel power of the words in 16 kHz `samples`, each normalized to one level, shape (frames, bands)."""
    starts = range(0, len(samples) + 1, _BATCH_SAMPLES)
    batches = (samples[start : start + _BATCH_SAMPLES + FFT_SIZE - _HOP] for start in starts)
    power, low_band_power, is_voiced = map(np.concatenate, zip(*map(_analyze_frames, batches), strict=True))
    if not power.any():
        return power[:0]
    # Every digit has a vowel, so sounds far from any vowel, such as a breath or a button click, are dropped.
    is_vowel = is_voiced & detect_speech_frames(low_band_power, POWER_FLOOR)
    is_vowel |= low_band_power > _VOWEL_POWER_RATIO * compute_peak_level(low_band_power)
    is_vowel = _stack_neighbors(is_vowel, 3).min(axis=0)
    level = power.mean(axis=1)
    keep_mask = _stack_neighbors(is_vowel, _WORD_FRAMES).max(axis=0)
    keep_mask &= _stack_neighbors(detect_speech_frames(level, POWER_FLOOR), _PAUSE_FRAMES).max(axis=0)
    if not keep_mask.any():
        return power[:0]
    word_levels = _stack_neighbors(level * is_vowel, _WORD_FRAMES).max(axis=0)[keep_mask]
    word_levels += np.float32(_GAIN_CONTROL_FLOOR) * compute_peak_level(word_levels)
    power = power[keep_mask] / np.exp(_stack_neighbors(np.log(word_levels), _WORD_FRAMES).mean(axis=0))[:, None]
    return power / compute_peak_level(power.mean(axis=1))


def _analyze_frames(samples: FloatArray) -> tuple[FloatArray, FloatArray, BoolArray]:
    """Return each frame's mel power, its power in `_LOW_BAND_BINS`, and whether it is voiced."""
    spectrum, filters = compute_power_spectrum(samples, window=_WINDOW, hop=_HOP), get_mel_filters()
    is_voiced = compute_periodicity(spectrum) > _MIN_VOICED_PERIODICITY
    return spectrum[:, : len(filters)] @ filters, spectrum[:, _LOW_BAND_BINS].sum(axis=1), is_voiced


def _stack_neighbors(values: np.ndarray, count: int) -> np.ndarray:
    """Return a view of the `count` values centered on each of `values`, shape (count, len(values))."""
    padded = values.take(np.arange(len(values) + count - 1) - count // 2, mode="clip")
    # At this size, the overhead of `sliding_window_view` exceeds the cost of the reductions.
    return np.ndarray((count, len(values)), padded.dtype, padded, strides=2 * padded.strides)


def compute_peak_level(level: FloatArray) -> np.floating:
    """Return the mean `level` of the loudest 0.4 s, which depends neither on a click nor on the length of pauses."""
    return np.sort(level)[-24:].mean() + np.float32(1e-30)


def detect_speech_frames(level: FloatArray, min_ratio: float = 1e-3) -> BoolArray:
    """Return whether each frame's `level` is well above the noise, and at least `min_ratio` times the peak level."""
    peak_level = compute_peak_level(level)
    noise_level = np.partition(level, len(level) // 20)[len(level) // 20]
    return level >= min(max(min_ratio * peak_level, 3 * noise_level), 0.03 * peak_level)


def compute_vowel_level(power: FloatArray) -> FloatArray:
    """Return each frame's `power` in `_VOWEL_BANDS`, as a fraction of the peak level."""
    level = power[:, _VOWEL_BANDS].mean(axis=1)
    return level / compute_peak_level(level)


def estimate_noise(power: FloatArray) -> FloatArray:
    """Return the mean `power` of the quietest 10% of the frames, shape (bands,)."""
    return power[np.argsort(power.mean(axis=1))[: len(power) // 10 + 1]].mean(axis=0)


def estimate_block_noise(power: FloatArray) -> FloatArray:
    """Return the `power` that lasts longer than a word, for each block of `split_blocks`, shape (blocks, bands)."""
    means = split_blocks(power).reshape(-1, _NOISE_FRAMES, power.shape[1]).mean(axis=1)
    neighbors = np.arange(len(means)) + np.arange(_NOISE_SPAN)[:, None] - _NOISE_SPAN // 2
    noise = means.take(neighbors, axis=0, mode="clip").min(axis=0).take(neighbors, axis=0, mode="clip").max(axis=0)
    # The factor corrects the bias of minimum statistics.
    return 1.3 * noise.reshape(-1, _BLOCK_FRAMES // _NOISE_FRAMES, power.shape[1]).mean(axis=1)


def split_blocks(frames: FloatArray) -> FloatArray:
    """Return `frames` with the shape (blocks, `_BLOCK_FRAMES`, columns), padded by repeating the last frame."""
    block_count = math.ceil(len(frames) / _BLOCK_FRAMES)
    return frames.take(np.arange(block_count * _BLOCK_FRAMES).reshape(block_count, -1), axis=0, mode="clip")


def compute_squared_distances(means: FloatArray, points: FloatArray) -> FloatArray:
    """Return the squared Euclidean distances between rows, shape (..., means, points)."""
    squared_norms = (means**2).sum(axis=-1)[..., None] + (points**2).sum(axis=-1)[..., None, :]
    return np.maximum(squared_norms - 2 * means @ points.swapaxes(-1, -2), 0)


def splice_log_frames(power: FloatArray) -> FloatArray:
    """Return each frame's log `power`, spliced with that 60 ms earlier and later, shape (frames, 3 * bands)."""
    log_power = np.log(power + np.float32(POWER_FLOOR))
    neighbors = np.arange(len(log_power))[:, None] + np.array([-_SPLICE_FRAMES, 0, _SPLICE_FRAMES])
    return log_power.take(neighbors, axis=0, mode="clip").reshape(len(log_power), -1)

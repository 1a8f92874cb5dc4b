"""Energy-based voice activity detection. `models/speech_detector.py` then removes non-speech segments."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from speakerver.arrays import BoolArray, FloatArray, IntArray
from speakerver.audio import SAMPLE_RATE
from speakerver.features.spectrum import BIN_FREQUENCIES, FRAMES_PER_SECOND, HOP, compute_power_spectrum

NON_SPEECH_MESSAGE = "the recording holds other sounds, not speech"
MIN_SECONDS = 0.12
SEGMENT_SECONDS = 4

_SILENCE_ENERGY = 1e-12
_MARGIN_FRAMES = 6  # kept around active frames, for the low-energy edges of words
_PAUSE_FRAMES = 15  # the same for pretrained encoders, which were trained on speech with pauses
_PITCH_LAGS = np.arange(SAMPLE_RATE // 500, SAMPLE_RATE // 62)
_VOICE_BAND = slice(3, 123)  # 90 to 3,800 Hz, which a telephone also carries


class Segment:
    """Up to `SEGMENT_SECONDS` of speech without pauses, and its power spectra.

    `samples_with_pauses` keeps short pauses and shortens long ones. `frame_indices` has the ascending position in the
    recording of each `HOP` samples, from which the replay check restores the original timing.
    """

    def __init__(
        self,
        samples: FloatArray,
        samples_with_pauses: FloatArray | None = None,
        frame_indices: IntArray | None = None,
        frame_indices_with_pauses: IntArray | None = None,
    ) -> None:
        self.samples = samples
        self.frame_indices = np.arange(len(samples) // HOP) if frame_indices is None else frame_indices
        self.samples_with_pauses = samples if samples_with_pauses is None else samples_with_pauses
        self.frame_indices_with_pauses = (
            self.frame_indices if frame_indices_with_pauses is None else frame_indices_with_pauses
        )

    @functools.cached_property
    def power(self) -> FloatArray:
        return compute_power_spectrum(self.samples)


@dataclass(frozen=True)
class Speech:
    """The speech segments of one recording. If there are none, `problem` gives the reason."""

    segments: tuple[Segment, ...] = ()
    seconds: float = 0.0
    problem: str | None = None

    def select_segments(self, mask: Sequence[bool], problem: str | None = NON_SPEECH_MESSAGE) -> Speech:
        """Return the segments that `mask` selects, or an empty `Speech` with `problem` if it selects none."""
        kept = tuple(itertools.compress(self.segments, mask))
        return Speech(kept, round(self.seconds * len(kept) / len(mask), 2), None if kept else problem)


def detect_speech(samples: FloatArray, *, max_segments: int = 15) -> Speech:
    """Return the speech segments of `samples` (mono, 16 kHz).

    At most `max_segments` evenly spaced segments are kept. `Speech.seconds` also counts the others.
    """
    blocks = samples[: len(samples) // HOP * HOP].reshape(-1, HOP)
    if len(blocks) < MIN_SECONDS * FRAMES_PER_SECOND:
        return Speech(problem=f"the recording is too short ({len(samples) / SAMPLE_RATE:.2f} s)")
    energy = compute_frame_energy(samples)
    if energy.max() < _SILENCE_ENERGY:
        return Speech(problem="the recording is silent")
    is_active = detect_active_frames(energy)
    seconds = float(is_active.sum() / FRAMES_PER_SECOND)
    if seconds < MIN_SECONDS:
        return Speech(problem=f"too little speech ({seconds:.2f} s)")
    kept, kept_with_pauses = _find_frames_near(is_active, _MARGIN_FRAMES), _find_frames_near(is_active, _PAUSE_FRAMES)
    spans = np.array_split(kept, -(-len(kept) // (SEGMENT_SECONDS * FRAMES_PER_SECOND)))
    spans_with_pauses = np.split(kept_with_pauses, np.searchsorted(kept_with_pauses, [span[0] for span in spans[1:]]))
    segments = [
        Segment(
            blocks[spans[index]].ravel(),
            samples_with_pauses=blocks[spans_with_pauses[index]].ravel(),
            frame_indices=spans[index],
            frame_indices_with_pauses=spans_with_pauses[index],
        )
        for index in select_evenly_spaced(len(spans), max_segments)
    ]
    return Speech(tuple(segments), seconds)


def select_evenly_spaced(count: int, max_count: int) -> list[int]:
    """Return at most `max_count` evenly spaced indices below `count`."""
    return (
        list(range(count))
        if count <= max_count
        else [(2 * index + 1) * count // (2 * max_count) for index in range(max_count)]
    )


def compute_frame_energy(samples: FloatArray) -> FloatArray:
    """Return the variance of each 10 ms frame of `samples`."""
    frames = samples[: len(samples) // HOP * HOP].reshape(-1, HOP)
    return np.einsum("ij,ij->i", frames, frames) / HOP - frames.mean(1) ** 2


def detect_active_frames(energy: FloatArray, *, include_stationary: bool = True) -> BoolArray:
    """Return a mask of the frames above the noise floor. With `include_stationary`, a stationary signal is active."""
    if len(energy) < MIN_SECONDS * FRAMES_PER_SECOND or energy.max() < _SILENCE_ENERGY:
        return np.zeros(len(energy), bool)
    level, floor, peak = _measure_levels(energy)
    return level > min(max(floor + 6, peak - 32), peak - 12 if include_stationary else np.inf)


def _find_frames_near(is_active: BoolArray, radius: int) -> IntArray:
    return np.flatnonzero(np.convolve(is_active, np.ones(2 * radius + 1))[radius:-radius])


def compute_dynamic_range(samples: FloatArray) -> float:
    """Return the difference in dB between the peak level and the noise floor of `samples`."""
    _, floor, peak = _measure_levels(compute_frame_energy(samples))
    return float(peak - floor)


def _measure_levels(energy: FloatArray) -> tuple[FloatArray, float, float]:
    """Return the level of each frame, the noise floor and the peak level, all in dB."""
    level = 10 * np.log10(np.convolve(energy, np.ones(3) / 3, "same").clip(energy.max() * 1e-12))
    sorted_levels = np.sort(level)
    # Silent frames are excluded from the percentiles, so that zero padding has no effect.
    sorted_levels = sorted_levels[sorted_levels > sorted_levels[-8] - 70]
    active_count = np.count_nonzero(sorted_levels > sorted_levels[-8] - 30)
    return level, sorted_levels[len(sorted_levels) // 20], sorted_levels[-max(5, int(active_count) // 20)]


@functools.cache
def _create_lag_basis() -> FloatArray:
    return np.cos(2 * np.pi * BIN_FREQUENCIES[_VOICE_BAND, None] * _PITCH_LAGS / SAMPLE_RATE).astype(np.float32)


def compute_periodicity(power: FloatArray) -> FloatArray:
    """Return each frame's normalized autocorrelation peak: near 0 for noise, and above 0.2 for a clear vowel."""
    magnitude = np.sqrt(power[:, _VOICE_BAND])
    return (magnitude @ _create_lag_basis()).max(1) / (magnitude.sum(1) + np.float32(1e-30))


def compute_quantile(values: FloatArray, quantile: float) -> FloatArray:
    """Return a quantile along the first axis. `np.quantile` has too much overhead for arrays this small."""
    return np.sort(values, 0)[int(quantile * len(values))]

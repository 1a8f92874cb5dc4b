"""Landmarks: spectral peaks, whose times and frequencies identify one utterance.

They are robust to codecs, reverberation and trimming. They hold no amplitude and nothing above 1,900 Hz, so the audio
cannot be reconstructed. They are stored, so the frame and bin grids must not change.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import soxr
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from speakerver.arrays import FloatArray, IntArray
from speakerver.audio import SAMPLE_RATE
from speakerver.features import vad
from speakerver.features.spectrum import HOP

# A row for each peak: the frames since the previous one, and its frequency bin minus `FIRST_BIN`.
type Landmarks = NDArray[np.uint8]

MAX_LANDMARKS_PER_SECOND = 250  # of speech, at most
EMPTY_LANDMARKS: Landmarks = np.zeros((0, 2), np.uint8)
FIRST_BIN, BIN_COUNT = 27, 214  # 200 to 1,900 Hz
RECORDING_MARKER = 255  # the frame gap that marks the start of a recording when landmarks are concatenated
MAX_EXCERPT_FRAMES = 200

_RATE, _WINDOW_SIZE, _HOP = 4000, 512, 64  # 128 ms resolve pitch contours, and span early reflections
_FRAME_SAMPLES = _HOP * SAMPLE_RATE // _RATE
_HANN_WINDOW = np.hanning(_WINDOW_SIZE).astype(np.float32)
_PRE_EMPHASIS = (
    np.arange(_WINDOW_SIZE // 2 + 1, dtype=np.float32) ** 2
)  # high harmonics vary most between two utterances
_PEAKS_PER_FRAME = 3.5
_MIN_PEAKS = 150  # of an excerpt, so that one short word can be recognized
_BLOCK_FRAMES = 48  # peaks compete only within a block, so that a loud sound cannot displace those of the speech
_MAX_PAUSE_FRAMES = 100  # within one excerpt


@dataclass(frozen=True, eq=False)
class Excerpt:
    """Up to `MAX_EXCERPT_FRAMES` frames of 16 ms that begin and end with speech."""

    start_frame: int  # in its recording
    power: FloatArray  # pre-emphasized, shape (frames, 257)
    peak_frames: IntArray  # ascending, from `start_frame`
    peak_bins: IntArray  # from `FIRST_BIN`


def extract_excerpts(samples: FloatArray, speech_frames: IntArray) -> list[Excerpt]:
    """Return excerpts that cover the `speech_frames` of the 16 kHz waveform `samples`, with their original pauses."""
    if not len(speech_frames):
        return []
    excerpts = (_analyze_frames(samples, frames) for frames in _split_frames(speech_frames))
    return [excerpt for excerpt in excerpts if len(excerpt.peak_frames)]


def encode_landmarks(excerpts: Sequence[Excerpt]) -> Landmarks:
    """Return the peaks of one recording's excerpts in their stored form."""
    if not excerpts:
        return EMPTY_LANDMARKS
    frames = np.concatenate([excerpt.start_frame + excerpt.peak_frames for excerpt in excerpts])
    gaps = np.minimum(np.diff(frames, prepend=0), RECORDING_MARKER - 1)
    gaps[0] = RECORDING_MARKER
    return np.column_stack([gaps, np.concatenate([excerpt.peak_bins for excerpt in excerpts])]).astype(np.uint8)


def find_landmarks(samples: FloatArray, max_seconds: float) -> Landmarks:
    """Return the peaks of up to `max_seconds` of the speech in the 16 kHz waveform `samples`."""
    excerpts = extract_excerpts(samples, detect_speech_frames(samples, max_seconds))
    return encode_landmarks(excerpts)[: int(MAX_LANDMARKS_PER_SECOND * max_seconds)]


def detect_speech_frames(samples: FloatArray, max_seconds: float) -> IntArray:
    """Return the frames of about `max_seconds` of the speech in `samples`, evenly spread if there is more."""
    return get_speech_frames(vad.detect_speech(samples, max_segments=math.ceil(max_seconds / vad.SEGMENT_SECONDS)))


def get_speech_frames(speech: vad.Speech) -> IntArray:
    """Return the ascending indices of the 16 ms frames that the segments of `speech` cover in their recording."""
    vad_frames = np.concatenate([np.zeros(0, np.intp), *(segment.frame_indices for segment in speech.segments)])
    return np.unique(vad_frames * HOP // _FRAME_SAMPLES)


def count_recordings(landmarks: Landmarks) -> int:
    return int(np.count_nonzero(landmarks[:, 0] == RECORDING_MARKER))


def _split_frames(frames: IntArray) -> Iterator[IntArray]:
    """Split ascending frame indices at long pauses, and then into equal spans of at most `MAX_EXCERPT_FRAMES`."""
    for run in np.split(frames, np.flatnonzero(np.diff(frames) > _MAX_PAUSE_FRAMES) + 1):
        span = run[-1] + 1 - run[0]
        part_indices = (run - run[0]) * math.ceil(span / MAX_EXCERPT_FRAMES) // span
        yield from np.split(run, np.flatnonzero(np.diff(part_indices)) + 1)


def _analyze_frames(samples: FloatArray, speech_frames: IntArray) -> Excerpt:
    start_frame, frame_count = int(speech_frames[0]), int(speech_frames[-1] + 1 - speech_frames[0])
    power = _compute_power(samples, start_frame - 1, frame_count + 2)
    # A peak is the maximum of one frame and two bins on either side.
    band = power[:, FIRST_BIN - 2 : FIRST_BIN + BIN_COUNT + 2]
    maxima = compute_local_maxima(band, 1)
    is_peak = (band[1:-1, 2:-2] == maxima) & (maxima > 0)
    peaks_per_frame = max(_PEAKS_PER_FRAME, _MIN_PEAKS / len(speech_frames))
    selected = []
    for block in np.array_split(speech_frames - start_frame, max(round(len(speech_frames) / _BLOCK_FRAMES), 1)):
        rows, bins = np.divmod(np.flatnonzero(is_peak[block]), BIN_COUNT)
        peaks = block[rows] * BIN_COUNT + bins
        selected.append(peaks[np.argsort(-maxima.ravel()[peaks])[: int(peaks_per_frame * len(block))]])
    return Excerpt(start_frame, power[1:-1], *np.divmod(np.sort(np.concatenate(selected)), BIN_COUNT))


def _compute_power(samples: FloatArray, start_frame: int, frame_count: int) -> FloatArray:
    """Return the spectra of `frame_count` frames. Frame n is centered on sample n * `_FRAME_SAMPLES`."""
    margin = _WINDOW_SIZE // _HOP // 2
    start = (start_frame - margin) * _FRAME_SAMPLES
    padded = np.zeros((frame_count - 1 + 2 * margin) * _FRAME_SAMPLES, np.float32)
    available = samples[max(start, 0) : start + len(padded)]
    padded[max(-start, 0) :][: len(available)] = available
    frames = sliding_window_view(soxr.resample(padded, SAMPLE_RATE, _RATE, "LQ"), _WINDOW_SIZE)[::_HOP]
    spectra = np.fft.rfft(frames * _HANN_WINDOW, norm="forward")
    return (spectra.real**2 + spectra.imag**2) * _PRE_EMPHASIS


def compute_local_maxima(power: FloatArray, frame_radius: int) -> FloatArray:
    """Return the maximum within `frame_radius` frames and two bins. The result lacks those margins."""
    for _ in range(frame_radius):
        power = np.maximum(np.maximum(power[:-2], power[1:-1]), power[2:])
    pairs = np.maximum(power[:, :-1], power[:, 1:])
    return np.maximum(np.maximum(pairs[:, :-3], pairs[:, 2:-1]), power[:, 4:])

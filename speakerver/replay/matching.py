"""Score how well stored landmarks fit an excerpt's spectrogram, at any pitch and speed within about 10%.

The landmarks of an original lie on the spectral peaks of its copy, even where a codec, reverberation or pitch shifting
has changed which of those are the strongest. Those of another utterance of the same words match only in part.
"""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from speakerver.arrays import FloatArray
from speakerver.replay.index import TIME_SCALE_STEP, Alignments, LandmarkIndex, compute_kernel_spectra
from speakerver.replay.landmarks import BIN_COUNT, FIRST_BIN, Excerpt, compute_local_maxima

COPY_THRESHOLD = 1.0

# Either test reports a copy at its own threshold. scripts/benchmarks/measure_replay.py gives both error rates.
_EXCERPT_THRESHOLD = 1.15  # for the landmarks' summed salience, over the square root of their count
_WORD_THRESHOLD = 0.28  # for the mean salience of `_WORD_LANDMARKS` consecutive ones
_WORD_LANDMARKS = 64
_MIN_LANDMARKS = 100  # fewer are normalized as this many

# A short excerpt is harder to locate and cheaper to score, so it gets more candidates.
_CANDIDATE_FRAMES, _MIN_CANDIDATE_FRAMES = 1400, 35
_REFINEMENT_THRESHOLD = 0.6
_FRAME_STEPS, _SCALE_STEPS = np.mgrid[-1:2, -1:2].reshape(2, -1) * [[1], [TIME_SCALE_STEP / 3]]

# On a logarithmic frequency axis, a change of pitch is a shift.
_LOG_STEP = 0.004
_MAX_SHIFT = 28  # columns
_COLUMNS = np.rint(np.log1p(np.arange(BIN_COUNT) / FIRST_BIN) / _LOG_STEP).astype(np.intp)
_SALIENCE_BINS = 253  # of the spectrum's 257, without two at each end
_SOURCE_BINS = FIRST_BIN * np.exp(np.arange(-_MAX_SHIFT, _COLUMNS[-1] + _MAX_SHIFT + 1) * _LOG_STEP)
_SOURCE_FRACTIONS, _SOURCE_ROWS = np.modf(np.minimum(_SOURCE_BINS - 2, _SALIENCE_BINS - 2).astype(np.float32))
_FRAME_RADIUS = 3
# The first terms of an orthonormal DCT over the bins. They hold the formants and the regular spacing of the
# harmonics, which two utterances of the same words share.
_ENVELOPE_TERMS = 56
_ENVELOPE_BASIS = np.cos(
    np.pi * np.outer(range(_ENVELOPE_TERMS), np.arange(_SALIENCE_BINS) + 0.5) / _SALIENCE_BINS
).astype(np.float32)
_ENVELOPE_BASIS /= np.linalg.norm(_ENVELOPE_BASIS, axis=1, keepdims=True)
_MIN_STATIONARY_FRAMES = 150


def compute_copy_score(excerpts: Sequence[Excerpt], indexes: Sequence[LandmarkIndex]) -> float:
    """Return a score that reaches `COPY_THRESHOLD` if a part of the `excerpts` is a copy of speech in the `indexes`."""
    indexes = [index for index in indexes if len(index.frames)]
    scores = [0.0]
    for excerpt in excerpts if indexes else ():
        salience, kernel_spectra = _compute_salience(excerpt.power), compute_kernel_spectra(excerpt)
        unshifted_salience = salience[:, _MAX_SHIFT:-_MAX_SHIFT, None]
        shifted_salience = sliding_window_view(salience, 2 * _MAX_SHIFT + 1, 1)
        candidate_count = _CANDIDATE_FRAMES // max(len(salience), _MIN_CANDIDATE_FRAMES)
        for index in indexes:
            scores.append(_score_alignments(unshifted_salience, index, index.vote_on_offsets(excerpt)).max())
            scores.append(
                _score_candidates(shifted_salience, index, index.correlate_densities(kernel_spectra, candidate_count))
            )
    return float(max(scores))


def _compute_salience(power: FloatArray) -> FloatArray:
    """Return `power` relative to its local maxima, with a mean of 0, shape (frames, logarithmic frequencies)."""
    padded = np.zeros((len(power) + 2 * _FRAME_RADIUS, power.shape[1]), np.float32)
    padded[_FRAME_RADIUS:-_FRAME_RADIUS] = power
    salience = np.square(power[:, 2:-2] / (compute_local_maxima(padded, _FRAME_RADIUS) + np.float32(1e-30)))
    salience -= salience @ _ENVELOPE_BASIS.T @ _ENVELOPE_BASIS
    # Remove stationary hum, which recordings share. The minimum divisor preserves the harmonics of a short word.
    salience -= salience.sum(0) / max(len(salience), _MIN_STATIONARY_FRAMES)
    rows = _SOURCE_ROWS.astype(np.intp)
    resampled = np.diff(salience).take(rows, 1)
    resampled *= _SOURCE_FRACTIONS
    resampled += salience.take(rows, 1)
    return resampled


def _score_candidates(salience: FloatArray, index: LandmarkIndex, candidates: Alignments) -> float:
    """Return the best score of the `candidates`, refined in offset and time scale if it comes near the threshold."""
    scores = _score_alignments(salience, index, candidates)
    best = scores.argmax()
    if scores[best] >= _REFINEMENT_THRESHOLD:
        neighbors = Alignments(
            candidates.center_frames[best] + _FRAME_STEPS, candidates.time_scales[best] + _SCALE_STEPS
        )
        scores = _score_alignments(salience, index, neighbors)
    return float(scores.max())


def _score_alignments(salience: FloatArray, index: LandmarkIndex, alignments: Alignments) -> np.ndarray:
    """Return each alignment's score at its best pitch shift. `salience` has the shape (frames, columns, shifts)."""
    frame_count, time_scales = len(salience), alignments.time_scales
    start_frames = alignments.center_frames - time_scales * frame_count / 2
    bounds = np.ceil([start_frames - time_scales / 2, start_frames + time_scales * (frame_count - 0.5)])
    starts, ends = index.frames.searchsorted(bounds.astype(index.frames.dtype))
    # One row of landmarks for each alignment, padded to a common length.
    positions = starts[:, None] + np.arange(max((ends - starts).max(), _WORD_LANDMARKS + 1))
    is_covered = (positions < ends[:, None]).astype(np.float32)
    frames = np.rint((index.frames.take(positions, mode="clip") - start_frames[:, None]) / time_scales[:, None])
    columns = _COLUMNS[index.bins.take(positions, mode="clip")]
    values = salience[frames.clip(0, frame_count - 1).astype(np.intp), columns]
    best_shifts = (is_covered[:, None] @ values)[:, 0].argmax(1)
    sums = (values[np.arange(len(values)), :, best_shifts] * is_covered).cumsum(1)
    excerpt_scores = sums[:, -1] / np.sqrt(np.maximum(ends - starts, _MIN_LANDMARKS))
    word_scores = (sums[:, _WORD_LANDMARKS:] - sums[:, :-_WORD_LANDMARKS]).max(1) / _WORD_LANDMARKS
    return np.maximum(excerpt_scores / _EXCERPT_THRESHOLD, word_scores / _WORD_THRESHOLD)

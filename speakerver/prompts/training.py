"""Flat-start alignment of transcribed digit strings, and the LDA projection of their features."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from speakerver.arrays import FloatArray, IntArray
from speakerver.prompts import features
from speakerver.prompts.search import compute_occupancy

MIN_STATE_COUNT = 4

_MAX_STATE_COUNT = 14
_STATES_PER_FRAME = 0.48
# The acoustic scale of each EM iteration. Annealing from a low value keeps early alignment errors from persisting.
_ACOUSTIC_SCALES = (0.03, 0.05, 0.08, 0.12, 0.2, 0.3)
_SELF_WEIGHT = 0.05  # of an utterance's own statistics, in the means that it is aligned to
_AUGMENTED_COPY_COUNT = 4
_DRIFT_FRAMES = 30
_LDA_DIMENSIONS = 24
_SHRINKAGE = 0.6


@dataclass(frozen=True, eq=False)
class DigitUtterance:
    """Mel power of shape (frames, bands), and the digits of its transcript."""

    power: FloatArray
    digits: IntArray


def choose_state_count(utterances: Sequence[DigitUtterance]) -> int:
    """Return the number of states per word: about one for two frames at the median speaking rate of `utterances`."""
    frames_per_digit = [
        features.detect_speech_frames(utterance.power.mean(axis=1)).sum() / len(utterance.digits)
        for utterance in utterances
    ]
    return int(np.clip(_STATES_PER_FRAME * np.median(frames_per_digit), MIN_STATE_COUNT, _MAX_STATE_COUNT))


def _build_state_sequence(digits: IntArray, state_count: int) -> IntArray:
    """Return the state indices of `digits` in order. State 0 is the optional pause before and after each word."""
    word_states = 1 + digits[:, None] * state_count + np.arange(state_count)
    return np.append(np.pad(word_states, ((0, 0), (1, 0))), 0)


def _compute_cepstra(utterances: Sequence[DigitUtterance]) -> list[FloatArray]:
    """Return variance-normalized cepstra with their deltas. Unlike LDA features, they need no alignment."""
    band_count = utterances[0].power.shape[1]
    dct = np.cos(np.pi / band_count * np.outer(np.arange(band_count) + 0.5, np.arange(10)))
    transform = np.kron([[1, -1], [1, 0], [1, 1]], dct).astype(np.float32)
    cepstra = [features.splice_log_frames(utterance.power) @ transform for utterance in utterances]
    scales = np.concatenate(cepstra).std(axis=0) + 1e-3
    scales[0] /= 2
    return [frames / scales for frames in cepstra]


def align_utterances(
    utterances: Sequence[DigitUtterance], state_count: int
) -> tuple[list[FloatArray], list[FloatArray]]:
    """Return each utterance's state occupancy, shape (1 + 10 * `state_count`, frames), and its words' end frames."""
    sequences = [_build_state_sequence(utterance.digits, state_count) for utterance in utterances]
    cepstra = _compute_cepstra(utterances)
    # Each maps the positions in a state sequence to the tied states.
    tyings = [np.eye(1 + 10 * state_count, dtype=np.float32)[:, sequence] for sequence in sequences]

    # The initial alignment uses only energy: words are loud, and pauses are quiet.
    alignments = []
    for utterance, sequence in zip(utterances, sequences, strict=True):
        is_pause, is_quiet = sequence == 0, ~features.detect_speech_frames(utterance.power.mean(axis=1))
        alignments.append(compute_occupancy(-1.5 * (is_pause[:, None] != is_quiet), is_pause))
    for acoustic_scale in _ACOUSTIC_SCALES:
        items = list(zip(tyings, alignments, cepstra, strict=True))
        sums = np.array([tying @ (alignment @ frames) for tying, alignment, frames in items])
        counts = np.array([tying @ alignment.sum(axis=1, keepdims=True) for tying, alignment, _ in items]) + 1e-6
        for index, sequence in enumerate(sequences):
            # An utterance is aligned to the other utterances' digits: its own frames would confirm any alignment.
            discount = 1 - _SELF_WEIGHT
            means = (sums.sum(axis=0) - discount * sums[index]) / (counts.sum(axis=0) - discount * counts[index])
            distances = features.compute_squared_distances(means[sequence], cepstra[index])
            alignments[index] = compute_occupancy(-acoustic_scale * distances, sequence == 0)
    word_ends = [alignment.sum(axis=1).cumsum()[state_count :: state_count + 1] for alignment in alignments]
    return [tying @ alignment for tying, alignment in zip(tyings, alignments, strict=True)], word_ends


def fit_projection(utterances: Sequence[DigitUtterance], occupancies: Sequence[FloatArray]) -> FloatArray:
    """Return the LDA projection that separates the states, fitted on `utterances` and augmented copies of them."""
    rng = np.random.default_rng(0)
    weights = np.concatenate(occupancies, axis=1)
    counts = weights.sum(axis=1, keepdims=True) + 1e-6
    clean_frames = np.concatenate([features.splice_log_frames(utterance.power) for utterance in utterances])
    copies = [
        np.concatenate([features.splice_log_frames(_augment_power(utterance.power, rng)) for utterance in utterances])
        for _ in range(_AUGMENTED_COPY_COUNT)
    ]
    means = weights @ clean_frames / counts
    expected_frames = weights.T @ means
    residuals = np.concatenate([frames - expected_frames for frames in [clean_frames, *copies]])
    within_covariance = np.cov(residuals, rowvar=False)
    within_covariance += (_SHRINKAGE * within_covariance.diagonal().mean() + 1e-3) * np.eye(len(within_covariance))
    whitening = np.linalg.inv(np.linalg.cholesky(within_covariance)).T
    _, eigenvectors = np.linalg.eigh(np.cov(expected_frames @ whitening, rowvar=False))
    return (whitening @ eigenvectors[:, -_LDA_DIMENSIONS:]).astype(np.float32)


def _augment_power(power: FloatArray, rng: np.random.Generator) -> FloatArray:
    """Return mel `power` with random reverberation, channel response and non-stationary noise."""
    frame_count, band_count = power.shape
    decay = 10 ** (-6 / (rng.uniform(0.15, 0.8) * features.FRAMES_PER_SECOND))
    lags = np.arange(1, 30)
    gains = (1 - decay) * decay ** (lags - 1) * 10 ** rng.uniform(-1, 0.5)
    reverberation = np.zeros_like(power)
    for lag, gain in zip(lags, gains, strict=True):
        reverberation[lag:] += np.float32(gain) * power[:-lag]

    def draw_frequency_response() -> FloatArray:
        knots = rng.normal(size=6) + rng.normal() * np.linspace(-1, 1, 6)
        return np.exp(np.interp(np.linspace(0, 5, band_count), np.arange(6), knots))

    def draw_gain_drift(scale: float) -> FloatArray:
        knots = rng.normal(size=frame_count // _DRIFT_FRAMES + 2)
        return np.exp(scale * np.interp(np.arange(frame_count) / _DRIFT_FRAMES, np.arange(len(knots)), knots))[:, None]

    noise = 10 ** rng.uniform(-4, -1.5) * draw_frequency_response() * draw_gain_drift(1)
    fluctuation = rng.standard_gamma(3, (frame_count, band_count)) / 3
    augmented = (power + (reverberation + noise) * fluctuation) * draw_frequency_response() * draw_gain_drift(0.5)
    return (augmented / features.compute_peak_level(augmented.mean(axis=1))).astype(np.float32)

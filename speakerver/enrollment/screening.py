"""Detect enrollment recordings of other speakers, by the model's calibrated score."""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from speakerver.arrays import BoolArray, FloatArray, normalize_l2
from speakerver.backends.speakers import SpeakerBatch
from speakerver.enrollment.speaker_model import train_speaker_model
from speakerver.features.vad import Speech, select_evenly_spaced
from speakerver.models.model import Model
from speakerver.models.profile import SpeakerModel
from speakerver.pipeline import encode_speech, score_probe

ADDITION_FAR = 0.02
ENROLLMENT_FAR = 0.1  # higher, since a model of the majority alone has less speech than usual
BORDERLINE_FAR = 0.3  # recordings that pass only at this rate are scored again, concatenated
# If the candidates are at most this fraction of a new enrollment, an outlier must also score below this LLR (1:2).
_MAX_ISOLATED_FRACTION, _MAX_ISOLATED_LLR = 0.25, -0.7
# Shorter recordings often fail by chance. They are kept if no longer one fails, up to this fraction of the speech.
_MIN_RELIABLE_SECONDS, _MAX_UNRELIABLE_FRACTION = 1.0, 0.15

_MAX_OUTLIER_FRACTION = 0.4
_MIN_MAJORITY_FRACTION = 0.2  # of the speech; a model of a few short recordings would reject their own speaker
_DIFFERENT_SPEAKER_COSINE = 0.35  # one speaker's recordings stay above it, even with unusual words
# Thresholds on the ratio of between-cluster to within-cluster cosine. CAM++ needs a higher one, since it scores two
# speakers on one telephone channel as similar. scripts/training/measure_screening.py measures the miss rates.
_MIN_SIMILARITY_RATIO, _MIN_CAMPPLUS_SIMILARITY_RATIO = 0.7, 0.82
_MAX_SCORED_SEGMENTS = 3  # per recording


def find_unverified_recordings(model: Model, speaker: SpeakerModel, recordings: Sequence[Speech]) -> BoolArray:
    """Return a mask of the `recordings` that do not verify as `speaker` at `ADDITION_FAR`."""
    return _find_rejected_recordings(model, speaker, recordings, model.calibration.compute_threshold(ADDITION_FAR))


def _find_rejected_recordings(
    model: Model, speaker: SpeakerModel, recordings: Sequence[Speech], threshold: float
) -> BoolArray:
    scores = score_recordings(model, speaker, recordings)
    low_threshold = min(threshold, model.calibration.compute_threshold(BORDERLINE_FAR))
    # The concatenation has more evidence than each part. It excludes accepted recordings, which would raise its score.
    borderline = list(compress(recordings, (scores >= low_threshold) & (scores < threshold)))
    pass_jointly = (
        len(borderline) > 1 and score_recordings(model, speaker, [concatenate_speech(borderline)])[0] >= threshold
    )
    return ~(scores >= (low_threshold if pass_jointly else threshold))


def find_outlier_recordings(model: Model, recordings: Sequence[Speech]) -> BoolArray:
    """Return a mask of the `recordings` that do not verify as the majority's speaker.

    The mask is all false if `model` has no embedding.
    """
    is_outlier = np.zeros(len(recordings), bool)
    if model.config.embedding is None or len(recordings) < 2:
        return is_outlier
    embeddings = np.array([_embed_recordings(model, [speech]) for speech in recordings])
    seconds = np.array([speech.seconds for speech in recordings])
    min_ratio = _MIN_CAMPPLUS_SIMILARITY_RATIO if model.encoder else _MIN_SIMILARITY_RATIO
    is_candidate, is_short = find_outlier_candidates(embeddings, seconds, min_ratio), seconds < _MIN_RELIABLE_SECONDS
    if is_candidate.any():
        threshold = model.calibration.compute_threshold(ENROLLMENT_FAR)
        if seconds[is_candidate & ~is_short].sum() <= _MAX_ISOLATED_FRACTION * seconds.sum():
            threshold = min(threshold, _MAX_ISOLATED_LLR)
        # Sorted, so that the result does not depend on the order of the files.
        majority, _ = train_speaker_model(model, sorted(compress(recordings, ~is_candidate), key=_get_sort_key))
        candidates = list(compress(recordings, is_candidate))
        is_outlier[is_candidate] = _find_rejected_recordings(model, majority, candidates, threshold)
    if is_short[is_outlier].all() and seconds[is_outlier].sum() <= _MAX_UNRELIABLE_FRACTION * seconds.sum():
        is_outlier[:] = False
    return is_outlier


def exceeds_outlier_limit(is_outlier: BoolArray, recordings: Sequence[Speech]) -> bool:
    """Return whether outliers exceed `_MAX_OUTLIER_FRACTION` of the speech, which makes the rest unreliable too."""
    seconds = np.array([speech.seconds for speech in recordings])
    return bool(seconds[is_outlier].sum() > _MAX_OUTLIER_FRACTION * seconds.sum())


def has_multiple_speakers(model: Model, is_outlier: BoolArray, recordings: Sequence[Speech]) -> bool:
    """Return whether the outliers exceed the limit, and their embedding clearly differs from that of the rest."""
    if not exceeds_outlier_limit(is_outlier, recordings):
        return False
    outliers, inliers = (
        _embed_recordings(model, list(compress(recordings, mask))) for mask in (is_outlier, ~is_outlier)
    )
    return bool(outliers @ inliers < _DIFFERENT_SPEAKER_COSINE)


def find_outlier_candidates(
    embeddings: FloatArray, seconds: FloatArray, min_similarity_ratio: float = _MIN_SIMILARITY_RATIO
) -> BoolArray:
    """Return a mask of the `embeddings` outside the majority cluster. If it is empty, screening trains no model."""
    if len(embeddings) == 2:
        return np.arange(2) != seconds.argmax()
    # The embedding of a short recording is noisy, so its expected cosine with the others is lower.
    reliability = np.sqrt(np.minimum(seconds, 10) / (np.minimum(seconds, 10) + 0.8))
    is_candidate = np.zeros(len(embeddings), bool)
    while len(remaining := np.flatnonzero(~is_candidate)) >= 3:
        is_minority, similarity_ratio = _find_best_split(embeddings[remaining], reliability[remaining])
        majority_seconds = seconds[remaining[~is_minority]].sum()
        if similarity_ratio >= min_similarity_ratio or majority_seconds < _MIN_MAJORITY_FRACTION * seconds.sum():
            break
        is_candidate[remaining[is_minority]] = True
    return is_candidate


def _find_best_split(embeddings: FloatArray, reliability: FloatArray) -> tuple[BoolArray, float]:
    """Return the smaller cluster's mask and the between-to-within cosine ratio of the split that minimizes it."""
    count = len(embeddings)
    ranks = np.linalg.svd(embeddings - embeddings.mean(0), full_matrices=False)[0][:, 0].argsort().argsort()
    # The candidate splits: each recording against the rest, and each cut along the first principal component.
    splits = np.vstack([np.eye(count), ranks < np.arange(1, count)[:, None]])
    pairs = np.array([embeddings @ embeddings.T, np.outer(reliability, reliability)]) * (1 - np.eye(count))
    between = ((splits @ pairs) * (1 - splits)).sum(2)
    within = pairs.sum((1, 2))[:, None] - 2 * between
    ratios = (between[0] / between[1]) / np.maximum(within[0] / within[1], 1e-3)
    mask = splits[ratios.argmin()] > 0
    return mask if 2 * reliability[mask].sum() < reliability.sum() else ~mask, float(ratios.min())


def score_recordings(model: Model, speaker: SpeakerModel, recordings: Sequence[Speech]) -> FloatArray:
    """Return the log-likelihood ratio of each of `recordings` against `speaker`, or -inf if it has no speech."""
    speakers = SpeakerBatch(model, {"": speaker})
    probes = (encode_speech(model, subsample_segments(speech)) for speech in recordings)
    return np.array([score_probe(model, speakers, probe)[0] if probe else -np.inf for probe in probes])


def _embed_recordings(model: Model, recordings: Sequence[Speech]) -> FloatArray:
    segments = [segment for speech in recordings for segment in subsample_segments(speech).segments]
    if model.encoder:
        return normalize_l2(model.encoder.compute_mean_embedding(segments))
    features = np.concatenate(list(map(model.front_end.extract, segments)))
    return normalize_l2(model.front_end.compute_groups(features)[model.config.embedding_group or 0].mean(0))


def _get_sort_key(speech: Speech) -> tuple[float, float]:
    return speech.seconds, float(speech.segments[0].samples.std())


def concatenate_speech(recordings: Sequence[Speech]) -> Speech:
    segments = tuple(segment for speech in recordings for segment in speech.segments)
    return Speech(segments, sum(speech.seconds for speech in recordings))


def subsample_segments(speech: Speech, max_count: int = _MAX_SCORED_SEGMENTS) -> Speech:
    segments = tuple(speech.segments[index] for index in select_evenly_spaced(len(speech.segments), max_count))
    return Speech(segments, speech.seconds * len(segments) / len(speech.segments))

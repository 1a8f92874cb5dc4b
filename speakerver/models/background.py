"""The background model, from which the negative examples of a speaker's MLPs are sampled.

It is a Gaussian mixture in which several speakers share each component, so a model holds no speaker's voiceprint.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from speakerver.arrays import FloatArray, IntArray
from speakerver.errors import InputError

_MAX_COMPONENTS = 1000
_MAX_VECTORS = 60_000
_VECTORS_PER_COMPONENT = 60
_MIN_SPEAKERS_PER_COMPONENT = 4


class GaussianMixture(NamedTuple):
    """A Gaussian mixture whose components share one covariance."""

    means: FloatArray
    weights: FloatArray
    cholesky: FloatArray  # of the covariance; upper triangular

    def sample(self, count: int, rng: np.random.Generator) -> FloatArray:
        means = self.means[rng.choice(len(self.weights), count, p=self.weights)]
        return means + rng.standard_normal(means.shape, dtype=np.float32) @ self.cholesky


def fit_mixture(speakers: Sequence[FloatArray]) -> GaussianMixture:
    """Fit a mixture to `speakers`, one matrix of feature vectors each. No speaker has over 25% of a mean's weight."""
    from sklearn.cluster import MiniBatchKMeans
    from sklearn.covariance import ledoit_wolf

    speaker_ids = np.repeat(np.arange(len(speakers)), [len(vectors) for vectors in speakers])
    if len(np.unique(speaker_ids)) < _MIN_SPEAKERS_PER_COMPONENT:
        raise InputError(f"a background needs at least {_MIN_SPEAKERS_PER_COMPONENT} speakers")
    indices = np.random.default_rng(0).permutation(len(speaker_ids))[:_MAX_VECTORS]
    vectors, speaker_ids = np.concatenate(speakers)[indices], speaker_ids[indices]
    count = int(np.clip(len(vectors) // _VECTORS_PER_COMPONENT, 1, _MAX_COMPONENTS))
    labels = MiniBatchKMeans(count, init="random", n_init=1, batch_size=4096, random_state=0).fit_predict(vectors)
    # Components with too few speakers are merged into one, which is dropped if it still has too few.
    labels = np.where(_count_component_speakers(labels, speaker_ids) >= _MIN_SPEAKERS_PER_COMPONENT, labels, count)
    is_kept = _count_component_speakers(labels, speaker_ids) >= _MIN_SPEAKERS_PER_COMPONENT
    vectors, speaker_ids, labels = (
        vectors[is_kept],
        speaker_ids[is_kept],
        np.unique(labels[is_kept], return_inverse=True)[1],
    )
    means = np.array(
        [
            _compute_capped_mean(vectors[labels == label], speaker_ids[labels == label])
            for label in range(labels.max() + 1)
        ]
    )
    covariance, _ = ledoit_wolf((vectors - means[labels]).astype(np.float64), assume_centered=True)
    cholesky = np.linalg.cholesky(covariance + 1e-8 * np.eye(len(covariance))).T
    return GaussianMixture(means.astype(np.float32), np.bincount(labels) / len(labels), cholesky.astype(np.float32))


def _count_component_speakers(labels: IntArray, speaker_ids: IntArray) -> IntArray:
    """Return, for each vector, the number of distinct speakers in its component."""
    return np.bincount(np.unique([labels, speaker_ids], axis=1)[0])[labels]


def _compute_capped_mean(vectors: FloatArray, speaker_ids: IntArray) -> FloatArray:
    """Return the mean of `vectors`, with each speaker's total weight capped at that of the fourth largest."""
    counts = np.bincount(speaker_ids)
    cap = np.sort(counts)[-_MIN_SPEAKERS_PER_COMPONENT]
    return np.average(vectors, 0, np.minimum(1, cap / counts[speaker_ids]))

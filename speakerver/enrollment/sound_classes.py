"""Cluster a speaker's feature vectors into sound classes, and initialize a small MLP for each class.

A single MLP for all sounds would mostly learn the enrollment's phonetic content. Each class's MLP is trained only
against the nearest background vectors, so it learns how the speaker pronounces that sound.
"""

from typing import NamedTuple

import numpy as np

from speakerver.arrays import BoolArray, FloatArray, normalize_l2
from speakerver.mlp.job import Job
from speakerver.mlp.network import Network
from speakerver.models.config import SoundClassConfig
from speakerver.models.profile import RetainedGroup


class SoundClasses(NamedTuple):
    jobs: list[Job]  # one for each class
    centroids: RetainedGroup  # of each class's subclusters, one for each hidden unit


def create_sound_classes(
    targets: FloatArray, background: FloatArray, max_count: int, config: SoundClassConfig, norm: float, seed: int
) -> SoundClasses:
    """Cluster `targets` into at most `max_count` classes. All vectors must have the L2 norm `norm`."""
    class_count, hidden_size = min(max_count, -(-len(targets) // config.min_vectors)), config.hidden_size
    membership, class_sums = _split_clusters(targets, np.ones((1, len(targets)), bool), class_count, config)
    membership, class_sums = membership[membership.any(1)], class_sums[membership.any(1)]
    submembership, sums = _split_clusters(targets, membership, hidden_size, config)
    nearest = np.argpartition(-class_sums @ background.T, config.negative_count)[:, : config.negative_count]
    weights = (config.gain / norm * normalize_l2(sums)).reshape(len(membership), hidden_size, -1)
    other_parameters = (
        np.full(hidden_size, -config.gain * config.midpoint, np.float32),
        np.full((hidden_size, 1), 1 / hidden_size, np.float32),
        np.full(1, config.output_bias, np.float32),
    )
    jobs = []
    for is_member, negative_indices, hidden_weights in zip(membership, nearest, weights, strict=True):
        vectors = np.concatenate([targets[is_member], background[negative_indices]])
        labels = np.repeat([1, 0], [len(vectors) - config.negative_count, config.negative_count])
        jobs.append(Job(Network(hidden_weights.T, *other_parameters), vectors, labels, seed, alternate=True))
    counts = submembership.sum(1)
    means, is_nonempty = sums / np.maximum(counts[:, None], 1, dtype=np.float32), counts > 0
    return SoundClasses(jobs, RetainedGroup(means[is_nonempty], counts[is_nonempty], np.full(is_nonempty.sum(), -1)))


def sample_from_centroids(centroids: RetainedGroup, norm: float, rng: np.random.Generator) -> FloatArray:
    """Return vectors with the count and variance of each original cluster.

    Training on the centroids alone would underestimate the within-class variance.
    """
    means = np.repeat(centroids.means, centroids.counts, 0)
    variances = np.maximum(norm**2 - np.square(means).sum(1, keepdims=True), 0) / means.shape[1]
    return norm * normalize_l2(means + rng.standard_normal(means.shape, np.float32) * np.sqrt(variances))


def measure_recurrence(frames: FloatArray, retained: FloatArray, config: SoundClassConfig) -> float:
    """Return the mean cosine of `frames` to their nearest neighbor among `retained` and the distant `frames`.

    Distant means over `config.recurrence_gap` frames away. The result is high if a few words are repeated, in which
    case impostors who say those words score higher too.
    """
    indices, frames, step = np.arange(len(frames)), normalize_l2(frames), config.recurrence_step
    cosines = (frames[::step] @ frames.T) * (np.abs(indices[::step, None] - indices) > config.recurrence_gap)
    return float(np.hstack([cosines, frames[::step] @ normalize_l2(retained).T]).max(1).mean())


def _split_clusters(
    vectors: FloatArray, parents: BoolArray, count: int, config: SoundClassConfig
) -> tuple[BoolArray, FloatArray]:
    """Split each cluster into `count` by spherical k-means. Return the new clusters' membership masks and sums.

    A membership mask, such as `parents`, has the shape (clusters, vectors). scikit-learn has no spherical k-means,
    and importing it would dominate the time of an enrollment.
    """
    sizes = parents.sum(1, keepdims=True)
    ranks = sizes.cumsum(0) - sizes + np.arange(count) * (sizes - 1) // max(count - 1, 1)
    sums, is_allowed = vectors[parents.nonzero()[1][ranks.ravel()]], parents.T.repeat(count, 1)
    for _ in range(config.kmeans_iterations):
        similarities = np.where(is_allowed, vectors @ normalize_l2(sums).T, np.float32(-np.inf))
        membership = similarities.argmax(1) == np.arange(len(sums))[:, None]
        # The second term keeps the direction of an empty cluster.
        sums = membership.astype(np.float32) @ vectors + np.float32(1e-6) * sums
    return membership, sums

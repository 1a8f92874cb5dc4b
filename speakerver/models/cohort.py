"""The cohort for adaptive score normalization (AS-norm; Matějka et al., 2017)."""

import numpy as np

from speakerver.arrays import FloatArray, normalize_l2

SPEAKERS_PER_ENTRY = 4  # so that a model holds no single speaker's voiceprint
TOP_COUNT = 100


def build_cohort(embeddings: FloatArray) -> FloatArray:
    """Return the unit-length means of disjoint groups of nearest neighbors. Each row must be another speaker's."""
    similarities, entries = embeddings @ embeddings.T, []
    remaining = np.arange(len(embeddings))
    while len(remaining) >= SPEAKERS_PER_ENTRY:
        members = np.argsort(-similarities[remaining[0], remaining])[:SPEAKERS_PER_ENTRY]
        entries.append(embeddings[remaining[members]].mean(0))
        remaining = np.delete(remaining, members)
    return normalize_l2(np.array(entries))


def compute_cohort_statistics(cohort: FloatArray, embeddings: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the mean and standard deviation of each embedding's TOP_COUNT highest cosines with the cohort."""
    top_scores = np.partition(embeddings @ cohort.T, -TOP_COUNT)[..., -TOP_COUNT:]
    return top_scores.mean(-1), top_scores.std(-1)

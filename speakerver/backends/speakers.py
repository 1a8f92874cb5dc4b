"""Several speakers' models, stacked so that one probe is scored against all of them at once."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from speakerver.arrays import FloatArray, normalize_l2
from speakerver.features.quality import QualityMeasures
from speakerver.models.cohort import compute_cohort_statistics
from speakerver.models.model import Model
from speakerver.models.profile import Embeddings, SpeakerModel

_REPETITION_RANGE = (0.22, 0.34)  # 1 - phonetic diversity, of free speech and of fixed phrases


class EmbeddingTable(NamedTuple):
    """One encoder's enrollment embeddings, with a row for each speaker."""

    plain: FloatArray  # unit length
    augmented: FloatArray  # unit length
    pseudo_impostor: FloatArray  # the mean; its norm measures the similarity between the pseudo-impostors

    @classmethod
    def from_embeddings(cls, embeddings: list[Embeddings | None]) -> Self | None:
        if not all(embeddings):
            return None
        plain, augmented, lower, higher = np.array(embeddings, float).swapaxes(0, 1)
        return cls(normalize_l2(plain), normalize_l2(augmented), (lower + higher) / 2)


class SpeakerBatch:
    """Arrays have an entry for each of `names`. No entry depends on the other speakers."""

    def __init__(self, model: Model, speaker_models: dict[str, SpeakerModel]) -> None:
        self.names = list(speaker_models)
        self.speaker_models = speakers = list(speaker_models.values())
        self.qualities = QualityMeasures(*np.transpose([speaker.quality for speaker in speakers]))
        self.pseudo_impostor_scores = np.array([speaker.pseudo_impostor_scores for speaker in speakers])
        self.repetition = 1 - np.array([speaker.phonetic_diversity for speaker in speakers])
        self.text_dependence = np.interp(self.repetition, _REPETITION_RANGE, (0, 1))
        self.front_end_table = EmbeddingTable.from_embeddings([speaker.front_end_embeddings for speaker in speakers])
        self.pretrained_table = EmbeddingTable.from_embeddings([speaker.pretrained_embeddings for speaker in speakers])
        self.cohort_statistics: tuple[FloatArray, FloatArray] | None = None  # the enrollment side of AS-norm
        if model.cohort is not None and self.front_end_table:
            self.cohort_statistics = compute_cohort_statistics(model.cohort, self.front_end_table.augmented)

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        """Return one batch with the speakers of `batches`, which share a model. The weights are not copied."""
        if len(batches) == 1:
            return batches[0]
        result = copy.copy(batches[0])
        for name in vars(batches[0]):
            setattr(result, name, _concatenate_values([getattr(batch, name) for batch in batches]))
        return result


def _concatenate_values(values: Sequence[Any]) -> Any:
    """Concatenate lists or arrays, or tuples of arrays field by field. Returns None for values that are None."""
    match first := values[0]:
        case None:
            return None
        case list():
            return [item for value in values for item in value]
        case tuple():
            return getattr(first, "_make", tuple)(map(np.concatenate, zip(*values, strict=True)))
    return np.concatenate(values)

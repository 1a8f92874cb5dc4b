"""A nearest-neighbor index of profiles, which holds only their embeddings."""

import numpy as np

from speakerver.arrays import FloatArray, normalize_l2
from speakerver.backends.probe import Probe
from speakerver.models.model import Model
from speakerver.models.profile import SpeakerModel


class VoiceIndex:
    """The IDs of the profiles of one model."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.ids: list[str] = []
        self._embeddings = np.zeros((0, 0), np.float32)  # its capacity doubles, so that adding takes constant time

    def add_profile(self, profile_id: str, embedding: FloatArray | None) -> None:
        """Add a profile. `embedding` has unit length, and is None if the model has none."""
        if embedding is not None:
            if (count := len(self.ids)) == len(self._embeddings):
                self._embeddings = np.resize(self._embeddings, (2 * count + 1, len(embedding)))
            self._embeddings[count] = embedding
        self.ids.append(profile_id)

    def select_shortlist(self, probe: Probe, count: int) -> list[str]:
        """Return `count` IDs by descending cosine similarity to `probe`, or all IDs if it has no embedding."""
        if probe.embedding is None or not self.ids:
            return list(self.ids)
        similarities = self._embeddings[: len(self.ids)] @ probe.embedding.astype(np.float32)
        nearest = np.argpartition(-similarities, min(count, len(self.ids) - 1))[:count]
        return [self.ids[index] for index in nearest[np.argsort(-similarities[nearest])]]


def compute_index_embedding(model: Model, speaker: SpeakerModel) -> FloatArray | None:
    """Return the embedding under which `speaker` is indexed, or None if `model` has none."""
    if (embedding := speaker.mean_embedding) is None and (group := model.config.embedding_group) is not None:
        return normalize_l2(speaker.sample_vectors[group].dequantize().mean(0))
    return embedding

"""The encoded form of a test recording."""

from dataclasses import dataclass

from speakerver.arrays import FloatArray
from speakerver.features.quality import QualityMeasures
from speakerver.features.vad import Speech


@dataclass(frozen=True, eq=False)
class Probe:
    """The claim-independent inputs of scoring. Embeddings have unit length, and are None if the model has none."""

    speech: Speech
    groups: list[FloatArray]  # the feature vectors of each of the front end's groups
    quality: QualityMeasures
    front_end_embedding: FloatArray | None
    embedding: FloatArray | None  # of the pretrained encoder if the model has one, or else of the front end
    cohort_statistics: tuple[FloatArray, FloatArray] | None  # the test side of AS-norm

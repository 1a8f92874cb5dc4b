"""The enrollment configuration, which is stored in the model file."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from speakerver.encoders.continuants import CLASS_COUNT
from speakerver.mlp.settings import Training
from speakerver.models.digit_config import DigitConfig


@dataclass(frozen=True)
class FeatureGroup:
    name: str
    weight: float = 1.0  # in the score
    class_count: int = 0  # the maximum number of sound classes, each with an MLP; 0 for a single MLP
    pseudo_impostor_repeats: int = 0  # repetitions of the pseudo-impostor vectors among the negatives


@dataclass(frozen=True)
class SoundClassConfig:
    """The clustering of feature vectors into sound classes, and the initialization of each class's MLP."""

    hidden_size: int = 2  # one unit for each subcluster of the class
    min_vectors: int = 8  # per class, on average
    negative_count: int = 48  # background vectors per class
    kmeans_iterations: int = 3
    # A hidden unit's initial activation is gain * (cosine to its subcluster's centroid - midpoint).
    gain: float = 5.0
    midpoint: float = 0.65
    output_bias: float = 0.45
    recurrence_gap: int = 25  # frames (1 s); closer frames are treated as the same occurrence of a sound
    recurrence_step: int = 3
    monotonous_recurrence: float = 0.9  # of one word repeated
    varied_recurrence: float = 0.3  # of a few different words


@dataclass(frozen=True)
class EnrollmentConfig:
    groups: Sequence[FeatureGroup]  # in the front end's order
    hidden_size: int  # of the MLP of a group without sound classes
    training: Training  # of the same MLP
    negative_count: int  # background vectors per group
    max_vectors: int  # target vectors to train on
    retained_vectors: int  # vectors stored per group without sound classes, for retraining when audio is added
    class_training: Training = Training(low=0.01, high=0.04, max_epochs=1)  # noqa: RUF009
    sound_classes: SoundClassConfig = field(default_factory=SoundClassConfig)
    digits: DigitConfig = field(default_factory=DigitConfig)
    warm_start: float = 0.0  # the initial weight of the hidden units along the speaker's mean direction
    augmentations: Sequence[str] = ()  # of the enrollment speech; see `augment_segment`
    # With more pairs of a segment and an augmentation than this, the segments take the augmentations in turn.
    max_augmented_segments: int | None = None
    voice_shifts: Sequence[float] = ()  # factors on pitch and formants that generate the pseudo-impostors
    max_shifted_segments: int | None = None
    test_step: int = 1  # the stride at which a test's frames are scored
    embedding: str | None = None  # the name of the group, if any, whose mean is the speaker embedding
    pooled: bool = False  # whether all groups' outputs are averaged into one score

    @property
    def embedding_group(self) -> int | None:
        """The index in `groups` of the group named `embedding`, or None."""
        return None if self.embedding is None else self.get_group_index(self.embedding)

    @property
    def score_names(self) -> list[str]:
        return ["pooled"] if self.pooled else [group.name for group in self.groups]

    def get_group_index(self, name: str) -> int:
        return [group.name for group in self.groups].index(name)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        """Return the configuration that `dataclasses.asdict` converted to `fields`."""
        nested_types = {
            "training": Training,
            "class_training": Training,
            "sound_classes": SoundClassConfig,
            "digits": DigitConfig,
        }
        nested: dict[str, Any] = {key: nested_type(**fields[key]) for key, nested_type in nested_types.items()}
        nested["groups"] = tuple(FeatureGroup(**group) for group in fields["groups"])
        nested |= {key: tuple(fields.get(key, ())) for key in ("augmentations", "voice_shifts")}
        return cls(**fields | nested)


CHANNEL_AUGMENTATIONS = ("room noise", "telephone", "noise")
_VOICE_SHIFTS = (0.8, 1.25)

PAPER_CONFIG = EnrollmentConfig(
    groups=tuple(FeatureGroup(f"class {index + 1}", pseudo_impostor_repeats=1) for index in range(CLASS_COUNT)),
    hidden_size=2,
    training=Training(low=0.02, high=0.08, objective=0.02, max_epochs=8),
    negative_count=3000,
    max_vectors=6000,
    retained_vectors=130,
    augmentations=("start", "end"),
    voice_shifts=_VOICE_SHIFTS,
    pooled=True,
)
BUILT_IN_ENCODER_CONFIG = EnrollmentConfig(
    groups=(
        FeatureGroup("embedding", 0.04, pseudo_impostor_repeats=3),
        FeatureGroup("sounds", 1.0, class_count=48, pseudo_impostor_repeats=1),
    ),
    hidden_size=8,
    training=Training(low=0.002, high=0.008, max_epochs=2),
    negative_count=3000,
    max_vectors=3000,
    retained_vectors=120,
    warm_start=0.1,
    augmentations=("room noise", "start", "telephone", "room noise", "end", "noise"),
    max_augmented_segments=16,
    voice_shifts=_VOICE_SHIFTS,
    max_shifted_segments=4,
    test_step=2,
    embedding="embedding",
)
PRETRAINED_ENCODER_CONFIG = EnrollmentConfig(
    groups=(FeatureGroup("embedding"),),
    hidden_size=8,
    training=Training(low=0.002, high=0.008, max_epochs=2),
    negative_count=2000,
    max_vectors=400,
    retained_vectors=150,
    warm_start=0.1,
    augmentations=CHANNEL_AUGMENTATIONS,
    voice_shifts=_VOICE_SHIFTS,
    embedding="embedding",
)

"""The profile: the stored data of one speaker."""

import unicodedata
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from speakerver.arrays import (
    FloatArray,
    IntArray,
    NamedArrays,
    QuantizedMatrix,
    add_indexed_prefixes,
    normalize_l2,
    select_indexed_prefixes,
)
from speakerver.errors import InputError
from speakerver.features.quality import QualityMeasures
from speakerver.models.ensemble import MLPEnsemble
from speakerver.models.names import build_profile_key

RECOMMENDED_SECONDS = 8.0
MAX_NAME_LENGTH = 200

_EMBEDDING_FIELDS = {"embeddings": "pretrained_embeddings", "front_end_embeddings": "front_end_embeddings"}  # by key


def normalize_name(name: str, label: str = "a speaker's name") -> str:
    """Return `name` stripped and in Unicode NFC, since macOS decomposes accents in directory names.

    `label` identifies the value in error messages.

    Raises:
        InputError: `name` is not a string or integer, is empty or too long, or contains a control character.
    """
    if isinstance(name, bool) or not isinstance(name, str | int | np.integer):
        raise InputError(f"{label} must be a string or an integer, not {type(name).__name__}")
    name = unicodedata.normalize("NFC", str(name)).strip()
    if not name or len(name) > MAX_NAME_LENGTH:
        raise InputError(f"{label} must have 1 to {MAX_NAME_LENGTH} characters, not {len(name)}")
    if any(unicodedata.category(character) in ("Cc", "Cs", "Zl", "Zp") for character in name):
        raise InputError(f"{label} contains a control character or is not valid Unicode: {name!r}")
    return name


@dataclass(frozen=True)
class Consent:
    """The record of a speaker's consent to enrollment."""

    time: str  # ISO 8601, UTC
    reference: str  # the operator's, such as the number of a form or a call


@dataclass(frozen=True)
class SpeakerInfo:
    """A profile's metadata, as `Verifier.show` and `Verifier.speakers` return it."""

    name: str
    id: str  # random; kept when audio is added, new when the profile is replaced
    speech_seconds: float
    recordings: int
    updated: str  # ISO 8601, UTC
    networks: list[str]  # for each group, the shape of its MLPs: "128-8-1", or "64 × 192-2-1" with sound classes
    epochs: list[int]  # for each group, the maximum over its MLPs
    stopped: list[str]  # for each group, the stop reason of the MLP with the most epochs
    missing_digits: str | None  # None if no digit string was ever enrolled
    voice_only_until_complete: bool = False  # enrolled without digits; set while they are being added
    model: str = ""  # the name and the SHA-256 of the model that scores it; the store fills them in
    model_hash: str = ""
    consent: Consent | None = None
    watchlist: str | None = None  # set if the profile is an entry of that watchlist, and not a speaker

    @property
    def key(self) -> str:
        """The string by which a store looks up the profile."""
        return build_profile_key(self.name, self.watchlist)

    @property
    def sort_key(self) -> tuple[str, str]:
        return self.name.casefold(), self.name

    @property
    def enough(self) -> bool:
        """Whether the profile has at least `RECOMMENDED_SECONDS` of speech."""
        return self.speech_seconds >= RECOMMENDED_SECONDS

    @property
    def prompted(self) -> bool:
        """Whether the speaker is verified by prompt. Digits added to a voice-only profile count once all ten exist."""
        return self.missing_digits is not None and not self.voice_only_until_complete


class Embeddings(NamedTuple):
    """Means of an encoder's unit-length embeddings of the enrollment."""

    plain: FloatArray
    augmented: FloatArray  # of the augmented speech
    lower: FloatArray  # of the pseudo-impostors that are shifted down
    higher: FloatArray  # of those that are shifted up


@dataclass(frozen=True, eq=False)
class SpeakerModel:
    """One speaker's MLPs and enrollment statistics: the part of a profile that scoring needs."""

    ensembles: tuple[MLPEnsemble, ...]  # one for each group
    sample_vectors: tuple[QuantizedMatrix, ...]  # a random sample of each group's feature vectors
    quality: QualityMeasures  # of the enrollment
    phonetic_diversity: float  # from 0 (one repeated word) to 1
    # Profiles of store format 1 lack the next two fields, which their models' calibrations do not use.
    pseudo_impostor_scores: FloatArray  # of the MLPs; empty without `EnrollmentConfig.voice_shifts`
    pitch: float  # the median in Hz; only models of format 2 use it
    pretrained_embeddings: Embeddings | None = None  # of the model's pretrained encoder, if it has one
    front_end_embeddings: Embeddings | None = None  # if the front end has an embedding; from model format 3

    @property
    def mean_embedding(self) -> FloatArray | None:
        """The unit-length counterpart of `Probe.embedding`, or None if the profile stores no embeddings."""
        embeddings = self.pretrained_embeddings or self.front_end_embeddings
        return normalize_l2(embeddings.plain) if embeddings else None

    def to_arrays(self) -> NamedArrays:
        ensembles = (ensemble.to_arrays() for ensemble in self.ensembles)
        samples = (matrix.to_arrays() for matrix in self.sample_vectors)
        measures = {
            "flaws": [*self.quality, self.phonetic_diversity],
            "shifted_scores": self.pseudo_impostor_scores,
            "pitch": self.pitch,
        }
        arrays = {name: np.array(value) for name, value in measures.items()}
        embeddings = {key: getattr(self, name) for key, name in _EMBEDDING_FIELDS.items()}
        arrays |= {key: np.array(value, np.float32) for key, value in embeddings.items() if value}
        return add_indexed_prefixes("bank", ensembles) | add_indexed_prefixes("sample", samples) | arrays

    @classmethod
    def from_arrays(cls, arrays: NamedArrays) -> Self:
        ensembles = tuple(map(MLPEnsemble.from_arrays, select_indexed_prefixes("bank", arrays)))
        *quality, diversity = arrays["flaws"].tolist()
        samples = tuple(map(QuantizedMatrix.from_arrays, select_indexed_prefixes("sample", arrays)))
        pseudo_impostor_scores, pitch = arrays.get("shifted_scores", np.zeros(0)), float(arrays.get("pitch", np.nan))
        embeddings = {name: Embeddings(*arrays[key]) for key, name in _EMBEDDING_FIELDS.items() if key in arrays}
        return cls(
            ensembles, samples, QualityMeasures(*quality), diversity, pseudo_impostor_scores, pitch, **embeddings
        )


class RetainedGroup(NamedTuple):
    """A summary of one group's feature vectors: a sample of them or, with sound classes, the subcluster centroids."""

    means: FloatArray
    counts: IntArray  # the number of vectors in each mean
    sources: IntArray  # the recording index of each mean, or -1 for several recordings

    def to_arrays(self) -> NamedArrays:
        numbers = {"counts": self.counts.astype(np.int32), "sources": self.sources.astype(np.int32)}
        return QuantizedMatrix.quantize(self.means).to_arrays() | numbers

    @classmethod
    def from_arrays(cls, arrays: NamedArrays) -> Self:
        means = QuantizedMatrix.from_arrays(arrays).dequantize()
        ones = np.ones(len(means), np.int32)
        # Store format 1 has either the counts or the sources.
        return cls(means, arrays.get("counts", ones), arrays.get("sources", -ones))


@dataclass(frozen=True, eq=False)
class RetainedFeatures:
    """The data for retraining, and for duplicate and replay detection. Audio cannot be reconstructed from it."""

    groups: tuple[RetainedGroup, ...]
    fingerprints: FloatArray  # one for each recent recording
    landmarks: NDArray[np.uint8] = field(default_factory=lambda: np.zeros((0, 2), np.uint8))  # for replay detection

    def to_arrays(self) -> NamedArrays:
        groups = add_indexed_prefixes("stream", (group.to_arrays() for group in self.groups))
        return groups | {"fingerprints": self.fingerprints.astype(np.float16), "landmarks": self.landmarks}

    @classmethod
    def from_arrays(cls, arrays: NamedArrays) -> Self:
        groups = tuple(map(RetainedGroup.from_arrays, select_indexed_prefixes("stream", arrays)))
        retained = cls(groups, arrays["fingerprints"].astype(np.float32))
        return replace(retained, landmarks=arrays.get("landmarks", retained.landmarks))


@dataclass(frozen=True, eq=False)
class Profile:
    info: SpeakerInfo
    speaker_model: SpeakerModel
    digits: NamedArrays  # a `DigitModel`, or empty
    retained: RetainedFeatures

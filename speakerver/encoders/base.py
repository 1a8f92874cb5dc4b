"""The front end interface. To add a front end, subclass `FrontEnd` and register it in `models/model.py`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Self
from weakref import WeakKeyDictionary

from speakerver.arrays import FloatArray, IntArray, NamedArrays
from speakerver.features.vad import Segment


class FrontEnd(ABC):
    """Converts speech segments to feature vectors, in one or more groups. A profile has MLPs for each group.

    `arrays` holds all parameters and is stored in the model file. Groups are in the order of `EnrollmentConfig.groups`.
    """

    kind: ClassVar[str]

    def __init__(self, arrays: NamedArrays) -> None:
        self.arrays = arrays
        self._cache: WeakKeyDictionary[Segment, FloatArray] = WeakKeyDictionary()

    @property
    def vector_norm(self) -> float:
        """The L2 norm to which feature vectors are scaled, or 0 if they are not normalized."""
        return 0.0

    def extract(self, segment: Segment) -> FloatArray:
        """Return the features of `segment`, shape (frames, dimensions). They are cached for its lifetime."""
        if (features := self._cache.get(segment)) is None:
            features = self._cache[segment] = self._compute_features(segment)
        return features

    @abstractmethod
    def _compute_features(self, segment: Segment) -> FloatArray: ...

    @abstractmethod
    def get_group_indices(self, features: FloatArray) -> list[IntArray]:
        """Return, for each group, the indices of the rows of `features` that belong to it."""

    @abstractmethod
    def compute_groups(self, features: FloatArray) -> list[FloatArray]:
        """Return each group's feature vectors, normalized as inputs of its MLP."""

    @abstractmethod
    def fit(self, speakers: Sequence[FloatArray]) -> Self:
        """Return a copy whose `compute_groups` is fitted to `speakers`, which has one feature matrix per speaker."""

"""Map calibration features to a log-likelihood ratio, and a false-accept rate to a threshold."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import NormalDist
from typing import Any, NamedTuple, Self

import numpy as np

from speakerver.arrays import FloatArray

# By name: one value for each trial, or one for all of them. `pipeline.compute_features` defines them.
type CalibrationFeatures = Mapping[str, FloatArray | float]

DEFAULT_FAR = 0.01
OFFSET = "offset"

# The speech durations in seconds at which a stream is scored. Below the first, the replay check is less accurate.
STAGE_SECONDS = (1.35, 2.5, 3.75, 5.0, 7.5, 10.0, 12.5, 15.0)

_MAX_STRICT_FAR = 0.02


@dataclass(frozen=True)
class Calibration:
    """An affine map from features to a log-likelihood ratio, and thresholds for that ratio. Empty until fitted."""

    weights: Mapping[str, float] = field(default_factory=dict)  # by feature name, and OFFSET
    thresholds: Sequence[float] = ()  # one for each of the `rates`
    rates: Sequence[float] = (0.3, 0.1, 0.01, 0.001)  # of false accepts
    sequential: SequentialRule | None = None  # for streams, if one was fitted

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Self:
        """Return the calibration that `dataclasses.asdict` converted to `fields`."""
        if rule := fields.get("sequential"):
            rule = SequentialRule(**rule | {"calibration": cls.from_dict(rule["calibration"])})
        return cls(**{**fields, "sequential": rule})

    def compute_contributions(self, features: CalibrationFeatures) -> dict[str, FloatArray]:
        """Return what each feature, and the offset, adds to the log-likelihood ratio."""
        values = {OFFSET: 1.0, **features}
        return {name: np.multiply(weight, values[name], dtype=float) for name, weight in self.weights.items()}

    def compute_llr(self, features: CalibrationFeatures) -> FloatArray:
        return np.asarray(sum(self.compute_contributions(features).values()))

    def compute_threshold(self, far: float) -> float:
        """Return the threshold at `far`, interpolated or extrapolated linearly on the normal-deviate axis."""
        deviate, *fitted_deviates = (-NormalDist().inv_cdf(rate) for rate in (far, *self.rates))
        left = int(np.clip(np.searchsorted(fitted_deviates, deviate) - 1, 0, len(self.rates) - 2))
        fraction = (deviate - fitted_deviates[left]) / (fitted_deviates[left + 1] - fitted_deviates[left])
        threshold = self.thresholds[left] + fraction * (self.thresholds[left + 1] - self.thresholds[left])
        # A negative log-likelihood ratio favors the impostor hypothesis, and passes only at a high `far`.
        return max(threshold, 0.0) if far <= _MAX_STRICT_FAR else threshold

    def compute_identification_threshold(self, far: float, speaker_count: int) -> float:
        """Return the threshold at `far / speaker_count`: the Bonferroni correction for testing every speaker."""
        return self.compute_threshold(far / speaker_count)

    def compute_detection_threshold(self, profile_count: int) -> float:
        """Return the threshold for finding a voice among `profile_count` watchlist entries or other speakers.

        It is the Bayes threshold at prior odds of 1 to `profile_count`, and at least that of a verification at
        `DEFAULT_FAR`. The identification threshold, a worst-case bound, would miss most entries of a long list.
        """
        return max(math.log(max(profile_count, 1)), self.compute_threshold(DEFAULT_FAR))

    def compute_stages(self, far: float) -> list[Stage]:
        """Return the thresholds of each stage of a stream, such that `far` holds for all stages together."""
        if self.sequential:
            return self.sequential.compute_stages(far)
        # The union bound needs no fitting: half of `far` for the end of the stream, and half for the earlier stages.
        early, last = self.compute_threshold(far / 2 / (len(STAGE_SECONDS) - 1)), self.compute_threshold(far / 2)
        return [Stage(seconds, last if seconds == STAGE_SECONDS[-1] else early, last) for seconds in STAGE_SECONDS]

    @property
    def stream_calibration(self) -> Calibration:
        """The calibration that is applied to a stream's features."""
        return self.sequential.calibration if self.sequential else self


class Stage(NamedTuple):
    """One test of the sequential rule."""

    seconds: float  # of speech
    threshold: float
    closing_threshold: float  # if the audio ends before this stage, so that later stages use none of `far`
    floor: float = -math.inf  # a lower score rejects the stream early


@dataclass(frozen=True)
class SequentialRule:
    """The stopping rule for streams. Its thresholds are fitted on each impostor's maximum score over all stages."""

    calibration: Calibration  # the weights, and the thresholds to which the margins are added
    stage_seconds: Sequence[float]  # seconds of speech
    # One entry per stage:
    margins: Sequence[float]
    closing_margins: Sequence[float]
    gaps: Sequence[float | None]  # between the threshold and the floor, if there is one

    def compute_stages(self, far: float) -> list[Stage]:
        def compute_threshold(margin: float) -> float:
            thresholds = [threshold + margin for threshold in self.calibration.thresholds]
            return replace(self.calibration, thresholds=thresholds).compute_threshold(far)

        stages = []
        for seconds, margin, closing_margin, gap in zip(
            self.stage_seconds, self.margins, self.closing_margins, self.gaps, strict=True
        ):
            threshold = compute_threshold(margin)
            floor = -math.inf if gap is None else threshold - gap
            stages.append(Stage(seconds, threshold, compute_threshold(closing_margin), floor))
        return stages

"""Calibration features averaged over the windows of a stream, so that a closed window is never encoded again."""

from dataclasses import dataclass, field

from speakerver.features.quality import compute_inverse_duration
from speakerver.models.calibration import CalibrationFeatures


@dataclass(frozen=True, eq=False)
class ScoreAccumulator:
    """The mean of each calibration feature over `seconds` of speech. Addition weights the means by duration."""

    seconds: float = 0.0
    features: CalibrationFeatures = field(default_factory=dict)

    def __add__(self, other: ScoreAccumulator) -> ScoreAccumulator:
        if not (self.seconds and other.seconds):
            return self if self.seconds else other
        seconds = round(self.seconds + other.seconds, 2)
        weight = other.seconds / seconds
        means = {name: mean + weight * (other.features[name] - mean) for name, mean in self.features.items()}
        if "test.shortness" in means:  # the key of the inverse duration in model formats 1 and 2
            means["test.shortness"] = compute_inverse_duration(seconds)
        return ScoreAccumulator(seconds, means)

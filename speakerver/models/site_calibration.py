"""A site's correction to a model's calibration."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from speakerver.models.calibration import OFFSET, Calibration, SequentialRule


@dataclass(frozen=True)
class SiteCalibration:
    """Maps a model's log-likelihood ratio to `scale * llr + offset`, and has thresholds for the result."""

    scale: float  # positive
    offset: float
    rates: Sequence[float]  # of false accepts, descending
    thresholds: Sequence[float]  # one for each of the `rates`

    def apply(self, calibration: Calibration) -> Calibration:
        """Return the model's own `calibration` with this correction, for files and for streams."""
        rule = calibration.sequential
        return replace(
            self._transform_calibration(calibration, self.thresholds),
            sequential=self._transform_rule(rule, calibration) if rule else None,
        )

    def _transform_calibration(self, calibration: Calibration, thresholds: Sequence[float]) -> Calibration:
        weights = {name: self.scale * weight for name, weight in calibration.weights.items()}
        weights[OFFSET] = weights.get(OFFSET, 0.0) + self.offset
        return replace(calibration, weights=weights, rates=self.rates, thresholds=thresholds)

    def _transform_rule(self, rule: SequentialRule, file_calibration: Calibration) -> SequentialRule:
        """Return `rule` with its margins over the file thresholds preserved, which correct for repeated testing."""
        thresholds = [
            threshold
            + self.scale * max(rule.calibration.compute_threshold(rate) - file_calibration.compute_threshold(rate), 0)
            for rate, threshold in zip(self.rates, self.thresholds, strict=True)
        ]
        return replace(
            rule,
            calibration=self._transform_calibration(rule.calibration, list(accumulate(thresholds, max))),
            margins=[self.scale * margin for margin in rule.margins],
            closing_margins=[self.scale * margin for margin in rule.closing_margins],
            gaps=[None if gap is None else self.scale * gap for gap in rule.gaps],
        )

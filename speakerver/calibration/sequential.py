"""Fit the sequential rule that decides a stream, and apply a rule to streams that were already analyzed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from speakerver.arrays import BoolArray, FloatArray, IntArray
from speakerver.calibration.fitting import estimate_quantiles, get_far_limits
from speakerver.calibration.trials import AS_RECORDED
from speakerver.models.calibration import STAGE_SECONDS, Calibration, SequentialRule

# Multiplies the false-accept limits for files. The error rate of streams depends on a few pairs of similar speakers,
# and so varies more between populations.
STREAM_FAR_RATIO = 0.6

# An early rejection comes at this stage only, so that its timing leaks almost nothing about the score.
_REJECTION_STAGE = 3
_MAX_EARLY_FRR = 0.01  # the fraction of target trials that the early rejection may cost, in the worst condition


@dataclass(frozen=True, eq=False)
class StreamTrials:
    """Stream trials under one condition. Arrays have shape (trials, stages), or (trials,)."""

    group: str
    conditions: tuple[str, str]  # of the enrollment, and of the stream
    features: Mapping[str, FloatArray]  # after a stream's end, its last values are repeated
    seconds: FloatArray  # of speech
    is_target: BoolArray
    end_stages: IntArray  # the stage before which the audio ended, or the number of stages
    undecided_count: int = 0  # target trials on streams in which no speech was found

    @property
    def is_real(self) -> bool:
        return self.conditions == (AS_RECORDED, AS_RECORDED)


class StreamDecisions(NamedTuple):
    accepted: BoolArray
    seconds: FloatArray  # of speech, when the stream ended


def fit_sequential_rule(
    conditions: Sequence[StreamTrials], calibration: Calibration, far_ratio: float = STREAM_FAR_RATIO
) -> SequentialRule:
    """Return a rule with the weights of `calibration`, under which the false-accept limits hold for whole streams.

    The threshold is fitted on each non-target trial's maximum score over all stages. A stream that ends early is
    tested fewer times, so its last stage may have a lower threshold, though never below that for a file.
    """
    scores = [calibration.compute_llr(trials.features) for trials in conditions]
    nontargets = [llrs[~trials.is_target] for llrs, trials in zip(scores, conditions, strict=True)]
    running_maxima = [np.maximum.accumulate(llrs, 1) for llrs in nontargets]
    limits = [far_ratio * get_far_limits(calibration.rates, trials.is_real) for trials in conditions]
    quantiles = [estimate_quantiles(maxima[:, -1], rates) for maxima, rates in zip(running_maxima, limits, strict=True)]
    thresholds = np.maximum.accumulate(np.max([calibration.thresholds, *quantiles], 0))

    def fit_closing_margin(stage: int) -> float:
        """Return the lowest margin that keeps every limit for audio that ends just before `stage`."""
        margins = [
            # A trial that an earlier stage accepted counts as passing any threshold.
            estimate_quantiles(np.where(maxima[:, stage - 1] >= threshold, llrs.max(), llrs[:, end]), rate[None])[0]
            - threshold
            for llrs, maxima, rates in zip(nontargets, running_maxima, limits, strict=True)
            for end in (stage - 1, stage)
            for rate, threshold in zip(rates, thresholds, strict=True)
        ]
        return float(min(max(*margins, *(calibration.thresholds - thresholds)), 0))

    targets = [llrs[trials.is_target] for llrs, trials in zip(scores, conditions, strict=True)]
    stages = range(len(STAGE_SECONDS))
    return SequentialRule(
        replace(calibration, thresholds=thresholds.tolist(), sequential=None),
        STAGE_SECONDS,
        margins=[0.0 for _ in stages],
        closing_margins=[0.0, *map(fit_closing_margin, stages[1:])],
        gaps=[_fit_rejection_gap(targets, thresholds) if stage == _REJECTION_STAGE else None for stage in stages],
    )


def _fit_rejection_gap(targets: Sequence[FloatArray], thresholds: FloatArray) -> float:
    """Return how far below a threshold a target trial can be at the rejection stage, and still pass it later."""
    gaps = []
    for llrs in targets:
        before, after = llrs[:, : _REJECTION_STAGE + 1].max(1), llrs[:, _REJECTION_STAGE:].max(1)
        for threshold in thresholds:
            passes_later = (before < threshold) & (after >= threshold)
            shortfalls = passes_later * (threshold - llrs[:, _REJECTION_STAGE])
            gaps.append(np.quantile(shortfalls, 1 - _MAX_EARLY_FRR, method="higher") + 1e-3)
    return float(max(gaps))


def decide_streams(
    trials: StreamTrials, calibration: Calibration, far: float, end_stage: int = len(STAGE_SECONDS)
) -> StreamDecisions:
    """Return the decision that `VoiceDecoder` makes on each trial, if the audio ends just before `end_stage`."""
    _, thresholds, closing_thresholds, floors = np.transpose(calibration.compute_stages(far))
    scores, stages = calibration.stream_calibration.compute_llr(trials.features), np.arange(len(STAGE_SECONDS))
    is_closing = stages == np.minimum(trials.end_stages, end_stage)[:, None]
    passes = scores >= np.where(is_closing, closing_thresholds, thresholds)
    last = np.arange(len(scores)), (passes | is_closing | (scores < floors) | (stages == stages[-1])).argmax(1)
    return StreamDecisions(passes[last], trials.seconds[last])

"""Find test recordings whose scores contradict their speaker label.

Scores of any scale are mapped to log-likelihood ratios (LLRs) by two Gaussians of equal variance, which are fitted to
quantiles so that the wrong labels do not affect them. scripts/benchmarks/measure_label_check.py measures the rule.
"""

import math
from dataclasses import dataclass

import numpy as np

from speakerver.arrays import BoolArray, FloatArray, IntArray
from speakerver.evaluation.lists.records import Key
from speakerver.evaluation.metrics.speaker_ids import TrialSpeakerIds

MIN_TRIALS_PER_KIND = 30
# The likelihood ratios against the label at which a recording is listed, with and without a matching other speaker.
MIN_RATIO_WITH_MATCH, MIN_RATIO_WITHOUT_MATCH = 20, 1000
_MIN_PASSING_RECORDINGS = 3


@dataclass(frozen=True)
class SuspectLabel:
    """A recording labeled as `speaker`. `matching_speaker` is None if it matches none of the claimed speakers."""

    recording: str
    speaker: str
    score: float
    matching_speaker: str | None
    matching_score: float | None


def find_suspect_labels(key: Key, scores: FloatArray, speaker_ids: TrialSpeakerIds) -> list[SuspectLabel] | None:
    """Return the suspect recordings, most certain first, or None if `scores` are too few or too coarse to fit.

    A recording is suspect if its LLR for the labeled speaker is negative, and either
    - its best LLR for another speaker, less the log of the number of its nontarget trials, is positive and exceeds the
      first by log(MIN_RATIO_WITH_MATCH), or
    - the first is below -log(MIN_RATIO_WITHOUT_MATCH), while nearly all of the speaker's other recordings have a
      positive LLR. Otherwise the profile or a whole session is the likelier cause.
    """
    assert key.recording, "a key with speaker IDs has recording names"
    is_finite = np.isfinite(scores)
    if not (mapping := _fit_llr_mapping(scores, key.is_target & is_finite, ~key.is_target & is_finite)):
        return None
    slope, midpoint = mapping
    recordings, recording_count = key.recording.codes, len(key.recording.names)

    # A recording has several target trials if its speaker has several profiles. The best one counts.
    def find_best_trials(mask: BoolArray) -> tuple[FloatArray, IntArray]:
        trials, best_scores = np.flatnonzero(mask & is_finite), np.full(recording_count, -np.inf)
        np.maximum.at(best_scores, recordings[trials], scores[trials])
        best_trials, claimed_ids = (
            trials[scores[trials] == best_scores[recordings[trials]]],
            np.zeros(recording_count, int),
        )
        claimed_ids[recordings[best_trials]] = speaker_ids.claimed_ids[best_trials]
        return best_scores, claimed_ids

    (own_scores, own_ids), (other_scores, other_ids) = map(find_best_trials, (key.is_target, ~key.is_target))
    labeled = np.flatnonzero(np.isfinite(own_scores))
    nontarget_counts = np.bincount(recordings[~key.is_target], minlength=recording_count)[labeled]
    own_llrs = slope * (own_scores[labeled] - midpoint)
    other_llrs = slope * (other_scores[labeled] - midpoint) - np.log(nontarget_counts.clip(min=1))
    has_match, evidence = other_llrs > 0, other_llrs.clip(min=0) - own_llrs
    speakers = own_ids[labeled]
    passing_counts, failing_counts = (np.bincount(speakers, mask)[speakers] for mask in (own_llrs >= 0, own_llrs < 0))
    is_isolated = (passing_counts >= _MIN_PASSING_RECORDINGS) & (failing_counts <= 1 + passing_counts // 10)
    is_suspect = (own_llrs < 0) & np.where(
        has_match,
        evidence > math.log(MIN_RATIO_WITH_MATCH),
        (evidence > math.log(MIN_RATIO_WITHOUT_MATCH)) & is_isolated,
    )
    suspects = np.flatnonzero(is_suspect)
    suspects = suspects[np.argsort(-evidence[suspects], kind="stable")]
    return [
        SuspectLabel(
            key.recording.names[code],
            speaker_ids.names[own_ids[code]],
            float(own_scores[code]),
            speaker_ids.names[other_ids[code]] if is_matched else None,
            float(other_scores[code]) if is_matched else None,
        )
        for code, is_matched in zip(labeled[suspects], has_match[suspects], strict=True)
    ]


def _fit_llr_mapping(scores: FloatArray, is_target: BoolArray, is_nontarget: BoolArray) -> tuple[float, float] | None:
    """Return (slope, midpoint) such that LLR = slope * (score - midpoint), or None without a positive slope."""
    if min(is_target.sum(), is_nontarget.sum()) < MIN_TRIALS_PER_KIND:
        return None
    # The 16th and 84th percentiles of a Gaussian are one standard deviation from its median.
    lows, medians, highs = np.transpose(
        [np.quantile(scores[mask], [0.16, 0.5, 0.84]) for mask in (is_target, is_nontarget)]
    )
    variance = np.mean(((highs - lows) / 2) ** 2)
    if variance == 0 or medians[0] <= medians[1]:
        return None
    return float((medians[0] - medians[1]) / variance), float(medians.mean())

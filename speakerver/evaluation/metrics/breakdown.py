"""Break error rates down by trial kind, speaker or condition."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from speakerver.arrays import BoolArray
from speakerver.datasets.lists import parse_number
from speakerver.evaluation.lists.records import KINDS, Column, Key, SystemScores
from speakerver.evaluation.metrics.rates import DetCurve, compute_upper_bound, eer
from speakerver.evaluation.metrics.summary import MIN_RELIABLE_ERRORS

DURATION_EDGES = (0.5, 1, 1.5, 2, 3, 5, 10, 30)
UNKNOWN = "unknown"
_MAX_NUMERIC_VALUES = 12  # a numeric condition with more distinct values is binned
_BIN_COUNT = 5


@dataclass(frozen=True)
class GroupRates:
    """The errors of a group of trials at the system's `threshold`, and the group's EER at its `eer_threshold`."""

    system: str
    group: str
    targets: int
    nontargets: int
    eer: float | None
    false_reject_rate: float | None
    false_accept_rate: float | None
    few_errors: bool  # too few for a reliable EER
    false_rejects: int
    false_accepts: int
    threshold: float | None
    eer_threshold: float | None
    unacquired_targets: int  # the part of `false_rejects` that got no decision


@dataclass(frozen=True)
class KindRates:
    """The accept rate of one kind of trial. `accept_bound` and `eer` are None for target kinds."""

    system: str
    kind: str
    trials: int
    accepted: int
    accept_rate: float
    accept_bound: float | None
    eer: float | None  # against the target trials, from the scores and not the decisions


@dataclass(frozen=True)
class MisclassifiedTrial:
    system: str
    speaker: str
    recording: str
    score: float


def compute_group_rates(
    groups: Column, key: Key, system: SystemScores, accepted: BoolArray, threshold: float | None
) -> list[GroupRates]:
    rows = []
    for name, indices in groups.group_indices():
        scores, is_target, is_accepted = system.scores[indices], key.is_target[indices], accepted[indices]
        targets, nontargets = int(is_target.sum()), int((~is_target).sum())
        false_rejects, false_accepts = int((is_target & ~is_accepted).sum()), int((is_accepted & ~is_target).sum())
        curve = DetCurve(scores[is_target], scores[~is_target]) if targets and nontargets else None
        rows.append(
            GroupRates(
                system=system.name,
                group=name,
                targets=targets,
                nontargets=nontargets,
                eer=curve.compute_eer() if curve else None,
                false_reject_rate=false_rejects / targets if targets else None,
                false_accept_rate=false_accepts / nontargets if nontargets else None,
                few_errors=not curve or curve.compute_eer() * min(targets, nontargets) < MIN_RELIABLE_ERRORS,
                false_rejects=false_rejects,
                false_accepts=false_accepts,
                threshold=threshold,
                eer_threshold=curve.compute_eer_threshold() if curve else None,
                unacquired_targets=int(np.isneginf(scores[is_target]).sum()),
            )
        )
    return rows


def sort_by_total_error(rows: list[GroupRates]) -> list[GroupRates]:
    """Sort by descending FRR + FAR at the system's threshold. A speaker who is always rejected can have an EER of 0."""
    return sorted(rows, key=lambda row: (-(row.false_reject_rate or 0) - (row.false_accept_rate or 0), row.group))


def compute_kind_rates(key: Key, system: SystemScores, accepted: BoolArray) -> list[KindRates]:
    rows = []
    for kind, indices in Column(key.kinds, list(KINDS)).group_indices():
        count, is_target = int(accepted[indices].sum()), key.is_target[indices[0]]
        bound = None if is_target else compute_upper_bound(count, len(indices))
        rate = None if is_target else eer(system.scores[key.is_target], system.scores[indices])
        rows.append(KindRates(system.name, kind, len(indices), count, count / len(indices), bound, rate))
    return rows


def bin_durations(recordings: Column, seconds: Mapping[str, float]) -> Column:
    durations = np.array([seconds.get(name, math.nan) for name in recordings.names])
    bins = np.where(np.isnan(durations), len(DURATION_EDGES) + 1, np.digitize(durations, DURATION_EDGES))
    labels = [f"{low:g} to {high:g} s" for low, high in pairwise((0, *DURATION_EDGES))]
    return Column(bins.astype(np.int8)[recordings.codes], [*labels, f"{DURATION_EDGES[-1]:g} s or more", UNKNOWN])


def map_speaker_sexes(speakers: Column, sexes: Mapping[str, str]) -> Column:
    return sort_condition(
        speakers.rename_values(sexes.get(name) or sexes.get(name.split("/")[0], "") for name in speakers.names)
    )


def sort_condition(condition: Column) -> Column:
    """Return `condition` with sorted values. More than `_MAX_NUMERIC_VALUES` numbers are grouped into quantile bins."""
    texts = [text for text in condition.names if text]
    try:
        numbers = {text: parse_number(text) for text in texts}
    except ValueError:
        numbers = {}
    labels = {text: text for text in sorted(texts, key=numbers.__getitem__ if numbers else str.casefold)}
    if len(numbers) > _MAX_NUMERIC_VALUES:
        counts = dict(zip(condition.names, np.bincount(condition.codes, minlength=len(condition.names)), strict=True))
        sizes = np.array([counts[text] for text in labels])
        bins: dict[int, list[str]] = {}
        for text, bin_index in zip(labels, _BIN_COUNT * (sizes.cumsum() - sizes) // max(sizes.sum(), 1), strict=True):
            bins.setdefault(bin_index, []).append(text)
        labels = {
            text: " to ".join(dict.fromkeys((values[0], values[-1]))) for values in bins.values() for text in values
        }
    codes_by_label = {label: index for index, label in enumerate(dict.fromkeys([*labels.values(), UNKNOWN]))}
    codes = np.array([codes_by_label[labels.get(text, UNKNOWN)] for text in condition.names], np.int32)
    return Column(codes[condition.codes], list(codes_by_label))

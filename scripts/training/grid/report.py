"""The accuracy report for files: each set's error rates under the calibration that was fitted without it."""

from collections.abc import Mapping, Sequence

import numpy as np
from grid.sets import get_population

from speakerver.arrays import FloatArray
from speakerver.calibration.trials import Trials
from speakerver.evaluation.metrics.rates import compute_cllr, eer
from speakerver.evaluation.report.markdown import format_table
from speakerver.models.calibration import DEFAULT_FAR, Calibration

type Calibrations = Mapping[str | None, Calibration]  # the result of `fit_with_held_out`

STRICT_FAR = 0.001
HOUSEHOLD_SIZE = 5

_NO_DECISION_SCORE = -1e3
_HOUSEHOLD_DRAWS = 20  # for each recording


def compute_error_rates(trials: Trials, calibration: Calibration) -> dict[str, float]:
    """Return the rates in percent. A target trial with no decision counts as rejected."""
    scores = calibration.compute_llr(trials.features)
    targets = np.append(scores[trials.is_target], [_NO_DECISION_SCORE] * trials.undecided_count)
    nontargets = scores[~trials.is_target]
    threshold, strict_threshold = map(calibration.compute_threshold, (DEFAULT_FAR, STRICT_FAR))
    rates = {
        "False accepts": np.mean(nontargets >= threshold),
        "False rejects": np.mean(targets < threshold),
        "False rejects at exactly 1% false accepts": np.mean(targets <= np.quantile(nontargets, 1 - DEFAULT_FAR)),
        "EER": eer(targets, nontargets),
        "No decision": trials.undecided_count / len(targets),
        "False accepts at `--far 0.001`": np.mean(nontargets >= strict_threshold),
        "False rejects at `--far 0.001`": np.mean(targets < strict_threshold),
    }
    return {name: 100 * float(rate) for name, rate in rates.items()}


def compute_identification_rates(trials: Trials, calibration: Calibration) -> dict[str, float]:
    """Return the rates in percent for random households. A recording's non-target trials are the other members."""
    scores, rng = calibration.compute_llr(trials.features), np.random.default_rng(0)
    threshold = calibration.compute_identification_threshold(DEFAULT_FAR, HOUSEHOLD_SIZE)
    correct, wrong, outsiders = [0.0] * trials.undecided_count, [], []
    for recording in np.unique(trials.recordings):
        is_recording = trials.recordings == recording
        nontargets = np.tile(scores[is_recording & ~trials.is_target], (_HOUSEHOLD_DRAWS, 1))
        members: FloatArray = rng.permuted(nontargets, axis=1)[:, :HOUSEHOLD_SIZE]
        outsiders.append(np.mean(members.max(1) >= threshold))
        for target in scores[is_recording & trials.is_target]:
            best_other = members[:, 1:].max(1)
            correct.append(np.mean(target >= np.maximum(best_other, threshold)))
            wrong.append(np.mean(best_other > max(target, threshold)))
    rates = {"members named": correct, "members named wrongly": wrong, "outsiders named": outsiders}
    return {f"Household of {HOUSEHOLD_SIZE}: {name}": 100 * float(np.mean(values)) for name, values in rates.items()}


def format_columns(set_names: Sequence[str], columns: Sequence[Mapping[str, float]]) -> str:
    """Return a table with a column for each set, and a row for each key of `columns`."""
    return format_table(
        ["", *set_names], ([name, *(format_value(column[name]) for column in columns)] for name in columns[0])
    )


def format_value(value: float) -> str:
    return str(value) if isinstance(value, int) else f"{value:.{1 if value >= 10 else 2}f}"


def format_accuracy(grid: Sequence[Trials], calibrations: Calibrations) -> list[str]:
    real = [trials for trials in grid if trials.is_real]
    set_names, columns = [trials.group for trials in real], []
    rates = {trials: compute_error_rates(trials, calibrations[get_population(trials.group)]) for trials in grid}
    for trials in real:
        calibration = calibrations[get_population(trials.group)]
        simulated = [other for other in grid if other.group == trials.group and not other.is_real]
        scores = calibration.compute_llr(trials.features)
        columns.append(
            rates[trials]
            | {
                f"{name}, worst simulated condition": max(rates[other][name] for other in simulated)
                for name in ("False accepts", "False rejects")
            }
            | compute_identification_rates(trials, calibration)
            | {
                "Cllr (bits)": compute_cllr(scores[trials.is_target], scores[~trials.is_target]),
                "Target trials": int(trials.is_target.sum() + trials.undecided_count),
                "Non-target trials": int((~trials.is_target).sum()),
            }
        )
    worst_first = sorted(
        (trials for trials in grid if not trials.is_real), key=lambda trials: -rates[trials]["False accepts"]
    )
    names = ["False accepts", "False rejects", "EER", "No decision", "False accepts at `--far 0.001`"]
    return [
        "Rates are in percent. Each set is scored by a calibration fitted without its speakers.\n"
        "[The method](../docs/method.md#benchmark-method) describes the sets and conditions.",
        format_columns(set_names, columns),
        "## The shipped calibration",
        format_table(
            ["Feature", "Weight"],
            ([f"`{name}`", f"{weight:.3g}"] for name, weight in calibrations[None].weights.items()),
        ),
        "## Simulated conditions, by false accepts",
        format_table(
            ["Set", "Enrollment", "Test", *names],
            (
                [trials.group, *trials.conditions, *(format_value(rates[trials][name]) for name in names)]
                for trials in worst_first
            ),
        ),
    ]

"""The accuracy report for streams: each set's error rates under the sequential rule that was fitted without it."""

from collections.abc import Sequence

import numpy as np
from grid.report import STRICT_FAR, Calibrations, format_columns
from grid.sets import get_population

from speakerver.calibration.sequential import StreamTrials, decide_streams
from speakerver.evaluation.report.markdown import format_table
from speakerver.models.calibration import DEFAULT_FAR, STAGE_SECONDS, Calibration


def compute_error_rates(
    trials: StreamTrials, calibration: Calibration, far: float = DEFAULT_FAR, end_stage: int = len(STAGE_SECONDS)
) -> tuple[float, float]:
    """Return the false accepts and the false rejects, in percent."""
    accepted = decide_streams(trials, calibration, far, end_stage).accepted
    target_count = trials.is_target.sum() + trials.undecided_count
    return 100 * accepted[~trials.is_target].mean(), 100 - 100 * accepted[trials.is_target].sum() / target_count


def format_streams(grid: Sequence[StreamTrials], calibrations: Calibrations) -> list[str]:
    real, columns = [trials for trials in grid if trials.is_real], []
    for trials in real:
        calibration = calibrations[get_population(trials.group)]
        simulated = [
            compute_error_rates(other, calibration)
            for other in grid
            if other.group == trials.group and not other.is_real
        ]
        truncated = [
            compute_error_rates(trials, calibration, end_stage=stage) for stage in range(1, len(STAGE_SECONDS))
        ]
        pairs = {
            "": compute_error_rates(trials, calibration),
            ", worst simulated condition": np.max(simulated, 0),
            ", worst if the audio ends early": np.max(truncated, 0),
            " at `--far 0.001`": compute_error_rates(trials, calibration, STRICT_FAR),
        }
        seconds = decide_streams(trials, calibration, DEFAULT_FAR).seconds
        columns.append(
            {
                f"False {kind}{suffix}": rate
                for suffix, pair in pairs.items()
                for kind, rate in zip(("accepts", "rejects"), pair, strict=True)
            }
            | {
                "Median speech of target trials (s)": np.median(seconds[trials.is_target]),
                "Target trials": int(trials.is_target.sum() + trials.undecided_count),
                "Non-target trials": int((~trials.is_target).sum()),
            }
        )
    stages = (
        [
            seconds,
            f"{threshold:.2f}",
            f"{closing:.2f}" if index else "as a file",
            f"{floor:.2f}" if floor > -np.inf else "",
        ]
        for index, (seconds, threshold, closing, floor) in enumerate(calibrations[None].compute_stages(DEFAULT_FAR))
    )
    return [
        "Rates are in percent. Each set is decided by weights and thresholds fitted without its speakers.\n"
        "[The method](../docs/method.md#benchmark-method) describes the streams.",
        format_columns([trials.group for trials in real], columns),
        "## The shipped rule at the default rate",
        format_table(["Speech (s)", "Threshold", "If the audio ends before", "Rejected below"], stages),
    ]

"""Ablations of each calibration feature, and of the training of the speakers' MLPs."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from grid import files
from grid.report import compute_error_rates
from grid.sets import SETS, get_population

from speakerver.calibration.fitting import fit_calibration
from speakerver.calibration.trials import Trials
from speakerver.evaluation.report.markdown import format_table
from speakerver.models.calibration import Calibration
from speakerver.models.model import Model

_MIN_EER = 0.1  # percent; keeps one set without errors from deciding the geometric mean


def evaluate_features(grid: Sequence[Trials], names: Sequence[str]) -> dict[Trials, dict[str, float]]:
    """Return each condition's error rates under a calibration on `names` that is fitted without its speakers."""
    calibrations = files.fit_with_held_out(grid, lambda others, _: fit_calibration(others, names))
    return {trials: compute_error_rates(trials, calibrations[get_population(trials.group)]) for trials in grid}


def compute_mean_eer(rows: Sequence[dict[str, float]]) -> float:
    return float(np.exp(np.mean([np.log(max(row["EER"], _MIN_EER)) for row in rows])))


def format_feature_ablation(grid: Sequence[Trials], names: Sequence[str]) -> list[str]:
    variants = {"All": names} | {f"Without `{name}`": [other for other in names if other != name] for name in names}
    variants["Without the MLPs"] = [name for name in names if "mlp" not in name]
    variants |= {f"`{name}` alone": [name] for name in ("normalized_cosine", "pretrained_cosine") if name in names}
    rows = []
    for label, selected in variants.items():
        if not any(name.startswith("mlp") or name.endswith("cosine") for name in selected):
            continue
        rates = evaluate_features(grid, selected)
        real, simulated = ([row for trials, row in rates.items() if trials.is_real == kind] for kind in (True, False))
        values = [compute_mean_eer(real)]
        for kind in (real, simulated):
            values += [np.mean([row["False rejects"] for row in kind]), max(row["False accepts"] for row in kind)]
        rows.append([label, *(f"{value:.2f}" for value in values)])
    header = ["Features", "EER, geometric mean", "False rejects, mean", "False accepts, worst set"]
    header += ["Simulated: false rejects, mean", "Simulated: false accepts, worst"]
    return [
        "## Ablation of the features",
        "Each row is fitted anew, without the set that it scores.",
        format_table(header, rows),
    ]


def format_training_ablation(speech_directory: Path, model: Model) -> list[str]:
    config = model.config

    def scale_rates(low: float, high: float) -> dict:
        trainings = {name: getattr(config, name) for name in ("training", "class_training")}
        return {name: replace(old, low=low * old.low, high=high * old.low) for name, old in trainings.items()}

    variants = {
        "Elastic EBP, as shipped": {},
        "EBP at a constant rate, the elastic rate's lower limit": scale_rates(1, 1),
        "The MLPs left at their warm start": scale_rates(1e-6, 1e-6),
    }
    rows = []
    for label, changes in variants.items():
        parts = model.front_end, model.mixtures, replace(config, **changes)
        grid = files.run_grid(speech_directory, Model.build(model.name, *parts, Calibration()), [files.REAL])
        rates = list(evaluate_features(grid, [f"mlp_{name}" for name in config.score_names]).values())
        rows.append([label, *(f"{row['EER']:.2f}" for row in rates), f"{compute_mean_eer(rates):.2f}"])
    return [
        "## Ablation of the training",
        "The EER of the MLPs' scores alone, on the sets as recorded.",
        format_table(["", *SETS, "Geometric mean"], rows),
    ]

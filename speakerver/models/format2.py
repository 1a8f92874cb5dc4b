"""Read the settings of model format 2, whose calibration terms are products of clipped measures."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from speakerver.arrays import FloatArray
from speakerver.models.calibration import OFFSET, Calibration, CalibrationFeatures

PRODUCT_SEPARATOR = " × "  # between the measure names of a product term

_RENAMED_KEYS = {
    "recipe": "config",
    "hidden": "hidden_size",
    "negatives": "negative_count",
    "max_patterns": "max_vectors",
    "kept_patterns": "retained_vectors",
    "copies": "augmentations",
    "classes": "class_count",
    "shifted_negatives": "pseudo_impostor_repeats",
    "least_patterns": "min_vectors",
    "rounds": "kmeans_iterations",
    "least_evidence": "min_evidence",
    "usual_evidence": "typical_evidence",
    "tail": "distance_offset",
    "loud_for_a_pause": "pause_power_ratio",
    "rush_cost": "skip_cost",
    "drag_cost": "self_loop_cost",
    "other_length_bonus": "length_mismatch_bonus",
    "most_frames_a_digit": "max_frames_per_digit",
    "learned_frames": "max_training_frames",
    "looks": "stage_seconds",
}


def migrate_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` with the keys of the current format, and without the removed augmentation "pitch"."""
    settings = _rename_keys(settings)
    config = settings["config"]
    config["augmentations"] = [name for name in config["augmentations"] if name != "pitch"]
    return settings


def _rename_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {_RENAMED_KEYS.get(key, key): _rename_keys(item) for key, item in value.items()}
    return list(map(_rename_keys, value)) if isinstance(value, list) else value


@dataclass(frozen=True)
class TermCalibration(Calibration):
    ranges: Mapping[str, Sequence[float]] = field(default_factory=dict)  # the minimum and maximum, by measure

    @property
    def measure_names(self) -> set[str]:
        return {name for term in self.weights for name in term.split(PRODUCT_SEPARATOR)} - {OFFSET}

    def compute_contributions(self, features: CalibrationFeatures) -> dict[str, FloatArray]:
        clipped = {name: np.clip(features[name], low, high) for name, (low, high) in self.ranges.items()}
        measures = {OFFSET: 1.0, **features, **clipped}
        return {
            term: np.multiply(weight, math.prod(measures[name] for name in term.split(PRODUCT_SEPARATOR)))
            for term, weight in self.weights.items()
        }

"""The measures that the calibrations of model formats 1 and 2 refer to, by their stored names."""

from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from speakerver.arrays import FloatArray, normalize_l2
from speakerver.backends.probe import Probe
from speakerver.backends.speakers import SpeakerBatch
from speakerver.models.calibration import CalibrationFeatures
from speakerver.models.format2 import TermCalibration
from speakerver.models.model import Model
from speakerver.released.pitch import estimate_median_pitch

_QUALITY_FIELDS = {
    "shortness": "inverse_duration",
    "noisiness": "noise_level",
    "narrowness": "high_band_loss",
    "thinness": "low_band_loss",
}
# Log pitch ratios of the penalty's trapezoid. Lower ones are intra-speaker variation, and higher ones octave errors.
_PITCH_PENALTY_RANGE = (0.2, 0.28, 0.45, 0.5)
_PITCH_NOISE_RANGE = (0.1, 0.2)  # the noise levels over which the penalty fades out

_cache: WeakKeyDictionary[object, dict[str, Any]] = WeakKeyDictionary()


def compute_measures(
    model: Model, speakers: SpeakerBatch, probe: Probe, mlp_scores: Mapping[str, FloatArray]
) -> CalibrationFeatures:
    """Return the measures that the calibrations of `model` use, for files or for streams."""
    file_calibration, stream_calibration = model.calibration, model.calibration.stream_calibration
    assert isinstance(file_calibration, TermCalibration) and isinstance(stream_calibration, TermCalibration)
    names = file_calibration.measure_names | stream_calibration.measure_names
    return {name: _compute_measure(name, model, speakers, probe, mlp_scores) for name in names}


def _get_or_compute[T](key: object, name: str, compute: Callable[[], T]) -> T:
    """Return `compute()`, cached under `name` for the lifetime of `key`."""
    values = _cache.setdefault(key, {})
    if name not in values:
        values[name] = compute()
    return values[name]


def _compute_measure(
    name: str, model: Model, speakers: SpeakerBatch, probe: Probe, mlp_scores: Mapping[str, FloatArray]
) -> FloatArray | float:
    match name.split("."):
        case [kind, "encoder"]:
            return _compute_encoder_measure(kind, speakers, probe)
        case ["score", group]:
            return mlp_scores[group]
        case ["shifted", group]:  # the pseudo-impostors' score
            return speakers.pseudo_impostor_scores[:, model.config.score_names.index(group)]
        case ["background", group]:  # the test's similarity to its nearest background components
            index = model.config.get_group_index(group)
            means = _get_or_compute(model, name, lambda: normalize_l2(model.mixtures[index].means))
            return _get_or_compute(probe, name, lambda: float((probe.groups[index] @ means.T).max(1).mean()))
        case ["monotony", "pooled"]:  # the RMS offset of the test's sound classes from the background's
            squares = sum(np.square(rows.sum(0)).sum() / len(rows) for rows in probe.groups if len(rows))
            return float(np.sqrt(squares / sum(map(len, probe.groups))))
        case ["monotony", group]:  # the norm of the test's mean, which an unusual channel raises
            return float(np.linalg.norm(probe.groups[model.config.get_group_index(group)].mean(0)))
        case ["likeness", group]:  # the dot product of the long-term means
            index = model.config.get_group_index(group)
            samples = (speaker.sample_vectors[index] for speaker in speakers.speaker_models)
            means = _get_or_compute(
                speakers, name, lambda: np.array([sample.dequantize().mean(0) for sample in samples])
            )
            return means @ probe.groups[index].mean(0)
        case ["test", quality]:
            return getattr(probe.quality, _QUALITY_FIELDS[quality])
        case ["enrolment", "repetition"]:
            return speakers.repetition
        case ["enrolment", "wording"]:
            return speakers.text_dependence
        case ["enrolment", quality]:
            return getattr(speakers.qualities, _QUALITY_FIELDS[quality])
        case ["mismatch", "pitch"]:
            test_pitch = _get_or_compute(probe, name, lambda: estimate_median_pitch(probe.speech))
            log_ratios = np.abs(np.log([speaker.pitch / test_pitch for speaker in speakers.speaker_models]))
            reliability = np.interp(probe.quality.noise_level, _PITCH_NOISE_RANGE, (1, 0))
            return np.interp(log_ratios, _PITCH_PENALTY_RANGE, (0, 1, 1, 0)) * reliability
        case ["mismatch", quality]:
            field = _QUALITY_FIELDS[quality]
            return np.abs(getattr(speakers.qualities, field) - getattr(probe.quality, field))
    raise KeyError(name)


def _compute_encoder_measure(kind: str, speakers: SpeakerBatch, probe: Probe) -> FloatArray:
    table = speakers.pretrained_table
    assert table is not None and probe.embedding is not None
    match kind:
        case "score":
            return table.plain @ probe.embedding
        case "room":  # the gain in similarity from augmenting the enrollment
            return (table.augmented - table.plain) @ probe.embedding
        case "background":  # the pseudo-impostors' similarity to the test
            return table.pseudo_impostor @ probe.embedding
        case "shifted":  # and to the enrollment
            return (table.pseudo_impostor * table.plain).sum(1)
        case "monotony":  # and to each other, which measures the channel
            embeddings = (speaker.pretrained_embeddings for speaker in speakers.speaker_models)
            return np.array([means.lower @ means.higher for means in embeddings if means])
    raise KeyError(kind)

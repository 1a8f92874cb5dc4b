"""Load a model of format 1, which had no checksum and did not store all of its constants."""

import json
from typing import Any

import numpy as np

from speakerver.arrays import FloatArray, NamedArrays, add_prefix
from speakerver.encoders.builtin import FrameEncoder
from speakerver.features.spectrum import compute_log_mel
from speakerver.features.vad import Segment
from speakerver.models import DATA_DIRECTORY
from speakerver.models.calibration import OFFSET
from speakerver.models.format2 import PRODUCT_SEPARATOR

# The built-in models that were released in this format: SHA-256 by size in bytes.
_RELEASED_HASHES = {
    2_400_173: "c9866e53145dce7723860a66bab322517c2294d925bca16b44d9f1822618b21c",  # default
    1_622_307: "2b99e70b037d463c0c80fe381b49d280e6fae43d1fdca87eba54e6f54c23e159",  # paper
}
_GROUP_NAMES = {
    "frame-encoder": ["embedding", "sounds", "cepstra"],
    "published-encoder": ["embedding"],
    "continuants": [f"class {index + 1}" for index in range(9)],
}
_FRONT_END_CONSTANTS: dict[str, dict[str, float]] = {
    "frame-encoder": {"pattern_length": 8.0, "embedding_span": 41, "sound_span": 5, "stride": 4},
    "published-encoder": {"pattern_length": 8.0},
    "continuants": {"window": 480, "voiced": 0.2},
}
_SOUND_CLASS_SETTINGS = {
    "hidden": 2,
    "least_patterns": 8,
    "negatives": 48,
    "rounds": 3,
    "gain": 5.0,
    "midpoint": 0.65,
    "output_bias": 0.45,
    "recurrence_gap": 25,
    "recurrence_step": 3,
    "monotonous_recurrence": 0.7,
    "varied_recurrence": 0.3,
}
_MIXTURE_KEYS = {"centres": "means", "shares": "weights", "spread": "cholesky"}


class CepstralFrameEncoder(FrameEncoder):
    """The built-in encoder of format 1. Its first two groups share one output, and the third is cepstra."""

    kind = "frame-encoder"

    def _compute_features(self, segment: Segment) -> FloatArray:
        bands = compute_log_mel(segment.power, self.arrays["filters"])
        (frames,) = self.session.run(None, {"bands": bands})
        embedding = self._smooth_frames(frames[:, : self.arrays["ends"][0]], "embedding_span")
        windows = np.arange(0, len(bands), self.arrays["stride"].item()) + np.array([[-1], [0], [1]])
        cepstra = bands.take(windows, 0, mode="clip").mean(0) @ self.arrays["cosines"]
        return np.hstack([embedding, self._smooth_frames(frames, "sound_span"), cepstra])


def is_damaged_release(size: int, sha256: str) -> bool:
    """Return whether a file has the `size` of a released built-in model, but a different `sha256`."""
    return _RELEASED_HASHES.get(size, sha256) != sha256


def migrate_model(settings: dict[str, Any], arrays: NamedArrays) -> tuple[dict[str, Any], NamedArrays]:
    """Return `settings` and `arrays` converted to format 2."""
    kind, config, calibration = settings["front_end"], dict(settings["recipe"]), settings["calibration"]
    groups = [{"name": name, **group} for name, group in zip(_GROUP_NAMES[kind], config.pop("streams"), strict=True)]
    has_embedding = config.pop("voice_vectors")
    del config["cohort"]
    config |= {"groups": groups, "embedding": "embedding" if has_embedding else None, "pooled": not has_embedding}
    config |= {"sound_classes": _SOUND_CLASS_SETTINGS, "digits": {}}  # digits are checked as by a new model
    config["copies"] = ["room noise", "pitch", "telephone", "noise"][: config["copies"]]
    calibration = (
        _convert_calibration(calibration) if kind == "published-encoder" else _load_replacement_calibration(kind)
    )
    constants = add_prefix("front_end", {key: np.array(value) for key, value in _FRONT_END_CONSTANTS[kind].items()})
    arrays = {_rename_array_key(key): value for key, value in arrays.items()} | constants
    if has_embedding:
        arrays["front_end.ends"] = np.append(arrays.pop("front_end.splits"), len(arrays["front_end.mean"]))
    return settings | {"recipe": config, "calibration": calibration}, arrays


def _load_replacement_calibration(kind: str) -> dict[str, Any]:
    """Return a refitted calibration, since the stored one accepted impostors on the enrollment's channel."""
    return json.loads((DATA_DIRECTORY / f"format-1-{kind}.json").read_bytes())


def _convert_calibration(calibration: dict[str, Any]) -> dict[str, Any]:
    """Return `calibration` with named terms. No refitted calibration exists for a user's own encoder."""
    score, qualities = "score.embedding", ["shortness", "noisiness", "narrowness"]
    measures = [f"{side}.{quality}" for side in ("test", "enrolment") for quality in qualities]
    measures.append("enrolment.repetition")
    terms = [OFFSET, score, *measures, *(score + PRODUCT_SEPARATOR + measure for measure in measures)]
    terms += [f"test.{quality}{PRODUCT_SEPARATOR}enrolment.{quality}" for quality in qualities]
    terms += [f"{score}{PRODUCT_SEPARATOR}mismatch.{quality}" for quality in qualities[1:]]
    # Further weights were for a cohort of the store's speakers. Repetition was never measured with these encoders.
    weights = {
        term: weight for term, weight in zip(terms, calibration["weights"], strict=False) if "repetition" not in term
    }
    # The stored thresholds allowed twice the nominal false-accept rate on some audio, so they are labeled accordingly.
    rates = [0.5, 0.2, 0.02, 0.002]
    return {
        "weights": weights,
        "ranges": {"enrolment.shortness": [0, 0.35]},
        "thresholds": calibration["alone"],
        "rates": rates,
    }


def _rename_array_key(key: str) -> str:
    prefix, _, name = key.rpartition(".")
    return f"{prefix}.{_MIXTURE_KEYS[name]}" if key.startswith("mixture.") else key

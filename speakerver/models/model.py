"""The model file: what all speakers share, namely a front end, background, cohort, configuration and calibration."""

import dataclasses
import functools
import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
from safetensors import SafetensorError

from speakerver.arrays import (
    FloatArray,
    NamedArrays,
    add_indexed_prefixes,
    add_prefix,
    deserialize_arrays,
    normalize_l2,
    select_indexed_prefixes,
    select_prefix,
    serialize_arrays,
)
from speakerver.encoders.base import FrontEnd
from speakerver.encoders.builtin import FrameEncoder
from speakerver.encoders.continuants import Continuants
from speakerver.encoders.pretrained import PretrainedEncoder
from speakerver.errors import InputError, ModelError
from speakerver.models import DATA_DIRECTORY
from speakerver.models.background import GaussianMixture
from speakerver.models.calibration import Calibration
from speakerver.models.config import EnrollmentConfig
from speakerver.models.site_calibration import SiteCalibration

FORMAT_VERSION = 3
SMALL, LARGE, DEFAULT = "small", "large", "default"
BUILT_IN = (SMALL, "paper")

_DAMAGED_MESSAGE = "the model is damaged: it fails its checksum"
_FRONT_ENDS: dict[str, type[FrontEnd]] = {
    front_end.kind: front_end for front_end in (Continuants, FrameEncoder, PretrainedEncoder)
}


class Model:
    """A parsed model file. The file contains no code, and is identified by its SHA-256 in `hash`.

    Args:
        data: The file's bytes.
        known_hash: The SHA-256 of `data`, if the caller has already verified it. Hashing is then skipped.

    Attributes:
        encoder: A pretrained encoder in addition to `front_end`, scored by cosine similarity, or None.
        cohort: Unit-length embeddings of `front_end` for AS-norm, or None.
    """

    def __init__(self, data: bytes, known_hash: str | None = None) -> None:
        self.data = data
        self.hash = known_hash or hashlib.sha256(data).hexdigest()
        try:
            arrays = deserialize_arrays(data)
            stored_checksum = arrays.pop("checksum", None)
            if (
                stored_checksum is not None
                and not known_hash
                and stored_checksum.tobytes() != _compute_checksum(arrays)
            ):
                raise ModelError(_DAMAGED_MESSAGE)
            settings = json.loads(arrays["settings"].tobytes())
            self.format: int = settings["format"]
            if self.format > FORMAT_VERSION and stored_checksum is not None:
                raise ModelError(f"the model has the newer format {self.format}; upgrade speakerver to use it")
            calibration_type, front_end_types = Calibration, _FRONT_ENDS
            if self.format != FORMAT_VERSION or stored_checksum is None:
                from speakerver.models import format1, format2

                calibration_type = format2.TermCalibration
                front_end_types = _FRONT_ENDS | {format1.CepstralFrameEncoder.kind: format1.CepstralFrameEncoder}
                if stored_checksum is None:
                    if self.format != 1 or format1.is_damaged_release(len(data), self.hash):
                        raise ModelError(_DAMAGED_MESSAGE)
                    settings, arrays = format1.migrate_model(settings, arrays)
                settings = format2.migrate_settings(settings)
            self.name: str = settings["name"]
            self.front_end = front_end_types[settings["front_end"]](select_prefix("front_end", arrays))
            self.encoder = (
                PretrainedEncoder(encoder_arrays) if (encoder_arrays := select_prefix("encoder", arrays)) else None
            )
            self.mixtures = [GaussianMixture(**fields) for fields in select_indexed_prefixes("mixture", arrays)]
            self.config = EnrollmentConfig.from_dict(settings["config"])
            self.cohort: FloatArray | None = arrays.get("cohort")
            self.calibration = self._base_calibration = calibration_type.from_dict(settings["calibration"])
            self.site_calibration: SiteCalibration | None = None
        except (SafetensorError, KeyError, TypeError, ValueError, InputError) as error:
            raise ModelError("not a speakerver model, or a damaged one") from error

    @classmethod
    def load(cls, source: str | os.PathLike[str]) -> Model:
        """Return the built-in model named `source`, or the model in that file. `resolve_model` also accepts "large"."""
        file = DATA_DIRECTORY / f"{source}.model" if source in BUILT_IN else Path(source)
        try:
            return cls(file.read_bytes())
        except OSError as error:
            raise ModelError(f"{source}: {error.strerror}; a model is a file, 'small', 'large' or 'paper'") from error
        except ModelError as error:
            raise ModelError(f"{source}: {error}") from error

    @classmethod
    def build(
        cls,
        name: str,
        front_end: FrontEnd,
        mixtures: Sequence[GaussianMixture],
        config: EnrollmentConfig,
        calibration: Calibration,
        encoder: PretrainedEncoder | None = None,
        cohort: FloatArray | None = None,
        format_version: int = FORMAT_VERSION,
    ) -> Self:
        settings = {
            "format": format_version,
            "name": name,
            "front_end": front_end.kind,
            "config": dataclasses.asdict(config),
            "calibration": dataclasses.asdict(calibration),
        }
        arrays: NamedArrays = {"settings": np.frombuffer(json.dumps(settings).encode(), np.uint8)}
        arrays |= add_prefix("front_end", front_end.arrays)
        arrays |= add_indexed_prefixes("mixture", (mixture._asdict() for mixture in mixtures))
        arrays |= add_prefix("encoder", encoder.arrays if encoder else {})
        arrays |= {} if cohort is None else {"cohort": cohort}
        return cls(serialize_arrays(arrays | {"checksum": np.frombuffer(_compute_checksum(arrays), np.uint8)}))

    def with_calibration(self, calibration: Calibration, name: str | None = None) -> Self:
        """Return a new model, with another hash, that has `calibration` and optionally another `name`."""
        version = max(self.format, 2)  # format 1 is converted on loading
        name = name or self.name
        return self.build(
            name, self.front_end, self.mixtures, self.config, calibration, self.encoder, self.cohort, version
        )

    def with_site_calibration(self, site: SiteCalibration | None) -> Self:
        """Return the model with `site` in place of any earlier correction. Its data and its hash stay the same."""
        if site == self.site_calibration:
            return self
        model = object.__new__(type(self))  # `copy` would go through `__reduce__`, and load the encoders again
        vars(model).update(vars(self))
        model.site_calibration = site
        model.calibration = site.apply(self._base_calibration) if site else self._base_calibration
        return model

    @property
    def is_outdated(self) -> bool:
        """Whether the model has an earlier format, which the package `released` scores."""
        return self.format < FORMAT_VERSION

    @functools.cached_property
    def background_vectors(self) -> list[FloatArray]:
        """The negative examples of each feature group, sampled from `mixtures` with a fixed seed."""
        rng = np.random.default_rng(0)
        groups = [mixture.sample(self.config.negative_count, rng) for mixture in self.mixtures]
        norm = self.front_end.vector_norm
        return [norm * normalize_l2(vectors) for vectors in groups] if norm else groups

    def __reduce__(self) -> tuple[type[Self], tuple[bytes, str], dict[str, object]]:
        state: dict[str, object] = {"calibration": self.calibration, "site_calibration": self.site_calibration}
        return type(self), (self.data, self.hash), state

    def __str__(self) -> str:
        return f"{self.name} ({self.hash[:12]})"


def _compute_checksum(arrays: NamedArrays) -> bytes:
    """Return the SHA-256 of every array's name, dtype, shape and values, independent of the file's layout."""
    digest = hashlib.sha256()
    for key, value in sorted(arrays.items()):
        digest.update(json.dumps([key, value.dtype.name, value.shape]).encode())
        digest.update(value.tobytes())
    return digest.digest()

"""The `large` model: `small` plus CAM++ as a second encoder. It is assembled on the user's machine."""

import json
import os

import numpy as np

from speakerver.arrays import FloatArray
from speakerver.encoders import hub
from speakerver.encoders.download import PinnedFile, fetch_pinned_file
from speakerver.encoders.pretrained import PretrainedEncoder, generate_test_signal
from speakerver.errors import ModelError
from speakerver.models import DATA_DIRECTORY
from speakerver.models.calibration import Calibration
from speakerver.models.model import LARGE, SMALL, Model

CAMPPLUS_FILE = PinnedFile(
    repository="csukuangfj/speaker-embedding-models",
    revision="0743f301363dec56491a490f6d6cbc9d67f9a3bf",
    name="3dspeaker_speech_campplus_sv_zh_en_16k-common_advanced.onnx",
    size=28_281_164,
    sha256="aa3cfc16963a10586a9393f5035d6d6b57e98d358b347f80c2a30bf4f00ceba2",
)
# `compute_signature` of the export on which the calibration was measured.
CAMPPLUS_SIGNATURE = (0.15, -2.14, 0.93, -1.25, -0.36, 0.42, 0.76, -1.77, 0.33, 0.48, 0.35, 0.15)
# The RMS difference allowed. The 8-bit graph differs by 0.08, and an unrelated network by about 1 or more.
_SIGNATURE_TOLERANCE = 0.3
_TEST_PITCHES = (140, 230)  # Hz
_DCT_ORDERS = range(1, 7)
_DOWNLOAD_TIMEOUT = 30.0  # seconds without progress


def load_encoder(source: str | os.PathLike[str] | None) -> PretrainedEncoder:
    """Return CAM++ from `source`, or else from the cache or the hub. Raises `ModelError` for any other network."""
    if not source:
        try:
            return load_pinned_encoder(_DOWNLOAD_TIMEOUT)
        except ModelError as error:
            raise ModelError(f"{error}; download it manually and pass its path as `encoder`") from error
    encoder = PretrainedEncoder.read(hub.resolve_encoder_file(os.fspath(source)))
    if not is_campplus(encoder):
        raise ModelError(
            f"{source}: does not give CAM++'s embedding for a test signal, so the thresholds of 'large' do not hold "
            f"for it; fit a model to this encoder with: speakerver adapt DIRECTORY --encoder {source} --out FILE"
        )
    return encoder


def load_pinned_encoder(timeout: float) -> PretrainedEncoder:
    """Return CAM++ from the cache or the hub. The checksum identifies the file, and the signature its network."""
    try:
        encoder = PretrainedEncoder.read(fetch_pinned_file(CAMPPLUS_FILE, timeout))
        if not is_campplus(encoder):
            raise ModelError("it does not give CAM++'s embedding for a test signal")
    except ModelError as error:
        raise ModelError(
            f"cannot get {CAMPPLUS_FILE.name} from the Hugging Face repository {CAMPPLUS_FILE.repository} ({error})"
        ) from error
    return encoder


def compute_signature(encoder: PretrainedEncoder) -> FloatArray:
    """Return a few DCT coefficients of the test signals' embeddings, scaled to an expected RMS of 1."""
    embeddings = np.array([encoder.embed(generate_test_signal(pitch)) for pitch in _TEST_PITCHES])
    positions = (np.arange(embeddings.shape[1]) + 0.5) / embeddings.shape[1]
    return (embeddings @ (np.sqrt(2) * np.cos(np.pi * np.outer(positions, _DCT_ORDERS)))).ravel()


def is_campplus(encoder: PretrainedEncoder) -> bool:
    """Return whether `encoder` is an export of the checkpoint that `large` is calibrated for."""
    return bool(np.sqrt(np.mean((compute_signature(encoder) - CAMPPLUS_SIGNATURE) ** 2)) <= _SIGNATURE_TOLERANCE)


def build_large_model(encoder: PretrainedEncoder) -> Model:
    """Return the current version of `large` with `encoder`. Only its calibration ships in the package."""
    fields = json.loads((DATA_DIRECTORY / f"{LARGE}.json").read_bytes())
    return combine_encoders(Model.load(SMALL), encoder, Calibration.from_dict(fields))


def combine_encoders(small: Model, encoder: PretrainedEncoder, calibration: Calibration) -> Model:
    return Model.build(LARGE, small.front_end, small.mixtures, small.config, calibration, encoder, small.cohort)

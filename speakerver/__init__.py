"""Offline speaker verification for spoken digits.

Exports are lazy, so that each command imports only what it uses.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from speakerver.errors import SpeakerverError

# ONNX Runtime and huggingface_hub enable telemetry by default and read these variables once, on import. Every entry
# point imports this module before them, and child processes inherit the variables.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from speakerver.mlp.estimators import AutoMLPClassifier, ElasticMLPClassifier
    from speakerver.models.profile import SpeakerInfo
    from speakerver.operations.audit import AuditEntry
    from speakerver.operations.enrollment import Enrolment
    from speakerver.operations.frames import FrameFeatures, SpeechSegment, compute_frame_features, find_speech_segments
    from speakerver.results import Identification, Verdict
    from speakerver.streaming.enrollment import EnrollmentStream
    from speakerver.streaming.monitor import MonitorResult
    from speakerver.streaming.stream import Stream
    from speakerver.verifier import Verifier

__all__ = [
    "AuditEntry",
    "AutoMLPClassifier",
    "ElasticMLPClassifier",
    "EnrollmentStream",
    "Enrolment",
    "FrameFeatures",
    "Identification",
    "MonitorResult",
    "SpeakerInfo",
    "SpeakerverError",
    "SpeechSegment",
    "Stream",
    "Verdict",
    "Verifier",
    "compute_frame_features",
    "find_speech_segments",
]

_MODULES = {
    "AuditEntry": "operations.audit",
    "AutoMLPClassifier": "mlp.estimators",
    "ElasticMLPClassifier": "mlp.estimators",
    "EnrollmentStream": "streaming.enrollment",
    "Enrolment": "operations.enrollment",
    "FrameFeatures": "operations.frames",
    "Identification": "results",
    "MonitorResult": "streaming.monitor",
    "SpeakerInfo": "models.profile",
    "SpeechSegment": "operations.frames",
    "Stream": "streaming.stream",
    "Verdict": "results",
    "Verifier": "verifier",
    "compute_frame_features": "operations.frames",
    "find_speech_segments": "operations.frames",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

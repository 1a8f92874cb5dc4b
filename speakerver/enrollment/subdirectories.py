"""Detect one speaker's subdirectories that are other speakers rather than sessions. Only the voices can tell."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from statistics import median_low

import numpy as np

from speakerver.arrays import BoolArray, FloatArray
from speakerver.audio.clip import Clip
from speakerver.backends.speakers import SpeakerBatch
from speakerver.enrollment.recordings import Recording
from speakerver.enrollment.request import EnrollmentRequest
from speakerver.enrollment.screening import concatenate_speech, exceeds_outlier_limit, subsample_segments
from speakerver.enrollment.speaker_model import train_speaker_model
from speakerver.errors import InputError
from speakerver.features.vad import Speech, select_evenly_spaced
from speakerver.models.model import Model
from speakerver.pipeline import encode_speech, score_probe

_MIN_SECONDS = 3.0  # a subdirectory with less speech is not compared
# With only two, one unusual session would refuse a true speaker; the screening of recordings handles that case.
_MIN_SUBDIRECTORIES, _MAX_SUBDIRECTORIES = 3, 6
_MAX_SEGMENTS = 24  # per subdirectory
# Subdirectories that score below this are other speakers. The second value applies if screening finds many outliers.
_MAX_LLR, _MAX_LLR_WITH_OUTLIERS = -2.5, 0.0
_VOXCELEB_ID = re.compile(r"id\d{5}")


def check_subdirectory_voices(
    model: Model, request: EnrollmentRequest, recordings: Sequence[Recording], is_outlier: BoolArray
) -> None:
    """Raise `InputError` if at least half of the other subdirectories do not verify as the largest one's speaker.

    `is_outlier` is the mask of `recordings` from `find_outlier_recordings`.
    """
    name, paths = request.name, {str(clip): clip.path for clip in request.recordings if isinstance(clip, Clip)}
    # Names outweigh one noisy score: VoxCeleb's IDs are speakers, and LibriSpeech's file names start with the speaker.
    if _VOXCELEB_ID.fullmatch(name) or all(path.name.startswith(f"{name}-") for path in paths.values()):
        return
    speech_by_directory: dict[Path, list[Speech]] = {}
    for recording in recordings:
        if path := paths.get(recording.label):
            speech_by_directory.setdefault(path.absolute().parent, []).append(recording.speech)
    directories = [path for path, speech in speech_by_directory.items() if _sum_seconds(speech) >= _MIN_SECONDS]
    if len(directories) < _MIN_SUBDIRECTORIES or model.config.embedding is None:
        return
    reference = max(directories, key=lambda path: _sum_seconds(speech_by_directory[path]))
    directories.remove(reference)
    others = [directories[index] for index in select_evenly_spaced(len(directories), _MAX_SUBDIRECTORIES - 1)]
    scores = _score_sessions(model, speech_by_directory[reference], [speech_by_directory[path] for path in others])
    has_many_outliers = exceeds_outlier_limit(is_outlier, [recording.speech for recording in recordings])
    if median_low(scores) < (_MAX_LLR_WITH_OUTLIERS if has_many_outliers else _MAX_LLR):
        other = others[scores.argmin()]
        raise InputError(
            f"the recordings of {name!r} contain more than one voice: {reference} and {other} seem to be different "
            f"speakers, so {os.path.commonpath([reference, other])} may be a directory level above the speakers; "
            "give the directory that has one subdirectory per speaker or, if they are one speaker, use `force`"
        )


def _score_sessions(model: Model, reference: Sequence[Speech], sessions: Sequence[Sequence[Speech]]) -> FloatArray:
    """Return the LLR that each of `sessions` has the speaker of `reference`."""
    speaker, _ = train_speaker_model(model, [_sample_speech(reference)])
    speakers = SpeakerBatch(model, {"": speaker})
    probes = (encode_speech(model, _sample_speech(session)) for session in sessions)
    return np.array([score_probe(model, speakers, probe)[0] if probe else 0.0 for probe in probes])


def _sample_speech(recordings: Sequence[Speech]) -> Speech:
    return subsample_segments(concatenate_speech(recordings), _MAX_SEGMENTS)


def _sum_seconds(recordings: Sequence[Speech]) -> float:
    return sum(speech.seconds for speech in recordings)

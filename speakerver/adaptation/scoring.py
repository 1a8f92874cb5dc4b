"""Enroll and score speakers in memory, to produce calibration trials."""

import functools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from speakerver import parallel
from speakerver.backends.probe import Probe
from speakerver.backends.speakers import SpeakerBatch
from speakerver.calibration.trials import Trials
from speakerver.enrollment.speaker_model import train_speaker_model
from speakerver.features.vad import Speech
from speakerver.models.model import Model
from speakerver.models.profile import SpeakerModel
from speakerver.models.speech_detector import remove_non_speech
from speakerver.pipeline import compute_features, encode_speech

type Recordings = Mapping[str, Sequence[Speech]]  # by speaker
type Probes = Mapping[str, Sequence[Probe | None]]  # by speaker; None where a recording gets no decision


def enroll_speakers(model: Model, recordings: Recordings) -> dict[str, SpeakerModel]:
    """Return a `SpeakerModel` for each speaker whose `recordings` contain speech."""
    speaker_models = zip(recordings, parallel.map_items(_enroll_speaker, model, recordings.values()), strict=True)
    return {name: speaker_model for name, speaker_model in speaker_models if speaker_model}


def encode_recordings(model: Model, recordings: Recordings) -> Probes:
    return dict(
        zip(recordings, parallel.map_items(_encode_speaker_recordings, model, recordings.values()), strict=True)
    )


def _enroll_speaker(model: Model, recordings: Sequence[Speech]) -> SpeakerModel | None:
    usable = [speech for recording in recordings if (speech := remove_non_speech(model, recording)).segments]
    return train_speaker_model(model, usable)[0] if usable else None


def _encode_speaker_recordings(model: Model, recordings: Sequence[Speech]) -> list[Probe | None]:
    return [encode_speech(model, speech) for speech in recordings]


def run_trials(
    model: Model,
    group: str,
    conditions: tuple[str, str],
    speaker_models: dict[str, SpeakerModel],
    probes: Probes,
    pairs: Iterable[tuple[str, str, int]] | None = None,
) -> Trials:
    """Score each (claimed speaker, test speaker, index in `probes`) of `pairs`, by default every combination."""
    names, speakers = {name: index for index, name in enumerate(speaker_models)}, SpeakerBatch(model, speaker_models)
    decided = {(name, index): probe for name in names for index, probe in enumerate(probes.get(name, ())) if probe}
    row_indices = {key: row_index for row_index, key in enumerate(decided)}
    if pairs is None:
        pairs = ((claim, name, index) for name in probes for index in range(len(probes[name])) for claim in names)
    pairs = list(pairs)
    scored = [
        (names[claim], names[name], row_indices[name, index])
        for claim, name, index in pairs
        if claim in names and (name, index) in decided
    ]
    claimed_speakers, test_speakers, recordings = np.array(scored, int).reshape(-1, 3).T
    rows = list(parallel.map_items(functools.partial(compute_features, model), speakers, decided.values()))
    features = {
        name: np.array([np.broadcast_to(row[name], len(names)) for row in rows], np.float32)[
            recordings, claimed_speakers
        ]
        for name in (rows[0] if rows else ())
    }
    undecided_count = sum(claim == name for claim, name, _ in pairs) - int(np.sum(claimed_speakers == test_speakers))
    return Trials(group, conditions, features, claimed_speakers, test_speakers, recordings, undecided_count)

"""Calibration trials among the speakers of a corpus. One long recording per speaker is sufficient."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from speakerver.adaptation.conditions import simulate_condition
from speakerver.adaptation.scoring import Probes, encode_recordings, enroll_speakers, run_trials
from speakerver.calibration.trials import Trials
from speakerver.features.vad import Speech
from speakerver.models.model import Model
from speakerver.models.profile import SpeakerModel

MIN_SECONDS = 5.0  # of speech, for a speaker to be both enrolled and tested

_ENROLLMENT_FRACTION = 0.6


@dataclass(frozen=True)
class SpeakerSplit:
    enrollment: Sequence[Speech]
    test: Sequence[Speech]
    has_target_trials: bool = True


def split_speaker_segments(speakers: Mapping[str, Sequence[Speech]]) -> dict[str, SpeakerSplit]:
    """Split each speaker's segments into enrollment (earlier) and test (later). Skip those under `MIN_SECONDS`."""
    split = {}
    for name, segments in speakers.items():
        if len(segments) > 1 and sum(segment.seconds for segment in segments) >= MIN_SECONDS:
            index = min(len(segments) - 1, round(_ENROLLMENT_FRACTION * len(segments)))
            split[name] = SpeakerSplit(segments[:index], segments[index:])
    return split


def run_conditions(
    model: Model, group: str, speakers: Mapping[str, SpeakerSplit], conditions: Sequence[tuple[str, str]]
) -> list[Trials]:
    """Return all speaker-pair trials for each (enrollment condition, test condition) in `conditions`."""

    @functools.cache
    def get_speaker_models(condition: str) -> dict[str, SpeakerModel]:
        return enroll_speakers(
            model, {name: simulate_condition(speaker.enrollment, condition) for name, speaker in speakers.items()}
        )

    @functools.cache
    def get_probes(condition: str) -> Probes:
        return encode_recordings(
            model, {name: simulate_condition(speaker.test, condition) for name, speaker in speakers.items()}
        )

    def run_condition(enrollment_condition: str, test_condition: str) -> Trials:
        probes = get_probes(test_condition)
        pairs = (
            (claimed, name, index)
            for name, speaker in speakers.items()
            for index in range(len(probes[name]))
            for claimed in speakers
            if claimed != name or speaker.has_target_trials
        )
        return run_trials(
            model,
            group,
            (enrollment_condition, test_condition),
            get_speaker_models(enrollment_condition),
            probes,
            pairs,
        )

    return [run_condition(*pair) for pair in conditions]

"""Trials on files, for every benchmark set under every condition."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

from grid.sets import (
    FAINT_NOISE,
    HIGH_PASS,
    SETS,
    TEST_MICROPHONE,
    TRAINING_MICROPHONE,
    cached_by_hash,
    get_population,
    list_files,
    read_pairs,
    read_speech,
)

from speakerver.adaptation.conditions import JOINED, NOISY, SHORT_ENROLLMENT
from speakerver.adaptation.scoring import encode_recordings, enroll_speakers, run_trials
from speakerver.calibration.sequential import StreamTrials
from speakerver.calibration.trials import AS_RECORDED, Trials
from speakerver.models.calibration import Calibration
from speakerver.models.model import Model
from speakerver.models.profile import SpeakerModel

type Condition = tuple[str, str]  # of the enrollment, and of the test

REAL: Condition = (AS_RECORDED, AS_RECORDED)
_SHARED_CHANNELS = ("landline", "mobile", "denoised", TRAINING_MICROPHONE, TEST_MICROPHONE, NOISY)
CONDITIONS = [
    REAL,
    *((channel, channel) for channel in _SHARED_CHANNELS),
    *((AS_RECORDED, test) for test in ("landline", "denoised", NOISY, FAINT_NOISE, HIGH_PASS, "0.5 s", "1 s", JOINED)),
    *((enrollment, AS_RECORDED) for enrollment in ("landline", NOISY, SHORT_ENROLLMENT)),
]


def select_conditions(set_name: str, conditions: Sequence[Condition]) -> list[Condition]:
    """Return the conditions that apply to a set. `digits-room` is simulated already, and `telephone` has a channel."""
    if set_name == "digits-room":
        return [condition for condition in conditions if condition in (REAL, ("landline", "landline"), (NOISY, NOISY))]
    excluded = {"landline", TRAINING_MICROPHONE, TEST_MICROPHONE} if set_name == "telephone" else set()
    return [condition for condition in conditions if excluded.isdisjoint(condition)]


def run_grid(speech_directory: Path, model: Model, conditions: Sequence[Condition] = CONDITIONS) -> list[Trials]:
    """Return the trials of each set under each condition. Finished sets are cached in build/cache."""
    model = model.with_calibration(Calibration())
    return [
        trials
        for name in SETS
        for trials in _run_set(speech_directory, name, model, model.hash, select_conditions(name, conditions))
    ]


@cached_by_hash
def enroll_set(
    speech_directory: Path, population: str, model: Model, model_hash: str, condition: str
) -> dict[str, SpeakerModel]:
    return enroll_speakers(model, read_speech(speech_directory, population, "enroll", condition))


@cached_by_hash
def _run_set(
    speech_directory: Path, set_name: str, model: Model, model_hash: str, conditions: list[Condition]
) -> list[Trials]:
    results = []
    get_probes = functools.cache(
        lambda test: encode_recordings(model, read_speech(speech_directory, set_name, "test", test))
    )
    for enrollment, test in conditions:
        speaker_models = enroll_set(speech_directory, get_population(set_name), model, model_hash, enrollment)
        probes = get_probes(test)
        # Joined or cut recordings take the trials of the speaker's first original ones.
        sampled = list_files(speech_directory, set_name, "enroll", is_sampled=(enrollment, test) != REAL)
        pairs = [
            (claim, name, index)
            for claim, name, index in read_pairs(speech_directory, set_name, test)
            if claim in sampled and name in sampled and index < len(probes[name])
        ]
        results.append(run_trials(model, set_name, (enrollment, test), speaker_models, probes, pairs))
    return results


def fit_with_held_out[T: (Trials, StreamTrials)](
    grid: Sequence[T], fit: Callable[[list[T], str | None], Calibration]
) -> dict[str | None, Calibration]:
    """Return, for each population, `fit` on the trials of all others. The key None has the fit on all populations."""
    usable = [trials for trials in grid if TEST_MICROPHONE not in trials.conditions]
    return {
        population: fit([trials for trials in usable if get_population(trials.group) != population], population)
        for population in (None, *dict.fromkeys(map(get_population, SETS)))
    }

"""The paper's speaker verifier, reconstructed on a set of recordings whose features are extracted once."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from speakerver import parallel
from speakerver.arrays import BoolArray, FloatArray, IntArray
from speakerver.audio.clip import Clip
from speakerver.audio.waveform import DecodeOptions
from speakerver.datasets.speakers import find_speakers
from speakerver.encoders.base import FrontEnd
from speakerver.encoders.continuants import CLASS_COUNT, Continuants
from speakerver.enrollment.training import extract_training_features
from speakerver.errors import InputError
from speakerver.evaluation.metrics.rates import eer
from speakerver.evaluation.protocol import leakage
from speakerver.evaluation.protocol.planning import Experiment, plan_experiment
from speakerver.features import vad
from speakerver.features.spectrum import create_mel_filters
from speakerver.features.vad import Segment, select_evenly_spaced
from speakerver.mlp import Job, Network
from speakerver.models.model import Model

_MAX_SEGMENTS = 40


class SteadyContinuants(Continuants):
    """A front end that keeps the voiced frames with the least spectral change, as in vowels and nasals."""

    def extract(self, segment: Segment) -> FloatArray:
        frames = super().extract(segment)
        change = np.square(np.roll(frames, 2, 0) - np.roll(frames, -2, 0)).mean(1)
        return frames[change <= np.quantile(change, self.arrays["steady"].item())]


@dataclass(frozen=True)
class System:
    """The front end, background and settings that turn a speaker's recordings into training jobs."""

    front_end: FrontEnd
    negatives: Sequence[FloatArray] = ()  # by group
    hidden: int = 2
    augmentations: Sequence[str] = ()
    max_vectors: int = 1500

    @classmethod
    def from_model(cls, model: Model) -> System:
        config = model.config
        return cls(
            model.front_end, model.background_vectors, config.hidden_size, config.augmentations, config.max_vectors
        )

    def extract_enrollment_features(self, clips: Sequence[Clip]) -> FloatArray | None:
        """Return shuffled feature vectors, or None if `clips` contain no speech."""
        if not (segments := [segment for clip in clips for segment in _detect_segments(clip)]):
            return None
        rng, segments = np.random.default_rng(0), _select_items(segments, _MAX_SEGMENTS)
        features = extract_training_features(self.front_end.extract, segments, self.augmentations, rng)
        return rng.permutation(features)[: self.max_vectors]

    def extract_test_groups(self, clip: Clip) -> list[FloatArray]:
        if not (features := [self.front_end.extract(segment) for segment in _detect_segments(clip)]):
            return [vectors[:0] for vectors in self.negatives]
        return self.front_end.compute_groups(np.concatenate(features))

    def create_problems(self, speakers: Sequence[FloatArray]) -> list[Problem]:
        """Return a problem for each speaker and each feature group that has positive and negative vectors."""
        return [
            Problem(speaker, group, np.vstack([positives, negatives], dtype=np.float32), len(positives), self.hidden)
            for speaker, features in enumerate(speakers)
            for group, (positives, negatives) in enumerate(
                zip(self.front_end.compute_groups(features), self.negatives, strict=True)
            )
            if len(positives) and len(negatives)
        ]


@dataclass(frozen=True, eq=False)
class Problem:
    """One network's training set: `positive_count` target speaker vectors, followed by background vectors."""

    speaker: int
    group: int
    vectors: FloatArray
    positive_count: int
    hidden: int

    def create_job(self, seed: int) -> Job:
        rng = np.random.default_rng([seed, self.speaker, self.group])
        network = Network.random(self.vectors.shape[1], self.hidden, 1, rng)
        labels = (np.arange(len(self.vectors)) < self.positive_count).astype(np.int32)
        return Job(network, self.vectors, labels, int(rng.integers(2**63)), alternate=True)


@dataclass(frozen=True)
class Reconstruction:
    """The configuration of a 2004-style system, fitted to a few speakers of the dataset. The defaults converge."""

    max_frequency: float = 7600
    steady: float = 0.5  # the fraction of voiced frames to keep
    background: int = 10  # the number of background speakers, capped at a third of the dataset's
    negatives: int = 600  # the maximum number of background vectors per sound class

    def fit(self, speakers: Sequence[Sequence[Clip]], scheduler: str | None) -> System:
        settings = {"voiced": np.array(0.2), "steady": np.array(self.steady)}
        filters = create_mel_filters(50, 60, self.max_frequency)
        unfitted = System(SteadyContinuants(Continuants.create_unfitted().arrays | settings | {"filters": filters}))
        extracted = parallel.map_items(System.extract_enrollment_features, unfitted, speakers, scheduler=scheduler)
        features = [matrix for matrix in extracted if matrix is not None]
        if sum(map(len, features)) < CLASS_COUNT:
            raise InputError("the background speakers have too little usable speech")
        front_end = unfitted.front_end.fit(features)
        groups = front_end.compute_groups(np.random.default_rng(0).permutation(np.concatenate(features)))
        return System(front_end, [vectors[: self.negatives] for vectors in groups])


@dataclass(frozen=True, eq=False)
class SpeechStudy:
    """Each claimed speaker's networks, tested by the EER of the mean output over a recording's frames."""

    rates: ClassVar[Sequence[float]] = (0.05, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0)
    epoch_limit: ClassVar[int] = 2000

    name: str
    problems: list[Problem]
    tests: list[FloatArray]  # the frames of all test recordings, by group
    recording_indices: list[IntArray]  # each frame's recording, by group
    frame_counts: IntArray  # by recording
    claimed: IntArray  # by trial, as are `recording` and `is_target`
    recording: IntArray
    is_target: BoolArray

    @property
    def size(self) -> str:
        speakers, targets = len({problem.speaker for problem in self.problems}), self.is_target.sum()
        trials = f"{targets:,} target and {len(self.is_target) - targets:,} nontarget trials"
        return f"{speakers} speakers, {len(self.problems)} networks, {trials}"

    def create_jobs(self, seed: int) -> list[Job]:
        return [problem.create_job(seed) for problem in self.problems]

    def get_bootstrap_units(self, seed: int) -> IntArray:
        return np.array([problem.speaker for problem in self.problems])

    def compute_test_error(self, networks: Sequence[Network]) -> float:
        sums = np.zeros((max(int(self.claimed.max()), self.problems[-1].speaker) + 1, len(self.frame_counts)))
        for problem, network in zip(self.problems, networks, strict=True):
            outputs = network.outputs(self.tests[problem.group])[:, 0]
            sums[problem.speaker] += np.bincount(self.recording_indices[problem.group], outputs, len(self.frame_counts))
        mean_outputs = np.where(self.frame_counts, sums / np.maximum(self.frame_counts, 1), -np.inf)
        scores = mean_outputs[self.claimed, self.recording]
        return eer(scores[self.is_target], scores[~self.is_target])


def prepare_study(
    source: Path, config: Reconstruction | Model, max_speakers: int, scheduler: str | None
) -> SpeechStudy:
    """Build a study of the trials that `evaluate` would run, for `max_speakers` evenly spaced in name order."""
    experiment = plan_experiment(source)
    claims, names = experiment.claims, sorted(experiment.claims.speakers)
    if isinstance(config, Model):
        system, usable = System.from_model(config), np.ones(len(experiment.is_target), bool)
    else:
        if len(names) < 3 or claims.is_pair_list:
            raise InputError(f"{source}: a background needs three speakers or more, identified by name; or use `model`")
        background = _select_items(names, min(config.background, len(names) // 3))
        system = config.fit([experiment.enrollment[name] for name in background], scheduler)
        names, usable = sorted(set(names) - set(background)), _find_non_background_trials(experiment, background)
    selected_names = _select_items(names, max_speakers)
    enrollments = [experiment.enrollment[name] for name in selected_names]
    extracted = parallel.map_items(System.extract_enrollment_features, system, enrollments, scheduler=scheduler)
    speakers = {
        name: features for name, features in zip(selected_names, extracted, strict=True) if features is not None
    }
    speaker_indices = {name: index for index, name in enumerate(speakers)}
    claimed = np.array([speaker_indices.get(name, -1) for name in claims.speakers])[claims.speaker_indices]
    leakage_result = leakage.find_leakage(experiment.enrollment, claims, DecodeOptions(), scheduler)
    kept = usable & (claimed >= 0) & ~leakage_result.leaked & ~leakage_result.unreadable
    if len(np.unique(experiment.is_target[kept])) < 2:
        raise InputError(f"{source}: too few recordings have usable speech to make target and nontarget trials")
    used, recording = np.unique(claims.recording_indices[kept], return_inverse=True)
    clips = [claims.clips[claims.recordings[code]] for code in used]
    tests = list(parallel.map_items(System.extract_test_groups, system, clips, scheduler=scheduler))
    groups = list(zip(*tests, strict=True))
    return SpeechStudy(
        name=source.resolve().name,
        problems=system.create_problems(list(speakers.values())),
        tests=[np.concatenate(group) for group in groups],
        recording_indices=[np.repeat(np.arange(len(tests)), list(map(len, group))) for group in groups],
        frame_counts=np.array([sum(map(len, test)) for test in tests]),
        claimed=claimed[kept],
        recording=recording,
        is_target=experiment.is_target[kept],
    )


def create_enrollment_jobs(source: Path, model: Model, max_speakers: int, name_pattern: str | None) -> list[Job]:
    """Return the jobs that enroll up to `max_speakers` of `source`. Of an evaluation set, only enroll/ is read."""
    directory = source / "enroll" if (source / "enroll").is_dir() and (source / "test").is_dir() else source
    clips, system = list(find_speakers(directory, name_pattern=name_pattern).values()), System.from_model(model)
    extracted = parallel.map_items(System.extract_enrollment_features, system, _select_items(clips, max_speakers))
    if not (speakers := [features for features in extracted if features is not None]):
        raise InputError(f"{source}: no recording has usable speech")
    return [problem.create_job(0) for problem in system.create_problems(speakers)]


def _select_items[T](items: Sequence[T], max_count: int) -> list[T]:
    return [items[index] for index in select_evenly_spaced(len(items), max_count)]


def _find_non_background_trials(experiment: Experiment, background: Sequence[str]) -> BoolArray:
    """Return a mask of the trials whose recording is of a known non-background speaker.

    The networks train against the background speakers, which would therefore be unrealistically easy impostors.
    """
    claims = experiment.claims
    others = ~np.isin(claims.speakers, background)[claims.speaker_indices]
    return np.isin(claims.recording_indices, claims.recording_indices[experiment.is_target & others])


def _detect_segments(clip: Clip) -> Sequence[Segment]:
    return vad.detect_speech(DecodeOptions().load(clip)).segments

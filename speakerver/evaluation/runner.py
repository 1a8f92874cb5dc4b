"""Enroll and score the trials of an experiment, in a temporary store."""

import tempfile
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path

import numpy as np

from speakerver.arrays import BoolArray, IntArray
from speakerver.audio.clip import Clip
from speakerver.audio.waveform import DecodeOptions
from speakerver.evaluation.lists.records import KINDS, Key, SystemScores, is_of_kind
from speakerver.evaluation.protocol import leakage
from speakerver.evaluation.protocol.issues import DataIssue
from speakerver.evaluation.protocol.planning import Experiment
from speakerver.evaluation.protocol.prompts import PromptPlan
from speakerver.evaluation.report.findings import EnrolledSpeech
from speakerver.evaluation.scoring import TrialResults, score_in_store, score_pairs
from speakerver.models.calibration import DEFAULT_FAR
from speakerver.models.model import Model
from speakerver.operations.enrollment import create_requests, enroll_batch
from speakerver.store.profiles import Store

_OUTLIER_SUFFIX = ": sounds like someone else"  # of a message in `Enrolment.left_out`


@dataclass
class ExperimentRun:
    """`score_trials` fills in `results`, `issues`, and by speaker `enrollment_errors` and `enrolled_speech`."""

    experiment: Experiment
    model: Model
    _: KW_ONLY
    prompts: PromptPlan | None = None
    far: float = DEFAULT_FAR
    auto: bool = False
    channel: int | None = None
    scheduler: str | None = None
    progress: Callable[[str], object] = lambda message: None

    def __post_init__(self) -> None:
        self.results = TrialResults(len(self.experiment.claims))
        self.wrong_prompt_results = TrialResults(len(self.experiment.claims) if self.prompts else 0)
        self.enrollment_errors: dict[str, str] = {}
        self.enrolled_speech: dict[str, EnrolledSpeech] = {}
        self.issues: list[DataIssue] = []
        self._decode_errors: dict[str, str] = {}

    def score_trials(self) -> IntArray:
        """Return the indices of the valid trials: without leakage, with a prompt if needed, and with a profile."""
        claims, options = self.experiment.claims, DecodeOptions(channel=self.channel)
        self.progress(f"Checking {len(claims.recordings):,} test recordings against the enrollment audio")
        check = leakage.find_leakage(self.experiment.enrollment, claims, options, self.scheduler)
        duplicates = [f"{test_name} duplicates {clip}" for test_name, clip in check.duplicates]
        self._add_issue("duplicate", "Excluded, for the same audio in enrollment and test", duplicates)
        self._add_issue("unreadable", "Unreadable, and counted as failures to acquire", list(check.errors.values()))
        self._decode_errors = check.errors
        is_valid = ~check.leaked & self._compute_prompt_mask()
        indices = np.flatnonzero(is_valid & ~check.unreadable)
        if claims.is_pair_list:
            self._score_pairs(indices)
        else:
            self._score_in_store(indices)
        return np.flatnonzero(is_valid & self._compute_enrolled_mask())

    def collect_scores(self, indices: IntArray) -> tuple[Key, list[SystemScores]]:
        """Return the key and scores at `indices`. With prompts, each bona fide trial recurs with its wrong prompt."""
        key = self.experiment.key.select(indices)
        scores, accepted = self.results.scores[indices], self.results.accepted[indices]
        if self.prompts:
            is_spoof = is_of_kind(key.kinds, "spoof")
            bona_fide = np.flatnonzero(~is_spoof)
            correct_kinds = np.where(key.is_target, KINDS.index("TC"), KINDS.index("IC"))
            wrong_kinds = np.where(key.is_target, KINDS.index("TW"), KINDS.index("IW"))
            kinds = np.append(np.where(is_spoof, key.kinds, correct_kinds), wrong_kinds[bona_fide])
            key = replace(key.select(np.append(np.arange(len(key)), bona_fide)), kinds=kinds)
            scores = np.append(scores, self.wrong_prompt_results.scores[indices[bona_fide]])
            accepted = np.append(accepted, self.wrong_prompt_results.accepted[indices[bona_fide]])
        return key, [SystemScores(self.model.name, scores, accepted, max(self.results.thresholds, default=np.inf))]

    def collect_undecided_reasons(self) -> dict[str, str]:
        """Return why each recording got no decision. If its trials differ, a target trial gives the reason."""
        claims, is_target = self.experiment.claims, self.experiment.is_target
        trials = sorted(self.results.undecided_reasons.items(), key=lambda item: bool(is_target[item[0]]))
        reasons = {claims.recordings[claims.recording_indices[index]]: reason for index, reason in trials}
        return reasons | self._decode_errors

    def _add_issue(self, code: str, message: str, items: list[str]) -> None:
        if items:
            self.issues.append(DataIssue(code, message, items))

    def _compute_prompt_mask(self) -> BoolArray:
        """Return a mask of the trials that have a prompt or need none, and add an issue for the others."""
        claims = self.experiment.claims
        if not self.prompts:
            return np.ones(len(claims), bool)
        has_prompt = {name: claims.clips[name] in self.prompts.correct for name in claims.recordings}
        self._add_issue(
            "no-transcript",
            "Excluded, for lack of a digit transcript",
            [name for name in has_prompt if not has_prompt[name]],
        )
        return np.array([has_prompt[name] for name in claims.recordings])[claims.recording_indices]

    def _compute_enrolled_mask(self) -> BoolArray:
        claims = self.experiment.claims
        return np.array([name not in self.enrollment_errors for name in claims.speakers])[claims.speaker_indices]

    def _score_pairs(self, indices: IntArray) -> None:
        claims = self.experiment.claims
        groups = score_pairs(self.model, claims, indices, far=self.far, channel=self.channel, scheduler=self.scheduler)
        for count, (name, group_indices, verdicts) in enumerate(groups, 1):
            self.progress(f"Enrolled and scored {count:,} of {len(claims.speakers):,} first recordings")
            if isinstance(verdicts, str):
                self.enrollment_errors[name] = verdicts
            else:
                self.results.record_verdicts(group_indices, verdicts)

    def _score_in_store(self, indices: IntArray) -> None:
        """Enroll all speakers in one store. Profiles are trained independently, so impostors remain unseen."""
        passes: list[tuple[TrialResults, Mapping[Clip, str] | None]] = [(self.results, None)]
        if self.prompts:
            passes = [(self.results, self.prompts.correct), (self.wrong_prompt_results, self.prompts.wrong)]
        with tempfile.TemporaryDirectory(prefix="speakerver-") as directory, Store(Path(directory, "store")) as store:
            self._enroll_speakers(store)
            claims, indices = self.experiment.claims, indices[self._compute_enrolled_mask()[indices]]
            self.progress(f"Scoring {len(passes) * len(indices):,} trials")
            for results, prompts in passes:
                for batch in score_in_store(
                    store,
                    claims,
                    indices,
                    far=self.far,
                    prompts=prompts,
                    channel=self.channel,
                    scheduler=self.scheduler,
                ):
                    results.record_verdicts(*batch)

    def _enroll_speakers(self, store: Store) -> None:
        speakers, enrollments = self.experiment.enrollment, []
        transcripts = self.prompts.transcripts if self.prompts else None
        requests = create_requests(speakers, transcripts, channel=self.channel, auto=self.auto)
        results = enroll_batch(store, self.model, requests, "refuse", self.scheduler)
        for name, result in zip(speakers, results, strict=True):
            enrollments.append(result)
            self.progress(f"Enrolled {len(enrollments):,} of {len(speakers):,} speakers")
            if result.error:
                self.enrollment_errors[name] = result.error
            else:
                self.enrolled_speech[name] = EnrolledSpeech(result.speech_seconds, result.recordings)
        unused = [message for result in enrollments for message in (*result.unreadable, *result.left_out)]
        outliers = [message.removesuffix(_OUTLIER_SUFFIX) for message in unused if message.endswith(_OUTLIER_SUFFIX)]
        unused = [message for message in unused if not message.endswith(_OUTLIER_SUFFIX)]
        self._add_issue("enrollment-unused", "Not used for enrollment", unused)
        self._add_issue("enrollment-outlier", "Not used for enrollment, as the voice differs from the rest", outliers)
        enrolled = [result for result in enrollments if not result.error]
        short = [result.speaker for result in enrolled if not result.enough]
        self._add_issue("short-enrollment", "Enrolled with less speech than recommended", short)
        incomplete = [result.speaker for result in enrolled if self.prompts and result.missing_digits != ""]
        self._add_issue(
            "missing-digits", "Not enrolled with all ten digits, so some prompts get no decision", incomplete
        )

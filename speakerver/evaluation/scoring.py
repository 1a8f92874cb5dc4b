"""Score many trials in bounded memory."""

import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from speakerver import parallel, pipeline
from speakerver.arrays import BoolArray, IntArray
from speakerver.audio.clip import Clip
from speakerver.errors import AudioError
from speakerver.evaluation.lists.records import DECISIONS
from speakerver.evaluation.lists.trials import TrialList
from speakerver.models.model import Model
from speakerver.operations.enrollment import create_requests, enroll_speaker
from speakerver.operations.profile_cache import ProfileCache
from speakerver.operations.scoring import score_trials
from speakerver.results import Verdict
from speakerver.store.profiles import Store

BATCH_SIZE = 100_000


class TrialResults:
    """The score, decision and speech duration of each trial. A trial has no decision until its verdict is recorded."""

    def __init__(self, trial_count: int) -> None:
        self.scores = np.full(trial_count, -np.inf)
        self.decisions = np.full(trial_count, DECISIONS.index("no-decision"), np.int8)
        self.seconds = np.zeros(trial_count)
        self.thresholds: set[float] = set()
        self.undecided_reasons: dict[int, str] = {}  # by trial index

    def record_verdicts(self, indices: IntArray, verdicts: Sequence[Verdict]) -> None:
        self.scores[indices] = [-np.inf if verdict.score is None else verdict.score for verdict in verdicts]
        self.decisions[indices] = [DECISIONS.index(verdict.decision) for verdict in verdicts]
        self.seconds[indices] = [verdict.speech_seconds for verdict in verdicts]
        self.thresholds.update(verdict.threshold for verdict in verdicts)
        for position in np.flatnonzero(np.isneginf(self.scores[indices])).tolist():
            self.undecided_reasons[int(indices[position])] = sys.intern(verdicts[position].reason)

    @property
    def accepted(self) -> BoolArray:
        return self.decisions == DECISIONS.index("accept")

    def count_decisions(self, decision: str) -> int:
        return int(np.count_nonzero(self.decisions == DECISIONS.index(decision)))

    def generate_rows(self, claims: TrialList, indices: IntArray, *, with_decisions: bool) -> Iterator[list[str]]:
        """Yield the score file's row for each trial in `indices`."""
        for index, names in zip(indices, claims.select(indices), strict=True):
            row = [*names, str(self.scores[index])]
            yield [*row, DECISIONS[self.decisions[index]]] if with_decisions else row


def score_in_store(
    store: Store,
    claims: TrialList,
    indices: IntArray,
    *,
    far: float,
    prompts: Mapping[Clip, str] | None = None,
    channel: int | None = None,
    scheduler: str | None = None,
) -> Iterator[tuple[IntArray, list[Verdict]]]:
    """Yield batches of trial indices with their verdicts. A recording's trials share a batch, so it is decoded once."""
    cache = ProfileCache(store)
    codes_by_clip: dict[Clip, int] = {}
    clip_codes = np.array(
        [codes_by_clip.setdefault(claims.clips[name], len(codes_by_clip)) for name in claims.recordings]
    )
    indices = indices[np.argsort(clip_codes[claims.recording_indices[indices]], kind="stable")]
    sorted_codes = clip_codes[claims.recording_indices[indices]]
    for batch in np.split(indices, np.unique(sorted_codes.searchsorted(sorted_codes[BATCH_SIZE::BATCH_SIZE]))):
        if len(batch):
            pairs = [(speaker, claims.clips[recording]) for speaker, recording in claims.select(batch)]
            yield batch, score_trials(cache, pairs, far=far, prompts=prompts, channel=channel, scheduler=scheduler)


def score_pairs(
    model: Model,
    claims: TrialList,
    indices: IntArray,
    *,
    far: float,
    channel: int | None = None,
    scheduler: str | None = None,
) -> Iterator[tuple[str, IntArray, list[Verdict] | str]]:
    """Yield each enrollment recording of a pair list, its trial indices, and their verdicts or the enrollment error."""
    groups = [(name, indices[positions]) for name, positions in claims.select(indices).group_by_speaker()]
    tasks = (
        (claims.clips[name], [claims.clips[test_name] for _, test_name in claims.select(group_indices)])
        for name, group_indices in groups
    )
    for (name, group_indices), result in zip(
        groups, parallel.map_items(_enroll_and_score, (model, far, channel), tasks, scheduler=scheduler), strict=True
    ):
        yield name, group_indices, result


def _enroll_and_score(shared: tuple[Model, float, int | None], task: tuple[Clip, list[Clip]]) -> list[Verdict] | str:
    (model, far, channel), (enrollment_clip, test_clips) = shared, task
    (request,) = create_requests({"the first recording": [enrollment_clip]}, channel=channel)
    with tempfile.TemporaryDirectory(prefix="speakerver-") as directory, Store(Path(directory, "store")) as store:
        try:
            enroll_speaker(store, model, request, "refuse")
        except AudioError as error:
            return str(error)
        claim = ProfileCache(store).get_claim(store.read_entry(request.name), with_digits=False)
    return [
        pipeline.verify_waveform([claim], request.options.load(test_clip), far, None)[0] for test_clip in test_clips
    ]

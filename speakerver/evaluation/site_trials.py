"""Score a site's labeled recordings for `calibrate`."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from speakerver.arrays import BoolArray, FloatArray, IntArray
from speakerver.calibration.site import MIN_TARGET_SPEAKERS, ScoredTrials
from speakerver.errors import InputError
from speakerver.evaluation.lists.records import Key, is_of_kind
from speakerver.evaluation.lists.tables import TrialTable, read_key
from speakerver.evaluation.lists.trials import RecordingFinder
from speakerver.evaluation.metrics.speaker_ids import identify_test_speakers, infer_speaker_ids
from speakerver.evaluation.protocol.planning import Experiment, plan_experiment, read_claims
from speakerver.evaluation.runner import ExperimentRun
from speakerver.evaluation.scoring import TrialResults, score_in_store
from speakerver.models.calibration import DEFAULT_FAR
from speakerver.models.model import Model
from speakerver.models.profile import normalize_name
from speakerver.store.profiles import Store


@dataclass(frozen=True)
class ModelTrials:
    model: Model
    trials: ScoredTrials
    notes: list[str]


def score_site_trials(
    store: Store,
    load_enrollment_model: Callable[[], Model],
    source: Path,
    *,
    enroll: Path | None = None,
    columns: str | None = None,
    name_pattern: str | None = None,
    channel: int | None = None,
    progress: Callable[[str], object] = lambda message: None,
) -> list[ModelTrials]:
    """Return the scored trials of `source`, a trial list or a directory, for each applicable model of `store`.

    A list's speakers are enrolled from `enroll` or from enroll/ next to the list. Without either, it uses the profiles
    in `store`.
    """
    if source.is_file():
        finder = RecordingFinder(source.parent)
        table = read_key(source, columns=columns, is_recording=finder.has_recording)
        if not (table.layout.is_pair_list or enroll or (source.parent / "enroll").is_dir()):
            progress("Scoring the trials")
            return _score_enrolled_speakers(store, table, finder, channel)
    directory, trial_list = (source.parent, source) if source.is_file() else (source, None)
    experiment = plan_experiment(
        directory, trials=trial_list, enroll=enroll, columns=columns, name_pattern=name_pattern
    )
    models = {
        model.hash: model for model in [load_enrollment_model(), *map(store.get_model, store.list_model_hashes())]
    }
    return [score_experiment(experiment, model, channel, progress) for model in models.values()]


def score_experiment(
    experiment: Experiment,
    model: Model,
    channel: int | None = None,
    progress: Callable[[str], object] = lambda message: None,
) -> ModelTrials:
    """Enroll the experiment's speakers in a temporary store, and score its trials by the model's own calibration."""
    run = ExperimentRun(experiment, model.with_site_calibration(None), channel=channel, progress=progress)
    indices = run.score_trials()
    notes = [issue.format_note() for issue in run.issues]
    notes += [f"Not enrolled: {error}" for error in run.enrollment_errors.values()]
    return ModelTrials(model, collect_site_trials(run, indices), notes)


def collect_site_trials(run: ExperimentRun, indices: IntArray) -> ScoredTrials:
    """Return those of the scored trials at `indices` that a calibration is fitted on."""
    experiment = run.experiment
    claims, same_session = experiment.claims, experiment.same_session_speakers
    # Same-session target trials are dropped if enough speakers have cross-session ones.
    if is_cross_session := not same_session or len(claims.speakers) - len(same_session) >= MIN_TARGET_SPEAKERS:
        is_same_session = np.array([name in same_session for name in claims.speakers])[claims.speaker_indices]
        indices = indices[~(is_same_session & experiment.is_target)[indices]]
    return _label_scores(experiment.key, run.results.scores, indices, is_cross_session)


def _score_enrolled_speakers(
    store: Store, table: TrialTable, finder: RecordingFinder, channel: int | None
) -> list[ModelTrials]:
    claims, key = read_claims(table, finder)
    model_hashes = np.array([store.read_info(normalize_name(name)).model_hash for name in claims.speakers])
    models = {model_hash: store.get_model(model_hash) for model_hash in model_hashes.tolist()}
    trial_results = TrialResults(len(claims))
    for batch in score_in_store(store, claims, np.arange(len(claims)), far=DEFAULT_FAR, channel=channel):
        trial_results.record_verdicts(*batch)
    results = []
    for model_hash, model in models.items():
        site = model.site_calibration
        if store.get_model(model_hash).site_calibration != site:
            raise InputError(f"the calibration of {store} changed during scoring; try again")
        scores = (trial_results.scores - site.offset) / site.scale if site else trial_results.scores
        indices = np.flatnonzero((model_hashes == model_hash)[claims.speaker_indices])
        results.append(ModelTrials(model, _label_scores(key, scores, indices, True), []))
    return results


def _label_scores(key: Key, scores: FloatArray, indices: IntArray, is_cross_session: bool) -> ScoredTrials:
    """Return the trials at `indices`, except spoofs. Only the speaker determines the label, so TW is a target."""
    is_target = is_of_kind(key.kinds, "target", "TC", "TW")
    trials = ScoredTrials(scores, is_target, *_identify_speakers(key, is_target), is_cross_session)
    return trials.select(indices[~is_of_kind(key.kinds[indices], "spoof")])


def _identify_speakers(key: Key, is_target: BoolArray) -> tuple[IntArray, IntArray]:
    """Return the IDs of each trial's claimed speaker and test speaker."""
    speaker_ids = infer_speaker_ids(key)
    assert speaker_ids, "a key with claims has names"
    return speaker_ids.claimed_ids, identify_test_speakers(key, speaker_ids, is_target).test_ids

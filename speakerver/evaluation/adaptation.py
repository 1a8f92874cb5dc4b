"""Adapt a model to a directory of speakers, and estimate the error rates to expect from it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from speakerver import output
from speakerver.adaptation.background import extract_background_features, fit_background, read_speaker_segments
from speakerver.adaptation.conditions import CROP_SECONDS, NOISY, SHORT_ENROLLMENT, TELEPHONE
from speakerver.adaptation.trials import MIN_SECONDS, SpeakerSplit, run_conditions, split_speaker_segments
from speakerver.audio.clip import Clip
from speakerver.audio.waveform import DecodeOptions
from speakerver.calibration.fitting import fit_calibration
from speakerver.calibration.site import (
    MIN_TARGET_SPEAKERS,
    Decisions,
    ScoredTrials,
    cross_validate,
    decide_trials,
    fit_site_calibration,
)
from speakerver.calibration.trials import AS_RECORDED, Trials
from speakerver.datasets.speakers import find_speakers
from speakerver.encoders.pretrained import PretrainedEncoder
from speakerver.errors import InputError
from speakerver.evaluation.protocol.splitting import find_multi_session_speakers, split_speakers
from speakerver.evaluation.site_rates import SiteRates, measure_site_rates
from speakerver.features.vad import Speech, select_evenly_spaced
from speakerver.models.calibration import DEFAULT_FAR, Calibration
from speakerver.models.config import PRETRAINED_ENCODER_CONFIG
from speakerver.models.model import DEFAULT, LARGE, Model
from speakerver.models.registry import resolve_model

MIN_SPEAKERS = 12

_MAX_TRIAL_SPEAKERS = 60
_CONDITIONS = [  # of the enrollment, and of the test
    *((condition, condition) for condition in (AS_RECORDED, TELEPHONE, NOISY)),
    *((AS_RECORDED, condition) for condition in (*CROP_SECONDS, TELEPHONE, NOISY)),
    (SHORT_ENROLLMENT, AS_RECORDED),
]


@dataclass(frozen=True)
class AdaptationReport:
    model_hash: str
    speakers: int
    targets: int
    impostors: int
    rates: SiteRates  # cross-validated by speaker, at the default false-accept rate
    unreadable: list[str]


@dataclass(frozen=True)
class _Corpus:
    voices: Mapping[str, Sequence[Speech]]
    trial_voices: Mapping[str, SpeakerSplit]
    is_cross_session: bool
    unreadable: list[str]


def adapt_model(
    directory: Path,
    output_file: Path,
    *,
    model: str | None = None,
    encoder: str | None = None,
    name_pattern: str | None = None,
    channel: int | None = None,
    progress: Callable[[str], object] = lambda message: None,
) -> AdaptationReport:
    """Recalibrate `model` on the speakers in `directory`, and write it to `output_file`.

    Given only an `encoder`, fit a new model on that encoder instead.
    """
    speakers = find_speakers(directory, name_pattern=name_pattern)
    name = (
        f"adapted-{LARGE}" if output_file.stem == LARGE else output_file.stem
    )  # stores identify the large model by name
    base: PretrainedEncoder | Model
    if encoder and model in (None, DEFAULT):
        base = PretrainedEncoder.create_unfitted(encoder)
    else:
        base = resolve_model(model or DEFAULT, encoder)
    progress("Reading the recordings")
    corpus = _read_corpus(speakers, DecodeOptions(channel=channel))
    progress(f"Scoring trials among {len(corpus.trial_voices)} speakers")
    if isinstance(base, Model):
        adapted_model, trials, decisions = _recalibrate_model(base, name, corpus)
    else:
        adapted_model, trials, decisions = _fit_new_model(base, name, corpus)
    rates, target_count = measure_site_rates(trials, decisions), int(trials.is_target.sum())
    with output.write_atomically(output_file, output.MODEL) as temporary_file:
        temporary_file.write_bytes(adapted_model.data)
    return AdaptationReport(
        adapted_model.hash,
        len(corpus.voices),
        target_count,
        len(trials.scores) - target_count,
        rates,
        corpus.unreadable,
    )


def _read_corpus(speakers: Mapping[str, list[Clip]], options: DecodeOptions) -> _Corpus:
    """Read and split the speakers. If enough have several sessions, the others get only nontarget trials."""
    voices, unreadable = read_speaker_segments(speakers, options)
    multi_session = _limit_speakers({name: speakers[name] for name in sorted(find_multi_session_speakers(speakers))})
    enrollments, tests = (
        read_speaker_segments(subset, options)[0] for subset in split_speakers(multi_session, seed=0)[:2]
    )
    trial_voices = {name: SpeakerSplit(enrollments[name], tests[name]) for name in enrollments if name in tests}
    is_cross_session = len(trial_voices) >= MIN_TARGET_SPEAKERS
    other_voices = {name: voice for name, voice in split_speaker_segments(voices).items() if name not in trial_voices}
    for name, voice in _limit_speakers(other_voices, _MAX_TRIAL_SPEAKERS - len(trial_voices)).items():
        trial_voices[name] = replace(voice, has_target_trials=not is_cross_session)
    if len(trial_voices) < MIN_SPEAKERS:
        raise InputError(
            f"adapting needs {MIN_SPEAKERS} speakers with {MIN_SECONDS:g} s of speech each; found {len(trial_voices)}"
        )
    return _Corpus(voices, trial_voices, is_cross_session, unreadable)


def _limit_speakers[T](speakers: Mapping[str, T], max_count: int = _MAX_TRIAL_SPEAKERS) -> dict[str, T]:
    items = list(speakers.items())
    return dict(items[index] for index in select_evenly_spaced(len(items), max_count))


def _recalibrate_model(model: Model, name: str, corpus: _Corpus) -> tuple[Model, ScoredTrials, Decisions]:
    """Refit only the calibration. A site's few speakers in the background lower target and nontarget scores alike."""
    (as_recorded,) = run_conditions(model, "", corpus.trial_voices, _CONDITIONS[:1])
    trials = _score_trials(as_recorded, model.calibration, corpus.is_cross_session)
    site = fit_site_calibration(trials, model.calibration, DEFAULT_FAR)
    adapted_model = model.with_calibration(site.apply(model.calibration), name)
    return adapted_model, trials, cross_validate(trials, model.calibration, DEFAULT_FAR)


def _fit_new_model(encoder: PretrainedEncoder, name: str, corpus: _Corpus) -> tuple[Model, ScoredTrials, Decisions]:
    """Cross-validate in two folds: each is scored and decided with the other's background and calibration."""
    features = extract_background_features(encoder, PRETRAINED_ENCODER_CONFIG.augmentations, corpus.voices)
    folds = []
    for fold_index in range(2):
        held_out = dict(list(corpus.trial_voices.items())[fold_index::2])
        other_features = [rows for speaker, rows in features.items() if speaker not in held_out]
        model = fit_background(name, encoder, PRETRAINED_ENCODER_CONFIG, other_features)
        folds.append(run_conditions(model, f"fold {fold_index}", held_out, _CONDITIONS))
    fold_trials, fold_decisions = [], []
    for fold_index, conditions in enumerate(folds):
        calibration = _fit_full_calibration(folds[1 - fold_index], corpus.is_cross_session)
        trials = _score_trials(conditions[0], calibration, corpus.is_cross_session)
        speakers = 2 * trials.claimed_speakers + fold_index, 2 * trials.test_speakers + fold_index
        fold_trials.append((trials.scores, trials.is_target, *speakers))
        fold_decisions.append(decide_trials(trials.scores, calibration, None, DEFAULT_FAR))
    scores, is_target, claimed_speakers, test_speakers = map(np.concatenate, zip(*fold_trials, strict=True))
    model = fit_background(name, encoder, PRETRAINED_ENCODER_CONFIG, list(features.values()))
    return (
        model.with_calibration(_fit_full_calibration([*folds[0], *folds[1]], corpus.is_cross_session)),
        ScoredTrials(scores, is_target, claimed_speakers, test_speakers, corpus.is_cross_session),
        Decisions(*map(np.concatenate, zip(*fold_decisions, strict=True))),
    )


def _fit_full_calibration(conditions: Sequence[Trials], is_cross_session: bool) -> Calibration:
    """Fit all calibration weights. Same-session target trials count only if enrollment and test conditions differ."""
    usable_trials = [
        trials if is_cross_session or len(set(trials.conditions)) > 1 else _drop_targets(trials)
        for trials in conditions
        if not trials.is_target.all()
    ]
    return fit_calibration(usable_trials)


def _drop_targets(trials: Trials) -> Trials:
    is_nontarget = ~trials.is_target
    return replace(
        trials,
        features={name: values[is_nontarget] for name, values in trials.features.items()},
        claimed_speakers=trials.claimed_speakers[is_nontarget],
        test_speakers=trials.test_speakers[is_nontarget],
        recordings=trials.recordings[is_nontarget],
    )


def _score_trials(trials: Trials, calibration: Calibration, is_cross_session: bool) -> ScoredTrials:
    if trials.is_target.all():
        raise InputError("too few recordings contain speech to form nontarget trials")
    scores = calibration.compute_llr(trials.features)
    return ScoredTrials(scores, trials.is_target, trials.claimed_speakers, trials.test_speakers, is_cross_session)

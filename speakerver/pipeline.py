"""The path from audio to a decision. Files, streams, identification, trial lists and the service all call it.

audio → speech → features → encoder → speaker MLPs → score normalization → calibration → decision
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from speakerver import decision, parallel
from speakerver.arrays import FloatArray, normalize_l2
from speakerver.backends.diarization import split_speakers
from speakerver.backends.gallery import Gallery
from speakerver.backends.mlp import compute_group_scores
from speakerver.backends.normalization import compute_normalization_features, compute_quality_features
from speakerver.backends.probe import Probe
from speakerver.backends.speakers import SpeakerBatch
from speakerver.decision import Claim, Utterance, WatchlistCheck
from speakerver.features import vad
from speakerver.features.quality import measure_quality
from speakerver.models.calibration import Calibration, CalibrationFeatures
from speakerver.models.cohort import compute_cohort_statistics
from speakerver.models.model import Model
from speakerver.models.speech_detector import get_speech_detector, remove_non_speech
from speakerver.results import Candidate, Identification, Verdict, round_score

_log = logging.getLogger("speakerver.score")

MIN_SPEECH_FRACTION = 0.25  # a speaker with less of a recording's speech cannot be accepted


def verify_waveform(claims: Sequence[Claim], waveform: FloatArray, far: float, prompt: str | None) -> list[Verdict]:
    """Return a verdict for each claim on `waveform` (mono, 16 kHz). The encoders of each model run once."""
    verdicts = {}
    for model_hash, model in {claim.model.hash: claim.model for claim in claims}.items():
        model_claims = {index: claim for index, claim in enumerate(claims) if claim.model.hash == model_hash}
        speakers = SpeakerBatch.concatenate([claim.speaker for claim in model_claims.values()])
        utterances = separate_speakers(model, analyze_waveform(model, waveform))
        scores = np.array([score_probe(model, speakers, utterance.probe) for utterance in utterances])
        threshold = model.calibration.compute_identification_threshold(far, len(utterances))
        best_matches = zip(model_claims.items(), scores.argmax(0).tolist(), scores.max(0).tolist(), strict=True)
        for (index, claim), best, score in best_matches:
            verdicts[index] = decision.decide_claim(claim, utterances[best], score, threshold, prompt)
    return [verdicts[index] for index in range(len(claims))]


def analyze_waveform(model: Model, waveform: FloatArray) -> Utterance:
    """Audio → speech: energy-based VAD finds segments, and the speech detector drops those with other sounds."""
    speech = vad.detect_speech(waveform)
    encoders = [model.encoder.embed_segment] if model.encoder else []
    encoders.append(get_speech_detector(model).extract)
    parallel.fill_caches([partial(encode, segment) for encode in encoders for segment in speech.segments])
    speech = remove_non_speech(model, speech)
    return Utterance(waveform, speech, encode_speech(model, speech))


def separate_speakers(model: Model, utterance: Utterance) -> list[Utterance]:
    """Diarization: an utterance for each speaker who has at least `MIN_SPEECH_FRACTION` of the speech."""
    if len(tracks := split_speakers(model, utterance.waveform, utterance.speech)) == 1:
        return [utterance]
    first, second = (Utterance(waveform, speech, encode_speech(model, speech)) for waveform, speech in tracks)
    return [
        replace(speaker, other_speaker=other, unscored_waveform=other.waveform)
        for speaker, other in ((first, second), (second, first))
        if speaker.speech.seconds >= MIN_SPEECH_FRACTION * utterance.speech.seconds
    ]


def encode_speech(model: Model, speech: vad.Speech) -> Probe | None:
    """Speech → features → encoder: all that is independent of the claim. Returns None without a speech segment."""
    if not (speech := remove_non_speech(model, speech)).segments:
        return None
    frames = [model.front_end.extract(segment)[:: model.config.test_step] for segment in speech.segments]
    groups, index = model.front_end.compute_groups(np.concatenate(frames)), model.config.embedding_group
    front_end_embedding = embedding = None if index is None else normalize_l2(groups[index].mean(0))
    cohort_statistics = None
    if model.cohort is not None and front_end_embedding is not None:
        cohort_statistics = compute_cohort_statistics(model.cohort, front_end_embedding)
    if model.encoder:
        embedding = normalize_l2(model.encoder.compute_mean_embedding(speech.segments))
    return Probe(speech, groups, measure_quality(speech), front_end_embedding, embedding, cohort_statistics)


def compute_features(model: Model, speakers: SpeakerBatch, probe: Probe) -> CalibrationFeatures:
    """Speaker MLPs → score normalization: the inputs of the calibration, for each of `speakers`."""
    ensembles = [speaker.ensembles for speaker in speakers.speaker_models]
    group_scores = compute_group_scores(model.config, ensembles, probe.groups)
    mlp_scores = dict(zip(model.config.score_names, group_scores.T, strict=True))
    if model.is_outdated:
        from speakerver.released.measures import compute_measures

        return compute_measures(model, speakers, probe, mlp_scores)
    return (
        {f"mlp_{name}": scores for name, scores in mlp_scores.items()}
        | compute_normalization_features(model, speakers, probe)
        | compute_quality_features(speakers.qualities, probe.quality)
    )


def score_probe(model: Model, speakers: SpeakerBatch, probe: Probe | None) -> FloatArray:
    """The natural-log likelihood ratio of each of `speakers`, or -inf without a probe."""
    scores = calibrate_features(model.calibration, compute_features(model, speakers, probe)) if probe else -np.inf
    return np.broadcast_to(scores, len(speakers.names))


def calibrate_features(calibration: Calibration, features: CalibrationFeatures) -> FloatArray:
    """Calibration: the weighted sum of `features`. The terms of a single trial are logged for `verify --explain`."""
    scores = calibration.compute_llr(features)
    if scores.size == 1 and _log.isEnabledFor(logging.DEBUG):
        for name, value in calibration.compute_contributions(features).items():
            _log.debug("%+8.2f  %s", value.item(), name)
    return scores


def identify_waveform(
    galleries: Sequence[Gallery],
    waveform: FloatArray,
    far: float,
    top: int,
    match_watchlist: WatchlistCheck | None = None,
) -> Identification:
    """Rank the `top` speakers of all galleries. `far` holds for all of them, and all speakers of `waveform`."""
    enrolled_count, results = sum(gallery.speaker_count for gallery in galleries), []
    for gallery in galleries:
        model = gallery.model
        utterances = separate_speakers(model, analyze_waveform(model, waveform))
        threshold = model.calibration.compute_identification_threshold(far, enrolled_count * len(utterances))
        for utterance in utterances:
            ranking = []
            if utterance.probe and (speakers := gallery.select_shortlist(utterance.probe, top)):
                scores = score_probe(model, speakers, utterance.probe)
                indices = np.argsort(scores)[::-1][:top]
                ranking = [Candidate(speakers.names[index], round_score(scores[index])) for index in indices]
            results.append(decision.decide_identity(utterance, ranking, threshold))
    match = decision.check_watchlists(match_watchlist, model, utterance)
    return decision.reject_watchlist_match(decision.merge_identifications(results, top), match)

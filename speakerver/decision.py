"""The checks that turn a score into a verdict: speech, watchlists, voice, digits and replay."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from speakerver.arrays import FloatArray
from speakerver.backends.probe import Probe
from speakerver.backends.speakers import SpeakerBatch
from speakerver.features.quality import compute_inverse_duration
from speakerver.features.vad import Speech
from speakerver.models.model import Model
from speakerver.models.profile import RECOMMENDED_SECONDS
from speakerver.prompts import DigitModel
from speakerver.results import Candidate, Code, Decision, Identification, Verdict, WatchlistMatch, round_score

# Beyond these limits, the reason of a rejection suggests a remedy.
_SHORT_SECONDS = 2.0
_HIGH_NOISE_LEVEL = 0.4
_BAND_MISMATCH = 0.5  # between the band losses of the enrollment and of the test

# Takes the hash of the model that analyzed the utterance.
type WatchlistCheck = Callable[[str, Utterance], WatchlistMatch | None]


@dataclass(frozen=True)
class Claim:
    """A claimed speaker, ready for scoring."""

    name: str
    model: Model
    speaker: SpeakerBatch  # of size 1
    digits: DigitModel | None = None
    admit_recording: Callable[[FloatArray, Speech, FloatArray], bool] | None = None  # `ReplayDetector.admit_recording`
    match_watchlist: WatchlistCheck | None = None


@dataclass(frozen=True, eq=False)
class Utterance:
    """One speaker of a test recording, analyzed once for all the claims on it."""

    waveform: FloatArray
    speech: Speech
    probe: Probe | None  # None without speech, and for a stream that was scored in windows
    unscored_waveform: FloatArray = field(default_factory=lambda: np.zeros(0, np.float32))  # the rest of the audio
    other_speaker: Utterance | None = None  # if the recording holds two speakers
    watchlist_matches: dict[WatchlistCheck, WatchlistMatch | None] = field(default_factory=dict, init=False)  # a cache

    @property
    def speaker_count(self) -> int:
        return 2 if self.other_speaker else 1


class CheckResult(NamedTuple):
    decision: Decision
    code: Code
    reason: str  # a clause without commas, so that several can be joined


_WATCHLIST_REJECTION = CheckResult("reject", "watchlist-match", "the voice is on a watchlist")


def decide_claim(
    claim: Claim, utterance: Utterance, score: float | None, threshold: float, prompt: str | None = None
) -> Verdict:
    """Run the checks. One that cannot decide withholds `score`; otherwise the first rejection gives the code."""
    score, threshold, match = None if score is None else round_score(score), round_score(threshold), None
    if undecided := check_speech(utterance.speech) or _check_digits_enrolled(claim, prompt):
        score, results = None, [undecided]
    elif match := check_watchlists(claim.match_watchlist, claim.model, utterance):
        # The only result, so that neither the code nor the reason tells a fraudster whether the other checks pass.
        results = [_WATCHLIST_REJECTION]
    else:
        assert score is not None, "an utterance with speech has a score"
        results = [_check_voice(claim, utterance, score, threshold), *_check_digits(claim, utterance, prompt)]
    # Last, because it writes to the replay history, from which rejected attempts must not evict recordings.
    if all(result.decision == "accept" for result in results):
        results += _check_replay(claim, utterance)
    decision, code, _ = next((result for result in results if result.decision != "accept"), results[0])
    seconds, reason = utterance.speech.seconds, _join_reasons(results)
    return Verdict(claim.name, decision, score, threshold, seconds, reason, code, match, utterance.speaker_count)


def decide_identity(utterance: Utterance, ranking: list[Candidate], threshold: float) -> Identification:
    """Accept the first of `ranking` if its score reaches `threshold`."""
    threshold = round_score(threshold)
    decision, code, reason = check_speech(utterance.speech) or (
        CheckResult("accept", "match", "the voice matches")
        if ranking and ranking[0].score >= threshold
        else CheckResult("reject", "voice-mismatch", "nobody enrolled matches the voice")
    )
    speaker = ranking[0].speaker if decision == "accept" else None
    return Identification(
        speaker, decision, ranking, threshold, utterance.speech.seconds, reason, code, None, utterance.speaker_count
    )


def reject_watchlist_match(identification: Identification, match: WatchlistMatch | None) -> Identification:
    """Return `identification`, rejected if there is a `match`. The ranking remains."""
    if match is None:
        return identification
    decision, code, reason = _WATCHLIST_REJECTION
    return replace(identification, speaker=None, decision=decision, code=code, reason=reason, watchlist_match=match)


def merge_identifications(results: Sequence[Identification], top: int) -> Identification:
    """Merge the results of several models or speakers. Candidates are ranked by their margin over the threshold."""
    ranked = [(candidate, result) for result in results for candidate in result.ranking]
    ranked.sort(key=lambda pair: pair[1].threshold - pair[0].score)
    ranking: dict[str, Candidate] = {}
    for candidate, _ in ranked:
        ranking.setdefault(candidate.speaker, candidate)
    return replace(ranked[0][1], ranking=list(ranking.values())[:top]) if ranked else results[0]


def check_watchlists(check: WatchlistCheck | None, model: Model, utterance: Utterance) -> WatchlistMatch | None:
    """Return the entry that either speaker of the recording matches. It is computed once for all claims."""
    if check is None or utterance.speech.problem:
        return None
    if check not in utterance.watchlist_matches:
        matches = (check(model.hash, speaker) for speaker in (utterance, utterance.other_speaker) if speaker)
        utterance.watchlist_matches[check] = next(filter(None, matches), None)
    return utterance.watchlist_matches[check]


def check_speech(speech: Speech) -> CheckResult | None:
    if speech.problem:
        return CheckResult("no-decision", "not-enough-speech", f"not enough usable speech: {speech.problem}")
    return None


def _check_digits_enrolled(claim: Claim, prompt: str | None) -> CheckResult | None:
    missing_digits = set(prompt or "") & set(claim.digits.missing_digits) if claim.digits else set(prompt or "")
    if missing_digits:
        reason = "the prompt needs digits that were never enrolled for this speaker"
        return CheckResult("no-decision", "digits-not-enrolled", f"{reason}: {' '.join(sorted(missing_digits))}")
    return None


def _check_voice(claim: Claim, utterance: Utterance, score: float, threshold: float) -> CheckResult:
    if score >= threshold:
        return CheckResult("accept", "match", "the voice matches")
    advice = " or ".join(_list_remedies(claim, utterance))
    return CheckResult("reject", "voice-mismatch", "the voice does not match" + f" ({advice} may help)" * bool(advice))


def _list_remedies(claim: Claim, utterance: Utterance) -> Iterator[str]:
    """Yield what would help a target speaker. No remedy depends on the score, so the reason does not leak it."""
    enrollment = claim.speaker.speaker_models[0].quality
    if utterance.speech.seconds < _SHORT_SECONDS:
        yield "more speech"
    if utterance.probe:
        test = utterance.probe.quality
        if test.noise_level >= _HIGH_NOISE_LEVEL:
            yield "less background noise"
        differences = test.high_band_loss - enrollment.high_band_loss, test.low_band_loss - enrollment.low_band_loss
        if max(map(abs, differences)) >= _BAND_MISMATCH:
            yield "enrolling on this line or device"
    if enrollment.inverse_duration > compute_inverse_duration(RECOMMENDED_SECONDS):
        yield "enrolling more speech"
    if claim.model.is_outdated:
        yield "enrolling again with 'speakerver upgrade'"


def _check_digits(claim: Claim, utterance: Utterance, prompt: str | None) -> list[CheckResult]:
    if prompt is None:
        return []
    if claim.digits and claim.digits.check_prompt(utterance.waveform, prompt, claim.model.config.digits).passed:
        return [CheckResult("accept", "match", "the digits are those prompted")]
    return [CheckResult("reject", "wrong-digits", "the digits are not those prompted")]


def _check_replay(claim: Claim, utterance: Utterance) -> list[CheckResult]:
    admit = claim.admit_recording
    if admit is None or admit(utterance.waveform, utterance.speech, utterance.unscored_waveform):
        return []
    return [CheckResult("reject", "heard-before", "the recording was heard before")]


def _join_reasons(results: Sequence[CheckResult]) -> str:
    return results[0].reason + "".join(
        f", {'and' if current.decision == previous.decision else 'but'} {current.reason}"
        for previous, current in itertools.pairwise(results)
    )

"""The CPU-intensive steps of a stream. Tasks and results can be pickled, so a worker process can run them."""

from dataclasses import dataclass, field, replace

import numpy as np

from speakerver import decision, pipeline
from speakerver.arrays import FloatArray
from speakerver.audio import SAMPLE_RATE
from speakerver.audio.waveform import preprocess_waveform
from speakerver.decision import Claim, Utterance
from speakerver.features import vad
from speakerver.features.spectrum import HOP
from speakerver.models.model import Model
from speakerver.models.site_calibration import SiteCalibration
from speakerver.prompts import PromptCheckResult
from speakerver.results import Verdict
from speakerver.streaming.accumulator import ScoreAccumulator
from speakerver.streaming.non_speech import split_non_speech

# The next task classifies the end of the window again, because a word or a note may have only just begun there.
_OVERLAP_SAMPLES = int(0.6 * SAMPLE_RATE)
_CLEAN_DYNAMIC_RANGE_DB = 55


@dataclass(frozen=True)
class VadState:
    """The progress of speech/non-speech classification in the open window."""

    final_sample_count: int = 0  # these samples are not classified again
    in_speech: bool | None = None  # the class of the last sound among them; None before the first sound


@dataclass(frozen=True, eq=False)
class PartialResult:
    """The result of an analysis task on the open window."""

    speech_seconds: float
    vad_state: VadState
    remaining_samples: FloatArray | None  # the window without its non-speech, or None if nothing was removed
    accumulator: ScoreAccumulator = field(default_factory=ScoreAccumulator)  # empty unless the voice was scored
    prompt_check: PromptCheckResult | None = None


@dataclass(frozen=True, eq=False)
class SpeechDetectionTask:
    """Removes non-speech from `samples`, the open window, and measures the duration of the remaining speech."""

    samples: FloatArray
    vad_state: VadState

    def run(self, claim: Claim) -> PartialResult:
        result, waveform, speech = self._detect_speech(claim.model)
        return self._extend_result(result, claim, waveform, speech)

    def measure_speech(self, model: Model) -> PartialResult:
        """Run only the speech detection, which requires no profile."""
        return self._detect_speech(model)[0]

    def _detect_speech(self, model: Model) -> tuple[PartialResult, FloatArray, vad.Speech]:
        start, in_speech = self.vad_state.final_sample_count, self.vad_state.in_speech
        split = split_non_speech(
            model, self.samples[start:], after_speech=in_speech, favor_speech=not isinstance(self, ScoringTask)
        )
        samples = np.append(self.samples[:start], split.speech)
        waveform = preprocess_waveform(samples.copy())
        speech = vad.detect_speech(waveform)
        if len(split.trailing_non_speech):
            samples = samples if speech.segments else samples[:0]
            vad_state = VadState(len(samples), False)
        else:
            vad_state = VadState(max(start, len(samples) - _OVERLAP_SAMPLES), split.has_speech or in_speech)
        samples = np.append(samples, split.trailing_non_speech[-_OVERLAP_SAMPLES:])
        seconds = speech.seconds if speech.segments else 0.0
        result = PartialResult(seconds, vad_state, samples if len(samples) < len(self.samples) else None)
        return result, waveform, speech

    def _extend_result(
        self, result: PartialResult, claim: Claim, waveform: FloatArray, speech: vad.Speech
    ) -> PartialResult:
        """Return `result` with the fields that a subclass computes from the detected `speech`."""
        return result


@dataclass(frozen=True, eq=False)
class ScoringTask(SpeechDetectionTask):
    """Also computes the calibration features, if the window has at least `min_seconds` of speech."""

    min_seconds: float

    def _extend_result(
        self, result: PartialResult, claim: Claim, waveform: FloatArray, speech: vad.Speech
    ) -> PartialResult:
        if result.speech_seconds < self.min_seconds or not (probe := pipeline.encode_speech(claim.model, speech)):
            return result
        # A window that ends in mid-sentence has too few quiet frames, so clean speech would be calibrated as noisy.
        if probe.quality.noise_level and vad.compute_dynamic_range(waveform) > _CLEAN_DYNAMIC_RANGE_DB:
            probe = replace(probe, quality=probe.quality._replace(noise_level=0.0))
        features = pipeline.compute_features(claim.model, claim.speaker, probe)
        return replace(result, accumulator=ScoreAccumulator(speech.seconds, features))


@dataclass(frozen=True, eq=False)
class DigitTask(SpeechDetectionTask):
    """Also checks whether `prompt` is complete. The result controls endpointing only, never the verdict."""

    prompt: str
    threshold: float

    def _extend_result(
        self, result: PartialResult, claim: Claim, waveform: FloatArray, speech: vad.Speech
    ) -> PartialResult:
        if claim.digits is None or not speech.segments:
            return result
        check = claim.digits.check_prompt(waveform, self.prompt, claim.model.config.digits)
        if check.passed and not check.is_prefix:
            # The other checks must pass too, or an early endpoint would tell a rejected caller which ones did.
            utterance = Utterance(waveform, speech, pipeline.encode_speech(claim.model, speech))
            passed = pipeline.score_probe(claim.model, claim.speaker, utterance.probe).item() >= self.threshold
            is_listed = decision.check_watchlists(claim.match_watchlist, claim.model, utterance)
            check = replace(check, passed=passed and not is_listed)
        return replace(result, prompt_check=check)


@dataclass(frozen=True, eq=False)
class DecisionTask:
    """Runs all checks. The score comes from `accumulator` or, if that is None, from `samples` as for a file."""

    samples: FloatArray
    threshold: float
    prompt: str | None = None
    accumulator: ScoreAccumulator | None = None
    window_ends: tuple[int, ...] = ()  # the indices in `samples` at which closed windows end
    # Audio after `samples`. An acceptance adds it to the replay history.
    unscored_samples: FloatArray = field(default_factory=lambda: np.zeros(0, np.float32))
    site_calibration: SiteCalibration | None = None  # that of `threshold`; the store's may have changed since

    def run(self, claim: Claim) -> Verdict:
        claim = replace(claim, model=claim.model.with_site_calibration(self.site_calibration))
        windows = [preprocess_waveform(part.copy()) for part in np.split(self.samples, self.window_ends) if len(part)]
        unscored_waveform = preprocess_waveform(self.unscored_samples.copy())
        if self.accumulator is None and windows:
            utterance = replace(pipeline.analyze_waveform(claim.model, windows[0]), unscored_waveform=unscored_waveform)
            score = pipeline.score_probe(claim.model, claim.speaker, utterance.probe).item()
            return decision.decide_claim(claim, utterance, score, self.threshold, self.prompt)
        accumulator, calibration = self.accumulator or ScoreAccumulator(), claim.model.calibration.stream_calibration
        utterance = replace(join_windows(windows, accumulator.seconds), unscored_waveform=unscored_waveform)
        score = (
            pipeline.calibrate_features(calibration, accumulator.features).item() if accumulator.seconds else -np.inf
        )
        return decision.decide_claim(claim, utterance, score, self.threshold)


def join_windows(windows: list[FloatArray], speech_seconds: float) -> Utterance:
    """Return the utterance of `windows` that were scored separately. VAD runs on each, as it did for scoring."""
    waveform, segments = np.zeros(0, np.float32), []
    for window in windows:
        for segment in vad.detect_speech(window).segments:
            segment.frame_indices = segment.frame_indices + len(waveform) // HOP
            segments.append(segment)
        waveform = np.append(waveform, window[: len(window) // HOP * HOP])
    problem = None if speech_seconds else "none was detected in the stream"
    return Utterance(waveform, vad.Speech(tuple(segments), speech_seconds, problem), None)


type AnalysisTask = SpeechDetectionTask | DecisionTask
type TaskResult = PartialResult | Verdict

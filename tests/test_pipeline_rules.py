"""The conditions for an acceptance in the pipeline and in `Verifier`. No test depends on a shipped model's scores."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from speakerver import decision, pipeline
from speakerver.audio.waveform import DecodeOptions
from speakerver.decision import Claim
from speakerver.errors import SpeakerChangedError
from speakerver.features.quality import QualityMeasures
from speakerver.features.vad import Speech
from speakerver.models import speech_detector
from speakerver.models.calibration import DEFAULT_FAR, Calibration
from speakerver.models.model import Model
from speakerver.results import Verdict
from speakerver.streaming import analysis
from speakerver.streaming.analysis import VadState

# The thresholds are those at false-accept rates of 0.3, 0.1, 0.01 and 0.001.
CALIBRATION = Calibration({"llr": 1.0}, thresholds=[1.0, 2.0, 4.0, 6.0])
SAMPLES = np.ones(1600, np.float32)
NAME = "synthetic-bass"


@pytest.fixture(scope="module")
def speech_file(demo_directory):
    return demo_directory / "test" / NAME / "00.flac"


@pytest.fixture(scope="module")
def small_model():
    return Model.load("small").with_calibration(CALIBRATION)


@pytest.mark.parametrize(
    ("llr", "digits_pass", "expected_call_count"), [(5.0, True, 1), (3.0, True, 0), (5.0, False, 0)]
)
def test_replay_check_runs_only_after_all_other_checks_accept(
    small_model, speech_file, llr, digits_pass, expected_call_count
):
    """Otherwise rejected attempts would evict accepted recordings from the replay history."""
    calls = []
    speaker = SimpleNamespace(speaker_models=[SimpleNamespace(quality=QualityMeasures(0, 0, 0))])
    digits = SimpleNamespace(missing_digits="", check_prompt=lambda *args: SimpleNamespace(passed=digits_pass))
    utterance = pipeline.analyze_waveform(small_model, DecodeOptions().load(speech_file))
    claim = Claim("ana", small_model, speaker, digits, lambda *args: calls.append(args))
    verdict = decision.decide_claim(claim, utterance, llr, 4.0, "12")
    assert (len(calls), verdict.decision) == (expected_call_count, "reject")


def test_segments_without_speech_are_removed(monkeypatch):
    monkeypatch.setattr(speech_detector, "is_speech", lambda model, segment: segment == "speech")
    assert speech_detector.remove_non_speech(None, Speech(("music", "speech"), 8.0)) == Speech(("speech",), 4.0)
    assert pipeline.encode_speech(None, Speech(("music",), 4.0)) is None


@pytest.mark.parametrize("operation", ["verify", "score", "identify"])
@pytest.mark.parametrize("change", ["delete", "replace"])
def test_acceptance_is_withheld_if_profile_changes_during_scoring(
    verifier, speech_file, monkeypatch, operation, change
):
    def accept_after_change(*args):
        if change == "delete":
            verifier.delete(NAME)
        else:
            new_metadata = verifier.store.find_metadata(NAME)._replace(id="new")
            monkeypatch.setattr(verifier.store, "find_metadata", lambda name: new_metadata)
        return Verdict(NAME, "accept", 5.0, 4.0, 2.0, "the voice matches", "match")

    monkeypatch.setattr(decision, "decide_claim", accept_after_change)
    monkeypatch.setattr(decision, "merge_identifications", accept_after_change)
    arguments = {"verify": (NAME, speech_file), "score": ([(NAME, speech_file)],), "identify": (speech_file,)}
    with pytest.raises(SpeakerChangedError):
        getattr(verifier, operation)(*arguments[operation])


def test_every_operation_uses_the_requested_far(verifier, speech_file):
    def stream_speech(prompt):
        stream = verifier.stream(NAME, sample_rate=16_000, far=0.0001, prompt=prompt)
        stream.feed(DecodeOptions().load(speech_file)[:16_000])  # too short for the first stage
        return stream.finish()

    results = [
        verifier.verify(NAME, speech_file, far=0.0001),
        *verifier.score([(NAME, speech_file)], far=0.0001),
        verifier.identify(speech_file, far=0.0001 * len(verifier.speakers())),
        stream_speech(None),
        stream_speech("12"),
    ]
    expected_threshold = verifier.model.calibration.compute_threshold(0.0001)
    assert expected_threshold > verifier.model.calibration.compute_threshold(DEFAULT_FAR) + 0.01
    assert [result.threshold for result in results] == pytest.approx([expected_threshold] * 5, abs=1e-4)


@pytest.mark.parametrize("field", ["model", "id"])
def test_stream_fails_if_profile_was_upgraded_or_replaced(verifier, field):
    entry = verifier.store.read_entry(NAME)
    stale_entry = entry._replace(metadata=entry.metadata._replace(**{field: "previous"}))
    with pytest.raises(SpeakerChangedError):
        verifier.run_task(stale_entry, analysis.SpeechDetectionTask(SAMPLES, VadState()))


def create_gallery(calibration, scores):
    speakers = SimpleNamespace(names=list(scores), scores=np.array(list(scores.values())))
    model = SimpleNamespace(calibration=calibration, encoder=None)
    return SimpleNamespace(model=model, speaker_count=len(scores), select_shortlist=lambda probe, top: speakers)


@pytest.fixture
def identify(monkeypatch):
    """A function that runs identification with `far` 0.1 on galleries given as (calibration, scores by name)."""
    utterance = decision.Utterance(SAMPLES, Speech(seconds=1.0), probe=True)
    monkeypatch.setattr(pipeline, "analyze_waveform", lambda model, waveform: utterance)
    monkeypatch.setattr(pipeline, "score_probe", lambda model, speakers, probe: speakers.scores)

    def identify_speaker(*pairs):
        return pipeline.identify_waveform([create_gallery(*pair) for pair in pairs], SAMPLES, 0.1, top=5)

    return identify_speaker


@pytest.mark.parametrize(("score", "expected_speaker"), [(2.001, "ana"), (1.999, None)])
def test_identification_names_only_a_speaker_above_the_threshold(identify, score, expected_speaker):
    result = identify((CALIBRATION, {"ana": score}))
    assert (result.speaker, bool(result)) == (expected_speaker, expected_speaker is not None)


def test_identification_counts_speakers_of_all_models(identify):
    result = identify(*[(CALIBRATION, dict.fromkeys(names, 3.9)) for names in ("abcde", "fghij")])
    assert (result.threshold, result.decision) == (pytest.approx(4.0), "reject")


def test_identification_ranks_by_margin_over_each_models_threshold(identify):
    strict_calibration = replace(CALIBRATION, thresholds=[7.0, 8.0, 10.0, 12.0])
    result = identify((strict_calibration, {"ana": 10.0}), (CALIBRATION, {"ben": 7.0}))
    assert [candidate.speaker for candidate in result.ranking] == ["ben", "ana"]
    assert result.speaker == "ben"

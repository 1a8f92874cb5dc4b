"""Stream decoders and analysis tasks, with worked values and stubs. No test depends on a shipped model's scores."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from speakerver import pipeline
from speakerver.audio.live import LiveAudio
from speakerver.backends.probe import Probe
from speakerver.decision import Claim
from speakerver.features import vad
from speakerver.features.quality import QualityMeasures
from speakerver.features.vad import Speech
from speakerver.models.calibration import Calibration, SequentialRule
from speakerver.models.model import Model
from speakerver.streaming import analysis
from speakerver.streaming.accumulator import ScoreAccumulator
from speakerver.streaming.analysis import PartialResult, VadState
from speakerver.streaming.decoder import PromptDecoder, VoiceDecoder

# The thresholds are those at false-accept rates of 0.3, 0.1, 0.01 and 0.001.
CALIBRATION = Calibration({"llr": 1.0}, thresholds=[1.0, 2.0, 4.0, 6.0])
# At a rate of 0.01, the stages' thresholds are 7, 6 and 5, and their closing thresholds 5, 4.5 and 4.
STREAM_CALIBRATION = replace(
    CALIBRATION,
    sequential=SequentialRule(
        Calibration({"llr": 2.0}, thresholds=[2.0, 3.0, 5.0, 7.0]),
        stage_seconds=(2.5, 5.0, 7.5),
        margins=(2.0, 1.0, 0.0),
        closing_margins=(0.0, -0.5, -1.0),
        gaps=(None, 10.0, None),
    ),
)
SAMPLES = np.ones(1600, np.float32)


@pytest.fixture(scope="module")
def small_model():
    return Model.load("small").with_calibration(CALIBRATION)


def test_accumulator_weights_features_by_duration():
    total = ScoreAccumulator(3.0, {"llr": 1.0}) + ScoreAccumulator(1.0, {"llr": 9.0})
    assert (total.seconds, total.features) == (4.0, {"llr": 3.0})


@pytest.mark.parametrize(
    ("accumulator", "expected"),
    [(ScoreAccumulator(3.0, {"llr": 2.0}), ("accept", 4.0)), (ScoreAccumulator(), ("no-decision", None))],
)
def test_stream_verdict_uses_stream_weights_and_requires_speech(small_model, accumulator, expected):
    claim = Claim("ana", small_model.with_calibration(STREAM_CALIBRATION), None)
    verdict = analysis.DecisionTask(SAMPLES[:0], 3.0, accumulator=accumulator).run(claim)
    assert (verdict.decision, verdict.score) == expected


def run_voice_decoder(window_scores, *, is_closing=False):
    """Return the last analysis task, or None, after windows of 2.5 s with these stream scores."""
    decoder = VoiceDecoder(LiveAudio(16_000, 30), STREAM_CALIBRATION, 0.01)
    decoder._get_speech_samples = lambda: SAMPLES
    for window_count, score in enumerate(window_scores, 1):
        assert decoder.get_next_task() is None
        decoder._is_end_of_input = is_closing and window_count == len(window_scores)
        decoder.apply_result(PartialResult(2.5, VadState(0, True), None, ScoreAccumulator(2.5, {"llr": score / 2})))
    return decoder.get_next_task()


@pytest.mark.parametrize(
    ("window_scores", "is_closing", "expected_threshold"),
    [
        ([7.0], False, 7.0),
        ([6.9], False, None),
        ([0.0, 11.0], False, None),  # the mean is 5.5
        ([0.0, 12.0], False, 6.0),
        ([0.0, -9.0], False, 6.0),  # below the floor
        ([0.0, 0.0, 0.0], False, 5.0),
        ([0.0, 0.0], True, 4.5),
        ([0.0], True, 4.0),  # scored as a file
    ],
)
def test_stream_ends_with_the_threshold_of_its_stage(window_scores, is_closing, expected_threshold):
    task = run_voice_decoder(window_scores, is_closing=is_closing)
    assert (task and task.threshold) == pytest.approx(expected_threshold)


def test_score_that_rounds_up_to_the_threshold_keeps_audio_for_the_replay_check():
    assert len(run_voice_decoder([6.99996]).samples) == len(SAMPLES)


@pytest.mark.parametrize("is_paused", [False, True])
def test_prompted_stream_ends_only_in_a_pause_and_keeps_its_prompt(is_paused):
    decoder = PromptDecoder(LiveAudio(16_000, 30), 4.0, "4827")
    decoder._buffer.add_block(SAMPLES)
    decoder._is_in_pause = is_paused
    decoder.apply_result(
        PartialResult(2.0, VadState(0, True), None, prompt_check=SimpleNamespace(passed=True, is_prefix=False))
    )
    task = decoder.get_next_task()
    assert (task and (task.threshold, task.prompt)) == ((4.0, "4827") if is_paused else None)


def score_window(monkeypatch, speech_seconds, dynamic_range_db):
    """Return the accumulator of a window with a `noise_level` of 0.5, at a stage that requires 2 s of speech."""
    probe = Probe(Speech(), [], QualityMeasures(0, 0.5, 0), None, None, None)
    monkeypatch.setattr(pipeline, "encode_speech", lambda model, speech: probe)
    monkeypatch.setattr(vad, "compute_dynamic_range", lambda samples: dynamic_range_db)
    monkeypatch.setattr(
        pipeline, "compute_features", lambda model, speakers, probe: {"noise": probe.quality.noise_level}
    )
    claim = Claim("ana", None, None)
    task, result = analysis.ScoringTask(SAMPLES, VadState(), 2.0), PartialResult(speech_seconds, VadState(), None)
    return task._extend_result(result, claim, SAMPLES, Speech(seconds=speech_seconds)).accumulator


def test_window_below_minimum_duration_is_not_scored(monkeypatch):
    assert [score_window(monkeypatch, seconds, 30).seconds for seconds in (1.9, 2.0)] == [0, 2.0]


def test_clean_window_gets_no_noise_compensation(monkeypatch):
    assert [score_window(monkeypatch, 2.0, range_db).features["noise"] for range_db in (54, 56)] == [0.5, 0]

from dataclasses import replace

import numpy as np
import pytest

from speakerver.audio.live import LiveAudio
from speakerver.calibration.sequential import StreamTrials, decide_streams, fit_sequential_rule
from speakerver.calibration.trials import AS_RECORDED
from speakerver.models.calibration import STAGE_SECONDS, Calibration
from speakerver.models.model import Model
from speakerver.streaming.accumulator import ScoreAccumulator
from speakerver.streaming.decoder import VoiceDecoder

# A non-target score at the first stage is a speaker offset plus noise, so the file thresholds are normal quantiles.
FILE_CALIBRATION = Calibration({"score": 1.0}, thresholds=[0.52, 1.28, 2.32, 3.08])


def simulate_streams(seed, shift=0.0, count=20_000):
    """Return trials whose scores are running means of noisy chunks. One in ten is a target trial."""
    rng, seconds = np.random.default_rng(seed), np.array(STAGE_SECONDS)
    is_target = np.arange(count) % 10 == 0
    offsets = np.where(is_target, 3, shift) + 0.5 * rng.normal(size=count)
    noise = np.cumsum(rng.normal(size=(count, len(STAGE_SECONDS))) * np.sqrt(np.diff(seconds, prepend=0)), 1) / seconds
    features, end_stages = {"score": offsets[:, None] + noise}, np.full(count, len(STAGE_SECONDS))
    return StreamTrials("people", (AS_RECORDED,) * 2, features, np.tile(seconds, (count, 1)), is_target, end_stages)


@pytest.fixture(scope="module")
def fitted_calibration():
    return replace(
        FILE_CALIBRATION,
        sequential=fit_sequential_rule(
            [simulate_streams(0), simulate_streams(1, shift=-1)], FILE_CALIBRATION, far_ratio=1
        ),
    )


def compute_far(trials, calibration, far, end_stage=None):
    return decide_streams(trials, calibration, far, end_stage or len(STAGE_SECONDS)).accepted[~trials.is_target].mean()


@pytest.mark.parametrize("far", [0.2, 0.03, 0.01, 0.002])
def test_far_holds_in_worst_condition_for_every_end_stage(fitted_calibration, far):
    held_out = simulate_streams(2, count=100_000)
    rates = [
        compute_far(held_out, fitted_calibration, far, end_stage) for end_stage in range(1, len(STAGE_SECONDS) + 1)
    ]
    assert 0.7 * far < max(rates) < 1.3 * far
    assert compute_far(held_out, FILE_CALIBRATION, far) < far  # the union bound


def test_default_rule_targets_lower_far_than_requested():
    calibration = replace(FILE_CALIBRATION, sequential=fit_sequential_rule([simulate_streams(0)], FILE_CALIBRATION))
    assert compute_far(simulate_streams(0), calibration, 0.01) == pytest.approx(0.006, abs=0.0005)


def test_stream_thresholds_are_at_least_file_thresholds():
    easy = simulate_streams(5, shift=-9)
    rule = fit_sequential_rule([easy], FILE_CALIBRATION)
    for far in (0.1, 0.01, 0.0001):
        assert (
            min(min(stage[1:3]) for stage in rule.compute_stages(far)) >= FILE_CALIBRATION.compute_threshold(far) - 1e-9
        )


def test_fitted_rule_accepts_more_targets_than_union_bound_and_rejects_early(fitted_calibration):
    trials = simulate_streams(3)
    without_gaps = replace(
        fitted_calibration, sequential=replace(fitted_calibration.sequential, gaps=[None] * len(STAGE_SECONDS))
    )
    actual, without_floor, bounded = (
        decide_streams(trials, calibration, 0.01)
        for calibration in (fitted_calibration, without_gaps, FILE_CALIBRATION)
    )
    assert actual.accepted[trials.is_target].mean() > bounded.accepted[trials.is_target].mean() + 0.1
    assert actual.accepted[trials.is_target].mean() > without_floor.accepted[trials.is_target].mean() - 0.015
    assert np.median(actual.seconds[~trials.is_target]) == 5


def test_decoder_matches_decide_streams(fitted_calibration):
    trials = simulate_streams(4, shift=1.5, count=300)
    for end_stage in (2, len(STAGE_SECONDS)):
        decoder, decided = VoiceDecoder(LiveAudio(16_000, 1), fitted_calibration, 0.01), []
        for scores in trials.features["score"]:
            accumulators = (
                ScoreAccumulator(seconds, {"score": score})
                for seconds, score in zip(STAGE_SECONDS, scores, strict=True)
            )
            last = next(
                filter(
                    None,
                    (
                        decoder._apply_stopping_rule(accumulator, stage, is_closing=stage == end_stage)
                        for stage, accumulator in enumerate(accumulators)
                    ),
                )
            )
            decided.append(
                (
                    fitted_calibration.stream_calibration.compute_llr(last.accumulator.features) >= last.threshold,
                    last.accumulator.seconds,
                )
            )
        assert decided == list(zip(*decide_streams(trials, fitted_calibration, 0.01, end_stage), strict=True))


def test_calibration_round_trips_with_and_without_sequential_rule(fitted_calibration):
    model = Model.load("paper")
    for calibration in (fitted_calibration, FILE_CALIBRATION):
        loaded = Model(model.with_calibration(calibration).data).calibration
        assert loaded.compute_stages(0.004) == calibration.compute_stages(0.004)

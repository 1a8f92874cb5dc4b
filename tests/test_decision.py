"""Tests of the checks and their order, with stubs for the speaker's MLPs and digit model."""

from types import SimpleNamespace

import numpy as np
import pytest

from speakerver.audio.augment import draw_noise, mix_at_snr
from speakerver.audio.waveform import DecodeOptions
from speakerver.decision import Claim, decide_claim
from speakerver.features.quality import QualityMeasures, compute_inverse_duration
from speakerver.models.calibration import Calibration
from speakerver.models.model import Model
from speakerver.pipeline import analyze_waveform

MODEL, THRESHOLD = Model.load("small").with_calibration(Calibration({"llr": 1.0})), 2.0
CLEAN = QualityMeasures(0, 0, 0, 0)


@pytest.fixture(scope="module")
def speech(demo_directory):
    return np.concatenate(
        [DecodeOptions().load(demo_directory / f"test/synthetic-bass/0{index}.flac") for index in range(3)]
    )


def compute_verdict(waveform, llr, prompt=None, spoken_digits=None, missing="", enrollment=CLEAN):
    digits = SimpleNamespace(
        missing_digits=missing,
        check_prompt=lambda samples, prompt, config: SimpleNamespace(passed=prompt == spoken_digits),
    )
    speaker = SimpleNamespace(speaker_models=[SimpleNamespace(quality=enrollment)])
    claim = Claim("ana", MODEL, speaker, digits if spoken_digits else None)
    score = llr
    return decide_claim(claim, analyze_waveform(MODEL, waveform), score, THRESHOLD, prompt)


@pytest.mark.parametrize(
    ("llr", "prompt", "decision", "code", "reason"),
    [
        (3, None, "accept", "match", "the voice matches"),
        (1.99996, None, "accept", "match", "the voice matches"),
        (1.9999, None, "reject", "voice-mismatch", "the voice does not match"),
        (3, "12", "accept", "match", "the voice matches, and the digits are those prompted"),
        (3, "21", "reject", "wrong-digits", "the voice matches, but the digits are not those prompted"),
        (1, "12", "reject", "voice-mismatch", "the voice does not match, but the digits are those prompted"),
        (1, "21", "reject", "voice-mismatch", "the voice does not match, and the digits are not those prompted"),
    ],
)
def test_all_checks_must_pass_and_first_failure_sets_code(speech, llr, prompt, decision, code, reason):
    verdict = compute_verdict(speech, llr, prompt, "12")
    assert (verdict.decision, verdict.code, verdict.reason, verdict.score) == (decision, code, reason, round(llr, 4))
    assert bool(verdict) == (decision == "accept")


@pytest.mark.parametrize(
    ("transform", "enrollment", "advice"),
    [
        (lambda samples: samples[:24_000], CLEAN, "more speech"),
        (
            lambda samples: mix_at_snr(samples, draw_noise(1 << 18, np.random.default_rng(0))[: len(samples)], 12),
            CLEAN,
            "less background noise",
        ),
        (np.asarray, CLEAN._replace(high_band_loss=1), "enrolling on this line or device"),
        (np.asarray, CLEAN._replace(inverse_duration=compute_inverse_duration(3)), "enrolling more speech"),
    ],
)
def test_rejection_reason_names_the_remedy(speech, transform, enrollment, advice):
    verdict = compute_verdict(transform(speech), 0, enrollment=enrollment)
    assert verdict.reason == f"the voice does not match ({advice} may help)"


def test_nan_score_is_rejected(speech):
    assert compute_verdict(speech, np.nan).decision == "reject"


def test_silence_gets_no_decision():
    verdict = compute_verdict(np.zeros(16_000, np.float32), 9, "12", "12")
    assert (verdict.decision, verdict.code, verdict.score) == ("no-decision", "not-enough-speech", None)


@pytest.mark.parametrize("llr", [-9, 9])
@pytest.mark.parametrize(("spoken_digits", "expected_missing"), [(None, "1 2"), ("12", "2")])
def test_unenrolled_digits_give_no_decision_and_no_score(speech, llr, spoken_digits, expected_missing):
    verdict = compute_verdict(speech, llr, "12", spoken_digits, missing="27")
    assert (verdict.decision, verdict.code, verdict.score) == ("no-decision", "digits-not-enrolled", None)
    assert verdict.reason == f"the prompt needs digits that were never enrolled for this speaker: {expected_missing}"

"""The conditions for passing the prompt check, with stubbed scores."""

from types import SimpleNamespace

import numpy as np
import pytest

from speakerver.models.digit_config import DigitConfig
from speakerver.prompts import DigitModel, training
from speakerver.prompts import model as prompt_model


@pytest.mark.parametrize(
    ("evidence", "frame_count", "expected"), [(0.51, 800, True), (0.49, 800, False), (0.51, 801, False)]
)
def test_digit_check_requires_evidence_and_a_plausible_duration(monkeypatch, evidence, frame_count, expected):
    """In each case, the one-digit prompt scores higher than every competitor."""
    acoustic_model = SimpleNamespace(
        compute_emission_scores=lambda power, config: (np.zeros((3, 10, frame_count)), np.zeros(frame_count))
    )
    monkeypatch.setattr(DigitModel, "_acoustic_model", acoustic_model)
    monkeypatch.setattr(prompt_model, "score_hypotheses", lambda *args: (evidence, -9.0, -9.0))
    digits = DigitModel(np.arange(10), np.zeros(3), None, {})
    utterance = training.DigitUtterance(np.zeros((frame_count, 1)), np.array([4]))
    assert digits.check_utterance(utterance, DigitConfig()).passed == expected

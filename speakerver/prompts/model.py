"""One speaker's digit HMMs, and the check of a recording against a prompt."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from speakerver.arrays import FloatArray, IntArray
from speakerver.errors import InputError
from speakerver.models.digit_config import DigitConfig
from speakerver.prompts.acoustic_model import AcousticModel
from speakerver.prompts.features import compute_mel_power
from speakerver.prompts.search import score_hypotheses
from speakerver.prompts.text import DIGITS
from speakerver.prompts.training import MIN_STATE_COUNT, DigitUtterance

MAX_DIGITS = 100

_DEFAULT_CONFIG = DigitConfig()


@dataclass(frozen=True)
class PromptCheckResult:
    """`margin` is the prompt's score minus the best competing string's, about 1 per digit; -inf if nothing fits."""

    passed: bool
    margin: float
    is_prefix: bool = False  # whether the recording seems to hold only the first digits of the prompt


def encode_digits(digits: str) -> IntArray:
    """Return the ASCII `digits` as integers. Raises `InputError` for an empty string or any other character."""
    if not digits or digits.strip(DIGITS):
        raise InputError(f"{digits!r} is not a string of digits")
    return np.array([int(digit) for digit in digits])


def has_plausible_duration(utterance: DigitUtterance, config: DigitConfig, state_count: int = MIN_STATE_COUNT) -> bool:
    """Return whether `utterance` has a frame for each state of its digits, and is not far too long for them."""
    digit_count = len(utterance.digits)
    max_frames = config.max_frames_per_digit * (digit_count + 3)
    return digit_count <= MAX_DIGITS and state_count * digit_count <= len(utterance.power) <= max_frames


@dataclass(frozen=True, eq=False)
class DigitModel:
    """A left-to-right hidden Markov model of each digit, trained on one speaker's digit strings."""

    enrolled_digits: IntArray  # ascending
    means: FloatArray  # spliced log mel power, shape (states, enrolled digits, 3 * bands)
    projection: FloatArray  # LDA, shape (3 * bands, dimensions)
    examples: Mapping[str, np.ndarray]  # from `encode_examples`; only training reads them

    @functools.cached_property
    def missing_digits(self) -> str:
        """The digits that have not been enrolled."""
        return "".join(digit for digit in DIGITS if int(digit) not in self.enrolled_digits)

    def check_prompt(
        self, samples: FloatArray, digits: str, config: DigitConfig = _DEFAULT_CONFIG
    ) -> PromptCheckResult:
        """Check that the 16 kHz waveform `samples` contains `digits`, and no other digits."""
        return self.check_utterance(DigitUtterance(compute_mel_power(samples), encode_digits(digits)), config)

    def check_utterance(self, utterance: DigitUtterance, config: DigitConfig) -> PromptCheckResult:
        state_count, digit_count = len(self.means), len(utterance.digits)
        is_enrolled = set(utterance.digits.tolist()) <= set(self.enrolled_digits.tolist())
        if not (is_enrolled and has_plausible_duration(utterance, config, state_count)):
            return PromptCheckResult(False, -np.inf, len(utterance.power) < state_count * digit_count)
        word_scores, pause_scores = self._acoustic_model.compute_emission_scores(utterance.power, config)
        prompt = np.searchsorted(self.enrolled_digits, utterance.digits)
        prompt_score, competitor_score, prefix_score = score_hypotheses(word_scores, pause_scores, prompt, config)
        # The evidence is the gain per digit over a filler model, the average digit. Out-of-vocabulary words gain
        # little, so they fail even if no competing string fits them better.
        filler_score = float(np.maximum(word_scores.max(axis=0).mean(axis=0), pause_scores).sum())
        evidence = (max(prompt_score, competitor_score) - filler_score) / digit_count
        if evidence < config.min_evidence:
            return PromptCheckResult(False, -np.inf)
        # A geometric mean: in noise, a constant scale accepts too much, and `evidence` alone rejects too much.
        scale = math.sqrt(evidence * config.typical_evidence)
        margin, prefix_margin = (prompt_score - competitor_score) / scale, (prefix_score - competitor_score) / scale
        return PromptCheckResult(margin > config.threshold, margin, prefix_margin > max(margin, 2 * config.threshold))

    @functools.cached_property
    def _acoustic_model(self) -> AcousticModel:
        return AcousticModel(self.means, self.projection)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return named arrays. Those whose keys start with "train_" are needed only for retraining."""
        return {"known": self.enrolled_digits, "means": self.means, "projection": self.projection, **self.examples}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """The inverse of `to_arrays`."""
        examples = {key: arrays[key] for key in arrays if key.startswith("train_")}
        return cls(arrays["known"], arrays["means"], arrays["projection"], examples)

"""Training of a speaker's digit model, with detection of recordings that do not match their transcripts."""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from speakerver.arrays import FloatArray, IntArray
from speakerver.models.digit_config import DigitConfig
from speakerver.prompts import examples, features, training
from speakerver.prompts.model import DigitModel, encode_digits, has_plausible_duration
from speakerver.prompts.training import DigitUtterance

# Far below `DigitConfig.threshold`: the other utterances hold only one or two examples of each digit, and dropping a
# correct utterance does more harm than keeping one with a misread digit.
_MIN_MARGIN = -1.2


class TrainingResult(NamedTuple):
    model: DigitModel | None  # None if no recording matches its transcript, or most do not
    mismatched_indices: list[int]  # the indices of the recordings that do not match their transcripts


def train_digit_model(
    recordings: Sequence[tuple[FloatArray, str]], previous: DigitModel | None, config: DigitConfig
) -> TrainingResult:
    """Train on `recordings`, pairs of a 16 kHz waveform and its digits, and on the examples retained by `previous`."""
    retained = examples.decode_examples(previous.examples) if previous and previous.examples else []
    utterances = [
        DigitUtterance(features.compute_mel_power(samples), encode_digits(digits)) for samples, digits in recordings
    ]
    mismatches = [utterance for utterance in utterances if not has_plausible_duration(utterance, config)]
    candidates = [utterance for utterance in utterances if utterance not in mismatches]
    training_set = examples.select_utterances(retained + candidates, config.max_training_frames) if candidates else []
    # Outliers are dropped one at a time, since each also corrupts the word models that score the other utterances.
    while len(added := [utterance for utterance in training_set if utterance in candidates]) >= max(len(mismatches), 1):
        state_count = training.choose_state_count(training_set)
        outliers = [
            utterance for utterance in training_set if not has_plausible_duration(utterance, config, state_count)
        ]
        if not outliers:
            statistics = _StateStatistics(training_set, state_count)
            margins = np.array([statistics.compute_held_out_margin(utterance, config) for utterance in added])
            if margins.min() > _MIN_MARGIN:
                return TrainingResult(statistics.build_model(), sorted(map(utterances.index, mismatches)))
            failures = list(compress(added, margins <= _MIN_MARGIN))
            outliers = failures if 2 * len(failures) > len(added) else [added[margins.argmin()]]
        mismatches += [utterance for utterance in outliers if utterance in added]
        training_set = [utterance for utterance in training_set if utterance not in outliers]
    return TrainingResult(None, sorted(map(utterances.index, mismatches)))


class _StateStatistics:
    """Zeroth- and first-order statistics of the HMM states, kept per example for leave-one-out scoring."""

    def __init__(self, utterances: Sequence[DigitUtterance], state_count: int) -> None:
        occupancies, word_ends = training.align_utterances(utterances, state_count)
        self._state_count = state_count
        self._projection = training.fit_projection(utterances, occupancies)
        self._examples: dict[DigitUtterance, list[DigitUtterance]] = {}
        self._sums, self._counts = {}, {}
        for utterance, occupancy, ends in zip(utterances, occupancies, word_ends, strict=True):
            self._examples[utterance] = parts = list(examples.split_utterance(utterance, ends))
            boundaries = np.cumsum([len(example.power) for example in parts[:-1]], dtype=int)
            part_weights = np.split(occupancy[1:], boundaries, axis=1)
            part_frames = np.split(features.splice_log_frames(utterance.power), boundaries)
            for example, weights, frames in zip(parts, part_weights, part_frames, strict=True):
                self._sums[example], self._counts[example] = weights @ frames, weights.sum(axis=1, keepdims=True)
        self._total_sum = np.sum(list(self._sums.values()), axis=0)
        self._total_count = np.sum(list(self._counts.values()), axis=0) + 1e-6
        all_digits = np.concatenate([utterance.digits for utterance in utterances])
        self._enrolled_digits: IntArray = np.unique(all_digits).astype(np.uint8)

    def build_model(self) -> DigitModel:
        retained = examples.select_utterances(list(self._sums), examples.MAX_RETAINED_FRAMES)
        return self._create_model(self._total_sum / self._total_count, examples.encode_examples(retained))

    def compute_held_out_margin(self, utterance: DigitUtterance, config: DigitConfig) -> float:
        """Return the median margin of the examples in `utterance`, each under a model trained without it."""
        margins = []
        for example in self._examples[utterance]:
            counts = self._total_count - self._counts[example]
            held_out_means = (self._total_sum - self._sums[example]) / (counts + 1e-6)
            # A digit that occurs in no other example cannot be held out, and keeps its own means.
            means = np.where(counts > 0.5, held_out_means, self._total_sum / self._total_count)
            margins.append(self._create_model(means, {}).check_utterance(example, config).margin)
        return sorted(margins)[len(margins) // 2]

    def _create_model(self, means: FloatArray, encoded_examples: dict[str, np.ndarray]) -> DigitModel:
        means = means.reshape(10, self._state_count, -1)[self._enrolled_digits].swapaxes(0, 1)
        means, projection = np.ascontiguousarray(means, np.float16), self._projection.astype(np.float16)
        return DigitModel(self._enrolled_digits, means, projection, encoded_examples)

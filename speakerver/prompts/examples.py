"""The training examples that a profile retains, so that the digit model can be retrained without the original audio."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from speakerver.arrays import FloatArray
from speakerver.prompts.features import POWER_FLOOR
from speakerver.prompts.training import DigitUtterance

MAX_RETAINED_FRAMES = 2000

_MAX_EXAMPLE_DIGITS = 6
_STEPS_PER_NEPER = 16
_MIN_POWER = POWER_FLOOR / 10


def select_utterances(utterances: Sequence[DigitUtterance], max_frames: int) -> list[DigitUtterance]:
    """Return as many `utterances` as fit in `max_frames`, in order. Rare digits have priority, then recency."""
    has_digit = np.array([np.bincount(utterance.digits, minlength=10) > 0 for utterance in utterances])
    lengths = np.array([len(utterance.power) for utterance in utterances])
    is_selected = np.zeros(len(utterances), bool)
    while (is_candidate := ~is_selected & (lengths <= max_frames - lengths[is_selected].sum())).any():
        priorities = has_digit @ 0.1 ** has_digit[is_selected].sum(axis=0) * is_candidate
        is_selected[len(priorities) - 1 - priorities[::-1].argmax()] = True
    return list(itertools.compress(utterances, is_selected))


def split_utterance(utterance: DigitUtterance, word_ends: FloatArray) -> Iterator[DigitUtterance]:
    """Split `utterance` at its `word_ends` (in frames) into examples of at most `_MAX_EXAMPLE_DIGITS` digits."""
    digit_indices = np.arange(_MAX_EXAMPLE_DIGITS, len(utterance.digits), _MAX_EXAMPLE_DIGITS)
    powers = np.split(utterance.power, word_ends[digit_indices - 1].round().astype(int))
    return map(DigitUtterance, powers, np.split(utterance.digits, digit_indices), strict=True)


def encode_examples(utterances: Sequence[DigitUtterance]) -> dict[str, np.ndarray]:
    """Return `utterances` as named arrays, with the log power of each band and frame quantized to one byte."""
    if not utterances:
        return {}
    power = np.concatenate([utterance.power for utterance in utterances])
    steps = _STEPS_PER_NEPER * np.log(np.maximum(power / _MIN_POWER, 1))
    return {
        "train_bands": steps.round().clip(0, 255).astype(np.uint8),
        "train_digits": np.concatenate([utterance.digits for utterance in utterances]).astype(np.uint8),
        "train_sizes": np.array([(len(utterance.power), len(utterance.digits)) for utterance in utterances], np.uint16),
    }


def decode_examples(arrays: Mapping[str, np.ndarray]) -> list[DigitUtterance]:
    """The inverse of `encode_examples`."""
    power = _MIN_POWER * np.exp(arrays["train_bands"].astype(np.float32) / _STEPS_PER_NEPER)
    frame_indices, digit_indices = arrays["train_sizes"].cumsum(axis=0, dtype=int)[:-1].T
    digits = np.split(arrays["train_digits"].astype(int), digit_indices)
    return list(map(DigitUtterance, np.split(power, frame_indices), digits, strict=True))

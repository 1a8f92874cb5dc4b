"""Blocks of decoded samples, and the checks that apply to every audio source."""

from typing import NamedTuple

import numpy as np

from speakerver.arrays import FloatArray
from speakerver.audio import MAX_CHANNELS, SAMPLE_RATE_RANGE
from speakerver.errors import AudioError, LimitError

BLOCK_SECONDS = 4


class Block(NamedTuple):
    samples: FloatArray  # (frames, channels)
    sample_rate: float


def check_duration(seconds: float, max_seconds: float) -> None:
    if seconds > max_seconds:
        raise LimitError(f"longer than the limit of {max_seconds:g} s")


def check_format(sample_rate: float, channel_count: int) -> None:
    min_rate, max_rate = SAMPLE_RATE_RANGE
    if not min_rate <= sample_rate <= max_rate:
        raise AudioError(f"a sample rate of {sample_rate:g} Hz is outside {min_rate} to {max_rate} Hz")
    if not 1 <= channel_count <= MAX_CHANNELS:
        raise LimitError(f"has {channel_count} channels; the limit is {MAX_CHANNELS}")


def zero_invalid_samples(samples: FloatArray) -> None:
    """Set NaN, infinity and values whose squares could overflow float32 to 0, in place."""
    samples[~(np.abs(samples) < 1e12)] = 0

"""Bound the memory of a long recording by keeping excerpts."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from speakerver.arrays import FloatArray
from speakerver.audio import SAMPLE_RATE
from speakerver.audio.channels import compute_frame_rms

MAX_BUFFERED_SAMPLES = 20 * 60 * SAMPLE_RATE  # 77 MB; far more than an enrollment or a verification uses
_MIN_SPEECH_DYNAMIC_RANGE = 4  # the ratio of maximum to minimum frame RMS in a few seconds of speech
_MIN_RELATIVE_PEAK = 0.03  # of speech, relative to the recording's maximum frame RMS
_GOLDEN_RATIO = 0.6180339887


def concatenate_blocks(blocks: Iterable[FloatArray], *, use_excerpts: bool = True) -> FloatArray:
    """Concatenate blocks of shape (frames, channels).

    With `use_excerpts`, keep an evenly spread subset beyond `MAX_BUFFERED_SAMPLES`, preferring blocks with speech.
    """
    excerpts: list[_Excerpt] = []
    sample_count = 0
    for index, block in enumerate(blocks):
        excerpts.append(_Excerpt(index, block))
        sample_count += block.size
        while use_excerpts and sample_count > MAX_BUFFERED_SAMPLES:
            min_peak = _MIN_RELATIVE_PEAK * max(excerpt.peak for excerpt in excerpts)
            excerpts.remove(dropped := min(excerpts, key=lambda excerpt: (excerpt.peak > min_peak, excerpt.priority)))
            sample_count -= dropped.samples.size
    return np.concatenate([excerpt.samples for excerpt in excerpts]) if excerpts else np.zeros((0, 1), np.float32)


class _Excerpt:
    def __init__(self, index: int, samples: FloatArray) -> None:
        self.samples = samples
        self.priority = index * _GOLDEN_RATIO % 1  # low-discrepancy: those above any threshold are evenly spread

    @cached_property
    def peak(self) -> float:
        """The maximum frame RMS, or 0 for a stationary signal."""
        rms = compute_frame_rms(self.samples).max(0)
        peak = float(rms.max(initial=0))
        return peak if peak > _MIN_SPEECH_DYNAMIC_RANGE * rms.min(initial=np.inf) else 0.0

"""Data augmentation of enrollment speech, so that the MLPs model the speaker rather than the channel."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from speakerver.audio import SAMPLE_RATE
from speakerver.audio.augment import shift_voice, simulate_channel
from speakerver.features.vad import Segment

_CROP_SECONDS = (0.8, 1.3)


def augment_segment(segment: Segment, augmentation: str, rng: np.random.Generator) -> Segment:
    """Return a crop of `segment` if `augmentation` is "start" or "end", and otherwise apply `simulate_channel`.

    Crops match short test recordings, in which the encoder's mean normalization changes the features of a word.
    """
    if augmentation in ("start", "end"):
        size = int(rng.uniform(*_CROP_SECONDS) * SAMPLE_RATE)
        return Segment(segment.samples[:size] if augmentation == "start" else segment.samples[-size:])
    return Segment(simulate_channel(segment.samples, augmentation, rng))


def assign_augmentations(augmentations: Sequence[str], segment_count: int, max_total: int | None) -> list[list[str]]:
    """Return each segment's augmentations: all, or as many as `max_total` allows, but at least one, round-robin."""
    count = len(augmentations) if max_total is None else min(max(max_total // segment_count, 1), len(augmentations))
    names = itertools.cycle(augmentations)
    return [list(itertools.islice(names, count)) for _ in range(segment_count)]


def generate_pseudo_impostors(segments: Sequence[Segment], shifts: Sequence[float]) -> Iterator[Segment]:
    """Yield pitch-shifted `segments`: the same words and channel in another voice. `shifts` are used round-robin."""
    for index in range(max(len(segments), len(shifts)) if shifts else 0):
        yield Segment(shift_voice(segments[index % len(segments)].samples, shifts[index % len(shifts)]))

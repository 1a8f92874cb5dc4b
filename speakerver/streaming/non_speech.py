"""Removal of music and other non-speech from a stream, so that it is not scored and does not affect adjacent speech."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from speakerver.arrays import FloatArray
from speakerver.features import vad
from speakerver.features.spectrum import HOP
from speakerver.models.model import Model
from speakerver.models.speech_detector import get_speech_detector

# In log-odds of speech, which are summed over frames of 40 ms.
_TRANSITION_PENALTY = 40.0  # from speech to non-speech, or back
_INITIAL_SPEECH_PENALTY = 15.0
_CONFIDENT_SPEECH_LOG_ODDS = 25.0
_FRAME_BIAS = 1.0  # subtracted after non-speech, since music tends to continue; otherwise added if `favor_speech`
_AFTER_SPEECH_FRAME_BIAS = 2.5  # added after speech if `favor_speech`

# In frames of 10 ms.
_MAX_GAP_FRAMES = 8  # within one region
_MARGIN_FRAMES = 4
_MIN_REGION_FRAMES, _MAX_REGION_FRAMES = 6, 60

_MAX_PASSES = 3  # removing loud non-speech lowers the energy threshold, so the next pass finds quieter regions


class SpeechSplit(NamedTuple):
    speech: FloatArray  # with its pauses
    trailing_non_speech: FloatArray
    has_speech: bool


def split_non_speech(
    model: Model, samples: FloatArray, *, after_speech: bool | None, favor_speech: bool
) -> SpeechSplit:
    """Split `samples`, a few seconds of a stream, into speech and trailing non-speech. Other non-speech is dropped.

    `after_speech` is the class of the preceding sound, or None at the start of the stream. With `favor_speech`,
    ambiguous regions after speech are kept, because a prompt fails if one digit in noise is removed.
    """
    detector = get_speech_detector(model)
    centered_samples = samples - samples.sum() / max(len(samples), 1)
    non_speech_regions: list[slice] = []
    for _ in range(_MAX_PASSES):
        regions = _find_active_regions(centered_samples)
        # Separately, because the encoder normalizes over its whole input and takes music next to speech for speech.
        logits = [detector.compute_speech_logits(vad.Segment(centered_samples[region])) for region in regions]
        is_speech = _decode_speech_states(list(_sum_biased_logits(logits, after_speech, favor_speech)), after_speech)
        speech_regions = list(itertools.compress(regions, is_speech))
        if all(is_speech):
            break
        for region in regions:
            if region not in speech_regions:
                non_speech_regions.append(region)
                centered_samples[region] = 0
    # The pauses around non-speech are removed too, since their noise is not that of the speaker's channel.
    starts = [*(region.start for region in speech_regions), len(samples)]
    stops = [0, *(region.stop for region in speech_regions)]
    keep_mask = np.ones(len(samples), bool)
    for region in non_speech_regions:
        next_index = int(np.searchsorted(starts, region.start, "right"))
        keep_mask[min(stops[next_index], region.start) : starts[next_index]] = False
    end = len(samples) if keep_mask[-1:].all() else stops[-1]
    return SpeechSplit(samples[keep_mask], samples[end:], bool(speech_regions))


def _find_active_regions(samples: FloatArray) -> list[slice]:
    """Return the sample range of each run of active frames, split into parts of at most `_MAX_REGION_FRAMES`."""
    frames = np.flatnonzero(vad.detect_active_frames(vad.compute_frame_energy(samples)))
    regions: list[slice] = []
    for run in np.split(frames, np.flatnonzero(np.diff(frames) > _MAX_GAP_FRAMES) + 1) if len(frames) else ():
        start, end = max(run[0] - _MARGIN_FRAMES, 0), min(run[-1] + 1 + _MARGIN_FRAMES, len(samples) // HOP)
        if end - start >= _MIN_REGION_FRAMES:
            edges = HOP * np.linspace(start, end, 1 + math.ceil((end - start) / _MAX_REGION_FRAMES)).astype(int)
            regions += itertools.starmap(slice, itertools.pairwise(edges.tolist()))
    return regions


def _sum_biased_logits(logits: list[FloatArray], after_speech: bool | None, favor_speech: bool) -> Iterator[float]:
    """Yield each region's log-odds of speech: the sum of its frame `logits`, biased by the preceding regions."""
    bias = -_FRAME_BIAS if after_speech is False else _FRAME_BIAS * favor_speech
    for frame_logits in logits:
        if favor_speech and (after_speech or frame_logits.sum() > _CONFIDENT_SPEECH_LOG_ODDS):
            bias = _AFTER_SPEECH_FRAME_BIAS
        yield float((frame_logits + bias).sum())


def _decode_speech_states(log_odds: list[float], after_speech: bool | None) -> list[bool]:
    """Return the Viterbi path through two states, speech (True) and non-speech, given each region's `log_odds`."""
    margins = []  # the score of the best path that ends in speech, minus that of the best that ends in non-speech
    margin = {True: _TRANSITION_PENALTY, False: -_TRANSITION_PENALTY, None: -_INITIAL_SPEECH_PENALTY}[after_speech]
    for region_log_odds in log_odds:
        margin = min(max(margin, -_TRANSITION_PENALTY), _TRANSITION_PENALTY) + region_log_odds
        margins.append(margin)
    path: list[bool] = []
    for margin in reversed(margins):
        path.append(path[-1] if path and abs(margin) <= _TRANSITION_PENALTY else margin > 0)
    return path[::-1]

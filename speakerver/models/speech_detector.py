"""Speech/non-speech classification of VAD segments. Every model uses the built-in encoder's speech output."""

import functools
from typing import cast

from speakerver.encoders.builtin import FrameEncoder
from speakerver.features.vad import Segment, Speech
from speakerver.models.model import SMALL, Model


def get_speech_detector(model: Model) -> FrameEncoder:
    """Return the built-in encoder. If it is the front end of `model`, detection costs no extra pass."""
    return model.front_end if isinstance(model.front_end, FrameEncoder) and not model.is_outdated else _load_detector()


@functools.cache
def _load_detector() -> FrameEncoder:
    return cast(FrameEncoder, Model.load(SMALL).front_end)


def is_speech(model: Model, segment: Segment) -> bool:
    return bool(get_speech_detector(model).compute_speech_logits(segment).sum() >= 0)


def remove_non_speech(model: Model, speech: Speech) -> Speech:
    """Return `speech` without its non-speech segments."""
    mask = [is_speech(model, segment) for segment in speech.segments]
    return speech if all(mask) else speech.select_segments(mask)

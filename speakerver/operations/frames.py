"""The pipeline's intermediate results for one recording: its speech segments and its frame features."""

import sys
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np

from speakerver.arrays import FloatArray, IntArray
from speakerver.audio import SAMPLE_RATE
from speakerver.audio.decode import Audio
from speakerver.audio.waveform import DecodeOptions
from speakerver.encoders.builtin import FrameEncoder
from speakerver.features import vad
from speakerver.features.spectrum import FFT_SIZE, HOP, compute_log_mel
from speakerver.models.model import SMALL, Model
from speakerver.models.speech_detector import remove_non_speech

_ENCODER_STRIDE = 4  # log-mel frames per frame of the built-in encoder


class SpeechSegment(NamedTuple):
    """An interval of speech, in seconds from the start of the recording."""

    start: float
    end: float


@dataclass(frozen=True, eq=False)
class FrameFeatures:
    """The features of a recording's speech. Times are frame centers, in seconds from the start of the recording.

    Attributes:
        times: The time of each 40 ms frame, shape (frames,).
        embedding: The built-in encoder's speaker features, averaged over 1.6 s, shape (frames, 128).
        sound: Its phone-level features, averaged over 0.2 s, shape (frames, 256).
        log_mel_times: The time of each 10 ms frame, shape (mel frames,).
        log_mel: The encoder's input: log energies of mel bands from 40 to 7,700 Hz, shape (mel frames, 64).
    """

    times: FloatArray
    embedding: FloatArray
    sound: FloatArray
    log_mel_times: FloatArray
    log_mel: FloatArray


def find_speech_segments(
    audio: Audio, *, sample_rate: float | None = None, channel: int | None = None
) -> list[SpeechSegment]:
    """Return the intervals of `audio` that the pipeline treats as speech, in order. Empty if there are none.

    Args:
        audio: A path, an open file, bytes or a NumPy array.
        sample_rate: The sample rate of an array.
        channel: The channel to use, counted from 1. It is required if the channels have different speakers.
    """
    speech = _locate_speech(Model.load(SMALL), audio, DecodeOptions(sample_rate, channel))
    if not speech:
        return []
    positions = np.concatenate([positions for _, positions in speech])
    runs = np.split(positions, np.flatnonzero(np.diff(positions) > HOP) + 1)
    return [SpeechSegment(int(run[0]) / SAMPLE_RATE, int(run[-1] + HOP) / SAMPLE_RATE) for run in runs]


def compute_frame_features(
    audio: Audio, *, sample_rate: float | None = None, channel: int | None = None
) -> FrameFeatures:
    """Return the features of the speech in `audio`, with no rows if it has none. See `find_speech_segments`."""
    model = Model.load(SMALL)
    encoder = cast(FrameEncoder, model.front_end)
    filters, ends = encoder.arrays["filters"], encoder.arrays["ends"]
    times, log_mel_times = [np.zeros(0)], [np.zeros(0)]
    features, log_mel = [np.zeros((0, ends[-1]), np.float32)], [np.zeros((0, filters.shape[1]), np.float32)]
    for segment, positions in _locate_speech(model, audio, DecodeOptions(sample_rate, channel)):
        hop_count, remainder = divmod(FFT_SIZE // 2, HOP)
        centers = (positions[hop_count : hop_count + len(segment.power)] + remainder) / SAMPLE_RATE
        features.append(encoder.extract(segment)[:, : ends[-1]])
        times.append(centers[::_ENCODER_STRIDE][: len(features[-1])])
        log_mel.append(compute_log_mel(segment.power, filters))
        log_mel_times.append(centers)
    embedding, sound = np.split(np.concatenate(features), ends[:1], 1)
    return FrameFeatures(
        np.concatenate(times), embedding, sound, np.concatenate(log_mel_times), np.concatenate(log_mel)
    )


def _locate_speech(model: Model, audio: Audio, options: DecodeOptions) -> list[tuple[vad.Segment, IntArray]]:
    """Return every speech segment, and the index in the recording of the first sample of each of its frames."""
    waveform = options.load_with_positions(audio)
    speech = remove_non_speech(model, vad.detect_speech(waveform.samples, max_segments=sys.maxsize))
    return [(segment, waveform.get_positions(HOP * segment.frame_indices)) for segment in speech.segments]

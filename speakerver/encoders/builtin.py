"""The built-in speaker encoder."""

import functools
from typing import Self
from weakref import WeakKeyDictionary

import numpy as np

from speakerver.arrays import FloatArray, NamedArrays
from speakerver.encoders.onnx_encoder import OnnxEncoder
from speakerver.features.spectrum import compute_log_mel, create_mel_filters
from speakerver.features.vad import Segment


class FrameEncoder(OnnxEncoder):
    """For every 40 ms frame, outputs two feature groups and a speech logit.

    The embedding group is averaged over 1.6 s, and is nearly text-independent. The sound group is averaged over
    0.2 s, and describes the pronunciation of one phone.
    """

    kind = "speech-encoder"

    EMBEDDING_SIZE, SOUND_SIZE = 128, 256
    EMBEDDING_SPAN, SOUND_SPAN = 41, 5  # frames of 40 ms

    def __init__(self, arrays: NamedArrays) -> None:
        super().__init__(arrays)
        self._frame_embeddings: WeakKeyDictionary[Segment, FloatArray] = WeakKeyDictionary()

    @classmethod
    def create_unfitted(cls, onnx: bytes) -> Self:
        ends = np.cumsum([cls.EMBEDDING_SIZE, cls.SOUND_SIZE])
        spans = {"embedding_span": np.array(cls.EMBEDDING_SPAN), "sound_span": np.array(cls.SOUND_SPAN)}
        return cls({"onnx": np.frombuffer(onnx, np.uint8), "filters": cls.create_filters(), "ends": ends} | spans)

    @staticmethod
    def create_filters() -> FloatArray:
        return create_mel_filters(64, 40, 7700)

    def _compute_features(self, segment: Segment) -> FloatArray:
        (frames,) = self.session.run(None, {"bands": compute_log_mel(segment.power, self.arrays["filters"])})
        embedding, sound, speech_logits = np.split(frames, self.arrays["ends"], 1)
        self._frame_embeddings[segment] = embedding.copy()
        return np.hstack(
            [self._smooth_frames(embedding, "embedding_span"), self._smooth_frames(sound, "sound_span"), speech_logits]
        )

    def compute_speech_logits(self, segment: Segment) -> FloatArray:
        """Return the log odds that each 40 ms frame of `segment` is speech."""
        return self.extract(segment)[:, -1]

    def embed_frames(self, segment: Segment) -> FloatArray:
        """Return the whitened embedding term of each 40 ms frame of `segment`, without smoothing."""
        self.extract(segment)
        frames = self._frame_embeddings[segment]
        return (frames - self.arrays["mean"][: frames.shape[1]]) @ self.arrays["whitening.0"]

    def _smooth_frames(self, frames: FloatArray, span_key: str) -> FloatArray:
        return _create_moving_average_matrix(len(frames), self.arrays[span_key].item()) @ frames


@functools.lru_cache(maxsize=256)
def _create_moving_average_matrix(frame_count: int, span: int) -> FloatArray:
    """Return the matrix of a moving average over `span` frames. It is circular, so all frames have equal weight."""
    distances = np.abs(np.arange(frame_count)[:, None] - np.arange(frame_count))
    window = (2 * np.minimum(distances, frame_count - distances) < span).astype(np.float32)
    return window / window.sum(1, keepdims=True)

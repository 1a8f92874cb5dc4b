"""Speaker encoders published as ONNX for WeSpeaker, 3D-Speaker and sherpa-onnx."""

import contextlib
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np

from speakerver.arrays import FloatArray, NamedArrays, normalize_l2
from speakerver.audio import SAMPLE_RATE
from speakerver.encoders import hub
from speakerver.encoders.onnx_encoder import WINDOW_AXIS, OnnxEncoder
from speakerver.errors import ModelError
from speakerver.features.vad import Segment

_MIN_FRAMES = 50  # the encoders' convolutions fail on shorter input
_NEMO_STRIDE = 16
_MIN_REBUILT_COSINE = 0.98  # between the embeddings of the exported and the rebuilt graph


class PretrainedEncoder(OnnxEncoder):
    """Computes one embedding per segment, from Kaldi filter banks configured as in the encoder's training."""

    kind = "published-encoder"
    shrinkage = 1.0

    def __init__(self, arrays: NamedArrays) -> None:
        super().__init__(arrays)
        self._outputs: WeakKeyDictionary[Segment, list[FloatArray]] = WeakKeyDictionary()

    @classmethod
    def create_unfitted(cls, source: str) -> Self:
        """Return the encoder in `source`, which is a path or hf:OWNER/REPO/FILE."""
        return cls.read(hub.resolve_encoder_file(source))

    @classmethod
    def read(cls, file: Path) -> Self:
        """Return the encoder in an ONNX file. CAM++ is rebuilt in int8 if that preserves a test signal's embedding."""
        from speakerver.encoders import campplus

        network = hub.read_onnx(file)
        try:
            encoder = cls({"onnx": np.frombuffer(network.SerializeToString(), np.uint8)})
            expected = encoder.embed(generate_test_signal())
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise ModelError(f"{file}: {str(error).splitlines()[0]}") from error
        # Another architecture with CAM++'s operator counts can fail in many ways, and then stays unquantized.
        with contextlib.suppress(Exception):
            if rebuilt := campplus.rebuild_graph(network, encoder._metadata):
                quantized = cls({"onnx": np.frombuffer(rebuilt, np.uint8)})
                encoder = (
                    quantized if quantized.embed(generate_test_signal()) @ expected > _MIN_REBUILT_COSINE else encoder
                )
        encoder.arrays["ends"] = np.array(expected.shape)
        return encoder

    @functools.cached_property
    def _metadata(self) -> dict[str, str]:
        """The ONNX metadata. If it has no "framework", which sherpa-onnx adds, WeSpeaker is detected by its output."""
        output = self.session.get_outputs()[0]
        inferred_framework = "wespeaker" if (output.name, output.shape[0]) == ("embs", "B") else "3d-speaker"
        return {"framework": inferred_framework, **self.session.get_modelmeta().custom_metadata_map}

    @functools.cached_property
    def _options(self) -> Any:
        import kaldi_native_fbank

        metadata, shape = self._metadata, self.session.get_inputs()[0].shape
        if len(shape) != 3:
            raise ModelError(f"the encoder must take filter banks as (batch, frames, bands), not {shape}")
        if int(metadata.get("sample_rate", SAMPLE_RATE)) != SAMPLE_RATE:
            raise ModelError(f"the encoder is for {metadata['sample_rate']} Hz; only {SAMPLE_RATE} Hz is supported")
        options = kaldi_native_fbank.FbankOptions()
        frames, bands = options.frame_opts, options.mel_opts
        frames.dither = 0
        if metadata["framework"] == "nemo":
            frames.frame_length_ms = int(metadata["window_size_ms"])
            frames.frame_shift_ms = int(metadata["window_stride_ms"])
            frames.window_type, frames.remove_dc_offset = metadata["window_type"], False
            bands.num_bins, bands.low_freq, bands.is_librosa = int(metadata["feat_dim"]), 0, True
        else:
            frames.window_type = "hamming" if metadata["framework"] == "wespeaker" else "povey"
            bands.num_bins = shape[2] if isinstance(shape[2], int) else 80
        return options

    def compute_fbank(self, samples: FloatArray) -> FloatArray:
        """Return mean-normalized filter banks, shape (frames, bands).

        The level of `samples` is normalized first, since Kaldi's energy floor is absolute.
        """
        import kaldi_native_fbank

        level = 0.1 * (32768 if self._metadata["framework"] == "wespeaker" else 1)
        fbank = kaldi_native_fbank.OnlineFbank(self._options)
        fbank.accept_waveform(SAMPLE_RATE, (samples * (level / (samples.std() + 1e-12))).tolist())
        fbank.input_finished()
        frames = np.array([fbank.get_frame(index) for index in range(fbank.num_frames_ready)], np.float32)
        return np.resize(frames - frames.mean(0), (max(len(frames), _MIN_FRAMES), frames.shape[1]))

    def _compute_features(self, segment: Segment) -> FloatArray:
        return self.embed(segment.samples)[None]

    def embed(self, samples: FloatArray) -> FloatArray:
        """Return the unit-length embedding of `samples`."""
        return self.embed_fbank(self.compute_fbank(samples))

    def compute_mean_embedding(self, segments: Sequence[Segment]) -> FloatArray:
        """Return the duration-weighted mean embedding of `segments`."""
        lengths = np.array([len(segment.samples_with_pauses) for segment in segments], np.float32)
        return np.average(list(map(self.embed_segment, segments)), 0, lengths)

    def embed_segment(self, segment: Segment) -> FloatArray:
        """Return the unit-length embedding of `segment.samples_with_pauses`. It is cached per segment."""
        return normalize_l2(self._get_outputs(segment)[-1].ravel())

    @functools.cached_property
    def has_windows(self) -> bool:
        return self.session.get_outputs()[0].shape[0] == WINDOW_AXIS

    def embed_windows(self, segment: Segment) -> FloatArray:
        """Return the unit-length embeddings of equal windows of `segment.samples_with_pauses`. Needs `has_windows`."""
        return normalize_l2(self._get_outputs(segment)[0])

    def _get_outputs(self, segment: Segment) -> list[FloatArray]:
        if (outputs := self._outputs.get(segment)) is None:
            outputs = self._outputs[segment] = self._run_network(self.compute_fbank(segment.samples_with_pauses))
        return outputs

    def embed_fbank(self, frames: FloatArray) -> FloatArray:
        return normalize_l2(self._run_network(frames)[-1].ravel())

    def _run_network(self, frames: FloatArray) -> list[FloatArray]:
        inputs = [frames[None]]
        if self._metadata["framework"] == "nemo":
            if self._metadata["feature_normalize_type"] == "per_feature":
                frames = frames / (frames.std(0) + np.float32(1e-5))
            inputs = [np.pad(frames, ((0, -len(frames) % _NEMO_STRIDE), (0, 0))).T[None], np.array([len(frames)])]
        names = [argument.name for argument in self.session.get_inputs()]
        return self.session.run(None, dict(zip(names, inputs, strict=True)))


def generate_test_signal(pitch: float = 140) -> FloatArray:
    """Return 200 frames of a modulated sawtooth wave with a mean frequency of `pitch` Hz.

    The length is limited because exports of CAM++ differ in how they pool a final partial context.
    """
    time = np.arange(199 * 160 + 400) / SAMPLE_RATE
    sawtooth = (pitch * time + 3 * np.sin(9 * time)) % 1 * (1.1 + np.sin(25 * time))
    return (sawtooth + 0.01 * np.random.default_rng(0).standard_normal(len(time))).astype(np.float32)

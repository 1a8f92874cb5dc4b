import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from scipy.special import expit

from speakerver.encoders import campplus
from speakerver.encoders.pretrained import PretrainedEncoder


class RandomCampPlus:
    """A narrow reference CAM++ in NumPy. The first call draws random weights and records them as ONNX nodes."""

    def __init__(self):
        self.rng, self.nodes, self.tensors, self.layers = np.random.default_rng(0), [], [], []

    def get_weights(self, operator, draw, **attributes):
        if self.layer_index == len(self.layers):
            self.layers.append([array.astype(np.float32) for array in draw()])
            names = [f"{self.layer_index}.{index}" for index in range(len(self.layers[-1]))]
            self.tensors += map(numpy_helper.from_array, self.layers[-1], names, strict=True)
            self.nodes.append(helper.make_node(operator, ["x", *names], ["y"], **attributes))
        self.layer_index += 1
        return self.layers[self.layer_index - 1]

    def apply_convolution(self, x, outputs, size, stride=(1, 1), dilation=1):
        shape, axes = (outputs, len(x), *[size] * (x.ndim - 1)), tuple(range(1, x.ndim))
        padding, stride = dilation * (size // 2), stride[: len(axes)]
        kernel, bias = self.get_weights(
            "Conv",
            lambda: (self.rng.normal(0, np.prod(shape[1:]) ** -0.5, shape), self.rng.normal(0, 0.1, outputs)),
            strides=stride,
            pads=[padding] * 2 * len(axes),
        )
        padded = np.pad(x, [(0, 0)] + [(padding, padding)] * len(axes))
        windows = np.lib.stride_tricks.sliding_window_view(padded, [2 * padding + 1] * len(axes), axes)
        windows = windows[:, *(slice(None, None, step) for step in (*stride, *[dilation] * len(axes)))]
        return (np.tensordot(kernel, windows, [range(1, kernel.ndim), [0, *range(x.ndim, windows.ndim)]]).T + bias).T

    def apply_batch_norm(self, x):
        ranges = ((0.5, 1.5), (-0.3, 0.3), (-0.3, 0.3), (0.5, 1.5))
        scale, bias, mean, variance = self.get_weights(
            "BatchNormalization", lambda: [self.rng.uniform(*bounds, len(x)) for bounds in ranges], epsilon=1e-5
        )
        return ((x.T - mean) / np.sqrt(variance + 1e-5) * scale + bias).T

    def __call__(self, bands):
        self.layer_index = 0
        x = self.apply_convolution(bands.T[None], 32, 3).clip(0)
        for stride in ((2, 1), (1, 1), (2, 1), (1, 1)):
            residual = self.apply_convolution(self.apply_convolution(x, 32, 3, stride).clip(0), 32, 3)
            x = (residual + (x if stride == (1, 1) else self.apply_convolution(x, 32, 1, stride))).clip(0)
        x = self.apply_convolution(self.apply_convolution(x, 32, 3, (2, 1)).clip(0).reshape(320, -1), 16, 5, (2,)).clip(
            0
        )
        for layers, dilation in ((12, 1), (24, 2), (16, 2)):
            for _ in range(layers):
                hidden = self.apply_convolution(self.apply_batch_norm(x).clip(0), 16, 1).clip(0)
                local, parts = (
                    self.apply_convolution(hidden, 4, 3, dilation=dilation),
                    np.split(hidden, range(100, hidden.shape[1], 100), 1),
                )
                context = np.hstack([0 * part + (part.mean(1) + hidden.mean(1))[:, None] for part in parts])
                x = np.vstack(
                    [x, local * expit(self.apply_convolution(self.apply_convolution(context, 8, 1).clip(0), 4, 1))]
                )
            x = self.apply_convolution(self.apply_batch_norm(x).clip(0), len(x) // 2, 1)
        pooled = np.concatenate([x.clip(0).mean(1), x.clip(0).std(1, ddof=1)])
        return self.apply_batch_norm(self.apply_convolution(pooled[:, None], 24, 1))[:, 0]

    def to_onnx(self):
        nodes = self.nodes + [helper.make_node("Sigmoid", ["x"], ["y"])] * 52
        return helper.make_model(helper.make_graph(nodes, "layers", [], [], self.tensors))


@pytest.mark.parametrize("frames", [51, 233])
def test_rebuilt_graph_matches_reference_implementation(frames, monkeypatch):
    network, rng = RandomCampPlus(), np.random.default_rng(frames)
    bands = (rng.standard_normal((frames, 80)) * np.linspace(0.5, 6, frames)[:, None]).astype(np.float32)
    expected = network(bands)

    def compute_relative_error():
        session = onnxruntime.InferenceSession(campplus.rebuild_graph(network.to_onnx(), {}))
        return np.linalg.norm(session.run(None, {"bands": bands[None]})[-1][0] - expected) / np.linalg.norm(expected)

    assert compute_relative_error() < 0.03
    monkeypatch.setattr(campplus, "_add_int8_matmul", lambda *arguments: campplus._add_float_matmul(*arguments[:3]))
    assert compute_relative_error() < 1e-5


@pytest.mark.parametrize(("frame_count", "window_count"), [(100, 1), (240, 3)])
def test_rebuilt_graph_embeds_windows_of_80_frames(frame_count, window_count):
    bands = np.random.default_rng(0).standard_normal((1, frame_count, 80), np.float32)
    (network := RandomCampPlus())(bands[0])
    session = onnxruntime.InferenceSession(campplus.rebuild_graph(network.to_onnx(), {}))
    windows, embedding = session.run(None, {"bands": bands})
    assert len(np.unique(windows, axis=0)) == window_count
    assert np.corrcoef(windows.mean(0), embedding[0])[0, 1] > 0.99


def test_other_architecture_is_not_rebuilt(encoder_file_factory):
    assert campplus.rebuild_graph(onnx.load(encoder_file_factory()), {}) is None


@pytest.mark.parametrize("length", [None, 100])
def test_mismatching_or_invalid_rebuilt_graph_is_discarded(encoder_file_factory, monkeypatch, length):
    file, other = encoder_file_factory(), encoder_file_factory("other.onnx", seed=1)
    monkeypatch.setattr(campplus, "rebuild_graph", lambda *arguments: other.read_bytes()[:length])
    assert PretrainedEncoder.read(file).arrays["onnx"].tobytes() == file.read_bytes()


def test_real_campplus_is_quantized(campplus_file):
    assert len(PretrainedEncoder.read(campplus_file).arrays["onnx"]) < campplus_file.stat().st_size / 2

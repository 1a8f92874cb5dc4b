"""Export a trained encoder as ONNX with 8-bit weights and activations."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import onnx
import torch
from encoder.network import BANDS, FrameEncoder, Frames
from onnxruntime import quantization
from torch import Tensor, nn
from torch.nn import functional

from speakerver.arrays import FloatArray
from speakerver.encoders.builtin import FrameEncoder as FrontEnd

_QUANTIZED_OPERATORS = [
    "Conv",
    "Relu",
    "Add",
    "Mul",
    "Sigmoid",
    "GlobalAveragePool",
    "Concat",
    "Transpose",
    "Reshape",
    "Unsqueeze",
    "MatMul",
]


def _compute_principal_axes(rows: Tensor, count: int) -> Tensor:
    return torch.linalg.eigh(rows.T.cov())[1][:, -count:].flip(1)


def _compress_features(frames: Frames) -> Tensor:
    # The square root keeps a few large activations from dominating the similarity.
    return (frames.features + 0.01).sqrt()


class InferenceGraph(nn.Module):
    """For each frame of one segment: its term of the embedding, its local features, and the log odds of speech."""

    @torch.no_grad()
    def __init__(self, encoder: FrameEncoder, batches: Sequence[Tensor]) -> None:
        super().__init__()
        self.encoder = encoder.eval()
        local = torch.cat([_compress_features(encoder.encode_frames(bands)) for bands in batches]).transpose(1, 2)
        local = functional.avg_pool1d(local, FrontEnd.SOUND_SPAN, 3).transpose(1, 2).flatten(0, 1)
        self.local_mean, self.local_axes = local.mean(0), _compute_principal_axes(local, FrontEnd.SOUND_SIZE)
        axes = _compute_principal_axes(torch.cat([encoder(bands)[0] for bands in batches]), FrontEnd.EMBEDDING_SIZE)
        linear, norm = encoder.project
        axes = axes / (norm.running_var[:, None] + norm.eps).sqrt()
        self.embedding_weights, self.embedding_bias = linear.weight.T @ axes, -norm.running_mean @ axes

    def forward(self, bands: Tensor) -> Tensor:
        frames = self.encoder.encode_frames(bands.unsqueeze(0))
        embedding = frames.weights * (frames.features @ self.embedding_weights + self.embedding_bias)
        local = (_compress_features(frames) - self.local_mean) @ self.local_axes
        return torch.cat([embedding, local, frames.speech], 2)[0]


class CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self, batch: Tensor) -> None:
        self.inputs = ({"bands": bands} for bands in batch.numpy())

    def get_next(self) -> dict[str, FloatArray] | None:
        return next(self.inputs, None)


def export_encoder(encoder: FrameEncoder, batches: Sequence[Tensor], output_file: Path) -> None:
    """Write `output_file`. The batches, each (examples, frames, bands), set the output axes and quantization ranges."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        float_file = Path(temporary_directory, "float.onnx")
        torch.onnx.export(
            InferenceGraph(encoder, batches).eval(),
            torch.randn(200, BANDS),
            float_file,
            dynamo=False,
            opset_version=17,
            input_names=["bands"],
            output_names=["frames"],
            dynamic_axes={"bands": {0: "count"}},
        )
        quantization.quant_pre_process(float_file, float_file, skip_symbolic_shape=True)
        nodes = onnx.load(float_file).graph.node
        first_conv = next(node.name for node in nodes if node.op_type == "Conv")  # faster in float: it has one channel
        last_conv_index = max(index for index, node in enumerate(nodes) if node.op_type == "Conv")
        outputs = [
            node.name for node in nodes[last_conv_index + 1 :] if node.op_type in ("Add", "Mul", "Sigmoid", "Concat")
        ]
        quantization.quantize_static(
            float_file,
            output_file,
            CalibrationReader(batches[0]),
            quant_format=quantization.QuantFormat.QOperator,
            op_types_to_quantize=_QUANTIZED_OPERATORS,
            nodes_to_exclude=[first_conv, *outputs],
            per_channel=True,
            reduce_range=True,  # processors without VNNI would saturate, and so give other scores
            activation_type=quantization.QuantType.QUInt8,
            calibrate_method=quantization.CalibrationMethod.Percentile,
        )

"""Rebuild an ONNX export of CAM++ (Wang et al., 2023) as a smaller and faster graph with the same weights.

The export has over 3,000 nodes, most of which compute shapes. It also evaluates each context gate for every frame,
although the gate is constant over two seconds. In the rebuilt graph, frames are rows, so temporal convolutions become
int8 matrix products. Activations are quantized dynamically, so no calibration data is needed.
"""

from collections import Counter
from collections.abc import Iterator
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from speakerver.arrays import FloatArray
from speakerver.encoders.onnx_encoder import WINDOW_AXIS

BAND_COUNT = 80

_BLOCKS = ((12, 1), (24, 2), (16, 2))  # layers, and their dilation
_OPERATOR_COUNTS = {"Conv": 225, "BatchNormalization": 56, "Sigmoid": 52}
_WINDOW_FRAMES = 40  # 0.8 s
_CONTEXT_FRAMES = 100
_MAX_QUANTIZED_WEIGHT = 63  # of 127: processors without VNNI would saturate, and so give other scores
_CONTRIB_DOMAIN = "com.microsoft"


class _Layer(NamedTuple):
    """A convolution or batch normalization node of the export."""

    weights: list[FloatArray]
    attributes: dict[str, Any]


class _GraphBuilder:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node, and return the name of its output. An input is such a name, or a constant."""
        names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        self.nodes.append(helper.make_node(operator, names, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def _add_constant(self, value: Any) -> str:
        array = np.asarray(value)
        array = array.astype({"f": np.float32, "i": np.int64 if array.itemsize > 1 else np.int8}[array.dtype.kind])
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name


def rebuild_graph(exported: onnx.ModelProto, metadata: dict[str, str]) -> bytes | None:
    """Return the serialized int8 graph, for batch size 1, or None if `exported` does not have CAM++'s layers."""
    counts = Counter(node.op_type for node in exported.graph.node)
    if any(counts[operator] != count for operator, count in _OPERATOR_COUNTS.items()):
        return None
    graph, convolutions, norms = (
        _GraphBuilder(),
        _iterate_layers(exported, "Conv"),
        _iterate_layers(exported, "BatchNormalization"),
    )
    frames = _add_head(graph, convolutions)
    count = graph("Gather", graph("Shape", frames), 0)
    frame_indices = graph("Range", 0, count, 1)
    contexts, context_means = _add_context_pooling(graph, frame_indices, count)
    for layers, dilation in _BLOCKS:
        # Row 0 of the padded matrix is zero, and is the padding for taps outside the recording.
        taps = graph("Add", graph("Unsqueeze", frame_indices, [1]), [1 - dilation, 1, 1 + dilation])
        taps = graph("Where", graph("Greater", taps, count), 0, graph("Max", taps, 0))
        for _ in range(layers):
            hidden = graph("Relu", _add_norm_relu_matmul(graph, frames, next(norms), next(convolutions)))
            windows = graph("Flatten", graph("Gather", graph("Pad", hidden, [1, 0, 0, 0]), taps))
            local = _add_int8_matmul(graph, windows, next(convolutions))
            gates = graph("Relu", _add_float_matmul(graph, graph("MatMul", context_means, hidden), next(convolutions)))
            gates = graph("Sigmoid", _add_float_matmul(graph, gates, next(convolutions)))
            frames = graph("Concat", frames, graph("Mul", local, graph("Gather", gates, contexts)), axis=1)
        frames = _add_norm_relu_matmul(graph, frames, next(norms), next(convolutions))
    frames = graph("Relu", frames)
    statistics = _add_window_pooling(graph, frames, frame_indices, count), _add_statistics_pooling(graph, frames, count)
    projected = _add_float_matmul(graph, graph("Concat", *statistics, axis=0), next(convolutions))
    embeddings = _add_batch_norm(graph, projected, next(norms))
    windows, embedding = graph("Slice", embeddings, [0], [-1]), graph("Gather", embeddings, [-1])
    bands = helper.make_tensor_value_info("bands", onnx.TensorProto.FLOAT, [1, "frames", BAND_COUNT])
    outputs = [
        helper.make_tensor_value_info(windows, onnx.TensorProto.FLOAT, [WINDOW_AXIS, "values"]),
        helper.make_tensor_value_info(embedding, onnx.TensorProto.FLOAT, [1, "values"]),
    ]
    model = helper.make_model(
        helper.make_graph(graph.nodes, "CAM++", [bands], outputs, graph.constants),
        ir_version=8,
        opset_imports=[helper.make_opsetid("", 17), helper.make_opsetid(_CONTRIB_DOMAIN, 1)],
    )
    helper.set_model_props(model, dict(sorted(metadata.items())))
    return model.SerializeToString()


def _iterate_layers(exported: onnx.ModelProto, operator: str) -> Iterator[_Layer]:
    tensors = {tensor.name: tensor for tensor in exported.graph.initializer}
    for node in exported.graph.node:
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        if node.op_type == "Constant":
            tensors[node.output[0]] = attributes["value"]
        elif node.op_type == "Identity" and node.input[0] in tensors:
            tensors[node.output[0]] = tensors[node.input[0]]
        elif node.op_type == operator:
            yield _Layer([numpy_helper.to_array(tensors[name]) for name in node.input[1:]], attributes)


def _add_head(graph: _GraphBuilder, convolutions: Iterator[_Layer]) -> str:
    """Add the 2-D convolutional head and the first TDNN layer, unquantized. The output is (frames / 2, channels)."""

    def add_convolution(maps: str) -> str:
        layer = next(convolutions)
        return graph("Conv", maps, *layer.weights, **layer.attributes)

    maps = graph("Relu", add_convolution(graph("Unsqueeze", graph("Transpose", "bands", perm=[0, 2, 1]), [1])))
    for is_downsampled in (True, False, True, False):
        residual = add_convolution(graph("Relu", add_convolution(maps)))
        maps = graph("Relu", graph("Add", residual, add_convolution(maps) if is_downsampled else maps))
    channels = graph("Reshape", graph("Relu", add_convolution(maps)), [1, 4 * BAND_COUNT, -1])
    return graph("Transpose", graph("Squeeze", graph("Relu", add_convolution(channels)), [0]))


def _add_context_pooling(graph: _GraphBuilder, frame_indices: str, count: str) -> tuple[str, str]:
    """Return each frame's context index, and a matrix that computes each context's mean plus the global mean."""
    contexts = graph("Div", frame_indices, _CONTEXT_FRAMES)
    context_indices = graph("Div", graph("Range", 0, count, _CONTEXT_FRAMES), _CONTEXT_FRAMES)
    membership = graph(
        "Cast", graph("Equal", graph("Unsqueeze", context_indices, [1]), contexts), to=onnx.TensorProto.FLOAT
    )
    global_weight = graph("Reciprocal", graph("Cast", count, to=onnx.TensorProto.FLOAT))
    return contexts, graph("Add", graph("Div", membership, graph("ReduceSum", membership, [1])), global_weight)


def _add_statistics_pooling(graph: _GraphBuilder, frames: str, count: str) -> str:
    mean = graph("ReduceMean", frames, axes=[0])
    squares = graph("ReduceSumSquare", graph("Sub", frames, mean), axes=[0])
    variance = graph("Div", squares, graph("Cast", graph("Sub", count, 1), to=onnx.TensorProto.FLOAT))
    return graph("Concat", mean, graph("Sqrt", variance), axis=1)


def _add_window_pooling(graph: _GraphBuilder, frames: str, frame_indices: str, count: str) -> str:
    """Return the statistics of consecutive windows of equal length, about `_WINDOW_FRAMES` each."""
    window_count = graph("Max", graph("Div", graph("Add", count, _WINDOW_FRAMES // 2), _WINDOW_FRAMES), 1)
    windows = graph("Div", graph("Mul", frame_indices, window_count), count)
    window_indices = graph("Unsqueeze", graph("Range", 0, window_count, 1), [1])
    membership = graph("Cast", graph("Equal", window_indices, windows), to=onnx.TensorProto.FLOAT)
    weights = graph("Div", membership, graph("ReduceSum", membership, [1]))
    mean, mean_square = graph("MatMul", weights, frames), graph("MatMul", weights, graph("Mul", frames, frames))
    return graph(
        "Concat", mean, graph("Sqrt", graph("Relu", graph("Sub", mean_square, graph("Mul", mean, mean)))), axis=1
    )


def _add_batch_norm(graph: _GraphBuilder, rows: str, norm: _Layer) -> str:
    scale, bias, mean, variance = (weights.astype(np.float64) for weights in norm.weights)
    gains = scale / np.sqrt(variance + norm.attributes["epsilon"])
    return graph("Add", graph("Mul", rows, gains), bias - gains * mean)


def _add_norm_relu_matmul(graph: _GraphBuilder, rows: str, norm: _Layer, convolution: _Layer) -> str:
    """Add batch normalization, ReLU and an int8 product. The mean input of the product is derived from `norm`."""
    deviation, center = np.abs(norm.weights[0]).astype(np.float64) + 1e-9, norm.weights[1]
    cdf, pdf = (np.vectorize(function)(center / deviation) for function in (NormalDist().cdf, NormalDist().pdf))
    means = center * cdf + deviation * pdf
    return _add_int8_matmul(graph, graph("Relu", _add_batch_norm(graph, rows, norm)), convolution, means)


def _flatten_kernel(convolution: _Layer) -> FloatArray:
    """Return the kernel as (taps × inputs, outputs)."""
    kernel = convolution.weights[0]
    return kernel.transpose(2, 1, 0).reshape(-1, len(kernel))


def _add_float_matmul(graph: _GraphBuilder, rows: str, convolution: _Layer) -> str:
    return graph("Gemm", rows, _flatten_kernel(convolution), *convolution.weights[1:])


def _add_int8_matmul(
    graph: _GraphBuilder, rows: str, convolution: _Layer, input_means: FloatArray | float = 0.0
) -> str:
    """Add an int8 matrix product, with a bias that cancels the weights' rounding error at `input_means`."""
    matrix = _flatten_kernel(convolution)
    scales = np.abs(matrix).max(0) / _MAX_QUANTIZED_WEIGHT + np.float32(1e-30)
    codes = np.rint(matrix / scales).astype(np.int8)
    bias = ((matrix - codes * scales).T * input_means).sum(1) + sum(convolution.weights[1:])
    return graph("DynamicQuantizeMatMul", rows, codes, scales, "", bias, domain=_CONTRIB_DOMAIN)

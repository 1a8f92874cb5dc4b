"""Convert the 8-bit encoder of the format 2 model `default` to a checkpoint of the size `shallow`.

git show 4847315:speakerver/models/default.model > build/default-2.model
python scripts/training/restore_released.py build/encoder build/default-2.model build/released.pt
"""

import argparse
from pathlib import Path

import onnx
import torch
from encoder.batches import BatchSampler
from encoder.corpus import Corpus
from encoder.network import ShallowEncoder
from onnx import numpy_helper
from torch import Tensor, nn

from speakerver.models.model import Model

TRAINED_EXAMPLES = 900_000


def read_layers(model: onnx.ModelProto) -> dict[str, tuple[Tensor, Tensor | None]]:
    """Return the dequantized weight and bias of each convolution and matrix product, by module path."""
    arrays = {tensor.name: torch.tensor(numpy_helper.to_array(tensor)).float() for tensor in model.graph.initializer}
    layers = {}
    for node in model.graph.node:
        inputs, name = [arrays.get(key) for key in node.input], node.name.rpartition("/")[0].rpartition("/")[2]
        if node.op_type == "Conv":
            layers[name] = (inputs[1], inputs[2])
        elif node.op_type == "QLinearConv":
            layers[name] = (inputs[3] * inputs[4].view(-1, 1, 1, 1), inputs[8] * inputs[1] * inputs[4])
        elif node.name == "/MatMul_quant":
            layers["project"] = ((inputs[3] * inputs[4]).T, None)
    return layers


@torch.no_grad()
def restore_weights(network: nn.Module, model: onnx.ModelProto, bands: Tensor) -> None:
    """Set the weights of `network`. Batch statistics come from `bands` (examples, frames, 64)."""
    layers, modules, hooks = read_layers(model), dict(network.named_modules()), []
    network.project[0].weight.copy_(layers.pop("project")[0])
    for parameter, values in zip(network.gates.parameters(), layers.pop("gates"), strict=True):
        parameter.copy_(values)

    def unfold_batch_norm(norm: nn.Module, inputs: tuple[Tensor], bias: Tensor | None) -> None:
        variance, mean = torch.var_mean(inputs[0], [axis for axis in range(inputs[0].ndim) if axis != 1])
        norm.running_mean.copy_(mean)
        norm.running_var.copy_(variance)
        if bias is not None:
            norm.weight.copy_((variance + norm.eps).sqrt())
            norm.bias.copy_(mean + bias)

    norms = [(network.project[1], None)]
    for name, (weight, bias) in layers.items():
        modules[name].weight.copy_(weight)
        norms.append((modules[name[:-1] + "1"], bias))
    for norm, bias in norms:
        hooks.append(
            norm.register_forward_pre_hook(lambda module, inputs, bias=bias: unfold_batch_norm(module, inputs, bias))
        )
    network.eval()(bands)
    for hook in hooks:
        hook.remove()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_directory", type=Path, help="the output of decode_corpus.py")
    parser.add_argument("model_file", type=Path)
    parser.add_argument("checkpoint", type=Path)
    args = parser.parse_args()
    torch.manual_seed(0)
    arrays, network = Model.load(args.model_file).front_end.arrays, ShallowEncoder()
    batch = BatchSampler(Corpus.load(args.data_directory), arrays["filters"], row_count=60).draw_batch(0.7)
    restore_weights(network, onnx.load_from_string(arrays["onnx"].tobytes()), batch.bands.flatten(0, 1))
    saved = {"size": "shallow", "examples": TRAINED_EXAMPLES, "history": [], "network": network.state_dict()}
    torch.save(saved, args.checkpoint)


if __name__ == "__main__":
    main()

"""The weights of an MLP with one hidden layer, and its forward pass."""

from dataclasses import KW_ONLY, dataclass

import numpy as np

from speakerver.arrays import FloatArray
from speakerver.errors import InputError

TARGET = 0.9  # targets are ±this, which the sigmoid reaches at a finite input
MAX_RECTIFIER_OUTPUT = 6.0  # a rectifier's maximum, so that neither an outlier nor a high rate overflows the weights


def compute_bipolar_sigmoid(activation: FloatArray) -> FloatArray:
    """Return 2 / (1 + exp(-activation)) - 1."""
    return np.tanh(0.5 * activation)


def compute_bipolar_softmax(activations: FloatArray) -> FloatArray:
    """Return each row's softmax, scaled by 2 and shifted so that it has the same targets as sigmoid outputs.

    The targets of ±`TARGET` then correspond to probabilities with label smoothing of 0.1.
    """
    exponentials = np.exp((activations - activations.max(-1, keepdims=True)).clip(-60))  # avoids slow denormals
    return exponentials * (2 / exponentials.sum(-1, keepdims=True)) - compute_softmax_offset(activations.shape[-1])


def compute_softmax_offset(outputs: int) -> float:
    return TARGET + 2 * (1 - TARGET) / outputs


@dataclass(frozen=True, eq=False)
class Network:
    """An MLP with bipolar sigmoid units in both layers and a squared-error loss. Arrays are float32.

    If `rectified`, it has ReLU6 hidden units, a softmax output and a cross-entropy loss, which converges much
    faster with many classes.
    """

    hidden_weights: FloatArray  # (inputs, hidden)
    hidden_bias: FloatArray  # (hidden,)
    output_weights: FloatArray  # (hidden, outputs)
    output_bias: FloatArray  # (outputs,)
    _: KW_ONLY
    rectified: bool = False

    def __post_init__(self) -> None:
        for name in ("hidden_weights", "hidden_bias", "output_weights", "output_bias"):
            object.__setattr__(self, name, np.asarray(getattr(self, name), dtype=np.float32))
        shapes = [array.shape for array in self.arrays]
        hidden, outputs = self.hidden_bias.size, self.output_bias.size
        expected = [(*shapes[0][:1], hidden), (hidden,), (hidden, outputs), (outputs,)]
        if shapes != expected or not self.hidden_weights.size or not outputs:
            raise InputError(f"weights of shapes {shapes} are inconsistent")
        if self.rectified and outputs < 2:
            raise InputError("a `rectified` network needs one output per class, so at least 2")

    @classmethod
    def random(cls, inputs: int, hidden: int, outputs: int, rng: np.random.Generator) -> Network:
        """Return a network with uniform weights of variance 1 / fan-in and zero biases."""
        if min(inputs, hidden, outputs) < 1:
            raise InputError(f"a network needs at least one unit in each layer, not {inputs}-{hidden}-{outputs}")

        def draw_layer(fan_in: int, units: int) -> FloatArray:
            return rng.uniform(-1, 1, (fan_in, units)) * np.sqrt(3 / fan_in)

        return cls(draw_layer(inputs, hidden), np.zeros(hidden), draw_layer(hidden, outputs), np.zeros(outputs))

    @property
    def arrays(self) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray]:
        """The weights and biases, in the constructor's order."""
        return self.hidden_weights, self.hidden_bias, self.output_weights, self.output_bias

    @property
    def shape(self) -> tuple[int, int, int]:
        """Numbers of inputs, hidden units and outputs."""
        return len(self.hidden_weights), len(self.hidden_bias), len(self.output_bias)

    def resize_hidden_layer(self, hidden: int, rng: np.random.Generator) -> Network:
        """Return a network with `hidden` units. Units with the smallest output weights are pruned; new ones have 0."""
        inputs, current_size, _ = self.shape
        if hidden == current_size:
            return self
        kept_units = np.sort(np.argsort(-np.square(self.output_weights).sum(1), kind="stable")[:hidden])
        added_count = hidden - len(kept_units)
        # The existing weights are the only estimate of the input scale.
        new_weights = rng.uniform(-1, 1, (inputs, added_count)) * np.sqrt(np.square(self.hidden_weights).mean())
        return Network(
            np.hstack([self.hidden_weights[:, kept_units], new_weights]),
            np.hstack([self.hidden_bias[kept_units], rng.choice(self.hidden_bias, added_count)]),
            np.pad(self.output_weights[kept_units], ((0, added_count), (0, 0))),
            self.output_bias,
            rectified=self.rectified,
        )

    def compute_hidden_outputs(self, features: FloatArray) -> FloatArray:
        """Map `features` of shape (n, inputs) to the hidden layer's outputs, (n, hidden)."""
        preactivations = features @ self.hidden_weights + self.hidden_bias
        return (
            preactivations.clip(0, MAX_RECTIFIER_OUTPUT, out=preactivations)
            if self.rectified
            else compute_bipolar_sigmoid(preactivations)
        )

    def compute_activations(self, features: FloatArray) -> FloatArray:
        """Map `features` of shape (n, inputs) to the outputs before their sigmoid or softmax, (n, outputs)."""
        return self.compute_hidden_outputs(features) @ self.output_weights + self.output_bias

    def outputs(self, patterns: FloatArray) -> FloatArray:
        """Map feature vectors of shape (n, inputs) to the outputs, (n, outputs), whose targets are ±`TARGET`."""
        return (compute_bipolar_softmax if self.rectified else compute_bipolar_sigmoid)(
            self.compute_activations(patterns)
        )

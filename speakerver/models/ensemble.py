"""One speaker's MLPs for one feature group."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from speakerver.arrays import FloatArray, NamedArrays, QuantizedMatrix
from speakerver.mlp.network import Network


@dataclass(frozen=True, eq=False)
class MLPEnsemble:
    """MLPs of one shape, one for each sound class. The score of a feature vector is their maximum output."""

    hidden_weights: QuantizedMatrix  # (hidden, classes, inputs)
    hidden_bias: FloatArray  # (hidden, classes)
    output_weights: FloatArray  # (hidden, classes)
    output_bias: FloatArray  # (classes,)

    @classmethod
    def from_networks(cls, networks: Sequence[Network]) -> Self:
        weights, bias, output_weights, output_bias = map(
            np.stack, zip(*(network.arrays for network in networks), strict=True)
        )
        return cls(
            QuantizedMatrix.quantize(weights.transpose(2, 0, 1)), bias.T, output_weights[..., 0].T, output_bias[:, 0]
        )

    def to_arrays(self) -> NamedArrays:
        unquantized = {"bias": self.hidden_bias, "output_weights": self.output_weights, "output_bias": self.output_bias}
        return self.hidden_weights.to_arrays() | unquantized

    @classmethod
    def from_arrays(cls, arrays: NamedArrays) -> Self:
        return cls(QuantizedMatrix.from_arrays(arrays), arrays["bias"], arrays["output_weights"], arrays["output_bias"])

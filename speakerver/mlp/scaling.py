"""Column scaling for the estimators, and the weight initialization that matches it."""

from dataclasses import dataclass

import numpy as np

from speakerver.arrays import FloatArray, IntArray
from speakerver.mlp.network import TARGET, Network
from speakerver.mlp.sampling import get_chunk_row_count, sample_row_indices

# A first-layer update changes a unit's pre-activation in proportion to the row's squared norm. Within this
# range of norms, one learning rate suits both layers for any number of columns.
_ROW_NORM_RANGE = np.array([10.0, 18.0])
_DEFAULT_GAIN = 1.5
_MAX_UNIT_STD_COLUMNS = 40


@dataclass(frozen=True, eq=False)
class Scaling:
    """An affine transform that gives every column a root mean square of `gain`."""

    shift: FloatArray
    factor: FloatArray
    gain: float = 1.0

    @classmethod
    def create_identity(cls, column_count: int) -> Scaling:
        return cls(np.zeros(column_count), np.ones(column_count))

    @classmethod
    def fit(cls, values: np.ndarray, rows: IntArray) -> Scaling:
        """Fit to at most two chunks of `rows`.

        Dense columns are standardized. Sparse ones are not centered, because the kernel skips zeros.
        """
        rows = rows[sample_row_indices(len(rows), 2 * get_chunk_row_count(values), np.random.default_rng(0))]
        batches, row_count = np.array_split(rows, 8), len(rows)
        nonzero_counts = sum(np.count_nonzero(values[batch], axis=0) for batch in batches)
        is_dense = np.greater(2 * nonzero_counts, row_count)
        shift = is_dense * sum(values[batch].sum(0, dtype=float) for batch in batches) / row_count
        squares = sum(np.square(values[batch] - shift).sum(0) for batch in batches)
        rms = np.sqrt(squares / np.where(is_dense, row_count, np.maximum(nonzero_counts, 1)))
        has_variance = rms > 1e-6 * np.abs(shift)
        # A column that is constant in the sample may vary elsewhere, probably on the scale of the others.
        rms = np.where(has_variance, rms, np.maximum(np.abs(shift), rms.max() or 1))
        gain = np.clip(_DEFAULT_GAIN, *_ROW_NORM_RANGE / np.sqrt(max((squares / rms**2).sum() / row_count, 1)))
        return cls(shift, gain / rms, float(gain))

    @property
    def initial_std(self) -> float:
        """The standard deviation of a new rectifier's pre-activation.

        Random projections of few columns are useful features. Those of many are noise that training must undo.
        """
        return min(1.0, (_MAX_UNIT_STD_COLUMNS / len(self.shift)) ** 0.5)

    def initialize_network(
        self, hidden: int, classes: int, rng: np.random.Generator, rectified: bool = False
    ) -> Network:
        network = Network.random(len(self.shift), hidden, classes, rng)
        if rectified:
            std = self.initial_std
            hidden_layer = network.hidden_weights * (std / self.gain), rng.normal(0, 1.2 * std**2, hidden)
            # The initial softmax is nearly uniform, whatever `std` is.
            return Network(*hidden_layer, network.output_weights * (0.2 / std), network.output_bias, rectified=True)
        # Without hidden biases a network is an odd function, and learns even ones, such as a ring, slowly.
        hidden_bias = rng.normal(0, 1.5, hidden)
        # Outputs start at the mean target. From zero, the large early gradients saturate the hidden units.
        output_bias = np.full(classes, 2 * np.arctanh(TARGET * (2 / classes - 1)))
        return Network(network.hidden_weights / self.gain, hidden_bias, network.output_weights, output_bias)

    def __call__(self, values: np.ndarray) -> FloatArray:
        dtype = np.float64 if values.dtype.itemsize > 4 else np.float32
        scaled: FloatArray = values.astype(dtype)
        scaled -= self.shift.astype(dtype)
        scaled *= self.factor.astype(dtype)
        return scaled

"""Labeled rows of an array of any numeric dtype, scaled and passed to the kernels in chunks of a few megabytes."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from threading import Event

import numpy as np

from speakerver.arrays import FloatArray, IntArray
from speakerver.mlp.job import Job, Result
from speakerver.mlp.network import TARGET, Network
from speakerver.mlp.sampling import get_chunk_row_count
from speakerver.mlp.scaling import Scaling
from speakerver.mlp.settings import Training
from speakerver.mlp.training import train

_ACTIVITY_CHECK_ROWS = 32


@dataclass(frozen=True, eq=False)
class Table:
    """A subset `rows` of `values`, which may be memory-mapped and is never copied in full."""

    values: np.ndarray
    rows: IntArray
    labels: IntArray  # aligned with `rows`, as is `weights`
    scaling: Scaling
    weights: FloatArray | None = None

    def train_network(self, network: Network, training: Training, seed: int, cancel: Event | None = None) -> Result:
        """Train like `train`. With more than one chunk of rows, each epoch draws new random chunks."""
        if self._single_chunk is not None and self.weights is None:
            return train(Job(network, *self._single_chunk, seed), training, cancel=cancel)
        return deque(self._train_on_chunks(network, training, seed, cancel), 1)[0]

    def train_averaged_network(
        self, network: Network, training: Training, seed: int, cancel: Event | None = None
    ) -> Result:
        """Like `train_network`, but return the linearly weighted mean of the weights after each chunk.

        Online updates fluctuate around a minimum, and their mean is closer to it (Polyak averaging).
        """
        means = [array.copy() for array in network.arrays]
        for count, result in enumerate(self._train_on_chunks(network, training, seed, cancel), 1):
            for mean, array in zip(means, result.network.arrays, strict=True):
                mean += (array - mean) * (2 / (count + 1))
        return replace(result, network=Network(*means, rectified=network.rectified))

    def evaluate_network(self, network: Network) -> tuple[float, float]:
        """Return the error rate and the mean error energy of a network with one output per class."""
        misclassified, energies = [], []
        for features, labels in self._iterate_chunks(np.arange(len(self.rows))):
            errors = network.outputs(features) + np.float32(TARGET)
            misclassified.append(errors.argmax(1) != labels)
            errors[np.arange(len(labels)), labels] -= 2 * TARGET
            energies.append(0.5 * np.square(errors).sum(1, dtype=float))
        error, energy = np.average([np.concatenate(misclassified), np.concatenate(energies)], 1, self.weights)
        return float(error), float(energy)

    def has_active_units(self, network: Network) -> bool:
        """Return whether any hidden output is nonzero on any row. The first block nearly always decides it."""
        count = len(self.rows)
        blocks = (
            np.arange(start, min(start + _ACTIVITY_CHECK_ROWS, count))
            for start in range(0, count, _ACTIVITY_CHECK_ROWS)
        )
        return any(network.compute_hidden_outputs(self._read_rows(block)[0]).any() for block in blocks)

    def _train_on_chunks(
        self, network: Network, training: Training, seed: int, cancel: Event | None
    ) -> Iterator[Result]:
        """Yield the result after each chunk of each epoch."""
        rng, single_epoch = np.random.default_rng(seed), replace(training, max_epochs=1)
        for epoch in range(1, training.max_epochs + 1):
            energy = 0.0
            for features, labels in self._iterate_chunks(rng.permutation(self._sample_epoch_rows(rng))):
                result = train(Job(network, features, labels, int(rng.integers(2**63))), single_epoch, cancel=cancel)
                network, energy = result.network, energy + result.energy * len(labels) / len(self.rows)
                yield Result(network, epoch, energy, "objective" if energy < training.objective else "epoch-limit")
            if energy < training.objective:
                return

    def _sample_epoch_rows(self, rng: np.random.Generator) -> IntArray:
        """Return one epoch's row indices, drawn in proportion to `weights` by systematic resampling.

        Multiplying a row's update by its weight would scale its learning rate, and large weights would diverge.
        """
        count = len(self.rows)
        if self.weights is None:
            return np.arange(count)
        cumulative_weights = np.cumsum(self.weights / self.weights.max())
        return np.searchsorted(
            cumulative_weights[:-1], (np.arange(count) + rng.random()) * (cumulative_weights[-1] / count), side="right"
        )

    @cached_property
    def _single_chunk(self) -> tuple[FloatArray, IntArray] | None:
        return (
            self._read_rows(np.arange(len(self.rows))) if len(self.rows) <= get_chunk_row_count(self.values) else None
        )

    def _iterate_chunks(self, order: IntArray) -> Iterator[tuple[FloatArray, IntArray]]:
        if self._single_chunk is not None:
            yield self._single_chunk[0][order], self._single_chunk[1][order]
            return
        chunk_size = get_chunk_row_count(self.values)
        for start in range(0, len(order), chunk_size):
            # Sorted for sequential disk reads; the kernel shuffles the rows again.
            yield self._read_rows(np.sort(order[start : start + chunk_size]))

    def _read_rows(self, indices: IntArray) -> tuple[FloatArray, IntArray]:
        return self.scaling(self.values[self.rows[indices]]).astype(np.float32, copy=False), self.labels[indices]

"""State and logic shared by both kernels: the sample order, the elastic rate and the stopping criterion.

All state is in a `PROGRESS` record, so a kernel can return every few milliseconds (for Ctrl-C) and resume.
"""

from typing import Any, NamedTuple

import numpy as np

from speakerver.mlp.job import Job, Result
from speakerver.mlp.kernels.compiler import compile_inline
from speakerver.mlp.kernels.simd import as_int_pointer, fma, maximum, prefetch
from speakerver.mlp.network import Network
from speakerver.mlp.settings import ERROR_RANGE, Training

WEIGHT_UPDATES_PER_CALL = 200_000_000  # some tens of milliseconds
PREFETCH_DISTANCE = 2  # in samples, for the narrow kernel; `order` is padded by as many

PROGRESS = np.dtype(
    [
        ("features", np.intp),  # this and the next three are addresses
        ("labels", np.intp),
        ("order", np.intp),  # this epoch's sample indices
        ("cycle", np.intp),  # the minority class's indices, if classes alternate
        ("length", np.int64),
        ("cycle_length", np.int64),
        ("cycle_position", np.int64),
        ("position", np.int64),
        ("rng_state", np.uint64),
        ("epochs", np.int64),
        ("squared_error", np.float64),
        ("energy", np.float64),
        ("rates", np.float64),  # summed over all updates
        ("decayed_rates", np.float64),  # the value of `rates` at the last weight decay
        ("running", np.int64),
    ]
)


class UpdateRule(NamedTuple):
    """`Training` for a kernel. The rate is max(floor, slope * error² + offset), constant if slope is 0."""

    floor: float
    slope: float
    offset: float
    offline: bool
    objective: float
    max_epochs: int
    decay: float

    @classmethod
    def from_training(cls, training: Training) -> UpdateRule:
        elastic = training.mode == "elastic"
        slope = float(training.high / (ERROR_RANGE - training.objective)) if elastic else 0.0
        floor, objective = float(training.low if elastic else training.rate), float(training.objective)
        max_epochs = min(int(training.max_epochs), 2**62)
        return cls(
            floor, slope, -slope * objective, training.mode == "offline", objective, max_epochs, float(training.decay)
        )


class JobState:
    """Initializes a `PROGRESS` record for a job, and owns the arrays whose addresses the record holds."""

    def __init__(self, job: Job, progress: Any) -> None:
        self.job, self.progress = job, progress
        rng = np.random.default_rng(job.seed)
        if job.alternate:
            minority, majority = sorted((np.flatnonzero(job.labels == label) for label in (1, 0)), key=len)
            self.order, self.cycle = np.repeat(majority, 2).astype(np.int32), rng.permutation(minority).astype(np.int32)
        else:
            self.order, self.cycle = np.arange(len(job.labels), dtype=np.int32), np.empty(0, np.int32)
        self.length, self.order = len(self.order), np.append(self.order, np.zeros(PREFETCH_DISTANCE, np.int32))
        progress.setfield(0, PROGRESS)
        progress["features"], progress["labels"] = job.patterns.ctypes.data, job.labels.ctypes.data
        progress["order"], progress["length"] = self.order.ctypes.data, self.length
        progress["cycle"], progress["cycle_length"] = self.cycle.ctypes.data, len(self.cycle)
        progress["rng_state"], progress["running"] = rng.integers(2**63), 1

    def create_result(self, network: Network, rule: UpdateRule) -> Result:
        energy = float(self.progress["energy"])
        stopped: Any = "objective" if energy < rule.objective else "epoch-limit"
        epochs = int(self.progress["epochs"])
        return Result(network, epochs, energy, stopped, float(self.progress["rates"]) / (epochs * self.length))


def allocate_aligned(*shape: int) -> np.ndarray:
    """Return float32 zeros aligned to a cache line. Storing a vector across two lines is slow."""
    size = int(np.prod(shape))
    memory = np.zeros(size + 16, np.float32)
    start = -memory.ctypes.data % 64 // 4
    return memory[start : start + size].reshape(shape)


@compile_inline
def prefetch_row(row: Any, inputs: int) -> None:
    """Prefetch a feature vector. The hardware prefetcher cannot predict the shuffled order."""
    column = 0
    while column < inputs:
        for line in range(4):
            prefetch(row, column + 16 * line)
        column += 64


@compile_inline
def compute_learning_rate(rule: Any, error: Any) -> Any:
    """Return the elastic rate for the output `error` (equations 6 and 7)."""
    return maximum(fma(error * error, rule.slope, rule.offset), rule.floor)


@compile_inline
def begin_epoch(progress: Any) -> None:
    """Shuffle the sample order by Fisher-Yates, with the top bits of a 64-bit linear congruential generator."""
    order, cycle = as_int_pointer(progress.order), as_int_pointer(progress.cycle)
    shift = 1 if progress.cycle_length else 0
    count, state = progress.length >> shift, progress.rng_state
    for last in range(1, count):
        state = state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
        other = np.int64((state >> np.uint64(32)) * np.uint64(last + 1) >> np.uint64(32))
        order[last << shift], order[other << shift] = order[other << shift], order[last << shift]
    progress.rng_state = state
    position, cycle_length = progress.cycle_position, progress.cycle_length
    for pair in range(count * shift):
        order[2 * pair + 1] = cycle[position]
        position = position + 1 if position + 1 < cycle_length else 0
    progress.cycle_position = position


@compile_inline
def end_epoch(progress: Any, rule: Any) -> None:
    progress.energy = 0.5 * progress.squared_error / progress.length
    progress.squared_error = 0.0
    progress.position = 0
    progress.epochs += 1
    # An energy of NaN fails this comparison, and so stops training too.
    progress.running = progress.energy >= rule.objective and progress.epochs < rule.max_epochs

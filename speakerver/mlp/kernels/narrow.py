"""Online EBP for networks with a few hidden units and one output, eight networks at a time.

One update is a long dependency chain (sum, sigmoid, sum, sigmoid, rate, gradient) that leaves the CPU mostly
idle. Each network runs that chain in one SIMD lane, so eight cost as much as one. The first layer is
vectorized along the inputs, one network at a time.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from speakerver.mlp.job import Job, Result
from speakerver.mlp.kernels.compiler import compile_inline, compile_kernel
from speakerver.mlp.kernels.progress import (
    PREFETCH_DISTANCE,
    PROGRESS,
    WEIGHT_UPDATES_PER_CALL,
    JobState,
    UpdateRule,
    allocate_aligned,
    begin_epoch,
    compute_learning_rate,
    end_epoch,
    prefetch_row,
)
from speakerver.mlp.kernels.simd import (
    accumulate_float64,
    add_halves,
    add_scaled,
    as_float_pointer,
    as_int_pointer,
    define_vector_constructors,
    fma,
    get_data_pointer,
    sigmoid,
    store,
    sum_lanes,
)
from speakerver.mlp.network import TARGET, Network
from speakerver.mlp.settings import Training

LANES = 8
MAX_HIDDEN = 8

load8, splat8 = define_vector_constructors(LANES)
load16, splat16 = define_vector_constructors(2 * LANES)

# Rows of `_Buffers.signals`. _ZERO follows _DELTA and serves as the deltas of copy 1, which must not be updated.
_SUM, _DELTA, _ZERO, _LABEL, _RATE_SCALE = range(5)


class _Buffers(NamedTuple):
    """There are two copies of the weights. Updates go to copy 0; offline EBP reads copy 1, refreshed each epoch."""

    hidden_weights: np.ndarray  # (2, LANES, hidden, columns), indexed by `_map_input_columns`
    other_weights: np.ndarray  # (2, 2 hidden + 1, LANES): hidden biases, output weights, the output bias
    signals: np.ndarray  # (5, hidden, LANES)
    column_mask: np.ndarray  # (columns,): 0 where a column repeats an input
    active_lanes: np.ndarray  # (LANES,): the lanes in use
    pending_rows: np.ndarray  # (LANES,): the address of the feature vector whose update is pending
    totals: np.ndarray  # (2, LANES): the epoch's sums of squared errors and rates; float64 for long epochs


def supports_shape(shape: tuple[int, int, int]) -> bool:
    inputs, hidden, outputs = shape
    return inputs >= LANES and hidden <= MAX_HIDDEN and outputs == 1


def train_jobs(
    jobs: Iterator[tuple[int, Job]], shape: tuple[int, int, int], training: Training
) -> Iterator[list[tuple[int, Result]]]:
    """Train (index, job) pairs of one `shape`. Yield the finished (index, result) pairs every few milliseconds."""
    inputs, hidden, _ = shape
    rule, columns = UpdateRule.from_training(training), _map_input_columns(inputs)
    units, width = hidden + hidden % 2, columns[-1] + 1  # a padding unit's weights stay zero
    buffers = _Buffers(
        allocate_aligned(2, LANES, units, width),
        allocate_aligned(2, 2 * units + 1, LANES),
        allocate_aligned(5, units, LANES),
        allocate_aligned(width),
        np.zeros(LANES, np.int64),
        np.zeros(LANES, np.int64),
        np.zeros((2, LANES)),
    )
    buffers.column_mask[columns] = 1
    progress = np.zeros(LANES, PROGRESS)
    states: dict[int, tuple[int, JobState]] = {}
    while True:
        # Free lanes come first in zip, so that no job is consumed without a lane.
        for lane, (index, job) in zip(sorted(set(range(LANES)) - set(states)), jobs, strict=False):
            states[lane] = index, JobState(job, progress[lane])
            buffers.pending_rows[lane], buffers.totals[:, lane] = job.patterns.ctypes.data, 0
            buffers.hidden_weights[:, lane] = buffers.other_weights[:, :, lane] = buffers.signals[:, :, lane] = 0
            for copy in (0, 1):
                weights, *others = _get_weight_views(buffers, copy, lane, hidden)
                weights[columns] = job.network.hidden_weights
                for view, array in zip(others, job.network.arrays[1:], strict=True):
                    view[...] = array
            buffers.signals[_RATE_SCALE, 0, lane] = 1 / progress["length"][lane] if rule.offline else 1
        if not states:
            return
        _train_steps(buffers, progress, inputs, rule, WEIGHT_UPDATES_PER_CALL // (LANES * units * (width + 64)) + 1)
        finished = []
        for lane in [lane for lane in states if not progress["running"][lane]]:
            index, state = states.pop(lane)
            weights, *others = _get_weight_views(buffers, 0, lane, hidden)
            finished.append(
                (index, state.create_result(Network(weights[columns], *(array.copy() for array in others)), rule))
            )
            buffers.signals[_RATE_SCALE, 0, lane] = 0
        yield finished


def _map_input_columns(inputs: int) -> np.ndarray:
    """Return each input's column index. The last vector ends at the last input, so it may overlap the previous."""
    columns = np.arange(inputs)
    columns[inputs - inputs % LANES :] += -inputs % LANES
    return columns


def _get_weight_views(buffers: _Buffers, copy: int, lane: int, hidden: int) -> list[np.ndarray]:
    other_weights, units = buffers.other_weights[copy, :, lane], buffers.hidden_weights.shape[2]
    return [
        buffers.hidden_weights[copy, lane, :hidden].T,
        other_weights[:hidden],
        other_weights[units : units + hidden, None],
        other_weights[-1:],
    ]


@compile_inline
def _update_and_project(
    buffers: Any, inputs: int, units: int, copy: int, lane: int, pending_row: Any, row: Any
) -> None:
    """Apply the first-layer update for `pending_row` and compute the pre-activations of `row`, in one pass."""
    hidden_weights, signals, width = buffers.hidden_weights, get_data_pointer(buffers.signals), (inputs + 7) & -8
    for pair in range(units >> 1):
        row_a = ((copy * LANES + lane) * units + 2 * pair) * width
        row_b, offset = row_a + width, 2 * pair * LANES + lane
        deltas = (_DELTA + copy) * units * LANES + offset
        delta_a, delta_b = signals[deltas], signals[deltas + LANES]
        start = inputs - 8  # the last vector, then any odd one, then the rest in pairs
        old, new = load8(pending_row, start) * load8(buffers.column_mask, width - 8), load8(row, start)
        sum_a = new * add_scaled(hidden_weights, row_a + width - 8, old, delta_a)
        sum_b = new * add_scaled(hidden_weights, row_b + width - 8, old, delta_b)
        if not width & 8:
            old, new = load8(pending_row, width - 16), load8(row, width - 16)
            sum_a = fma(new, add_scaled(hidden_weights, row_a + width - 16, old, delta_a), sum_a)
            sum_b = fma(new, add_scaled(hidden_weights, row_b + width - 16, old, delta_b), sum_b)
        wide_a = wide_b = splat16(0)
        for chunk in range((width - 8) >> 4):
            old16, new16 = load16(pending_row, 16 * chunk), load16(row, 16 * chunk)
            wide_a = fma(new16, add_scaled(hidden_weights, row_a + 16 * chunk, old16, delta_a), wide_a)
            wide_b = fma(new16, add_scaled(hidden_weights, row_b + 16 * chunk, old16, delta_b), wide_b)
        signals[offset], signals[offset + LANES] = (
            sum_lanes(add_halves(wide_a) + sum_a),
            sum_lanes(add_halves(wide_b) + sum_b),
        )


@compile_inline
def _backpropagate(buffers: Any, units: int, rule: Any) -> None:
    """Compute the deltas from the pre-activations in every lane, and update all but the first layer's weights."""
    other_weights, signals, layer_size = buffers.other_weights, buffers.signals, units * LANES
    read_offset = (2 * layer_size + LANES) * rule.offline
    activation = load8(other_weights, read_offset + 2 * layer_size)
    for offset in range(0, layer_size, LANES):
        hidden = sigmoid(load8(signals, _SUM * layer_size + offset) + load8(other_weights, read_offset + offset))
        store(signals, _SUM * layer_size + offset, hidden)
        activation = fma(hidden, load8(other_weights, read_offset + layer_size + offset), activation)
    output = sigmoid(activation)
    error = fma(load8(signals, _LABEL * layer_size), 2 * TARGET, -TARGET) - output
    rate = compute_learning_rate(rule, error)
    accumulate_float64(buffers.totals, 0, error * error)
    accumulate_float64(buffers.totals, LANES, rate)
    step = rate * (error * load8(signals, _RATE_SCALE * layer_size) * fma(output * -0.5, output, 0.5))
    for offset in range(0, layer_size, LANES):
        hidden = load8(signals, _SUM * layer_size + offset)
        delta = step * (load8(other_weights, read_offset + layer_size + offset) * fma(hidden * -0.5, hidden, 0.5))
        store(signals, _DELTA * layer_size + offset, delta)
        store(other_weights, offset, load8(other_weights, offset) + delta)
        add_scaled(other_weights, layer_size + offset, step, hidden)
    store(other_weights, 2 * layer_size, load8(other_weights, 2 * layer_size) + step)


@compile_inline
def _train_within_epoch(
    buffers: Any, inputs: int, units: int, progresses: Any, count: int, rule: Any, steps: int
) -> None:
    """Train each of `count` active networks on `steps` samples, all within its current epoch."""
    signals, active_lanes, pending_rows = (
        get_data_pointer(buffers.signals),
        get_data_pointer(buffers.active_lanes),
        get_data_pointer(buffers.pending_rows),
    )
    for step in range(steps):
        for slot in range(count):
            lane = active_lanes[slot]
            progress = progresses[np.uint64(lane)]
            order, position = as_int_pointer(progress.order), progress.position + step
            index = order[position]
            address = progress.features + 4 * inputs * index
            prefetch_row(as_float_pointer(progress.features + 4 * inputs * order[position + PREFETCH_DISTANCE]), inputs)
            _update_and_project(
                buffers, inputs, units, 0, lane, as_float_pointer(pending_rows[lane]), as_float_pointer(address)
            )
            if rule.offline:
                _update_and_project(
                    buffers, inputs, units, 1, lane, as_float_pointer(address), as_float_pointer(address)
                )
            signals[_LABEL * units * LANES + lane] = as_int_pointer(progress.labels)[index]
            pending_rows[lane] = address
        _backpropagate(buffers, units, rule)


@compile_inline
def _flush_update(buffers: Any, inputs: int, units: int, lane: int, offline: bool) -> None:
    """Apply the pending update of `lane`. If `offline`, refresh copy 1 of the weights."""
    hidden_weights, other_weights, pending_row = (
        get_data_pointer(buffers.hidden_weights),
        get_data_pointer(buffers.other_weights),
        as_float_pointer(buffers.pending_rows[lane]),
    )
    _update_and_project(buffers, inputs, units, 0, lane, pending_row, pending_row)
    for unit in range(units):
        buffers.signals[_DELTA, unit, lane] = 0
    if offline:
        size, rows = units * buffers.hidden_weights.shape[3], 2 * units + 1
        for offset in range(lane * size, (lane + 1) * size, 8):
            store(hidden_weights, LANES * size + offset, load8(hidden_weights, offset))
        for row in range(rows):
            other_weights[(rows + row) * LANES + lane] = other_weights[row * LANES + lane]


@compile_kernel
def _train_steps(buffers: Any, progresses: Any, inputs: int, rule: Any, steps: int) -> None:
    """Train each running network on `steps` samples, or fewer if one of them finishes."""
    units, active_lanes = buffers.hidden_weights.shape[2], buffers.active_lanes
    while steps > 0:
        count, step_count = 0, steps
        for lane in range(LANES):
            progress = progresses[lane]
            if progress.running:
                active_lanes[count] = lane
                count += 1
                step_count = min(step_count, progress.length - progress.position)
                if progress.position == 0:
                    begin_epoch(progress)
        if units == 2:  # the paper's size; a constant lets LLVM drop the loops over units
            _train_within_epoch(buffers, inputs, 2, progresses, count, rule, step_count)
        else:
            _train_within_epoch(buffers, inputs, units, progresses, count, rule, step_count)
        steps -= step_count
        for slot in range(count):
            lane = active_lanes[slot]
            progress = progresses[lane]
            progress.position += step_count
            if progress.position == progress.length:
                progress.squared_error = buffers.totals[0, lane]
                progress.rates += buffers.totals[1, lane]
                buffers.totals[0, lane] = buffers.totals[1, lane] = 0
                _flush_update(buffers, inputs, units, lane, rule.offline)
                end_epoch(progress, rule)
                steps *= progress.running

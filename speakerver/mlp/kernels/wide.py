"""Online EBP for one network of any shape, vectorized along the hidden units.

Storing all weights after every sample costs more than the arithmetic. So the first layer is traversed once per
group of three samples, and each sample's pre-activations are corrected for the earlier updates in its group:
the update by sample m adds (x[m] · x[n]) delta[m] to the pre-activations of sample n.
This is not a mini-batch. The result equals one update per sample, up to rounding.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from speakerver.mlp.job import Job, Result
from speakerver.mlp.kernels.compiler import compile_inline, compile_kernel
from speakerver.mlp.kernels.progress import (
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
    HAS_AVX512,
    add_scaled,
    as_float_pointer,
    as_int_pointer,
    define_vector_constructors,
    fma,
    get_data_pointer,
    maximum,
    select_positive,
    sigmoid,
    store,
    sum_lanes,
)
from speakerver.mlp.network import MAX_RECTIFIER_OUTPUT, TARGET, Network, compute_softmax_offset
from speakerver.mlp.settings import Training

GROUP_SIZE = 3  # samples; their strips of deltas and of sums fill 12 of AVX2's 16 registers
STRIP_WIDTH = 32 if HAS_AVX512 else 16  # hidden units in two registers; six sums hide an addition's latency
_FLUSH_THRESHOLD = 1e-12
load8, splat8 = define_vector_constructors(8)
load, splat = define_vector_constructors(STRIP_WIDTH)


class _Buffers(NamedTuple):
    """Offline EBP has two copies of the weights. Updates go to copy 0; it reads copy 1, refreshed each epoch."""

    hidden_weights: np.ndarray  # (copies, strips, inputs + 1, STRIP_WIDTH): the last row is the bias
    output_weights: np.ndarray  # (copies, outputs, units)
    output_bias: np.ndarray  # (copies, outputs)
    output_deltas: np.ndarray  # (outputs, padded): each output's local gradient, times the rate
    targets: np.ndarray  # (outputs, padded): -TARGET; 0 in the padding, whose error is thus 0
    groups: np.ndarray  # (2, GROUP_SIZE, inputs + 1, padded): the current and previous group; each row ends in a 1
    signals: np.ndarray  # (GROUP_SIZE, units): each sample's pre-activations, then hidden outputs, then deltas
    magnitudes: np.ndarray  # (inputs + 1, padded): each input's magnitude over both groups
    rows: np.ndarray  # (inputs + 1,): the inputs that a pass must visit
    rectified: bool
    softmax_offset: float


def train_jobs(
    jobs: Iterator[tuple[int, Job]], shape: tuple[int, int, int], training: Training
) -> Iterator[list[tuple[int, Result]]]:
    """Train (index, job) pairs of one `shape`. Yield the finished (index, result) pairs every few milliseconds."""
    rule, (inputs, hidden, outputs) = UpdateRule.from_training(training), shape
    groups = WEIGHT_UPDATES_PER_CALL // (GROUP_SIZE * (inputs + 4 * outputs + 16) * (hidden + STRIP_WIDTH)) + 1
    for index, job in jobs:
        buffers, progress = _pack_network(job.network, 1 + rule.offline), np.zeros(1, PROGRESS)
        state = JobState(job, progress[0])
        sample = job.patterns[:: len(job.patterns) // 16 + 1]
        sparse = bool(inputs * hidden > 4096 and np.count_nonzero(sample) < 0.4 * sample.size)
        while progress["running"][0]:
            _train_steps(buffers, progress, sparse, rule, groups)
            yield []
        yield [(index, state.create_result(_unpack_network(buffers, hidden), rule))]


def _pack_network(network: Network, copies: int) -> _Buffers:
    inputs, hidden, outputs = network.shape
    units = hidden + -hidden % STRIP_WIDTH  # a padding unit's weights stay zero
    buffers = _Buffers(
        allocate_aligned(copies, units // STRIP_WIDTH, inputs + 1, STRIP_WIDTH),
        allocate_aligned(copies, outputs, units),
        allocate_aligned(copies, outputs),
        allocate_aligned(outputs + 7),
        allocate_aligned(outputs + 7),
        allocate_aligned(2, GROUP_SIZE, inputs + 8 - inputs % 8),
        allocate_aligned(GROUP_SIZE, units),
        allocate_aligned(inputs + 8),
        np.arange(inputs + 1, dtype=np.int32),
        bool(network.rectified),
        compute_softmax_offset(outputs),
    )
    hidden_weights = np.zeros((inputs + 1, units), np.float32)
    hidden_weights[:-1, :hidden], hidden_weights[-1, :hidden] = network.hidden_weights, network.hidden_bias
    buffers.hidden_weights[:] = hidden_weights.reshape(inputs + 1, -1, STRIP_WIDTH).swapaxes(0, 1)
    buffers.output_weights[:, :, :hidden], buffers.output_bias[:] = network.output_weights.T, network.output_bias
    buffers.groups[:, :, inputs], buffers.targets[:outputs] = 1, -TARGET
    return buffers


def _unpack_network(buffers: _Buffers, hidden: int) -> Network:
    hidden_weights = np.hstack(list(buffers.hidden_weights[0]))[:, :hidden]
    output_weights = buffers.output_weights[0, :, :hidden].T
    return Network(
        hidden_weights[:-1].copy(),
        hidden_weights[-1].copy(),
        output_weights.copy(),
        buffers.output_bias[0].copy(),
        rectified=buffers.rectified,
    )


@compile_inline
def _gather_group(buffers: Any, progress: Any, group: Any) -> None:
    """Copy the next feature vectors into `group`. Past the end of the epoch, the last one is repeated."""
    inputs, width = buffers.hidden_weights.shape[2] - 1, buffers.groups.shape[2]
    order, end = as_int_pointer(progress.order), progress.length - 1
    for member in range(GROUP_SIZE):
        position = progress.position + member
        sample_row = as_float_pointer(progress.features + 4 * inputs * order[min(position, end)])
        prefetch_row(as_float_pointer(progress.features + 4 * inputs * order[min(position + GROUP_SIZE, end)]), inputs)
        column = 0
        while column + 8 <= inputs:
            store(group, member * width + column, load8(sample_row, column))
            column += 8
        if inputs >= 8:
            store(group, member * width + inputs - 8, load8(sample_row, inputs - 8))
        else:
            for column in range(inputs):
                group[member * width + column] = sample_row[column]


@compile_inline
def _find_nonzero_inputs(buffers: Any) -> int:
    """List in `buffers.rows` the inputs that are nonzero in either group, and return their count."""
    groups, magnitudes, rows, width = (
        buffers.groups,
        get_data_pointer(buffers.magnitudes),
        get_data_pointer(buffers.rows),
        buffers.groups.shape[2],
    )
    for offset in range(0, width, 8):
        size = splat8(0)
        for member in range(2 * GROUP_SIZE):
            values = load8(groups, member * width + offset)
            size = size + maximum(values, values * -1)
        store(magnitudes, offset, size)
    count = 0
    for row in range(buffers.hidden_weights.shape[2]):
        rows[count] = row
        count += magnitudes[row] != 0
    return count


@compile_inline
def _compute_dot_products(group: Any, width: int) -> Any:
    """Return the dot products of the group's feature vectors 0 and 1, 0 and 2, and 1 and 2."""
    ab = ac = bc = splat8(0)
    for offset in range(0, width, 8):
        a, b, c = load8(group, offset), load8(group, width + offset), load8(group, 2 * width + offset)
        ab, ac, bc = fma(a, b, ab), fma(a, c, ac), fma(b, c, bc)
    return sum_lanes(ab), sum_lanes(ac), sum_lanes(bc)


@compile_inline
def _update_and_project(buffers: Any, copy: int, sparse: bool, count: int, old: Any, new: Any) -> None:
    """Apply the first-layer updates of group `old` and compute the pre-activations of group `new`, in one pass.

    It visits `count` inputs: all of them, or if `sparse` those in `buffers.rows`.
    """
    hidden_weights, rows, signals, width = (
        buffers.hidden_weights,
        get_data_pointer(buffers.rows),
        buffers.signals,
        buffers.groups.shape[2],
    )
    strips, height, units = hidden_weights.shape[1], hidden_weights.shape[2], signals.shape[1]
    for strip in range(strips):
        offset, top = strip * STRIP_WIDTH, (copy * strips + strip) * height
        delta_a, delta_b, delta_c = (
            load(signals, offset),
            load(signals, units + offset),
            load(signals, 2 * units + offset),
        )
        a = b = c = splat(0)
        for slot in range(count):
            row = rows[slot] if sparse else slot
            w = fma(old[row], delta_a, load(hidden_weights, (top + row) * STRIP_WIDTH))
            w = fma(old[2 * width + row], delta_c, fma(old[width + row], delta_b, w))
            store(hidden_weights, (top + row) * STRIP_WIDTH, w)
            a, b, c = fma(new[row], w, a), fma(new[width + row], w, b), fma(new[2 * width + row], w, c)
        store(signals, offset, a)
        store(signals, units + offset, b)
        store(signals, 2 * units + offset, c)


@compile_inline
def _compute_single_delta(buffers: Any, rule: Any, activation: Any, label: int, rate_scale: Any) -> Any:
    """Set the delta of a network's only output. Return the squared error and the rate."""
    output = sigmoid(activation)
    error = np.float32((2 * label - 1) * TARGET) - output
    rate = compute_learning_rate(rule, error)
    buffers.output_deltas[0] = error * rate_scale * fma(output * np.float32(-0.5), output, 0.5) * rate
    return error * error, rate


@compile_inline
def _compute_sigmoid_deltas(buffers: Any, rule: Any, outputs: int, label: int, rate_scale: Any) -> Any:
    """Replace the activations in `buffers.output_deltas` by deltas. Return the squared error and the rate."""
    output_deltas, targets = get_data_pointer(buffers.output_deltas), get_data_pointer(buffers.targets)
    rate = compute_learning_rate(rule, np.float32(TARGET) - sigmoid(output_deltas[label]))
    targets[label], squares = TARGET, splat8(0)
    for offset in range(0, outputs, 8):
        output = sigmoid(load8(output_deltas, offset))
        error = load8(targets, offset) - output
        squares = fma(error, error, squares)
        store(output_deltas, offset, error * rate_scale * fma(output * -0.5, output, 0.5) * rate)
    targets[label] = -TARGET
    return sum_lanes(squares), rate


@compile_inline
def _approximate_exp(value: Any) -> Any:
    """Return exp of a non-positive vector: a Taylor series of `value` / 32, squared five times."""
    reduced = maximum(value, -24) * (1 / 32)
    result = fma(fma(fma(fma(fma(reduced, 1 / 120, 1 / 24), reduced, 1 / 6), reduced, 1 / 2), reduced, 1), reduced, 1)
    for _ in range(5):
        result = result * result
    return result


@compile_inline
def _compute_softmax_deltas(buffers: Any, rule: Any, outputs: int, label: int, rate_scale: Any) -> Any:
    """Like `_compute_sigmoid_deltas`, for a softmax. The cross-entropy's gradient is half the error."""
    output_deltas, targets, shift = (
        get_data_pointer(buffers.output_deltas),
        get_data_pointer(buffers.targets),
        np.float32(buffers.softmax_offset),
    )
    max_activation, sums, squares = output_deltas[0], splat8(0), splat8(0)
    for node in range(outputs):
        max_activation = maximum(max_activation, output_deltas[node])
    for offset in range(0, outputs, 8):
        exponentials = select_positive(
            load8(targets, offset) * -1, _approximate_exp(load8(output_deltas, offset) - max_activation)
        )  # 0 in the padding
        store(output_deltas, offset, exponentials)
        sums = sums + exponentials
    scale = np.float32(2) / sum_lanes(sums)
    rate = compute_learning_rate(rule, np.float32(TARGET) - fma(output_deltas[label], scale, -shift))
    targets[label] = TARGET
    for offset in range(0, outputs, 8):
        target = load8(targets, offset)
        error = select_positive(target * target, target - fma(load8(output_deltas, offset), scale, -shift))
        squares = fma(error, error, squares)
        store(output_deltas, offset, error * rate_scale * 0.5 * rate)
    targets[label] = -TARGET
    return sum_lanes(squares), rate


@compile_inline
def _backpropagate(
    buffers: Any, outputs: int, rule: Any, member: int, dot_products: Any, label: int, rate_scale: Any
) -> Any:
    """Replace a sample's pre-activations by deltas and update the output layer. Return squared error and rate."""
    output_weights, bias, signals, output_deltas = (
        buffers.output_weights,
        get_data_pointer(buffers.output_bias),
        buffers.signals,
        get_data_pointer(buffers.output_deltas),
    )
    units = signals.shape[1]
    base, read_offset = member * units, outputs * rule.offline
    rectified = outputs > 1 and buffers.rectified
    products = splat(0)  # a single output is summed in this loop, which shortens the dependency chain
    for offset in range(0, units, STRIP_WIDTH):
        sums = load(signals, base + offset)
        if member > 0:
            sums = fma(dot_products[0], load(signals, offset), sums)
        if member > 1:
            sums = fma(dot_products[1], load(signals, units + offset), sums)
        hidden = maximum(maximum(sums, 0) * -1, -MAX_RECTIFIER_OUTPUT) * -1 if rectified else sigmoid(sums)
        store(signals, base + offset, hidden)
        products = fma(hidden, load(output_weights, read_offset * units + offset), products)
    if outputs == 1:
        squared_error, rate = _compute_single_delta(
            buffers, rule, sum_lanes(products) + bias[read_offset], label, rate_scale
        )
    else:
        for node in range(outputs):
            products = splat(0)
            for offset in range(0, units, STRIP_WIDTH):
                products = fma(
                    load(signals, base + offset), load(output_weights, (read_offset + node) * units + offset), products
                )
            output_deltas[node] = sum_lanes(products) + bias[read_offset + node]
        if rectified:
            squared_error, rate = _compute_softmax_deltas(buffers, rule, outputs, label, rate_scale)
        else:
            squared_error, rate = _compute_sigmoid_deltas(buffers, rule, outputs, label, rate_scale)
    for node in range(outputs):
        bias[node] += output_deltas[node]
    for offset in range(0, units, STRIP_WIDTH):
        hidden, gradient = load(signals, base + offset), splat(0)
        for node in range(outputs):
            output_delta = output_deltas[node]
            gradient = fma(output_delta, load(output_weights, (read_offset + node) * units + offset), gradient)
            add_scaled(output_weights, node * units + offset, hidden, output_delta)
        if rectified:
            store(signals, base + offset, select_positive(hidden * (MAX_RECTIFIER_OUTPUT - hidden), gradient))
        else:
            store(signals, base + offset, gradient * fma(hidden * -0.5, hidden, 0.5))
    return squared_error, rate


@compile_inline
def _clear_deltas(signals: Any, members: int) -> None:
    """Zero the deltas of the group's samples from index `members` on."""
    for offset in range(members * signals.shape[1], signals.size, STRIP_WIDTH):
        store(signals, offset, splat(0))


@compile_inline
def _apply_weight_decay(buffers: Any, factor: Any) -> None:
    """Scale the weights, but not the biases, by `factor`. Tiny weights are flushed to 0 to avoid slow denormals."""
    hidden_weights, output_weights, height = (
        buffers.hidden_weights,
        buffers.output_weights,
        buffers.hidden_weights.shape[2],
    )
    for strip in range(hidden_weights.shape[1]):
        _scale_weights(hidden_weights, strip * height * STRIP_WIDTH, (height - 1) * STRIP_WIDTH, factor)
    _scale_weights(output_weights, 0, output_weights.shape[1] * output_weights.shape[2], factor)


@compile_inline
def _scale_weights(weights: Any, start: int, count: int, factor: Any) -> None:
    for offset in range(start, start + count, STRIP_WIDTH):
        scaled = load(weights, offset) * factor
        store(weights, offset, scaled - select_positive(_FLUSH_THRESHOLD - maximum(scaled, scaled * -1), scaled))


@compile_inline
def _refresh_read_copy(weights: Any, size: int) -> None:
    for offset in range(size):
        weights[size + offset] = weights[offset]


@compile_kernel
def _train_steps(buffers: Any, progresses: Any, sparse: bool, rule: Any, groups: int) -> None:
    """Train the network on `groups` groups of samples, or fewer if it finishes."""
    progress, outputs, width = progresses[0], buffers.output_weights.shape[1], buffers.groups.shape[2]
    order, labels = as_int_pointer(progress.order), as_int_pointer(progress.labels)
    rate_scale = np.float32(1 / progress.length if rule.offline else 1)
    while groups > 0 and progress.running:
        groups -= 1
        if progress.position == 0:
            begin_epoch(progress)
        group_index = progress.position // GROUP_SIZE % 2
        new, old = get_data_pointer(buffers.groups[group_index]), get_data_pointer(buffers.groups[1 - group_index])
        members = max(0, min(GROUP_SIZE, progress.length - progress.position))
        _gather_group(buffers, progress, new)
        count = _find_nonzero_inputs(buffers) if sparse else len(buffers.rows)
        for copy in range(1 + rule.offline):
            if copy:
                _clear_deltas(buffers.signals, 0)
            if sparse:  # passed as a constant, so that the dense loop is compiled without the row lookup
                _update_and_project(buffers, copy, True, count, old, new)
            else:
                _update_and_project(buffers, copy, False, count, old, new)
        ab, ac, bc = _compute_dot_products(new, 0 if rule.offline else width)
        for member in range(members):
            dot_products, label = (ab if member == 1 else ac, bc), labels[order[progress.position + member]]
            if outputs == 1:  # a constant lets LLVM drop the loops over outputs
                squared_error, rate = _backpropagate(buffers, 1, rule, member, dot_products, label, rate_scale)
            else:
                squared_error, rate = _backpropagate(buffers, outputs, rule, member, dot_products, label, rate_scale)
            progress.squared_error += squared_error
            progress.rates += rate
        _clear_deltas(buffers.signals, members)
        progress.position += GROUP_SIZE
        if members == 0:  # an epoch ends with an empty group, whose pass applies the last updates
            if rule.decay:
                _apply_weight_decay(
                    buffers, np.exp(-rule.decay * rate_scale * (progress.rates - progress.decayed_rates))
                )
                progress.decayed_rates = progress.rates
            if rule.offline:
                _refresh_read_copy(get_data_pointer(buffers.hidden_weights), buffers.hidden_weights.size // 2)
                _refresh_read_copy(get_data_pointer(buffers.output_weights), buffers.output_weights.size // 2)
                _refresh_read_copy(get_data_pointer(buffers.output_bias), outputs)
            end_epoch(progress, rule)

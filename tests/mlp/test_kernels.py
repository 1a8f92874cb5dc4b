"""The kernels against a worked update, finite differences and a plain NumPy reference."""

from dataclasses import replace
from itertools import cycle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from speakerver.mlp import Job, Network, Training, train, train_many

MODES = ["elastic", "online", "offline"]


def make_job(shape, count=30, seed=0, alternate=False, density=1.0, rectified=False):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(count, shape[0])) * (rng.random((count, shape[0])) < density)
    labels = rng.integers(max(shape[2], 2), size=count)
    labels[:2] = [0, 1][:count]
    return Job(replace(Network.random(*shape, rng), rectified=rectified), features, labels, seed, alternate)


def generate_epoch_orders(job):
    """Yield each epoch's documented sample order, computed in plain Python."""
    rng = np.random.default_rng(job.seed)
    shuffled, others = list(range(len(job.labels))), None
    if job.alternate:
        minority, majority = sorted((np.flatnonzero(job.labels == label) for label in (1, 0)), key=len)
        shuffled, others = list(majority), cycle(rng.permutation(minority))
    state = int(rng.integers(2**63))
    while True:
        for last in range(1, len(shuffled)):
            state = (state * 6364136223846793005 + 1442695040888963407) % 2**64
            other = (state >> 32) * (last + 1) >> 32
            shuffled[last], shuffled[other] = shuffled[other], shuffled[last]
        yield [i for index in shuffled for i in (index, next(others))] if others else shuffled


def run_forward_pass(weights, vector, label, rectified=False):
    sums = vector @ weights[0] + weights[1]
    hidden = sums.clip(0, 6) if rectified else 2 / (1 + np.exp(-sums)) - 1
    powers = np.exp(hidden @ weights[2] + weights[3])
    output = 2 * (powers / powers.sum() - 0.1 / len(powers)) - 0.9 if rectified else 2 / (1 + 1 / powers) - 1
    high = np.arange(len(output)) == label if len(output) > 1 else label == 1
    return hidden, output, np.where(high, 0.9, -0.9) - output


def train_reference(job, training):
    """Train by equations 1 to 8 in float64, extended by rectifiers and weight decay."""
    rectified = job.network.rectified
    weights, rates = [array.astype(float) for array in job.network.arrays], []
    for epoch, order in enumerate(generate_epoch_orders(job), 1):
        energy, read_weights = 0.0, [w.copy() for w in weights] if training.mode == "offline" else weights
        for index in order:
            vector, label = job.patterns[index].astype(float), job.labels[index]
            hidden, output, error = run_forward_pass(read_weights, vector, label, rectified)
            energy += 0.5 * error @ error / len(order)
            progress = (error[label % len(error)] ** 2 - training.objective) / (1.9**2 - training.objective)
            rate = {
                "elastic": max(progress * training.high, training.low),
                "online": training.rate,
                "offline": training.rate / len(order),
            }[training.mode]
            rates.append(rate if training.mode == "elastic" else training.rate)
            outer = error * (1 if rectified else 1 - output**2) / 2
            inner = read_weights[2] @ outer * ((hidden > 0) & (hidden < 6) if rectified else (1 - hidden**2) / 2)
            changes = np.outer(vector, inner), inner, np.outer(hidden, outer), outer
            for weight, change in zip(weights, changes, strict=True):
                weight += rate * change
        for weight in weights[::2]:
            weight *= np.exp(
                -training.decay * (training.rate if training.mode == "offline" else sum(rates[-len(order) :]))
            )
        if energy < training.objective or epoch == training.max_epochs:
            break
    return weights, epoch, energy, np.mean(rates)


def assert_matches_reference(job, training):
    result, (weights, epochs, energy, mean_rate) = train(job, training), train_reference(job, training)
    assert (result.epochs, result.energy) == (epochs, pytest.approx(energy, rel=1e-3))
    assert result.mean_rate == pytest.approx(mean_rate, rel=1e-3)
    for actual, expected in zip(result.network.arrays, weights, strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-4)


@pytest.mark.parametrize("inputs", [1, 8])  # one for each kernel
@pytest.mark.parametrize(("mode", "rate"), [("online", 0.5), ("offline", 0.5), ("elastic", 2 * 1.95 / 3.6)])
def test_update_matches_worked_example(inputs, mode, rate):
    # A sum of ln 3 gives 0.5 and a slope of 0.375 in both units; the error is -0.9 - 0.5, and its square 1.96.
    ln3, vector = np.log(3), np.eye(inputs)[:1]
    network = Network(ln3 * vector.T, [0], [[2 * ln3]], [0])
    training = Training(mode, rate=0.5, low=0.5, high=2, objective=0.01, max_epochs=1)
    result = train(Job(network, vector, np.array([0])), training)
    outer = rate * -1.4 * 0.375
    inner = outer * 2 * ln3 * 0.375
    firsts = [array.flat[0] for array in result.network.arrays]
    assert firsts == pytest.approx([ln3 + inner, inner, 2 * ln3 + 0.5 * outer, outer], abs=1e-5)
    assert result.energy == pytest.approx(0.98, abs=1e-5)


@pytest.mark.parametrize(("shape", "rectified"), [((11, 3, 1), False), ((4, 5, 3), False), ((4, 5, 3), True)])
def test_update_matches_finite_difference_gradient(shape, rectified):
    job = make_job(shape, count=6, rectified=rectified)
    trained = train(job, Training("offline", rate=1, max_epochs=1)).network
    weights = [array.astype(float) for array in job.network.arrays]

    def compute_loss():
        errors = [
            run_forward_pass(weights, *example, rectified)[2] for example in zip(job.patterns, job.labels, strict=True)
        ]
        if rectified:  # the cross-entropy, with label smoothing of 0.1
            targets = 0.9 * np.eye(3)[job.labels] + 0.1 / 3
            return -np.sum(targets * np.log(targets - np.array(errors) / 2)) / len(errors)
        return 0.5 * np.square(errors).sum() / len(errors)

    for weight, after in zip(weights, trained.arrays, strict=True):
        for index in np.ndindex(weight.shape):
            before = weight[index]
            weight[index] = before + 1e-5
            above = compute_loss()
            weight[index] = before - 1e-5
            below = compute_loss()
            weight[index] = before
            assert before - after[index] == pytest.approx((above - below) / 2e-5, abs=2e-6)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("shape", [(50, 2, 1), (192, 8, 1), (50, 64, 1), (3, 2, 1), (20, 70, 10)])
def test_training_matches_reference(shape, mode):
    job = make_job(shape, alternate=shape[2] == 1)
    assert_matches_reference(job, Training(mode, rate=0.1, low=0.03, high=0.4, objective=0, max_epochs=3))


@pytest.mark.parametrize("mode", MODES)
def test_sparse_inputs_match_reference(mode):
    job = make_job((200, 40, 3), density=0.1)
    assert_matches_reference(job, Training(mode, rate=0.1, low=0.03, high=0.4, objective=0, max_epochs=3))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("shape", [(50, 2, 1), (3, 5, 2), (20, 70, 8), (9, 33, 13)])
def test_rectifiers_and_weight_decay_match_reference(shape, mode):
    job = make_job(shape, rectified=shape[2] > 1)
    job.patterns[0] *= 10  # saturates some rectifiers
    assert_matches_reference(job, Training(mode, 0.02, 0.01, 0.03, objective=0, max_epochs=3, decay=0.2))
    expected = run_forward_pass(job.network.arrays, job.patterns[0], 0, job.network.rectified)[1]
    np.testing.assert_allclose(job.network.outputs(job.patterns[:1])[0], expected, atol=1e-5)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    st.tuples(st.integers(1, 70), st.integers(1, 18) | st.integers(1, 100), st.sampled_from([1, 1, 1, 2, 5, 11])),
    st.integers(1, 20),
    st.sampled_from(MODES),
    st.integers(0, 2**32),
)
def test_any_shape_matches_reference(shape, count, mode, seed):
    training = Training(mode, rate=0.1, low=0.02, high=0.3, objective=0, max_epochs=2)
    assert_matches_reference(make_job(shape, count, seed), training)


@pytest.mark.parametrize("shape", [(50, 2, 1), (50, 20, 2)])
def test_result_reports_the_stopping_criterion(shape):
    job = make_job(shape, count=20)
    reached = train(job, Training(objective=0.005))
    assert reached.stopped == "objective" and reached.energy < 0.005
    assert train(job, Training(objective=0.005, max_epochs=reached.epochs)).stopped == "objective"
    short = train(job, Training(objective=0.005, max_epochs=reached.epochs - 1))
    assert (short.stopped, short.epochs) == ("epoch-limit", reached.epochs - 1) and short.energy >= 0.005


@pytest.mark.parametrize("mode", MODES)
def test_result_is_independent_of_thread_count_and_other_jobs(mode):
    shapes = [(50, 2, 1)] * 19 + [(9, 5, 1), (6, 40, 1), (6, 40, 1)]
    jobs = [make_job(shape, 10 + 7 * seed, seed, alternate=seed % 2 == 0) for seed, shape in enumerate(shapes)]
    training = Training(mode, objective=0.05, max_epochs=40)

    def summarize_results(results):
        return [
            (result.epochs, result.energy, [array.tobytes() for array in result.network.arrays]) for result in results
        ]

    expected = summarize_results(train(job, training) for job in jobs)
    for threads in (1, 3):
        assert summarize_results(train_many(jobs, training, threads=threads)) == expected


@pytest.mark.parametrize("module", ["narrow", "wide"])
def test_result_is_independent_of_updates_per_kernel_call(module, monkeypatch):
    job, training = make_job((10, 4, 1 if module == "narrow" else 3)), Training(max_epochs=4)
    expected = train(job, training)
    monkeypatch.setattr(f"speakerver.mlp.kernels.{module}.WEIGHT_UPDATES_PER_CALL", 5000)
    np.testing.assert_array_equal(train(job, training).network.hidden_weights, expected.network.hidden_weights)

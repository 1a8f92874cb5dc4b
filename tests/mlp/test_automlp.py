"""AutoMLP's search, the search for rate limits, and their use at enrollment."""

import pickle
import time
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import make_moons

from speakerver.enrollment.automlp import select_validation_rows, train_with_automlp
from speakerver.errors import InputError
from speakerver.mlp import AutoMLP, Job, Network, Training, search_limits, train, train_many
from speakerver.mlp.scaling import Scaling
from speakerver.mlp.table import Table

VALUES, LABELS = make_moons(400, noise=0.15, random_state=0)
TRAIN, VALIDATION = (
    Table(VALUES, rows, LABELS[rows], Scaling.create_identity(2)) for rows in np.split(np.arange(400), [280])
)


def create_search(mode="elastic", rate=0.2, hidden=(2, 4, 6, 8), decay=0.0, sparing=False):
    networks = [Network.random(2, size, 2, np.random.default_rng(size)) for size in hidden]
    return AutoMLP(
        networks, Training(mode, rate, rate / 2, rate, objective=0, max_epochs=5, decay=decay), (1, 12), sparing=sparing
    )


def run_search(search, **limits):
    return search.run(TRAIN.train_network, VALIDATION.evaluate_network, **limits)


def get_history_without_times(search):
    return [replace(record, seconds=0) for record in search.history]


@pytest.mark.parametrize("mode", ["elastic", "online"])
def test_search_raises_a_rate_that_is_too_low(mode):
    search = create_search(mode, rate=0.001)
    fixed = TRAIN.train_network(search.best.network, replace(search.training, max_epochs=100), 0).network
    assert run_search(search, rounds=20).energy < 0.9 * VALIDATION.evaluate_network(fixed)[1]
    assert max(record.high for record in search.history) > 0.01
    assert all((record.low == record.high) or mode == "elastic" for record in search.history)
    assert all(record.low <= record.high and 1 <= record.hidden <= 12 for record in search.history)


def test_better_half_survives_and_the_rest_is_resampled():
    search = create_search()
    run_search(search, rounds=2)
    first, second = (
        [(record.hidden, record.low, record.high) for record in search.history[start : start + 4]] for start in (0, 4)
    )
    assert search.history[1].energy <= min(record.energy for record in search.history[2:4])
    assert set(first) & set(second) == set(first[:2])


def test_best_error_never_increases_with_rounds():
    search = create_search(rate=2)
    errors = [VALIDATION.evaluate_network(run_search(search, rounds=1).network)[0] for _ in range(25)]
    assert errors == sorted(errors, reverse=True) and errors[-1] == min(record.error for record in search.history)


def test_search_lowers_an_excessive_weight_decay():
    search = create_search(decay=0.03)
    run_search(search, rounds=15)
    assert search.history[-4].decay < 0.003 and search.history[-4].energy < 0.8 * search.history[0].energy


def test_sparing_search_trains_one_network_at_annealed_rates_between_full_rounds():
    search = create_search(sparing=True)
    best = run_search(search, rounds=17)
    rounds = [record.round for record in search.history]
    assert [number for number in range(1, 18) if rounds.count(number) > 1] == [4, 16] and len(rounds) == 23
    first, second, third = search.history[:3]
    assert first.hidden == third.hidden == 8 and first.high > second.high > third.high
    np.testing.assert_array_equal(
        search.replay(TRAIN.train_network).network.hidden_weights, best.network.hidden_weights
    )


@pytest.mark.parametrize("settings", [{}, {"decay": 0.001, "sparing": True}])
def test_resume_after_pickle_or_interrupt_matches_one_run_on_any_thread_count(settings):
    uninterrupted, resumed = create_search(**settings), create_search(**settings)
    run_search(uninterrupted, rounds=6, threads=3)
    run_search(resumed, rounds=2, threads=1)

    def raise_interrupt(network):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        resumed.run(lambda network, *rest: raise_interrupt(network), VALIDATION.evaluate_network, rounds=1)
    resumed = pickle.loads(pickle.dumps(resumed))
    run_search(resumed, rounds=4, threads=1)
    assert get_history_without_times(resumed) == get_history_without_times(uninterrupted)


def test_replay_on_the_same_rows_reproduces_the_best_network():
    search = create_search()
    best = run_search(search, rounds=8)
    np.testing.assert_array_equal(
        search.replay(TRAIN.train_network).network.hidden_weights, best.network.hidden_weights
    )


@pytest.mark.parametrize(("sparing", "seconds", "expected_seconds"), [(False, 15, 12), (True, 6, 3)])
def test_no_round_starts_that_would_exceed_the_time_budget(sparing, seconds, expected_seconds, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def train_for_one_second(*arguments):
        now[0] += 1
        return TRAIN.train_network(*arguments)

    search = create_search(sparing=sparing)
    search.run(train_for_one_second, VALIDATION.evaluate_network, seconds=seconds, threads=1)
    assert (search.rounds, now[0]) == (3, expected_seconds)


@given(st.integers(1, 9), st.integers(0, 9))
def test_growing_preserves_outputs_and_shrinking_prunes_the_added_units(hidden, added):
    rng = np.random.default_rng(hidden)
    network = Network.random(2, hidden, 3, rng)
    grown = network.resize_hidden_layer(hidden + added, rng)
    assert grown.shape == (2, hidden + added, 3)
    for other in (grown, grown.resize_hidden_layer(hidden, rng)):
        np.testing.assert_allclose(other.outputs(VALUES), network.outputs(VALUES), atol=1e-6)


def create_speaker_job(seed=0, target_count=60, background_count=100):
    rng = np.random.default_rng(seed)
    labels = np.repeat([1, 0], [target_count, background_count])
    features = rng.normal(size=(len(labels), 12)) + 1.5 * labels[:, None]
    return Job(Network.random(12, 2, 1, rng), features, labels, seed, alternate=True)


def test_search_limits_returns_converging_rates():
    jobs, training = [create_speaker_job(seed) for seed in range(4)], Training(objective=0.02, max_epochs=60)
    limits = search_limits(jobs, training, [1e-4, 0.1, 0.5, 1, 1e4])
    assert [trial.converged for trial in limits.attempts[:5]] == [0, 1, 1, 1, 0]
    assert 0.1 <= limits.low <= limits.high == 1
    results = train_many(jobs, replace(training, low=limits.low, high=limits.high))
    assert {result.stopped for result in results} == {"objective"}
    with pytest.raises(InputError, match="no rate from"):
        search_limits(jobs, training, [1e-5, 1e-4])


@given(
    st.lists(st.integers(0, 9), min_size=2, max_size=40).filter(lambda names: len(set(names)) > 1), st.integers(0, 99)
)
def test_enrollment_validation_holds_out_whole_recordings(names, seed):
    recordings = np.array(names)
    mask = select_validation_rows(recordings, len(names) + 20, np.random.default_rng(seed))
    target_mask, background_mask = mask[: len(names)], mask[len(names) :]
    assert target_mask.any() and not target_mask.all() and background_mask.sum() == 5
    assert not set(recordings[target_mask]) & set(recordings[~target_mask])


def test_auto_enrollment_learns_and_uses_fixed_settings_for_one_recording():
    job, training = create_speaker_job(), Training(max_epochs=40)
    network = train_with_automlp(job, np.arange(60) // 10, training).network
    test_job = create_speaker_job(seed=1)
    assert np.mean((network.outputs(test_job.patterns)[:, 0] > 0) == test_job.labels) > 0.95
    assert train_with_automlp(job, np.zeros(60, int), training).energy == train(job, training).energy

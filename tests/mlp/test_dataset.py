"""Large tables: shards, validation rows, and memory."""

import tracemalloc
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from speakerver import AutoMLPClassifier, ElasticMLPClassifier
from speakerver.mlp.dataset import Dataset
from speakerver.mlp.scaling import Scaling


def create_dataset(labels, weights=None):
    return Dataset(np.zeros((len(labels), 1)), labels, np.unique(labels), Scaling.create_identity(1), weights)


@given(st.integers(100, 5000), st.booleans(), st.integers(0, 3))
def test_pass_visits_each_training_row_once(row_count, grouped, pass_index):
    groups = np.arange(row_count) // 7 if grouped else None
    with patch("speakerver.mlp.dataset.SHARD_ROWS", 1000):
        data, validation = create_dataset(np.arange(row_count) % 3).split(0.2, groups, row_count)
        visited_rows = np.concatenate(
            [data.get_shard(pass_index * data.shard_count + index).rows for index in range(data.shard_count)]
        )
    is_held_out = (
        np.isin(groups, groups[validation.rows]) if grouped else np.isin(np.arange(row_count), validation.rows)
    )
    assert is_held_out.mean() > 0 and sorted(visited_rows) == list(np.flatnonzero(~is_held_out))


def test_each_shard_of_a_sorted_table_has_every_class():
    data = create_dataset(np.repeat(np.arange(130), 10_000))
    assert {len(np.unique(data.get_shard(index).labels)) for index in range(data.shard_count)} == {130}


def test_shards_without_weighted_rows_are_skipped():
    weights = np.zeros(1_000_000)
    weights[[5, 6]] = 1
    data, validation = create_dataset(np.arange(len(weights)) % 2, weights).split(0.2, None, 0)
    assert data.get_shard(3).rows.tolist() == [5, 6] and set(validation.rows) <= {5, 6}


@pytest.mark.parametrize("model", [ElasticMLPClassifier(4, max_epochs=1), AutoMLPClassifier(rounds=2, max_hidden=5)])
def test_peak_memory_is_independent_of_row_count(model):
    def measure_peak_bytes(row_count):
        labels = (np.arange(row_count) % 2).astype(np.uint8)
        values, weights = np.column_stack([labels, labels]), np.ones(row_count, np.float32)
        is_automlp = isinstance(model, AutoMLPClassifier)
        fit_options = {"groups": np.arange(row_count) * 200 // row_count} if is_automlp else {}
        model.set_params(**{"n_jobs": 1} if is_automlp else {}).fit(values[:100], labels[:100])
        tracemalloc.start()
        model.fit(values, labels, weights, **fit_options)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert model.score(values[:100], labels[:100]) == 1
        return peak_bytes

    assert (
        measure_peak_bytes(4_000_000) - measure_peak_bytes(1_000_000) < 1_000_000
    )  # a third of a byte for each added row


@pytest.mark.parametrize("seed", [28, 34, 48])
def test_single_network_with_dead_rectifiers_is_reinitialized(seed):
    labels = (np.arange(400_000) % 2).astype(np.uint8)
    values = np.column_stack([labels, labels])
    model = AutoMLPClassifier(rounds=2, max_hidden=5, n_jobs=1, random_state=seed).fit(values, labels)
    assert model.score(values[:100], labels[:100]) == 1

"""`enroll --auto`: select the hidden size and the learning rate limits of a speaker's MLP by AutoMLP."""

from collections.abc import Callable
from dataclasses import replace
from threading import Event

import numpy as np

from speakerver.arrays import BoolArray, IntArray
from speakerver.mlp.automlp import AutoMLP, TrainFunction
from speakerver.mlp.job import Job, Result
from speakerver.mlp.network import TARGET, Network
from speakerver.mlp.settings import Training
from speakerver.mlp.training import train

_ROUND_COUNT = 8
_MAX_EPOCHS_PER_ROUND = 25
_INITIAL_SIZE_FACTORS = (1, 1, 2, 4)  # multiples of the configured hidden size
_VALIDATION_FRACTION = 0.25


def train_with_automlp(job: Job, recordings: IntArray, training: Training) -> Result:
    """Run the search on a validation split, then repeat the best training schedule on all of `job`.

    The target speaker's rows come first in `job`, and `recordings` has the recording index of each. One recording
    cannot be split, so `training` is then used without a search.
    """
    if len(np.unique(recordings)) < 2:
        return train(job, training)
    rng = np.random.default_rng(job.seed)
    is_validation = select_validation_rows(recordings, len(job.labels), rng)
    hidden_size = job.network.shape[1]
    networks = [job.network.resize_hidden_layer(hidden_size * factor, rng) for factor in _INITIAL_SIZE_FACTORS]
    round_training = replace(
        training, max_epochs=int(np.clip(training.max_epochs // _ROUND_COUNT, 1, _MAX_EPOCHS_PER_ROUND))
    )
    # The configured size is the minimum, since the warm start initializes that many units.
    search = AutoMLP(networks, round_training, (hidden_size, 8 * hidden_size), job.seed)
    search.run(
        _create_trainer(_select_rows(job, ~is_validation)),
        _create_validator(_select_rows(job, is_validation)),
        rounds=_ROUND_COUNT,
        threads=1,
    )
    return search.replay(_create_trainer(job))


def select_validation_rows(recordings: IntArray, row_count: int, rng: np.random.Generator) -> BoolArray:
    """Return the validation mask of `row_count` rows. It selects whole recordings, since adjacent frames correlate."""
    recording_ids = np.unique(recordings)
    validation_ids = rng.choice(recording_ids, max(1, round(_VALIDATION_FRACTION * len(recording_ids))), replace=False)
    background_count = row_count - len(recordings)
    return np.concatenate(
        [
            np.isin(recordings, validation_ids),
            rng.permutation(background_count) < _VALIDATION_FRACTION * background_count,
        ]
    )


def _select_rows(job: Job, mask: BoolArray) -> Job:
    return replace(job, patterns=job.patterns[mask], labels=job.labels[mask])


def _create_trainer(job: Job) -> TrainFunction:
    def train_candidate(network: Network, training: Training, seed: int, cancel: Event) -> Result:
        return train(replace(job, network=network, seed=seed), training, cancel=cancel)

    return train_candidate


def _create_validator(job: Job) -> Callable[[Network], tuple[float, float]]:
    """Return a function that computes a network's error rate and loss on `job`, class-balanced as in training."""
    weights = 0.5 / np.bincount(job.labels)[job.labels]
    targets = np.where(job.labels, TARGET, -TARGET)

    def evaluate_candidate(network: Network) -> tuple[float, float]:
        outputs = network.outputs(job.patterns)[:, 0]
        return float(weights @ (outputs * targets <= 0)), float(weights @ np.square(targets - outputs)) / 2

    return evaluate_candidate

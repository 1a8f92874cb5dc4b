"""Elastic EBP and AutoMLP as scikit-learn classifiers."""

import os
import sys
from collections.abc import Callable
from dataclasses import replace
from itertools import count
from numbers import Integral, Real
from pathlib import Path
from threading import Event
from typing import Any, Literal, Self

import numpy as np
from joblib import effective_n_jobs

from speakerver.errors import DivergenceError, InputError
from speakerver.mlp.automlp import AutoMLP, Record, TrainFunction
from speakerver.mlp.checkpoint import Checkpoint
from speakerver.mlp.classifier import NetworkClassifier
from speakerver.mlp.dataset import Dataset
from speakerver.mlp.job import Result
from speakerver.mlp.network import TARGET, Network
from speakerver.mlp.settings import Mode, Training
from speakerver.mlp.table import Table

_LIMIT_RATIO = 3  # of the default upper rate limit to the lower
_UPDATES_PER_ROUND = 50_000  # a round has about this many updates, within 1 to 10 epochs
_DEFAULT_ROUNDS = 10
_MAX_RESTARTS = 4  # per round, of a network whose rectifiers are all dead
_MIN_SPARING_SHARDS = 5  # with this many shards, rows repeat too rarely to need the whole population each round
_SMALL_TABLE_ROWS, _SMALL_TABLE_ROUNDS = 5000, 7  # such rounds have ten epochs, and more rounds do not help
# These parameters may differ when a checkpoint is resumed.
_UNHASHED_PARAMETERS = ("rounds", "time_budget", "refit", "n_jobs", "random_state", "verbose")


def compute_default_rate(hidden: int) -> float:
    """Return the default `high`. An output's change per update grows with `hidden`, so the stable rate shrinks."""
    return min(4.5 / hidden, 0.15)


def create_rectified_training(high: float, row_count: int, epochs: int, mode: Mode = "elastic") -> Training:
    """Return the settings for a rectified network. A smaller `row_count` gets more weight decay.

    Cross-entropy already gives large errors a large gradient, so `low` is close to `high`.
    """
    return Training(mode, high, high / 1.5, high, objective=0, max_epochs=epochs, decay=0.1 / row_count**0.5)


class ElasticMLPClassifier(NetworkClassifier):
    """An MLP with one hidden layer, trained by online EBP at Lee and Choi's elastic rate.

    Parameters
    ----------
    hidden : number of hidden units.
    low, high : limits of the elastic rate. By default they are derived from `hidden`, or from each other.
    mode : "elastic"; or "online" or "offline", which use the constant rate `high`.
    objective, max_epochs : `fit` stops at this mean error energy, or after this many epochs.
    scale : whether to scale the columns, by statistics of the first data seen.
    random_state : seeds the initial weights and the sample order.

    Attributes
    ----------
    network_, scaling_, classes_ : the fitted classifier.
    energies_ : the mean error energy of each epoch.
    n_iter_, stopped_ : the number of epochs, and "objective" or "epoch-limit".
    """

    def __init__(
        self,
        hidden: int = 128,
        *,
        low: float | None = None,
        high: float | None = None,
        mode: Mode = "elastic",
        objective: float = 0.005,
        max_epochs: int = 50,
        scale: bool = True,
        random_state: Any = None,
    ) -> None:
        self.hidden = hidden
        self.low = low
        self.high = high
        self.mode = mode
        self.objective = objective
        self.max_epochs = max_epochs
        self.scale = scale
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        training = self._create_training()
        data = self._create_dataset(X, y, None, sample_weight, first=True)
        self._train_epoch(data, training)
        while self.stopped_ != "objective" and self.n_iter_ < training.max_epochs:
            self._train_epoch(data, training)
        # An excessive rate rarely overflows. It saturates the outputs, which is worse than chance.
        chance_energy = 2 * TARGET**2 * (1 - 1 / len(self.classes_))
        if self.n_iter_ > 1 and min(self.energies_[-3:]) > 1.5 * chance_energy:
            del self.network_
            raise DivergenceError(
                f"training diverged: the error energy ended at {self.energies_[-1]:.2f}, and chance level is "
                f"{chance_energy:.2f}; lower the learning rate{'' if self.scale else ' or scale the inputs'}"
            )
        return self

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Train for one epoch on these rows. The first call needs `classes`."""
        training = self._create_training()
        self._train_epoch(self._create_incremental_dataset(X, y, classes, sample_weight), training)
        return self

    def _create_training(self) -> Training:
        _check_count("hidden", self.hidden, 1)
        high = self.high
        if high is None:
            high = compute_default_rate(self.hidden) if self.low is None else self.low * _LIMIT_RATIO
        low = high / _LIMIT_RATIO if self.low is None else self.low
        return Training(self.mode, high, low, high, self.objective, self.max_epochs)

    def _train_epoch(self, data: Dataset, training: Training) -> None:
        if self.__sklearn_is_fitted__():
            network = self.network_
        else:
            self.energies_: list[float] = []
            network = self.scaling_.initialize_network(
                self.hidden, len(self.classes_), np.random.default_rng(self._seed)
            )
        energy, row_count, first_shard = 0.0, 0, len(self.energies_) * data.shard_count
        for shard_index in range(first_shard, first_shard + data.shard_count):
            table = data.get_shard(shard_index)
            result = table.train_network(network, replace(training, max_epochs=1), self._seed << 32 | shard_index)
            network, energy, row_count = (
                result.network,
                energy + result.energy * len(table.rows),
                row_count + len(table.rows),
            )
        self.energies_.append(energy / row_count)
        self.network_, self.n_iter_ = network, len(self.energies_)
        self.stopped_ = "objective" if self.energies_[-1] < training.objective else "epoch-limit"


class AutoMLPClassifier(NetworkClassifier):
    """An MLP whose hidden size and learning rates are searched during training, by Breuel and Shafait's AutoMLP.

    Parameters
    ----------
    rounds : number of rounds in a `fit`. The default is as many as fit into `time_budget`; without one,
        7 for up to 5,000 rows, and otherwise 10, or one pass over the rows if that takes more.
    time_budget : seconds. Except for the first, no round starts that is expected to exceed it.
    population : number of networks in the search. On over 262,144 rows, most rounds train only the top one.
    min_hidden, max_hidden : bounds on the hidden size.
    mode : "elastic" searches for rate limits, and "online" for a constant rate.
    rectified : rectifiers and a softmax, with weight decay among the searched settings; or else plain sigmoids.
    validation_fraction : fraction of each class that is held out to rank the networks.
    refit : at the end of `fit`, repeat the best network's training on all rows. No validation rows then remain
        to guarantee that a longer search is no worse. "auto" refits for up to 65,536 rows, where it improves
        accuracy, unless `time_budget`, `warm_start` or `X_val` is set.
    warm_start : `fit` resumes the previous search instead of restarting.
    scale : whether to scale the columns, by statistics of the first data seen.
    n_jobs : number of threads; -1 is all cores. Without a time budget it does not change the result.
    random_state : seeds the split, the initial weights and the search.
    verbose : print a line on stderr after each round.

    Attributes
    ----------
    network_, scaling_, classes_ : the fitted classifier.
    search_ : the `AutoMLP` search.
    validation_error_, history_ : the best network's error rate, and a record of each network in each round.
    """

    def __init__(
        self,
        *,
        rounds: int | None = None,
        time_budget: float | None = None,
        population: int = 4,
        min_hidden: int = 5,
        max_hidden: int = 300,
        mode: Mode = "elastic",
        rectified: bool = True,
        validation_fraction: float = 0.2,
        refit: bool | Literal["auto"] = "auto",
        warm_start: bool = False,
        scale: bool = True,
        n_jobs: int | None = -1,
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self.rounds = rounds
        self.time_budget = time_budget
        self.population = population
        self.min_hidden = min_hidden
        self.max_hidden = max_hidden
        self.mode = mode
        self.rectified = rectified
        self.validation_fraction = validation_fraction
        self.refit = refit
        self.warm_start = warm_start
        self.scale = scale
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    @property
    def history_(self) -> list[Record]:
        return self.search_.history

    @property
    def validation_error_(self) -> float:
        return self.search_.best.error

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
        checkpoint: str | os.PathLike[str] | None = None,
    ) -> Self:
        """Search for the best network. After Ctrl-C, the estimator holds the best of the completed rounds.

        Networks are ranked on `X_val` and `y_val`, or else on rows held out of `X`. With `groups`, one value
        per row, whole groups are held out. The search is saved to the file `checkpoint` after each round, and
        the same call resumes from it.
        """
        self._check_parameters()
        if groups is not None and X_val is not None:
            raise InputError("`groups` selects the validation rows, so it cannot be given with `X_val`")
        if checkpoint is not None and self.warm_start:
            raise InputError("`warm_start` and `checkpoint` both resume a search; use only one")
        resumes = self.warm_start and self.__sklearn_is_fitted__()
        data = self._create_dataset(X, y, None, sample_weight, first=not resumes)
        validation = self._create_validation_table(X_val, y_val, sample_weight_val)
        checkpoint_file = None
        if checkpoint is not None:
            settings = {name: value for name, value in self.get_params().items() if name not in _UNHASHED_PARAMETERS}
            checkpoint_file = Checkpoint(Path(checkpoint), settings, data, groups, validation)
            self._seed = checkpoint_file.get_seed(self._seed)
        is_small = len(data.values) <= _SMALL_TABLE_ROWS
        default_rounds = _SMALL_TABLE_ROUNDS if is_small else max(_DEFAULT_ROUNDS, data.shard_count)
        rounds = self.rounds or (default_rounds if self.time_budget is None else None)
        self._run_search(data, groups, validation, rounds, self.time_budget, checkpoint_file)
        refit_by_default = data.shard_count == 1 and not (self.time_budget or self.warm_start or validation)
        if refit_by_default if self.refit == "auto" else self.refit:
            self.network_ = self._refit_network(data)
        return self

    def partial_fit(
        self,
        X: Any,
        y: Any,
        classes: Any = None,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """Run one round on these rows, or as many as one pass over them takes. The first call needs `classes`.

        Without `X_val` and `y_val`, part of each batch is held out for validation and never trained on.
        """
        self._check_parameters()
        data = self._create_incremental_dataset(X, y, classes, sample_weight)
        validation = self._create_validation_table(X_val, y_val, sample_weight_val)
        self._run_search(data, None, validation, data.shard_count, None, None)
        return self

    def _check_parameters(self) -> None:
        _check_count("rounds", 1 if self.rounds is None else self.rounds, 1)
        _check_count("population", self.population, 2)
        _check_count("min_hidden", self.min_hidden, 1)
        _check_count("max_hidden", self.max_hidden, self.min_hidden)
        if self.time_budget is not None and not (isinstance(self.time_budget, Real) and 0 < self.time_budget < np.inf):
            raise InputError(f"`time_budget` must be a positive number of seconds, not {self.time_budget!r}")
        if not (isinstance(self.validation_fraction, Real) and 0 < self.validation_fraction < 1):
            raise InputError(f"`validation_fraction` must be between 0 and 1, not {self.validation_fraction!r}")
        if self.refit not in ("auto", True, False):
            raise InputError(f"`refit` must be 'auto', True or False, not {self.refit!r}")

    def _create_validation_table(self, X: Any, y: Any, weights: Any) -> Table | None:
        if X is None and y is None and weights is None:
            return None
        if X is None or y is None:
            raise InputError("a validation set needs both `X_val` and `y_val`")
        data = self._create_dataset(X, y, None, weights, first=False)
        return data.create_table(data.sample_rows(np.random.default_rng(0)))

    def _run_search(
        self,
        data: Dataset,
        groups: Any,
        validation: Table | None,
        rounds: int | None,
        seconds: float | None,
        checkpoint_file: Checkpoint | None,
    ) -> None:
        """Run the search. Rounds restored from `checkpoint_file` count towards `rounds` and `seconds`."""
        if validation is None:
            data, validation = data.split(self.validation_fraction, groups, self._seed)
        if not self.__sklearn_is_fitted__():
            self.search_ = self._create_search(len(data.get_shard(0).rows), data.shard_count >= _MIN_SPARING_SHARDS)
        search, last_round = self.search_, rounds and self.search_.rounds + rounds
        if checkpoint_file and checkpoint_file.restore(search):
            self.network_ = search.best.network
            rounds, seconds = rounds and rounds - search.rounds, seconds and seconds - search.history[-1].seconds
            if any(remaining is not None and remaining <= 0 for remaining in (rounds, seconds)):
                return

        def finish_round() -> None:
            self.network_ = search.best.network
            if checkpoint_file:
                checkpoint_file.save(search)
            if self.verbose:
                print(_format_progress(search, last_round), file=sys.stderr, flush=True)

        train, evaluate = _create_train_function(data, lambda: search.rounds), validation.evaluate_network
        threads = effective_n_jobs(self.n_jobs)
        search.run(train, evaluate, rounds=rounds, seconds=seconds, threads=threads, after_round=finish_round)

    def _create_search(self, row_count: int, sparing: bool) -> AutoMLP:
        max_size = min(8 * np.sqrt(row_count), self.max_hidden)  # more rows support more units
        sizes = np.geomspace(max_size / 2, max_size, self.population).round().clip(self.min_hidden).astype(int).tolist()
        rng = np.random.default_rng(self._seed)
        networks = [
            self.scaling_.initialize_network(hidden, len(self.classes_), rng, self.rectified) for hidden in sizes
        ]
        epochs = int(np.clip(round(_UPDATES_PER_ROUND / row_count), 1, 10))
        if self.rectified:
            high = 0.7 / max(sizes[-1], 75) / self.scaling_.initial_std  # smaller hidden outputs allow a higher rate
            training = create_rectified_training(high, row_count, epochs, self.mode)
        else:
            high = compute_default_rate(sizes[-1]) / (1 if epochs == 1 else 2)  # weight averaging allows a higher rate
            training = Training(self.mode, high, high / _LIMIT_RATIO, high, objective=0, max_epochs=epochs)
        return AutoMLP(networks, training, (self.min_hidden, self.max_hidden), self._seed, sparing=sparing)

    def _refit_network(self, data: Dataset) -> Network:
        """Repeat the best schedule on all rows, then its last round once more with weight averaging."""
        network = self.search_.replay(_create_train_function(data, count().__next__)).network
        schedule = self.search_.best.schedule
        return data.get_shard(len(schedule)).train_averaged_network(network, schedule[-1].training, self._seed).network


def _create_train_function(data: Dataset, get_shard_index: Callable[[], int]) -> TrainFunction:
    """Return the train function for `AutoMLP.run`.

    On a large table a round is one epoch of many chunks, where weight averaging is cheap and lowers the error.
    """

    def train_round(network: Network, training: Training, seed: int, cancel: Event) -> Result:
        table = data.get_shard(get_shard_index())
        train = table.train_averaged_network if training.max_epochs == 1 else table.train_network
        result = train(network, training, seed, cancel)
        # Dead rectifiers get no gradient, so neither this network nor its copies could recover.
        for restart in range(_MAX_RESTARTS if network.rectified else 0):
            if table.has_active_units(result.network):
                break
            rng, (_, hidden, classes) = np.random.default_rng([seed, restart]), network.shape
            result = train(table.scaling.initialize_network(hidden, classes, rng, True), training, seed, cancel)
        return result

    return train_round


def _format_progress(search: AutoMLP, last_round: int | None) -> str:
    total = f" of {last_round}" if last_round else ""
    return (
        f"Round {search.rounds}{total}, {search.history[-1].seconds:.0f} s: "
        f"validation error {search.best.error:.2%} with {search.best.network.shape[1]} hidden units"
    )


def _check_count(name: str, value: Any, minimum: int) -> None:
    if not isinstance(value, Integral) or value < minimum:
        raise InputError(f"`{name}` must be an integer of at least {minimum}, not {value!r}")

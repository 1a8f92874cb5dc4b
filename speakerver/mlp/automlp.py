"""AutoMLP (Breuel and Shafait): population-based search for learning rates and hidden size during training."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from threading import Event
from typing import NamedTuple

import numpy as np

from speakerver.arrays import FloatArray
from speakerver.errors import InputError
from speakerver.mlp.job import Result
from speakerver.mlp.network import Network
from speakerver.mlp.settings import Training
from speakerver.mlp.training import get_thread_count, run_in_threads

type TrainFunction = Callable[[Network, Training, int, Event], Result]  # (network, training, seed, cancel)
type EvaluateFunction = Callable[[Network], tuple[float, float]]  # returns the validation error rate and error energy

_INITIAL_SPREAD = 4.0  # the first round's rates and decays range from the given value / this to the given value * this
_MAX_SPREAD = 1000.0  # the same bound for all later rounds
_DECAY_LOG_STD = 0.7  # of a child's weight decay around its parent's
_MIN_LOG_STD = np.array([0.4, 0.4, 0.2])  # of low, high and hidden, so that exploration never stops
_HISTORY_ROUNDS = 4  # the sampling distribution is fitted to the survivors of this many rounds
_FIRST_FULL_ROUND, _FULL_ROUND_INTERVAL = 4, 16  # the rounds in which a `sparing` search trains the whole population
_ANNEALING_EXPONENT = 0.6  # in its other rounds, the rates are proportional to round ** -this


@dataclass(frozen=True)
class Hyperparameters:
    """One network's settings for one round. The field names are stored in checkpoints."""

    hidden: int
    training: Training
    seed: int

    @property
    def rate_limits(self) -> tuple[float, float]:
        """The minimum and maximum learning rate, which are equal unless the mode is elastic."""
        training = self.training
        return (training.low, training.high) if training.mode == "elastic" else (training.rate, training.rate)

    def train_network(self, network: Network, train: TrainFunction, cancel: Event) -> Result:
        return train(
            network.resize_hidden_layer(self.hidden, np.random.default_rng(self.seed)), self.training, self.seed, cancel
        )


@dataclass(frozen=True, eq=False)
class Member:
    """A network of the population, with its training schedule and its validation metrics."""

    network: Network
    initial_network: Network
    schedule: tuple[Hyperparameters, ...] = ()  # one per round
    error: float = math.inf
    energy: float = math.inf

    @property
    def metrics(self) -> tuple[float, float]:
        return self.error, self.energy


@dataclass(frozen=True)
class Record:
    """One member after one round. `seconds` and `best_error` are cumulative over the search."""

    round: int
    seconds: float
    hidden: int
    low: float
    high: float
    epochs: int
    error: float
    energy: float
    best_error: float
    decay: float = 0.0


class _Trial(NamedTuple):
    parent: Member
    hyperparameters: Hyperparameters


class AutoMLP:
    """The picklable state of a search. Each `run` resumes after the last completed round.

    `networks` is the initial population. `training` gives the mode, the initial rates and weight decay, and in
    `max_epochs` the length of a round. `hidden_range` is the minimum and maximum hidden size.

    `sparing` is for datasets so large that every round has unseen rows. The search then starts from the largest
    network, and most rounds train only the top member, at annealed rates.
    """

    def __init__(
        self,
        networks: Sequence[Network],
        training: Training,
        hidden_range: tuple[int, int],
        seed: int = 0,
        *,
        sparing: bool = False,
    ):
        if len(networks) < 2:
            raise InputError(f"`networks` must have at least 2 networks, not {len(networks)}")
        if not 1 <= hidden_range[0] <= hidden_range[1]:
            raise InputError(f"`hidden_range` must satisfy 1 <= minimum <= maximum, not {hidden_range}")
        self.training, self.hidden_range, self.seed = training, hidden_range, seed
        self.sparing = sparing
        self.members = [Member(network, network) for network in networks]  # the last round's first, by energy
        self.best = self.members[0]
        self.history: list[Record] = []

    @property
    def rounds(self) -> int:
        return self.history[-1].round if self.history else 0

    def run(
        self,
        teach: TrainFunction,
        judge: EvaluateFunction,
        *,
        rounds: int | None = None,
        seconds: float | None = None,
        threads: int | None = None,
        after_round: Callable[[], object] = lambda: None,
    ) -> Member:
        """Run `rounds` more rounds, or as many as fit into `seconds`, and return the best member so far.

        `teach` trains a network for one round, and `judge` evaluates it on the validation set. At least one round
        is run. Without `seconds`, the result does not depend on `threads`.
        """
        if rounds is None and seconds is None:
            raise InputError("AutoMLP needs `rounds` or `seconds`")
        deadline = time.perf_counter() + (math.inf if seconds is None else seconds)
        last_round = self.rounds + (math.inf if rounds is None else rounds)
        if self.history:  # the validation set may have changed since the last call
            self.best = _evaluate_member(self.best, judge)
        worker_count = get_thread_count(threads)
        while True:
            trials_per_worker = math.ceil(self._next_trial_count / worker_count)
            trial_seconds = self._run_round(teach, judge, min(worker_count, self._next_trial_count)) / trials_per_worker
            after_round()
            expected_seconds = trial_seconds * math.ceil(self._next_trial_count / worker_count)
            if self.rounds >= last_round or time.perf_counter() + expected_seconds > deadline:
                return self.best

    def replay(self, teach: TrainFunction) -> Result:
        """Retrain the best member's initial network by the same schedule, usually on more data."""
        network, epochs = self.best.initial_network, 0
        for hyperparameters in self.best.schedule:
            result = hyperparameters.train_network(network, teach, Event())
            network, epochs = result.network, epochs + result.epochs
        return replace(result, epochs=epochs)

    @property
    def _next_trial_count(self) -> int:
        """The number of networks that the next round trains."""
        next_round = self.rounds + 1
        is_full_round = not self.sparing or next_round == _FIRST_FULL_ROUND or next_round % _FULL_ROUND_INTERVAL == 0
        return len(self.members) if is_full_round else 1

    def _run_round(self, train: TrainFunction, evaluate: EvaluateFunction, threads: int) -> float:
        """Return the round's duration. State changes only at the end, so Ctrl-C leaves a resumable search."""
        start_time, rng = time.perf_counter(), np.random.default_rng([self.seed, self.rounds])
        if self._next_trial_count == 1:
            trials = [self._plan_single_trial(rng)]
        else:
            trials = self._plan_next_trials(rng) if self.history else self._plan_initial_trials(rng)
        trials.sort(key=lambda trial: -trial.hyperparameters.hidden)  # slowest first, to balance the threads
        tasks = [partial(hyperparameters.train_network, parent.network, train) for parent, hyperparameters in trials]
        results = run_in_threads(tasks, threads)
        members = [
            _evaluate_member(
                Member(result.network, parent.initial_network, (*parent.schedule, hyperparameters)), evaluate
            )
            for (parent, hyperparameters), result in zip(trials, results, strict=True)
        ]
        # Selection uses the energy, which has less variance. `best` uses the error rate, which must never rise.
        ranked = sorted(zip(members, results, strict=True), key=lambda pair: pair[0].energy)
        best = min(self.best, *members, key=lambda member: member.metrics)
        duration = time.perf_counter() - start_time
        create_record = partial(Record, self.rounds + 1, duration + (self.history[-1].seconds if self.history else 0))
        records = []
        for member, result in ranked:
            last = member.schedule[-1]
            records.append(
                create_record(
                    last.hidden, *last.rate_limits, result.epochs, *member.metrics, best.error, last.training.decay
                )
            )
        members = [member for member, _ in ranked] + self.members[len(ranked) :]
        self.members, self.best, self.history = members, best, self.history + records
        return duration

    def _plan_initial_trials(self, rng: np.random.Generator) -> list[_Trial]:
        factors = rng.permutation(_INITIAL_SPREAD ** np.linspace(-1, 1, len(self.members)))
        decays = self.training.decay * _INITIAL_SPREAD ** np.linspace(1, -1, len(self.members))
        return [
            self._create_trial(member, np.array([*(self._initial_rates * factor), member.network.shape[1]]), decay, rng)
            for member, factor, decay in zip(self.members, factors, decays, strict=True)
        ]

    def _plan_single_trial(self, rng: np.random.Generator) -> _Trial:
        if not self.history:
            largest = max(self.members, key=lambda member: member.network.shape[1])
            return _Trial(largest, Hyperparameters(largest.network.shape[1], self.training, int(rng.integers(2**63))))
        last = self.members[0].schedule[-1]
        rates = np.multiply(last.rate_limits, (self.rounds / (self.rounds + 1)) ** _ANNEALING_EXPONENT)
        return self._create_trial(self.members[0], np.array([*rates, last.hidden]), last.training.decay, rng)

    def _plan_next_trials(self, rng: np.random.Generator) -> list[_Trial]:
        """Keep the better half (if `sparing`, the top member), and replace the rest by mutated copies of those."""
        population = len(self.members)
        survivors = self.members[: 1 if self.sparing else (population + 1) // 2]
        recent_records = self.history[-_HISTORY_ROUNDS * population :]
        rounds = [list(records) for _, records in groupby(recent_records, lambda record: record.round)]
        survivor_records = [record for records in rounds[-_HISTORY_ROUNDS:] for record in records[: len(survivors)]]
        log_values = np.log([(record.low, record.high, record.hidden) for record in survivor_records])
        log_std = np.maximum(log_values.std(0), _MIN_LOG_STD)
        trials = [_Trial(member, replace(member.schedule[-1], seed=int(rng.integers(2**63)))) for member in survivors]
        for parent, inherited in (trials * population)[: population - len(survivors)]:
            log_mean = (np.log([*inherited.rate_limits, inherited.hidden]) + log_values.mean(0)) / 2
            noise = rng.standard_normal(3)
            noise[0] = 0.8 * noise[1] + 0.6 * noise[0]  # `low` and `high` have a correlation of 0.8
            if decay := inherited.training.decay:
                bounds = self.training.decay / _MAX_SPREAD, self.training.decay * _MAX_SPREAD
                decay = np.clip(decay * rng.lognormal(0, _DECAY_LOG_STD), *bounds)
            trials.append(self._create_trial(parent, np.exp(log_mean + log_std * noise), decay, rng))
        return trials

    @property
    def _initial_rates(self) -> FloatArray:
        return np.array(Hyperparameters(0, self.training, 0).rate_limits)

    def _create_trial(self, parent: Member, sample: FloatArray, decay: float, rng: np.random.Generator) -> _Trial:
        """Clip `sample`, which is (low, high, hidden), to its bounds. A mode with a constant rate uses `high`."""
        low, high = sample[:2].clip(self._initial_rates / _MAX_SPREAD, self._initial_rates * _MAX_SPREAD).tolist()
        training = replace(self.training, rate=high, low=min(low, high), high=high, decay=float(decay))
        hidden = int(np.clip(round(sample[2]), *self.hidden_range))
        return _Trial(parent, Hyperparameters(hidden, training, int(rng.integers(2**63))))


def _evaluate_member(member: Member, evaluate: EvaluateFunction) -> Member:
    error, energy = evaluate(member.network)
    return replace(member, error=error, energy=energy)

"""Find the limits of the elastic rate by the paper's method: from the constant rates that converge."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from speakerver.errors import DivergenceError, InputError
from speakerver.mlp.job import Job
from speakerver.mlp.settings import Training
from speakerver.mlp.training import train_many

RATES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0, 10.0)

# Some jobs converge at no rate, so a rate's converged fraction is compared with the best rate's.
_MIN_RELATIVE_CONVERGENCE = 0.9


@dataclass(frozen=True)
class RateTrial:
    """The outcome of all jobs at one pair of limits. `low` equals `high` for a constant rate."""

    low: float
    high: float
    converged: float  # the fraction of jobs that reached the objective
    epochs: float  # the mean over all jobs; the others count as `max_epochs`


@dataclass(frozen=True)
class Limits:
    low: float
    high: float
    attempts: list[RateTrial]


def search_limits(
    jobs: Sequence[Job], training: Training, rates: Sequence[float] = RATES, *, threads: int | None = None
) -> Limits:
    """Return `high`, the top of the range of converging `rates`, and the `low` that needs the fewest epochs with it.

    `training` gives `objective` and `max_epochs`.
    """
    if not jobs or not len(rates):
        raise InputError("the search for rate limits needs at least one job and one rate")

    def run_trial(low: float, high: float) -> RateTrial:
        try:
            results = train_many(jobs, replace(training, mode="elastic", low=low, high=high), threads=threads)
        except DivergenceError:
            return RateTrial(low, high, 0.0, float(training.max_epochs))
        converged = np.mean([result.stopped == "objective" for result in results])
        return RateTrial(low, high, float(converged), float(np.mean([result.epochs for result in results])))

    constant_trials = [run_trial(rate, rate) for rate in sorted(set(map(float, rates)))]
    first = last = max(
        range(len(constant_trials)),
        key=lambda index: (constant_trials[index].converged, -constant_trials[index].epochs),
    )
    min_converged = _MIN_RELATIVE_CONVERGENCE * constant_trials[first].converged
    if not min_converged:
        raise InputError(
            f"no rate from {constant_trials[0].low:g} to {constant_trials[-1].low:g} reached an error energy of "
            f"{training.objective:g} in {training.max_epochs} epochs; raise `objective` or `max_epochs`"
        )
    while first > 0 and constant_trials[first - 1].converged >= min_converged:
        first -= 1
    while last + 1 < len(constant_trials) and constant_trials[last + 1].converged >= min_converged:
        last += 1
    elastic_trials = [run_trial(trial.low, constant_trials[last].high) for trial in constant_trials[first:last]]
    best = min([*elastic_trials, constant_trials[last]], key=lambda trial: trial.epochs)
    return Limits(best.low, best.high, constant_trials + elastic_trials)

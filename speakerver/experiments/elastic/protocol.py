"""The paper's protocol: search the constant rate, the objective and the limits, then compare on unused seeds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, count
from typing import NamedTuple

import numpy as np

from speakerver.experiments.elastic.study import Study
from speakerver.experiments.elastic.sweep import Runs, Sweep
from speakerver.mlp import Training

MIN_CONVERGED_FRACTION = 0.95  # the fraction of a setting's runs that must reach the objective
CONFIRMATION_SEED_FACTOR = 4  # confirmation seeds per search seed
OBJECTIVES = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5)
MIN_EPOCHS = 5  # for an objective; with fewer, integer epoch counts are too coarse

_INITIAL_OBJECTIVE = 0.01


class Pair(NamedTuple):
    """Two settings to compare. The paper expects `other` to take fewer epochs than `base`."""

    base: Training
    other: Training


@dataclass(frozen=True, eq=False)
class Outcome:
    study: Study
    searched: dict[Training, Runs]
    confirmed: dict[Training, Runs]  # on seeds that the search did not use, to avoid selection bias
    pairs: dict[str, Pair]  # by the names that `comparison.CLAIMS` uses


def create_constant_training(rate: float, objective: float, max_epochs: int) -> Training:
    return Training("online", rate, rate, rate, objective, max_epochs)


def create_elastic_training(low: float, high: float, objective: float, max_epochs: int) -> Training:
    return Training("elastic", low, low, high, objective, max_epochs)


def format_rate(training: Training) -> str:
    return f"[{training.low:g}, {training.high:g}]" if training.mode == "elastic" else f"{training.rate:.3g}"


def run_protocol(
    study: Study,
    seeds: int,
    fixed_pairs: Mapping[str, Pair],
    scheduler: str | None = None,
    progress: Callable[[str], object] = lambda message: None,
) -> Outcome:
    """Run the search and the comparisons. `fixed_pairs` are always compared; others need two converging rates.

    The base of "best" and of each of `fixed_pairs` is the best constant rate on the confirmation seeds. One that is
    fastest on the few search seeds may stall on others, which would count as a gain of the elastic rate.
    """
    counter = count(1)

    def report_progress() -> None:
        progress(f"{study.name}: measured {next(counter)} settings")

    search = Sweep(study, range(seeds), scheduler, report_progress)
    confirmation = Sweep(study, range(seeds, seeds + CONFIRMATION_SEED_FACTOR * seeds), scheduler, report_progress)
    pairs, max_epochs = dict(fixed_pairs), study.epoch_limit
    for objective in _rank_objectives(search):
        candidates = (create_constant_training(rate, objective, max_epochs) for rate in study.rates)
        constants = _filter_converged(search.measure(candidates))
        if len(constants) < 2:
            continue
        rates = [training.rate for training in constants]
        candidates = (create_elastic_training(*limits, objective, max_epochs) for limits in combinations(rates, 2))
        best = _sort_by_epochs(search.measure(candidates))[0]
        # The paper's Figure 4 slides a range of fixed width along the rates that converge.
        candidates = (create_elastic_training(rate, rate + best.high, objective, max_epochs) for rate in rates)
        sliding = _sort_by_epochs(search.measure(candidates))
        fastest, *_, slowest = _sort_by_epochs(constants)
        mean_rate = float(confirmation.measure([best])[best].rates.mean())
        pairs |= {
            "best": Pair(fastest, best),
            "equal mean": Pair(create_constant_training(mean_rate, objective, max_epochs), best),
            "constant spread": Pair(slowest, fastest),
            "elastic spread": Pair(sliding[-1], sliding[0]),
        }
        break
    confirmation.measure(training for pair in pairs.values() for training in pair)
    for name, (_, elastic) in pairs.items():
        if name == "best" or name in fixed_pairs:
            pairs[name] = Pair(_find_best_constant(search, confirmation, elastic.objective), elastic)
    return Outcome(study, search.runs, confirmation.runs, pairs)


def _find_best_constant(search: Sweep, confirmation: Sweep, objective: float) -> Training:
    """Return the constant rate with the fewest mean epochs to `objective` on the confirmation seeds.

    The candidates are the rates that converge in the search, and those that `confirmation` has already measured.
    """
    study = search.study
    searched = search.measure(create_constant_training(rate, objective, study.epoch_limit) for rate in study.rates)
    confirmed = [
        training for training in confirmation.runs if training.mode != "elastic" and training.objective == objective
    ]
    return _sort_by_epochs(confirmation.measure([*_filter_converged(searched), *confirmed]))[0]


def _rank_objectives(search: Sweep) -> Sequence[float]:
    """Return the objectives that the fastest constant rate reaches, sorted by test error."""
    study, max_epochs = search.study, search.study.epoch_limit
    first = search.measure(create_constant_training(rate, _INITIAL_OBJECTIVE, max_epochs) for rate in study.rates)
    # If no rate converges, the lowest final energy bounds the objectives worth trying.
    final_energies = {training: np.quantile(runs.energies, MIN_CONVERGED_FRACTION) for training, runs in first.items()}
    if converging := _sort_by_epochs(_filter_converged(first)):
        rate, min_energy = converging[0].rate, 0.0
    else:
        rate, min_energy = min(final_energies, key=final_energies.__getitem__).rate, float(min(final_energies.values()))
    reached = _filter_converged(
        search.measure(create_constant_training(rate, value, max_epochs) for value in OBJECTIVES if value > min_energy)
    )
    ranks = {
        training.objective: (runs.epochs.mean() < MIN_EPOCHS, runs.errors.mean()) for training, runs in reached.items()
    }
    return sorted(ranks, key=ranks.__getitem__)


def _filter_converged(measured: Mapping[Training, Runs]) -> dict[Training, Runs]:
    return {training: runs for training, runs in measured.items() if runs.converged >= MIN_CONVERGED_FRACTION}


def _sort_by_epochs(measured: Mapping[Training, Runs]) -> list[Training]:
    return sorted(measured, key=lambda training: measured[training].epochs.mean())

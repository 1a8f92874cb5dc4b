"""Train and test a study at several settings, with several seeds."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import product

import numpy as np

from speakerver import parallel
from speakerver.arrays import BoolArray, FloatArray, IntArray
from speakerver.experiments.elastic.study import Study
from speakerver.mlp import Training, train_many


@dataclass(frozen=True, eq=False)
class Runs:
    """One setting's runs, with shape (seeds, networks). A run is censored if it stopped at the epoch limit."""

    epochs: IntArray
    censored: BoolArray
    energies: FloatArray
    rates: FloatArray  # the mean over a run's updates
    units: IntArray  # see `Study.get_bootstrap_units`
    errors: FloatArray  # (seeds,)
    seconds: FloatArray  # (seeds,), of CPU time

    @property
    def converged(self) -> float:
        return 1 - float(self.censored.mean())

    def compute_summary(self) -> dict[str, float]:
        """Return summary statistics. Censored runs count as the epoch limit; `_sd` is the deviation over seeds."""
        ddof = min(1, len(self.errors) - 1)
        return {
            "epochs": float(self.epochs.mean()),
            "epochs_sd": float(self.epochs.mean(1).std(ddof=ddof)),
            "median_epochs": float(np.median(self.epochs)),
            "at_limit": float(self.censored.mean()),
            "mean_rate": float(self.rates.mean()),
            "error": float(self.errors.mean()),
            "error_sd": float(self.errors.std(ddof=ddof)),
            "seconds": float(self.seconds.mean()),
        }


class Sweep:
    """The runs of one study on fixed seeds. Each setting is trained once."""

    def __init__(self, study: Study, seeds: range, scheduler: str | None, progress: Callable[[], object]) -> None:
        self.study, self._seeds, self._scheduler, self._progress = study, seeds, scheduler, progress
        self.runs: dict[Training, Runs] = {}

    def measure(self, settings: Iterable[Training]) -> dict[Training, Runs]:
        requested = list(dict.fromkeys(settings))
        unmeasured = [training for training in requested if training not in self.runs]
        outcomes = parallel.map_items(
            _run_seed, self.study, product(unmeasured, self._seeds), scheduler=self._scheduler
        )
        for training in unmeasured:
            self.runs[training] = Runs(*map(np.array, zip(*[next(outcomes) for _ in self._seeds], strict=True)))
            self._progress()
        next(outcomes, None)  # exhausts the generator, which closes its thread pool or client
        return {training: self.runs[training] for training in requested}


def _run_seed(study: Study, task: tuple[Training, int]) -> tuple[object, ...]:
    """Train one setting with one seed, and return that seed's row of each field of `Runs`."""
    training, seed = task
    jobs, start_time = study.create_jobs(seed), time.thread_time()
    results = train_many(jobs, training, threads=1)
    seconds = time.thread_time() - start_time
    columns = zip(
        *((result.epochs, result.stopped != "objective", result.energy, result.mean_rate) for result in results),
        strict=True,
    )
    return (
        *columns,
        study.get_bootstrap_units(seed),
        study.compute_test_error([result.network for result in results]),
        seconds,
    )

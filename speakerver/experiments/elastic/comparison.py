"""Paired comparisons of epoch counts, and whether they support the paper's claims."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from speakerver.arrays import FloatArray
from speakerver.experiments.elastic.protocol import Outcome, Pair, create_constant_training, create_elastic_training
from speakerver.experiments.elastic.sweep import Runs

HELD, WEAKER, INCONCLUSIVE, FAILED = "held", "held in direction only", "not shown", "did not hold"
CONTROL = "control, no verdict"

_BOOTSTRAP_COUNT = 2000


class Claim(NamedTuple):
    text: str
    paper_gain: float | None  # the paper's gain over its best constant rate; None for a control


CLAIMS = {
    "best": Claim("Best elastic against best constant", 0.4),
    "equal mean": Claim("Best elastic against its own mean rate", None),
    "paper [0.5, 2]": Claim("The paper's [0.5, 2] against best constant", 0.4),
    "paper [1, 2]": Claim("The paper's [1, 2] against best constant", 0.2),
}


class Gain(NamedTuple):
    """The ratio of two settings' epochs minus 1, with its 95% confidence interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:+.0%} ({self.low:+.0%} to {self.high:+.0%})"


class Comparison(NamedTuple):
    mean: Gain  # of mean epochs, as in the paper; dominated by a few long runs
    typical: Gain  # the geometric mean over pairs of runs, which is robust to long runs
    sooner: float  # the fraction of pairs in which `other` reached the objective first
    later: float  # the same for `base`; neither depends on the unknown length of a censored run


def create_paper_pairs(max_epochs: int) -> dict[str, Pair]:
    base = create_constant_training(0.5, 0.005, max_epochs)
    return {
        f"paper [{low:g}, 2]": Pair(base, create_elastic_training(low, 2.0, 0.005, max_epochs)) for low in (0.5, 1.0)
    }


def compare_runs(base: Runs, other: Runs) -> Comparison:
    """Compare runs paired by network and seed. The intervals are a cluster bootstrap over `Runs.units`."""
    units = np.unique(base.units, return_inverse=True)[1].ravel()

    def sum_by_unit(values: np.ndarray) -> FloatArray:
        return _bootstrap_sum(np.bincount(units, values.ravel()))

    means = sum_by_unit(base.epochs) / sum_by_unit(other.epochs)
    typical = np.exp(sum_by_unit(np.log(base.epochs / other.epochs)) / sum_by_unit(np.ones(base.epochs.shape)))
    base_end, other_end = (np.where(runs.censored, np.inf, runs.epochs) for runs in (base, other))
    sooner, later = float(np.mean(other_end < base_end)), float(np.mean(base_end < other_end))
    return Comparison(_create_gain(means), _create_gain(typical), sooner, later)


def compare_pairs(outcome: Outcome) -> dict[str, Comparison]:
    return {name: compare_runs(*map(outcome.confirmed.__getitem__, pair)) for name, pair in outcome.pairs.items()}


def pool_comparisons(studies: Sequence[Comparison]) -> Comparison:
    """Return the geometric means over `studies`. The intervals are a bootstrap over studies."""

    def pool_gains(gains: Sequence[Gain]) -> Gain:
        return _create_gain(np.exp(_bootstrap_sum(np.log1p([gain.value for gain in gains])) / len(gains)))

    means, typical, sooner, later = zip(*studies, strict=True)
    return Comparison(pool_gains(means), pool_gains(typical), float(np.mean(sooner)), float(np.mean(later)))


def get_verdict(gain: Gain, paper_gain: float | None) -> str:
    """Return `HELD` if the interval of `gain` lies above zero and reaches `paper_gain`, else a weaker verdict."""
    if paper_gain is None:
        return CONTROL
    if gain.low > 0:
        return HELD if gain.high >= paper_gain else WEAKER
    return INCONCLUSIVE if gain.high >= paper_gain else FAILED


def _bootstrap_sum(values: np.ndarray) -> FloatArray:
    """Return the sum of `values`, followed by its bootstrap replicates. Equal lengths get the same resamples."""
    draws = np.random.default_rng(0).integers(len(values), size=(_BOOTSTRAP_COUNT, len(values)))
    return np.append(values.sum(), values[draws].sum(1))


def _create_gain(ratios: FloatArray) -> Gain:
    return Gain(float(ratios[0] - 1), *(np.quantile(ratios[1:], [0.025, 0.975]) - 1).tolist())

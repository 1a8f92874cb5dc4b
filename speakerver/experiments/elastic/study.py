"""A study is a set of networks that are trained repeatedly, and their test metric."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np

from speakerver.arrays import IntArray
from speakerver.experiments.tables import Fold, LabeledTable
from speakerver.mlp import Job, Network
from speakerver.mlp.scaling import Scaling

TABLE_HIDDEN = 64


class Study(Protocol):
    rates: ClassVar[Sequence[float]]  # the constant rates to search
    epoch_limit: ClassVar[int]

    @property
    def name(self) -> str: ...

    @property
    def size(self) -> str:
        """A description of the amount of data, for the report."""

    def create_jobs(self, seed: int) -> list[Job]:
        """Return the training jobs. `seed` gives the same initial weights and sample order at every setting."""

    def get_bootstrap_units(self, seed: int) -> IntArray:
        """Return each job's bootstrap cluster. Jobs in one cluster are not independent."""

    def compute_test_error(self, networks: Sequence[Network]) -> float:
        """Return the test error of the jobs' trained `networks`."""


@dataclass(frozen=True, eq=False)
class TableStudy:
    """One network with an output for each class, trained on half of a table and tested on the other."""

    rates: ClassVar[Sequence[float]] = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5)
    epoch_limit: ClassVar[int] = 200

    name: str
    fold: Fold  # scaled
    scaling: Scaling
    classes: int

    @classmethod
    def from_table(cls, table: LabeledTable) -> TableStudy:
        fold = next(table.iterate_folds())
        scaling = Scaling.fit(fold.train, np.arange(len(fold.train)))
        train, test = (scaling(values).astype(np.float32) for values in (fold.train, fold.test))
        return cls(table.name, fold._replace(train=train, test=test), scaling, int(table.labels.max()) + 1)

    @property
    def size(self) -> str:
        return f"{len(self.fold.train):,} training and {len(self.fold.test):,} test rows"

    def create_jobs(self, seed: int) -> list[Job]:
        network = self.scaling.initialize_network(TABLE_HIDDEN, self.classes, np.random.default_rng(seed))
        return [Job(network, self.fold.train, self.fold.train_labels, seed)]

    def get_bootstrap_units(self, seed: int) -> IntArray:
        return np.array([seed])

    def compute_test_error(self, networks: Sequence[Network]) -> float:
        return float(np.mean(networks[0].compute_activations(self.fold.test).argmax(1) != self.fold.test_labels))

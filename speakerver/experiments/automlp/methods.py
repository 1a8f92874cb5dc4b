"""The three compared methods. Each fits a classifier to one fold's training rows."""

from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import numpy as np
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import SVC

from speakerver.arrays import FloatArray, IntArray
from speakerver.experiments.tables import split_stratified
from speakerver.mlp import Network
from speakerver.mlp.estimators import AutoMLPClassifier, create_rectified_training
from speakerver.mlp.scaling import Scaling
from speakerver.mlp.table import Table

INNER_FOLDS = 5
HIDDEN = (5, 10, 20, 40, 80, 160, 300)
HIGH = tuple(2.0**power for power in range(-11, -3))
EPOCHS = (5, 10, 20, 50, 100)
SVC_GRID = {"C": [2.0**power for power in range(-3, 12, 2)], "gamma": [2.0**power for power in range(-11, 2, 2)]}


class FittedModel(NamedTuple):
    predict: Callable[[FloatArray], IntArray]
    choice: str


def fit_automlp(values: FloatArray, labels: IntArray) -> FittedModel:
    model = AutoMLPClassifier(n_jobs=1, random_state=0).fit(values, labels)
    return FittedModel(model.predict, f"{model.network_.shape[1]} units")


def fit_mlp_grid(values: FloatArray, labels: IntArray) -> FittedModel:
    """Fit AutoMLP's network, scaling and elastic rate, with size, rate and epochs chosen by cross-validation."""
    scaling, classes = Scaling.fit(values, np.arange(len(labels))), int(labels.max()) + 1

    def train_snapshots(table: Table, hidden: int, high: float, epochs: tuple[int, ...]) -> list[Network]:
        networks = [scaling.initialize_network(hidden, classes, np.random.default_rng(0), rectified=True)]
        for additional_epochs in np.diff([0, *epochs]):
            training = create_rectified_training(high, len(table.rows), additional_epochs)
            networks.append(table.train_network(networks[-1], training, len(networks)).network)
        return networks[1:]

    totals = np.zeros((len(HIDDEN), len(HIGH), len(EPOCHS), 2))
    for rows in split_stratified(labels, INNER_FOLDS):
        train, validation = (Table(values, indices, labels[indices], scaling) for indices in rows)
        for hidden_index, rate_index in product(range(len(HIDDEN)), range(len(HIGH))):
            totals[hidden_index, rate_index] += list(
                map(validation.evaluate_network, train_snapshots(train, HIDDEN[hidden_index], HIGH[rate_index], EPOCHS))
            )
    hidden_index, rate_index, epochs_index = min(
        np.ndindex(totals.shape[:3]), key=lambda indices: tuple(totals[indices].round(9))
    )
    full_table = Table(values, np.arange(len(labels)), labels, scaling)
    network = train_snapshots(full_table, HIDDEN[hidden_index], HIGH[rate_index], EPOCHS[: epochs_index + 1])[-1]
    choice = f"{HIDDEN[hidden_index]} units, upper limit {HIGH[rate_index]:.3g}, {EPOCHS[epochs_index]} epochs"
    return FittedModel(lambda rows: network.compute_activations(scaling(rows)).argmax(1), choice)


def fit_svc_grid(values: FloatArray, labels: IntArray) -> FittedModel:
    """Fit the SVC that GridSearchCV would select, but compute each kernel matrix only once."""
    costs, gammas, folds = SVC_GRID["C"], SVC_GRID["gamma"], split_stratified(labels, INNER_FOLDS)
    totals = np.zeros((len(costs), len(gammas)))
    for column, gamma in enumerate(gammas):
        kernel = rbf_kernel(values, gamma=gamma)
        for train, validation in folds:
            train_kernel, validation_kernel = kernel[np.ix_(train, train)], kernel[np.ix_(validation, train)]
            for row, cost in enumerate(costs):
                model = SVC(C=cost, kernel="precomputed").fit(train_kernel, labels[train])
                totals[row, column] += np.mean(model.predict(validation_kernel) == labels[validation])
    row, column = divmod(int(totals.argmax()), len(gammas))
    model = SVC(C=costs[row], gamma=gammas[column]).fit(values, labels)
    return FittedModel(model.predict, f"C {model.C:g}, gamma {model.gamma:.3g}")


METHODS = {"AutoMLP": fit_automlp, "MLP grid": fit_mlp_grid, "libsvm grid": fit_svc_grid}

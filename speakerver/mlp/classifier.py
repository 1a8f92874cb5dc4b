"""The base class of both scikit-learn estimators: input validation and prediction."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import expit
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import check_is_fitted, validate_data

from speakerver.arrays import FloatArray
from speakerver.errors import InputError
from speakerver.mlp.dataset import Dataset
from speakerver.mlp.network import TARGET, Network, compute_bipolar_softmax
from speakerver.mlp.sampling import get_chunk_row_count
from speakerver.mlp.scaling import Scaling

_LABEL_BATCH_SIZE = 1 << 17


class NetworkClassifier(ClassifierMixin, BaseEstimator):
    """After fitting, `network_` takes `scaling_(X)` and has one output for each of `classes_`."""

    network_: Network
    random_state: Any
    scale: bool

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "network_")

    def predict_proba(self, X: Any) -> FloatArray:
        """Return class probabilities: the outputs, mapped from [-`TARGET`, `TARGET`] and normalized.

        The elastic rate gives more weight to samples with a large error, which biases the estimates towards uniform.
        """
        return np.concatenate(list(self._iterate_probabilities(X)))

    def predict(self, X: Any) -> np.ndarray:
        return np.concatenate(
            [self.classes_[probabilities.argmax(1)] for probabilities in self._iterate_probabilities(X)]
        )

    def _iterate_probabilities(self, X: Any) -> Iterator[FloatArray]:
        check_is_fitted(self)
        X = validate_data(self, X, reset=False)
        chunk_size = get_chunk_row_count(X)
        for start in range(0, len(X), chunk_size):
            activations = self.network_.compute_activations(self.scaling_(X[start : start + chunk_size])).astype(float)
            if np.isnan(activations).any():
                raise InputError("`X` has values that overflow float32")
            unit_outputs = (
                (compute_bipolar_softmax(activations) + 1) / 2
                if self.network_.rectified
                else expit(activations.clip(-700))
            )
            # The second term preserves the ranking of classes whose outputs are below -TARGET.
            probabilities = np.maximum(unit_outputs - (1 - TARGET) / 2, 0) + 0.01 * unit_outputs
            yield probabilities / probabilities.sum(1, keepdims=True)

    def _create_dataset(self, X: Any, y: Any, classes: Any, weights: Any, *, first: bool) -> Dataset:
        """Validate the data without copying it. With `first`, set the classes, the scaling and the seed."""
        if first:
            self.__dict__.pop("network_", None)
        X, y = validate_data(self, X, y, reset=first)
        observed_classes, weights = _find_classes(y), _validate_weights(weights, len(y))
        if first:
            self.classes_ = observed_classes if classes is None else unique_labels(classes)
            if len(self.classes_) < 2:
                raise InputError("training needs at least two classes, but there is only one class")
            self.scaling_ = Scaling.create_identity(X.shape[1])
            self._seed = int(check_random_state(self.random_state).randint(2**31))
        elif classes is not None and not np.array_equal(unique_labels(classes), self.classes_):
            raise InputError(f"`classes` is {classes!r}, but was {self.classes_!r} in the first call")
        if len(unknown := np.setdiff1d(observed_classes, self.classes_)):
            raise InputError(f"the label {unknown[0]} is not in the classes of the first call")
        data = Dataset(X, y, self.classes_, self.scaling_, weights)
        if first and self.scale:
            self.scaling_ = Scaling.fit(X, data.sample_rows(np.random.default_rng(0)))
        return replace(data, scaling=self.scaling_)

    def _create_incremental_dataset(self, X: Any, y: Any, classes: Any, weights: Any) -> Dataset:
        first = not self.__sklearn_is_fitted__()
        if first and classes is None:
            raise InputError("`classes` must be passed on the first call to partial_fit")
        return self._create_dataset(X, y, classes, weights, first=first)


def _find_classes(labels: np.ndarray) -> np.ndarray:
    observed_classes: list[np.ndarray] = []
    for start in range(0, len(labels), _LABEL_BATCH_SIZE):
        check_classification_targets(labels[start : start + _LABEL_BATCH_SIZE])
        observed_classes = [unique_labels(*observed_classes, labels[start : start + _LABEL_BATCH_SIZE])]
    return observed_classes[0]


def _validate_weights(weights: Any, row_count: int) -> np.ndarray | None:
    if weights is None:
        return None
    weights = np.asarray(weights)
    if weights.shape != (row_count,) or weights.dtype.kind not in "biuf":
        raise InputError(
            f"`sample_weight` must be {row_count} numbers, one per row, not {weights.dtype}{weights.shape}"
        )
    if not (weights.min() >= 0 and 0 < weights.max() < np.inf):
        raise InputError("`sample_weight` must be finite and not negative, with at least one weight above zero")
    return weights

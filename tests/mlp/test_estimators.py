"""The scikit-learn estimators."""

import _thread
import threading
import time
import tracemalloc

import numpy as np
import pytest
from sklearn.datasets import load_digits, make_blobs, make_gaussian_quantiles
from sklearn.utils.estimator_checks import check_estimator

from speakerver import AutoMLPClassifier, ElasticMLPClassifier
from speakerver.errors import DivergenceError

VALUES, LABELS = load_digits(return_X_y=True)
SMALL_MODELS = [
    ElasticMLPClassifier(32, max_epochs=3, random_state=0),
    AutoMLPClassifier(rounds=2, max_hidden=32, random_state=0),
    AutoMLPClassifier(rounds=2, max_hidden=32, rectified=False, random_state=0),
]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("model", [ElasticMLPClassifier(), AutoMLPClassifier(rounds=3)])
def test_passes_scikit_learn_estimator_checks(model):
    reason = (
        "rows are drawn in proportion to their weights, so repeating them gives a similar but not identical network"
    )
    check_estimator(model, expected_failed_checks={"check_sample_weight_equivalence_on_dense_data": reason})


@pytest.mark.parametrize("model", SMALL_MODELS)
@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_learns_string_labels_at_any_feature_scale(model, unit):
    names = np.array(list("abcdefghij"))[LABELS]
    assert model.fit(VALUES[::2] * unit, names[::2]).score(VALUES[1::2] * unit, names[1::2]) > 0.92


def test_learns_concentric_classes():
    values, labels = make_gaussian_quantiles(n_samples=1200, n_features=4, n_classes=2, random_state=0)
    assert ElasticMLPClassifier(random_state=0).fit(values[:400], labels[:400]).score(values[400:], labels[400:]) > 0.78


def test_learns_130_classes():
    values, labels = make_blobs(3900, 20, centers=130, random_state=0)
    model = ElasticMLPClassifier(max_epochs=5, random_state=0).fit(values[::2], labels[::2])
    assert model.score(values[1::2], labels[1::2]) > 0.95


def test_automlp_learns_many_multimodal_classes():
    values, clusters = make_blobs(9000, 20, centers=240, cluster_std=4, random_state=0)
    model = AutoMLPClassifier(rounds=2, population=2, refit=False, random_state=0).fit(
        values[:8000], clusters[:8000] % 60
    )
    assert model.score(values[8000:], clusters[8000:] % 60) > 0.85


def test_probabilities_are_calibrated_at_a_constant_rate():
    rng = np.random.default_rng(0)
    values = rng.choice([-1.0, 1.0], (3000, 1))
    labels = rng.random(3000) < np.where(values[:, 0] > 0, 0.8, 0.3)
    model = ElasticMLPClassifier(8, mode="online", high=0.001, max_epochs=10, random_state=0).fit(values, labels)
    assert model.predict_proba([[-1], [1]])[:, 1] == pytest.approx([0.3, 0.8], abs=0.05)
    # AutoMLP's rates are higher, so each of its networks fluctuates around the true probabilities.
    searches = [AutoMLPClassifier(rounds=1, max_hidden=8, mode="online", random_state=seed) for seed in range(12)]
    probabilities = np.mean([search.fit(values, labels).predict_proba([[-1], [1]])[:, 1] for search in searches], 0)
    assert probabilities == pytest.approx([0.3, 0.8], abs=0.025)


@pytest.mark.parametrize(
    ("estimator_class", "parameter"), [(ElasticMLPClassifier, "max_epochs"), (AutoMLPClassifier, "rounds")]
)
def test_repeated_partial_fit_equals_fit(estimator_class, parameter):
    values, labels = VALUES[:200], LABELS[:200]
    fitted, incremental = (
        estimator_class(**{parameter: 3}, random_state=0).fit(values, labels),
        estimator_class(random_state=0),
    )
    if estimator_class is AutoMLPClassifier:
        fitted.set_params(refit=False).fit(values, labels)
    for _ in range(3):
        incremental.partial_fit(values, labels, classes=range(10))
    np.testing.assert_array_equal(incremental.predict_proba(VALUES), fitted.predict_proba(VALUES))
    with pytest.raises(ValueError, match="label 10"):
        incremental.partial_fit(values, labels + 1)


def test_warm_start_resumes_and_refit_uses_all_rows():
    model = AutoMLPClassifier(rounds=2, max_hidden=16, warm_start=True, random_state=0).fit(VALUES, LABELS)
    before = model.validation_error_
    model.set_params(refit=True).fit(VALUES, LABELS)
    assert len(model.history_) == 16 and model.validation_error_ <= before
    held_out = model.search_.best.network.outputs(model.scaling_(VALUES)).argmax(1)
    assert model.score(VALUES, LABELS) > np.mean(held_out == LABELS)


@pytest.mark.parametrize(
    ("settings", "validation", "refits"),
    [
        ({}, {}, True),
        ({"warm_start": True}, {}, False),
        ({"time_budget": 60}, {}, False),
        ({}, {"X_val": VALUES[200:300], "y_val": LABELS[200:300]}, False),
    ],
)
def test_auto_refit_is_off_with_warm_start_time_budget_or_validation_set(settings, validation, refits):
    model = AutoMLPClassifier(rounds=1, max_hidden=8, **settings).fit(VALUES[:200], LABELS[:200], **validation)
    assert (model.network_ is not model.search_.best.network) == refits


@pytest.mark.parametrize("model", SMALL_MODELS)
def test_sample_weight_resolves_conflicting_labels(model):
    values, labels = np.tile([[0.0], [0.0], [1.0], [1.0]], (100, 1)), np.tile([0, 1, 0, 1], 100)
    for weighted_label in (0, 1):
        weights = np.where((labels == values[:, 0]) == weighted_label, 1e9, 1e8)
        assert model.fit(values, labels, weights).predict([[0], [1]]).tolist() == [1 - weighted_label, weighted_label]


@pytest.mark.parametrize("model", SMALL_MODELS)
def test_zero_weight_rows_do_not_affect_the_model(model):
    values, labels, weights = VALUES[:300].copy(), LABELS[:300].copy(), np.arange(300) % 3
    before = model.fit(values, labels, weights).predict_proba(VALUES)
    values[::3], labels[::3] = 1e6, 0
    np.testing.assert_array_equal(model.fit(values, labels, weights).predict_proba(VALUES), before)


def test_groups_prevent_speaker_leakage_into_validation():
    rng, speakers = np.random.default_rng(0), np.arange(600) // 10
    values, labels = rng.normal(size=(60, 20))[speakers] + 0.1 * rng.normal(size=(600, 20)), speakers % 4
    model = AutoMLPClassifier(rounds=2, max_hidden=32, random_state=0)
    assert model.fit(values, labels).validation_error_ < 0.1
    assert model.fit(values, labels, groups=[f"speaker {n}" for n in speakers]).validation_error_ > 0.3


def test_explicit_validation_set_gives_the_error_that_verbose_prints(capsys):
    model = AutoMLPClassifier(rounds=2, max_hidden=16, verbose=True, random_state=0)
    weights = np.arange(100) % 4
    model.fit(VALUES[:300], LABELS[:300], X_val=VALUES[-100:], y_val=LABELS[-100:], sample_weight_val=weights)
    assert model.validation_error_ == pytest.approx(1 - model.score(VALUES[-100:], LABELS[-100:], weights))
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith("Round 2 of 2") and f"{model.validation_error_:.2%}" in last


def test_partial_fit_learns_from_batches():
    model = AutoMLPClassifier(max_hidden=32, random_state=0)
    for rows in np.split(np.arange(1200), 4):
        model.partial_fit(VALUES[rows], LABELS[rows], range(10), X_val=VALUES[1200:1400], y_val=LABELS[1200:1400])
    assert model.search_.rounds == 4 and model.score(VALUES[1400:], LABELS[1400:]) > 0.85


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sample_weight": -np.ones(50)}, "not negative"),
        ({"sample_weight": np.full(50, np.nan)}, "finite"),
        ({"sample_weight": np.ones(49)}, "50 numbers"),
        ({"groups": range(49)}, "each of 50 rows"),
        ({"groups": [None, "a"] * 25}, "missing"),
        ({"groups": LABELS[:50]}, "no group can be held out"),
        ({"groups": range(50), "X_val": VALUES, "y_val": LABELS}, "cannot be given with `X_val`"),
        ({"X_val": VALUES}, "both `X_val` and `y_val`"),
        ({"X_val": VALUES, "y_val": LABELS + 1}, "label 10"),
        ({"X_val": VALUES[:, :5], "y_val": LABELS}, "5 features"),
    ],
)
def test_invalid_fit_argument_raises_value_error(arguments, message):
    with pytest.raises(ValueError, match=message):
        AutoMLPClassifier(rounds=1).fit(VALUES[:50], LABELS[:50], **arguments)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
@pytest.mark.parametrize(
    "model", [ElasticMLPClassifier(8, max_epochs=1), AutoMLPClassifier(rounds=1, population=2, max_hidden=8, n_jobs=1)]
)
def test_fit_does_not_copy_a_memory_map(model, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr("speakerver.mlp.sampling.CHUNK_VALUES", 20_000)
    monkeypatch.setattr("speakerver.mlp.estimators._UPDATES_PER_ROUND", 1)
    rng = np.random.default_rng(0)
    labels = np.sort(rng.integers(3, size=5000))  # sorted, so that chunks must be drawn from the whole table
    np.save(
        tmp_path / "values.npy",
        (rng.integers(100, size=(5000, 600)) + 20 * np.eye(3).repeat(200, 1)[labels]).astype(dtype),
    )
    values = np.load(tmp_path / "values.npy", mmap_mode="r")
    model.set_params(random_state=0).fit(values[::100], labels[::100])
    tracemalloc.start()
    accuracy = model.fit(values, labels).score(values, labels)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert accuracy > 0.99 and peak < values.size / 2


@pytest.mark.parametrize(
    "model", [ElasticMLPClassifier(objective=0, max_epochs=10**9), AutoMLPClassifier(time_budget=600, n_jobs=2)]
)
def test_keyboard_interrupt_stops_fit_within_a_second(model):
    SMALL_MODELS[0].fit(VALUES, LABELS)
    interrupt_times = []
    threading.Timer(0.3, lambda: (interrupt_times.append(time.process_time()), _thread.interrupt_main())).start()
    with pytest.raises(KeyboardInterrupt):
        model.fit(VALUES, LABELS)
    assert time.process_time() - interrupt_times[0] < 1


@pytest.mark.parametrize("high", [50, 1e38])
def test_excessive_rate_raises_divergence_error(high):
    with pytest.raises(DivergenceError, match="lower the learning rate"):
        ElasticMLPClassifier(high=high, max_epochs=3).fit(VALUES, LABELS)


def test_random_labels_do_not_raise_divergence_error():
    rng = np.random.default_rng(0)
    assert ElasticMLPClassifier(max_epochs=5).fit(rng.random((500, 2)), rng.integers(2, size=500)).n_iter_ == 5


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (ElasticMLPClassifier(0), "hidden"),
        (ElasticMLPClassifier(low=2, high=1), "low <= high"),
        (ElasticMLPClassifier(mode="adam"), "adam"),
        (AutoMLPClassifier(population=1), "population"),
        (AutoMLPClassifier(time_budget=0), "time_budget"),
        (AutoMLPClassifier(max_hidden=2), "max_hidden"),
        (AutoMLPClassifier(validation_fraction=1), "validation_fraction"),
        (AutoMLPClassifier(refit="no"), "refit"),
    ],
)
def test_invalid_parameter_raises_value_error(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(VALUES, LABELS)

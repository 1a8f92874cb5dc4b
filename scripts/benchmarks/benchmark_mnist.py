"""Run AutoMLP on MNIST, and compare the time to 97.5% accuracy of ElasticMLPClassifier and MLPClassifier.

python scripts/benchmarks/benchmark_mnist.py mnist.npz [--seconds 75] [--out reports]
"""

import argparse
import math
import statistics
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.neural_network import MLPClassifier

from speakerver import AutoMLPClassifier, ElasticMLPClassifier
from speakerver.arrays import FloatArray, IntArray
from speakerver.evaluation.report.markdown import describe_machine, format_table, write_page
from speakerver.evaluation.report.plots import COLORS

PAPER_ERROR, PAPER_HIDDEN = 0.025, 90
TARGET_ACCURACY, MAX_EPOCHS = 0.975, 30


class Data(NamedTuple):
    train: FloatArray
    train_labels: IntArray
    test: FloatArray
    test_labels: IntArray


def run_search(data: Data, **parameters: Any) -> tuple[AutoMLPClassifier, float, float]:
    """Return the fitted estimator, its test error and its wall time in seconds."""
    start_time = time.perf_counter()
    model = AutoMLPClassifier(validation_fraction=0.1, random_state=0, **parameters).fit(data.train, data.train_labels)
    seconds = time.perf_counter() - start_time
    return model, 1 - model.score(data.test, data.test_labels), seconds


def measure_time_to_accuracy(model: Any, data: Data) -> tuple[float, float]:
    """Return the training seconds and epochs until the test accuracy first reaches `TARGET_ACCURACY`."""
    seconds = 0.0
    for epoch in range(1, MAX_EPOCHS + 1):
        start_time = time.perf_counter()
        model.partial_fit(data.train, data.train_labels, classes=range(10))
        seconds += time.perf_counter() - start_time
        if model.score(data.test, data.test_labels) >= TARGET_ACCURACY:
            return seconds, epoch
    return math.inf, math.inf


def plot_history(model: AutoMLPClassifier) -> Figure:
    history = pd.DataFrame(model.history_)
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    errors, rates, sizes = figure.subplots(1, 3)
    marker_style = {"linestyle": "", "marker": ".", "alpha": 0.5}
    errors.plot(history.seconds, 100 * history.error, color=COLORS[0], label="each network", **marker_style)
    errors.step(history.seconds, 100 * history.best_error, where="post", color=COLORS[1], label="best so far")
    errors.set(ylabel="Validation error (%)", ylim=(0, 300 * history.best_error.min()))
    for limit, color in zip(("high", "low"), COLORS, strict=False):
        rates.semilogy(history.seconds, history[limit], color=color, label=limit, **marker_style)
    rates.set(ylabel="Rate limits")
    sizes.plot(history.seconds, history.hidden, color=COLORS[0], **marker_style)
    sizes.set(ylabel="Hidden units", ylim=(0, 1.1 * model.max_hidden))
    for axes in figure.axes:
        axes.set(xlabel="Seconds")
    errors.legend()
    rates.legend()
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path, help="with the arrays x_train, y_train, x_test and y_test")
    parser.add_argument("--seconds", type=float, default=75, help="AutoMLP's budget; the capped run gets half")
    parser.add_argument("--seeds", type=int, default=5, help="runs of the time-to-accuracy comparison")
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[2] / "reports")
    args = parser.parse_args()
    with np.load(args.file) as arrays:
        train, test = (arrays[name].reshape(-1, 784) / np.float32(255) for name in ("x_train", "x_test"))
        data = Data(train, arrays["y_train"], test, arrays["y_test"])
    ElasticMLPClassifier().partial_fit(train[:10], data.train_labels[:10], range(10))  # compiles before timing

    uncapped = run_search(data, time_budget=args.seconds)
    capped = run_search(data, time_budget=args.seconds / 2, max_hidden=PAPER_HIDDEN)
    searches = [
        (
            model.max_hidden,
            model.network_.shape[1],
            model.search_.rounds,
            f"{duration:.0f}",
            f"{model.validation_error_:.2%}",
            f"**{error:.2%}**",
        )
        for model, error, duration in (uncapped, capped)
    ]
    # With an integer seed, MLPClassifier.partial_fit would shuffle every epoch alike, unlike its fit.
    runs = {
        estimator_class.__name__: [
            measure_time_to_accuracy(estimator_class(random_state=np.random.RandomState(seed)), data)
            for seed in range(args.seeds)
        ]
        for estimator_class in (ElasticMLPClassifier, MLPClassifier)
    }
    medians = {name: statistics.median(seconds for seconds, _ in results) for name, results in runs.items()}
    speedup = medians["MLPClassifier"] / medians["ElasticMLPClassifier"]
    timing_rows = [
        (name, f"{medians[name]:.2f}", ", ".join(f"{seconds:.2f} ({epochs})" for seconds, epochs in results))
        for name, results in runs.items()
    ]

    write_page(
        args.out / "mnist.md",
        "# MNIST",
        f"Written by `python scripts/benchmarks/benchmark_mnist.py mnist.npz --seconds {args.seconds:g}` on "
        f"{describe_machine('scikit-learn')}. MNIST is by LeCun, Cortes and Burges. "
        f"Pixels are float32 from 0 to 1, with no "
        "deskewing or augmentation.",
        "## AutoMLP",
        "`AutoMLPClassifier` holds out a tenth of the training images and chooses by those alone. One run each. "
        f"The AutoMLP paper reports a test error of {PAPER_ERROR:.1%}.",
        format_table(("Most units", "Chosen", "Rounds", "Seconds", "Validation error", "Test error"), searches),
        "![The search without the cap](mnist-history.png)",
        f"## Time to {TARGET_ACCURACY:.1%}",
        "Both estimators are at their defaults and may use every core. Each runs one `partial_fit` an epoch, and "
        "test accuracy is checked in between, off the clock.",
        format_table(("Estimator", "Median seconds", "Each seed's seconds (epochs)"), timing_rows),
        f"Speed-up: **{speedup:.1f}×**.",
    )
    plot_history(uncapped[0]).savefig(args.out / "mnist-history.png", dpi=90)
    print((args.out / "mnist.md").read_text(encoding="utf-8"))


if __name__ == "__main__":
    main()

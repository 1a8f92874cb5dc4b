"""AutoMLP at its paper's largest shape, from an 8-bit memory map, beside scikit-learn's MLPClassifier.partial_fit.

python scripts/benchmarks/benchmark_large.py [--rows 1000000 10000000] [--processes 2] [--out reports/large.md]

The temporary directory (TMPDIR) needs 900 bytes a row for each process. The defaults take about ten minutes.
"""

import argparse
import copy
import math
import tempfile
import time
import tracemalloc
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp
from sklearn.neural_network import MLPClassifier
from threadpoolctl import threadpool_limits

from speakerver import AutoMLPClassifier
from speakerver.evaluation.report.markdown import describe_machine, format_table, write_page
from speakerver.mlp.dataset import SHARD_ROWS

FEATURES, CLASSES, LATENT = 900, 130, 40
PAPER_ROWS, TEST_ROWS, BATCH_ROWS = 60_000_000, 20_000, 8192
PIXEL_MEAN, PIXEL_STD = 128, 24  # clipping to 0 and 255 is five deviations away, so it hardly moves the best error
# By clusters to a class: the deviation of their means along each latent axis, in deviations of the noise.
SEPARATIONS = {1: 0.75, 4: 0.85}
SKLEARN_HIDDEN = (100, 300)  # scikit-learn's default, and AutoMLP's maximum
MIN_ROWS = 10 * SHARD_ROWS


class Rows(NamedTuple):
    values: np.ndarray
    labels: np.ndarray


class Measurement(NamedTuple):
    """The cumulative CPU seconds of training, and the test error at that time."""

    seconds: float
    error: float


class Case(NamedTuple):
    clusters: int
    rows: int
    best_error: float
    automlp_curve: list[Measurement]
    sklearn_curves: dict[int, list[Measurement]]  # by hidden size
    megabytes: float


class Problem:
    """A synthetic dataset. Each class is a uniform mixture of Gaussian clusters with isotropic noise."""

    def __init__(self, clusters: int) -> None:
        self.clusters, self.rng = clusters, np.random.default_rng(0)
        axes = np.linalg.qr(self.rng.normal(size=(FEATURES, LATENT)))[0].T
        latent = SEPARATIONS[clusters] * self.rng.normal(size=(CLASSES * clusters, LATENT))
        self.means = (latent @ axes).astype(np.float32)

    def write_rows(self, count: int, stem: Path) -> Rows:
        values = np.lib.format.open_memmap(f"{stem}-values.npy", "w+", np.uint8, (count, FEATURES))
        labels = np.lib.format.open_memmap(f"{stem}-labels.npy", "w+", np.uint8, (count,))
        for start in range(0, count, 1000):
            cluster_indices = self.rng.integers(len(self.means), size=min(1000, count - start))
            rows = self.means[cluster_indices] + self.rng.standard_normal((len(cluster_indices), FEATURES), np.float32)
            values[start : start + 1000] = (PIXEL_MEAN + PIXEL_STD * rows).round().clip(0, 255)
            labels[start : start + 1000] = cluster_indices // self.clusters
        return Rows(values, labels)

    def compute_bayes_error(self, test: Rows) -> float:
        """Return the test error of the Bayes classifier, which uses the true means."""
        likelihoods = standardize_values(test.values) @ self.means.T - np.square(self.means).sum(1) / 2
        by_class = logsumexp(likelihoods.reshape(-1, CLASSES, self.clusters), 2)
        return float(np.mean(by_class.argmax(1) != test.labels))


def standardize_values(values: np.ndarray) -> np.ndarray:
    return (values - np.float32(PIXEL_MEAN)) / np.float32(PIXEL_STD)


def train_sklearn(train: Rows, test: Rows, hidden: int) -> list[Measurement]:
    """Train MLPClassifier for one pass. The rows are in random order, so it reads them sequentially."""
    model, test_features = (
        MLPClassifier((hidden,), random_state=np.random.RandomState(0)),
        standardize_values(test.values),
    )
    measurements, seconds = [], 0.0
    for start in range(0, len(train.labels), SHARD_ROWS):
        start_time = time.process_time()
        for batch_start in range(start, min(start + SHARD_ROWS, len(train.labels)), BATCH_ROWS):
            values, labels = (array[batch_start : batch_start + BATCH_ROWS] for array in train)
            model.partial_fit(standardize_values(values), labels, classes=range(CLASSES))
        seconds += time.process_time() - start_time
        measurements.append(Measurement(seconds, 1 - model.score(test_features, test.labels)))
    return measurements


def train_automlp(train: Rows, test: Rows) -> list[Measurement]:
    """Run one `fit`, snapshot the estimator after each round, and test the snapshots afterwards."""
    snapshots = []

    class RecordingClassifier(AutoMLPClassifier):
        def __setattr__(self, name: str, value: object) -> None:
            super().__setattr__(name, value)
            if name == "network_":
                snapshots.append((time.process_time() - start_time, copy.copy(self)))

    start_time = time.process_time()
    RecordingClassifier(n_jobs=1, random_state=0).fit(*train)
    return [Measurement(seconds, 1 - model.score(*test)) for seconds, model in snapshots]


def measure_peak_megabytes(train: Rows) -> float:
    """Return the peak allocation of `fit` through its first full round, excluding evictable mapped pages."""
    tracemalloc.start()
    AutoMLPClassifier(rounds=4, n_jobs=1, random_state=0).fit(*train)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def measure_cases(clusters: int, counts: list[int]) -> list[Case]:
    """Measure each of `counts` rows. scikit-learn runs at each size on the smallest, then only at its best size."""
    AutoMLPClassifier(rounds=1).fit(np.eye(4), np.arange(4) % 2)  # compiles the kernel before timing
    problem, sizes, cases = Problem(clusters), list(SKLEARN_HIDDEN), []
    with tempfile.TemporaryDirectory() as temporary_directory, threadpool_limits(1):
        test = problem.write_rows(TEST_ROWS, Path(temporary_directory, "test"))
        rows = problem.write_rows(max(counts), Path(temporary_directory, "train"))
        for count in sorted(counts):
            train = Rows(rows.values[:count], rows.labels[:count])
            sklearn_curves = {hidden: train_sklearn(train, test, hidden) for hidden in sizes}
            sizes = [min(sklearn_curves, key=lambda hidden: sklearn_curves[hidden][-1].error)]
            cases.append(
                Case(
                    clusters,
                    count,
                    problem.compute_bayes_error(test),
                    train_automlp(train, test),
                    sklearn_curves,
                    measure_peak_megabytes(train),
                )
            )
            print(f"Measured {count:,} rows with {clusters} to a class", flush=True)
    return cases


def find_seconds_to_error(measurements: list[Measurement], error: float) -> float:
    return next((measurement.seconds for measurement in measurements if measurement.error <= error), math.inf)


def format_speedup_rows(case: Case) -> Iterator[tuple[object, ...]]:
    for hidden, measurements in case.sklearn_curves.items():
        sklearn_seconds, automlp_seconds = (
            find_seconds_to_error(curve, measurements[-1].error) for curve in (measurements, case.automlp_curve)
        )
        outcome = (
            ("not in a pass", "")
            if math.isinf(automlp_seconds)
            else (f"{automlp_seconds:.1f}", f"{sklearn_seconds / automlp_seconds:.1f}×")
        )
        yield (
            case.clusters,
            f"{case.rows:,}",
            hidden,
            f"{measurements[-1].error:.1%}",
            f"{sklearn_seconds:.1f}",
            *outcome,
        )


def format_pass_rows(case: Case) -> Iterator[tuple[object, ...]]:
    yield case.clusters, f"{case.rows:,}", "The best possible", f"{case.best_error:.1%}", ""
    sklearn_curves = {
        f"scikit-learn, {hidden} units": measurements for hidden, measurements in case.sklearn_curves.items()
    }
    for name, measurements in {"AutoMLP": case.automlp_curve, **sklearn_curves}.items():
        yield case.clusters, f"{case.rows:,}", name, f"{measurements[-1].error:.1%}", f"{measurements[-1].seconds:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--processes", type=int, default=2, help="problems measured at once, on one thread each")
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[2] / "reports" / "large.md")
    args = parser.parse_args()
    if min(args.rows) < MIN_ROWS:
        parser.error(f"on fewer than {MIN_ROWS:,} rows, AutoMLP's fit is more than one pass")
    with ProcessPoolExecutor(args.processes) as pool:
        cases = list(chain(*pool.map(partial(measure_cases, counts=args.rows), SEPARATIONS)))

    peaks = ", and ".join(
        f"{max(case.megabytes for case in cases if case.rows == count):.0f} MB on {count:,} rows"
        for count in sorted(args.rows)
    )
    speedup_columns = "Its units", "Its error", "Its seconds", "AutoMLP's", "Speed-up"
    write_page(
        args.out,
        f"# AutoMLP on {FEATURES} features in {CLASSES} classes",
        "## Time to scikit-learn's error",
        "The CPU seconds until each first reaches the test error with which scikit-learn ends one pass.",
        format_table(("Clusters a class", "Rows", *speedup_columns), chain(*map(format_speedup_rows, cases))),
        "## One pass",
        format_table(
            ("Clusters a class", "Rows", "Learner", "Test error", "CPU seconds"), chain(*map(format_pass_rows, cases))
        ),
        f"In its first four rounds, a fit of AutoMLP allocates at most {peaks}. Extrapolated from its last pass above, "
        f"and not run, a pass over the paper's {PAPER_ROWS:,} rows would take "
        f"{cases[-1].automlp_curve[-1].seconds * PAPER_ROWS / cases[-1].rows / 60:.0f} CPU minutes.",
        "## Method",
        f"Written by `python scripts/benchmarks/benchmark_large.py --rows {' '.join(map(str, args.rows))} --processes "
        f"{args.processes}` on {describe_machine('scikit-learn')}. Each learner has one thread, and one run.",
        f"Rows are bytes in a memory-mapped file. A class is one Gaussian cluster, which a linear classifier can "
        f"separate, or several unrelated ones, which it cannot. The means lie in {LATENT} dimensions, and the noise in "
        f"all. Errors are on {TEST_ROWS:,} other rows, checked every {SHARD_ROWS:,} rows off the clock.",
        "AutoMLP is one `fit` at its defaults, with its scaling and validation on the clock. Its defaults for large "
        "data were chosen on these two problems, on up to a million rows. `MLPClassifier.partial_fit` is at its "
        "defaults but for the size, on standardized float32 batches. On more rows, only its better size runs.",
    )


if __name__ == "__main__":
    main()

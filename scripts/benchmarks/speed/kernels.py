"""Measure online updates per second on one core, against FANN and scikit-learn."""

import ctypes
import ctypes.util
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from sklearn.neural_network import MLPClassifier
from speed.timing import BenchmarkConfig
from threadpoolctl import threadpool_limits

from speakerver.evaluation.report.markdown import format_table
from speakerver.mlp import Job, Network, Training, train_many
from speakerver.mlp.network import TARGET

SAMPLE_COUNT = 1200
SKLEARN_SAMPLE_COUNT = 400  # for scikit-learn, which is much slower
RATE = 0.05  # for one output; with several, a tenth of it keeps the units unsaturated
REPEATS = 7
# The shape, the number of networks in the batch, and the number of epochs.
CASES = [
    ((50, 2, 1), 72, 25),
    ((50, 2, 1), 9, 100),
    ((50, 2, 1), 1, 200),
    ((192, 4, 1), 1, 100),
    ((50, 64, 1), 1, 100),
    ((784, 300, 10), 1, 1),
    ((900, 300, 130), 1, 1),
]
FANN_SIGMOID, FANN_STEPWISE = 5, 6  # FANN_SIGMOID_SYMMETRIC, and its approximation by six straight lines

FIRST_USE_PROGRAM = """
import time, numpy as np
started = time.process_time()
from speakerver.mlp import Job, Network, Training, train
for hidden in (2, 64):
    network = Network.random(50, hidden, 1, np.random.default_rng(0))
    train(Job(network, np.eye(50), np.arange(50) % 2), Training(max_epochs=1))
print(time.process_time() - started)
"""

type Trainer = Callable[[], int]  # trains briefly, and returns the number of updates


def create_job(shape: tuple[int, int, int], seed: int) -> Job:
    """Return a job with overlapping Gaussian classes, so errors never vanish, and no zero inputs to skip."""
    rng, labels = np.random.default_rng(seed), np.arange(SAMPLE_COUNT) % max(shape[2], 2)
    features = rng.normal(size=(SAMPLE_COUNT, shape[0])) + labels[:, None] % 2 / np.sqrt(shape[0])
    return Job(Network.random(*shape, rng), features, labels, seed)


def get_learning_rate(job: Job) -> float:
    return RATE if job.network.shape[2] == 1 else RATE / 10


def create_speakerver_trainer(jobs: list[Job], epochs: int) -> Trainer:
    training = Training(
        low=get_learning_rate(jobs[0]), high=4 * get_learning_rate(jobs[0]), objective=0, max_epochs=epochs
    )
    return lambda: SAMPLE_COUNT * sum(result.epochs for result in train_many(jobs, training, threads=1))


def create_fann_trainer(
    library: ctypes.CDLL, job: Job, activation: int, epochs: int, temporary_directory: Path
) -> Trainer:
    inputs, hidden, outputs = job.network.shape
    high = job.labels[:, None] == (np.arange(outputs) if outputs > 1 else 1)
    rows = np.column_stack([job.patterns, np.where(high, TARGET, -TARGET)])
    np.savetxt(temporary_directory / "patterns", rows, "%.7g", header=f"{SAMPLE_COUNT} {inputs} {outputs}", comments="")
    data = ctypes.c_void_p(library.fann_read_train_from_file(os.fsencode(temporary_directory / "patterns")))
    network = ctypes.c_void_p(library.fann_create_standard_array(3, (ctypes.c_uint * 3)(inputs, hidden, outputs)))
    library.fann_set_training_algorithm(network, 0)  # FANN_TRAIN_INCREMENTAL
    library.fann_set_train_error_function(network, 0)  # FANN_ERRORFUNC_LINEAR
    library.fann_set_learning_rate(network, ctypes.c_float(get_learning_rate(job)))
    for layer in ("hidden", "output"):
        getattr(library, f"fann_set_activation_function_{layer}")(network, activation)

    def run_training() -> int:
        library.fann_randomize_weights(network, ctypes.c_float(-0.1), ctypes.c_float(0.1))
        for _ in range(epochs):
            library.fann_train_epoch(network, data)
        return epochs * SAMPLE_COUNT

    return run_training


def create_sklearn_trainer(job: Job) -> Trainer:
    hidden = job.network.shape[1]
    model = MLPClassifier(
        (hidden,), "tanh", solver="sgd", batch_size=1, momentum=0, learning_rate_init=get_learning_rate(job)
    )

    def run_training() -> int:
        model.partial_fit(
            job.patterns[:SKLEARN_SAMPLE_COUNT], job.labels[:SKLEARN_SAMPLE_COUNT], classes=np.unique(job.labels)
        )
        return SKLEARN_SAMPLE_COUNT

    return run_training


def measure_update_rates(trainers: list[Trainer]) -> list[float]:
    """Return each trainer's best updates per CPU second. Runs are interleaved, so load affects all equally."""
    best = [0.0] * len(trainers)
    for _ in range(REPEATS):
        for index, trainer in enumerate(trainers):
            start_time = time.thread_time()
            best[index] = max(best[index], trainer() / (time.thread_time() - start_time))
    return best


def measure_first_use_seconds(cache: Path) -> float:
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(cache)}
    return float(
        subprocess.run(
            [sys.executable, "-c", FIRST_USE_PROGRAM], env=environment, capture_output=True, check=True
        ).stdout
    )


def measure_section(config: BenchmarkConfig) -> list[str]:
    library = ctypes.CDLL(ctypes.util.find_library("floatfann") or sys.exit("FANN is not installed"))
    library.fann_read_train_from_file.restype = library.fann_create_standard_array.restype = ctypes.c_void_p

    rows = []
    directory = config.working_directory
    with threadpool_limits(1):
        for shape, count, epochs in CASES:
            jobs = [create_job(shape, seed) for seed in range(count)]
            baselines = [
                create_fann_trainer(library, jobs[0], activation, epochs, directory)
                for activation in (FANN_SIGMOID, FANN_STEPWISE)
            ]
            speeds = measure_update_rates(
                [create_speakerver_trainer(jobs, epochs), *baselines, create_sklearn_trainer(jobs[0])]
            )
            ratios = [speeds[0] / speed for speed in speeds[1:]]
            cells = [f"{speed / 1e6:.3g} ({ratio:,.1f}×)" for speed, ratio in zip(speeds[1:], ratios, strict=True)]
            rows.append(("-".join(map(str, shape)), count, f"{speeds[0] / 1e6:.3g}", *cells))
        cold, warm = (measure_first_use_seconds(directory / "cache") for _ in range(2))

    header = ("Shape", "Networks", "speakerver", "FANN", "FANN, stepwise", "scikit-learn")
    return [
        "Millions of online updates a second on one core, with speakerver's speed-up in brackets.",
        format_table(header, rows),
        f"Each figure is the best of {REPEATS} runs in CPU time, on {SAMPLE_COUNT:,} float32 rows. speakerver's is "
        "all of `train_many` at the elastic rate, with its shuffling. FANN runs `fann_train_epoch` in its incremental "
        "mode, unshuffled and one network at a time, with the same bipolar sigmoid; the stepwise column replaces that "
        "sigmoid by straight lines. scikit-learn is `MLPClassifier(batch_size=1)` with plain SGD. Nine 50-2-1 networks "
        "are one speaker of the paper's model.",
        "### First use",
        format_table(
            ("Importing numba and loading both kernels", "CPU seconds"),
            [("Compiling", f"{cold:.1f}"), ("From the cache", f"{warm:.2f}")],
        ),
    ]

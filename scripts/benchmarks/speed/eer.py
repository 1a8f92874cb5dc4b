"""Time `speakerver eer` on ten million trials, and compare the EER function with scikit-learn's `roc_curve`."""

import json
import time
from pathlib import Path

import numpy as np
from speed.timing import SPEAKERVER_COMMAND, BenchmarkConfig, CommandRun, measure_command

from speakerver.arrays import BoolArray, FloatArray, IntArray
from speakerver.evaluation.metrics.rates import eer
from speakerver.evaluation.report.markdown import format_table

TRIAL_COUNT = 10_000_000
SPEAKER_COUNT = 1000
CLAIMS_PER_RECORDING = 100
CASES = {
    "Scores with labels": ["labeled"],
    "Scores and key, same order": ["scores", "--key", "key"],
    "Scores and key, shuffled": ["shuffled", "--key", "key"],
    "Scores and key, with the HTML report": ["scores", "--key", "key", "--out", "report"],
    "Scores and labels alone": ["bare"],
    "A table, with `--by`": ["table", "--by", "room"],
    "Two systems, with `--shared-trials`": ["a=scores", "b=shuffled", "--key", "key", "--shared-trials"],
}
SMALL_TRIALS, SMALL_RUNS = 1000, 3


def simulate_trials(count: int) -> tuple[IntArray, IntArray, FloatArray, BoolArray]:
    """Return speakers, recordings, scores and labels. Each recording has one target and 99 nontarget trials."""
    rng = np.random.default_rng(0)
    recording, claim = np.divmod(np.arange(count), CLAIMS_PER_RECORDING)
    is_target = claim == 0
    step = rng.choice([1, 3, 7, 9], recording[-1] + 1)[recording]
    scores = rng.normal(np.where(is_target, 8, -8), 4).round(6)
    return (recording + claim * step) % SPEAKER_COUNT, recording, scores, is_target


def write_files(directory: Path, count: int) -> None:
    import pyarrow as pa
    import pyarrow.csv

    speaker, recording, scores, is_target = simulate_trials(count)
    recordings = [
        f"id{index % SPEAKER_COUNT:05d}/session{index // SPEAKER_COUNT:04d}/00001.wav"
        for index in range(recording[-1] + 1)
    ]
    arrow_table = pa.table(
        {
            "speaker": pa.array([f"id{index:05d}" for index in range(SPEAKER_COUNT)]).take(speaker),
            "recording": pa.array(recordings).take(recording),
            "score": pa.array(scores).cast(pa.string()),
            "label": pa.array(["nontarget", "target"]).take(is_target.astype(np.int8)),
        }
    )
    unlabeled = arrow_table.drop_columns("label")
    shuffled = unlabeled.take(np.random.default_rng(1).permutation(count))
    files = {
        "labeled": arrow_table,
        "key": arrow_table.drop_columns("score"),
        "scores": unlabeled,
        "shuffled": shuffled,
    }
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter=" ", quoting_style="none")
    for name, columns in files.items():
        pyarrow.csv.write_csv(columns, directory / name, options)
    pyarrow.csv.write_csv(arrow_table.select(["score", "label"]), directory / "bare", options)
    rooms = pa.array(["car", "hall", "office"]).take(recording % 3)
    pyarrow.csv.write_csv(arrow_table.append_column("room", rooms), directory / "table")


def time_functions(scores: FloatArray, is_target: BoolArray) -> tuple[float, float, float]:
    """Return the minimum CPU seconds of speakerver and of scikit-learn on the same arrays, and the EER."""
    from sklearn.metrics import roc_curve

    def compute_speakerver_eer() -> float:
        return eer(scores[is_target], scores[~is_target])

    def compute_sklearn_eer() -> float:
        false_accepts, true_accepts, _ = roc_curve(is_target, scores)
        return float(np.interp(0, false_accepts - (1 - true_accepts), false_accepts))

    seconds, rates = {compute_speakerver_eer: np.inf, compute_sklearn_eer: np.inf}, []
    for function in [compute_speakerver_eer, compute_sklearn_eer] * 2:
        start = time.process_time()
        rates.append(function())
        seconds[function] = min(seconds[function], time.process_time() - start)
    if np.ptp(rates) > 1e-9:
        raise SystemExit(f"the EERs disagree: {rates}")
    return seconds[compute_speakerver_eer], seconds[compute_sklearn_eer], rates[1]


def measure_section(config: BenchmarkConfig) -> list[str]:
    directory = config.working_directory

    def run_command(arguments: list[str]) -> CommandRun:
        return measure_command(SPEAKERVER_COMMAND, "eer", *arguments, "--json", directory=directory)

    write_files(directory, TRIAL_COUNT)
    megabytes = (directory / "scores").stat().st_size / 1e6
    runs = {case: run_command(arguments) for case, arguments in CASES.items()}
    write_files(directory, SMALL_TRIALS)
    small_file_seconds = {
        case: min(run_command(arguments).seconds for _ in range(SMALL_RUNS)) for case, arguments in CASES.items()
    }
    scores, is_target = simulate_trials(TRIAL_COUNT)[2:]
    speakerver_time, sklearn_time, rate = time_functions(scores, is_target)
    if any(abs(json.loads(run.output)["eer"] - rate) > 1e-9 for run in runs.values()):
        raise SystemExit(f"the command's EERs are not {rate}: {runs}")
    balanced = np.arange(TRIAL_COUNT) % 2 == 0
    functions = {
        "1% targets": (speakerver_time, sklearn_time),
        "50% targets": time_functions(np.random.default_rng(2).normal(np.where(balanced, 8, -8), 4), balanced)[:2],
    }

    command_rows = [
        [case, f"{wall:.1f}", f"{cpu:.1f}", f"{peak / 1000:.2f}", f"{small_file_seconds[case]:.2f}"]
        for case, (wall, cpu, peak, _) in runs.items()
    ]
    function_rows = [
        [case, f"{speakerver_time:.2f}", f"{sklearn_time:.2f}", f"{sklearn_time / speakerver_time:.1f}×"]
        for case, (speakerver_time, sklearn_time) in functions.items()
    ]
    return [
        f"### `speakerver eer` on {TRIAL_COUNT:,} trials",
        f"Simulated scores for {SPEAKER_COUNT:,} speakers and {TRIAL_COUNT // CLAIMS_PER_RECORDING:,} recordings, with "
        f"names like VoxCeleb's. The score file is {megabytes:.0f} MB and in the page cache. Each row is one run of "
        f"the whole process, and each gave scikit-learn's EER, {rate:.4%}. The last column is the best of {SMALL_RUNS} "
        f"runs on {SMALL_TRIALS:,} trials.",
        format_table(["Input", "Seconds", "CPU seconds", "Peak GB", "Seconds, small file"], command_rows),
        "### The EER alone",
        "From an array of scores and an array of labels; CPU seconds, the better of two runs. The EERs agree to 1e-9.",
        format_table(["Trials", "speakerver", "With `roc_curve`", "Speedup"], function_rows),
    ]

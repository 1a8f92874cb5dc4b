"""Run the comparison on tables, and write its report with the paper's scatter plot."""

import time
from collections.abc import Callable, Sequence
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from speakerver import parallel
from speakerver.evaluation.report.markdown import describe_machine, escape_markdown, format_table
from speakerver.evaluation.report.plots import COLORS
from speakerver.experiments.automlp import methods
from speakerver.experiments.report_files import write_report
from speakerver.experiments.tables import FOLDS, Fold, check_unique_names, read_table
from speakerver.output import TEXT, check_output

PAGE, FOLDS_FILE = "automlp.md", "automlp-folds.csv"


def compare_methods(
    files: Sequence[Path],
    output_directory: Path,
    *,
    rows: int = 1500,
    label: str | None = None,
    scheduler: str | None = None,
    progress: Callable[[str], object] = lambda message: None,
) -> pd.DataFrame:
    """Write the report, and return a row for each table, fold and method."""
    check_unique_names([file.stem for file in files])
    for name in (PAGE, FOLDS_FILE):
        check_output(output_directory / name, TEXT, inputs=files)
    tables = [read_table(file, rows, label) for file in files]
    tasks = (
        (labeled_table.name, fold_number, fold)
        for labeled_table in tables
        for fold_number, fold in enumerate(labeled_table.iterate_folds(), 1)
    )
    measured = []
    for fold_count, records in enumerate(parallel.map_items(_measure_fold, None, tasks, scheduler=scheduler), 1):
        measured += records
        progress(f"Measured {fold_count} of {FOLDS * len(tables)} folds")
    results = pd.DataFrame(measured)
    write_report(
        output_directory / PAGE,
        _format_page(results, rows),
        _draw_scatter_plot(compute_accuracy(results)),
        {FOLDS_FILE: results},
        files,
    )
    return results


def compute_accuracy(results: pd.DataFrame) -> pd.DataFrame:
    """Return the accuracy in percent, with a row for each table and a column for each method."""
    sums = results.groupby(["table", "method"])[["correct", "tested"]].sum()
    return (100 * sums.correct / sums.tested).unstack()[list(methods.METHODS)]


def summarize_methods(results: pd.DataFrame) -> pd.DataFrame:
    """Return each method's mean accuracy, AutoMLP's lead over it with its standard error, and its CPU seconds."""
    correct = compute_accuracy(results)
    leads = correct.rsub(correct["AutoMLP"], axis=0)
    seconds = results.groupby("method").seconds.sum()[correct.columns]
    return pd.DataFrame({"accuracy": correct.mean(), "lead": leads.mean(), "error": leads.sem(), "seconds": seconds})


def _measure_fold(_: None, task: tuple[str, int, Fold]) -> list[dict[str, object]]:
    name, fold_number, fold = task
    methods.fit_automlp(np.eye(4), np.arange(4) % 2)  # loads the kernel before timing
    records: list[dict[str, object]] = []
    for method, fit in methods.METHODS.items():
        start_time = time.thread_time()
        fitted = fit(fold.train, fold.train_labels)
        seconds = time.thread_time() - start_time
        correct = int(np.sum(fitted.predict(fold.test) == fold.test_labels))
        outcome = {"tested": len(fold.test), "correct": correct, "seconds": seconds, "choice": fitted.choice}
        records.append({"table": name, "fold": fold_number, "method": method, **outcome})
    return records


def _draw_scatter_plot(correct: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(10, 3.5), layout="constrained")
    limits = correct.min().min() - 3, 101
    for axes, (y, x) in zip(figure.subplots(1, 3), combinations(correct.columns, 2), strict=True):
        axes.plot(limits, limits, color="gray", linewidth=0.7)
        axes.plot(correct[x], correct[y], "o", color=COLORS[0], alpha=0.7)
        axes.set(xlabel=f"{x} (% correct)", ylabel=f"{y} (% correct)", xlim=limits, ylim=limits, aspect=1)
    return figure


def _format_page(results: pd.DataFrame, max_rows: int) -> list[str]:
    correct, totals = compute_accuracy(results), summarize_methods(results)
    overview = [
        (
            method,
            f"{total.accuracy:.2f}",
            "" if method == "AutoMLP" else f"{total.lead:+.2f}" + (f" ± {total.error:.2f}" if len(correct) > 1 else ""),
            f"{total.seconds:.1f} ({total.seconds / totals.seconds['AutoMLP']:.0f}×)",
        )
        for method, total in totals.iterrows()
    ]
    sizes = results[results.method == "AutoMLP"].groupby("table").tested.sum()
    rows = [
        (escape_markdown(name), sizes[name], *(f"{value:.1f}" for value in row)) for name, row in correct.iterrows()
    ]
    return [
        "# AutoMLP against grid searches",
        format_table(("Method", "Mean % correct", "AutoMLP's lead (points)", "CPU seconds"), overview),
        "± is the standard error over tables. The paper finds AutoMLP close to both grids, at 1/40 of the cost.",
        "![Accuracy on each table](automlp.svg)",
        format_table(("Table", "Rows", *correct.columns), rows),
        "## Method",
        f"Written by `speakerver experiments automlp TABLE... --rows {max_rows}` on "
        f"{describe_machine('scikit-learn')}. "
        f"[{FOLDS_FILE}]({FOLDS_FILE}) has each fold, and what each method chose.",
        f"A longer table is cut to a random {max_rows:,} rows. Accuracy is by stratified {FOLDS}-fold "
        "cross-validation, and every choice is made within the training rows. Nominal columns are one-hot; numeric "
        "ones are standardized, with gaps set to the mean. Each method ends by training on all training rows.",
        "- **AutoMLP** is `AutoMLPClassifier()` at its defaults.\n"
        f"- **The MLP grid** is the same network, scaling and elastic rate, with hidden sizes "
        f"{_format_values(methods.HIDDEN)} and upper limits {_format_values(methods.HIGH)}; the lower limit and the "
        "weight decay follow as in AutoMLP's first round. "
        f"Each is trained once per fold of an inner {methods.INNER_FOLDS}-fold cross-validation, "
        f"and judged after {_format_values(methods.EPOCHS)} epochs. The cost ratio depends on this grid.\n"
        f"- **The libsvm grid** is `SVC` with the RBF kernel, C of {_format_values(methods.SVC_GRID['C'])} and "
        f"gamma of {_format_values(methods.SVC_GRID['gamma'])}, on the same inner folds, with kernel "
        "matrices computed once.",
    ]


def _format_values(values: Sequence[float]) -> str:
    return ", ".join(f"{value:.4g}" for value in values)

"""The DET curve, the score histograms and the calibration plot."""

from itertools import cycle, product
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import ndtri

from speakerver.arrays import FloatArray, IntArray
from speakerver.evaluation.metrics.rates import DetCurve
from speakerver.evaluation.report.analysis import Report
from speakerver.evaluation.report.fonts import FontSelection

# The Okabe-Ito palette, which is safe for color blindness.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_TICKS = np.array([0.001, 0.01, 0.1, 1, 2, 5, 10, 20, 40, 60, 80, 95]) / 100
_STYLES: list[dict[str, Any]] = [
    {"color": color, "linestyle": line} for line, color in product(("-", "--", "-."), COLORS)
]
_MAX_POINTS = 2000
_WIDTH, _LINE_HEIGHT = 5.4, 0.19  # inches
_MIN_PER_BIN = 5
_MAX_ABS_SCORE = 1e15


def plot_det(report: Report, fonts: FontSelection) -> Figure:
    figure, axes = _create_figure("False accept rate (%)", "False reject rate (%)", _WIDTH)
    max_trial_count = max(len(curve.nontargets) for curve in report.curves)
    low = max(_TICKS[0], min(0.001, 0.5 / max_trial_count))
    marker_rates = [
        (2 * system.eer, system.false_accept_rate or 0, system.false_reject_rate or 0) for system in report.systems
    ]
    high = 0.97 if np.max(marker_rates) > 0.55 else 0.6
    for system, name, curve, style in zip(
        report.systems, _format_system_labels(report, fonts), report.curves, cycle(_STYLES)
    ):
        path = np.column_stack([curve.false_accepts, curve.false_rejects])[select_plotted_corners(curve)]
        axes.plot(*_to_normal_deviates(path, low).T, **style, label=f"{name}: EER {system.eer:.2%}")
        axes.plot(*_to_normal_deviates(np.full(2, system.eer), low, high), "o", color=style["color"], clip_on=False)
        if system.false_accept_rate is not None:
            point = _to_normal_deviates(np.array([system.false_accept_rate, system.false_reject_rate]), low, high)
            axes.plot(*point, "D", color=style["color"], markerfacecolor="white", clip_on=False, zorder=4)
    axes.plot([], [], "o", color="grey", label="at the EER")
    if any(system.false_accept_rate is not None for system in report.systems):
        axes.plot([], [], "D", color="grey", markerfacecolor="white", label=f"at {_get_threshold_label(report)}")
    axes.axline((0, 0), slope=1, color="grey", linewidth=0.6, linestyle=":")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_ticks(ndtri(_TICKS), [f"{100 * tick:g}" for tick in _TICKS])
    limits = ndtri(low) - 0.02, ndtri(high)
    axes.set(xlim=limits, ylim=limits)
    return _add_title_and_legend(figure, fonts.wrap_text(report.title))


def plot_histograms(report: Report, fonts: FontSelection) -> list[Figure]:
    """Return a figure with the target and nontarget score histograms for each system."""
    figures = []
    for system, name, curve in zip(report.systems, _format_system_labels(report, fonts), report.curves, strict=True):
        figure, axes = _create_figure("Score", "Fraction of the class's trials (%)", 3.4)
        edges = _compute_bin_edges(curve, 50)
        for label, scores, color in (
            ("nontarget", curve.nontargets, COLORS[1]),
            ("target", curve.targets, COLORS[0]),
        ):
            percentages = 100 * _count_per_bin(scores, edges) / len(scores)
            axes.stairs(percentages, edges, fill=True, alpha=0.55, color=color, label=label)
        point = system.operating_point
        operating_threshold = None if point.basis == "eer" else point.threshold
        for label, threshold, line in (
            (_get_threshold_label(report), operating_threshold, "-"),
            ("threshold at the EER", system.eer_threshold, ":"),
        ):
            if threshold is not None and abs(threshold) < _MAX_ABS_SCORE:
                axes.axvline(
                    threshold, color="black", linewidth=1.1, linestyle=line, label=f"{label} ({threshold:.3g})"
                )
        figures.append(_add_title_and_legend(figure, name.strip(), columns=2))
    return figures


def plot_calibration(report: Report, fonts: FontSelection) -> Figure:
    """Plot the empirical log-likelihood ratio of each score bin against the bin's mean score."""
    figure, axes = _create_figure("Score", "Observed log-likelihood ratio", 3.6)
    has_points = False
    for name, curve, style in zip(_format_system_labels(report, fonts), report.curves, cycle(_STYLES)):
        mean_scores, observed, error = _compute_empirical_llrs(curve)
        axes.errorbar(mean_scores, observed, error, marker="o", capsize=2, **style, label=name)
        has_points |= bool(len(mean_scores))
    axes.axline((0, 0), slope=1, color="grey", linestyle=":", label="perfect calibration")
    if not has_points:
        axes.set(xlim=(-5, 5), ylim=(-5, 5))
        axes.text(2, -3.5, "Too few trials where target and\nnontarget scores overlap", ha="center")
    return _add_title_and_legend(figure, "")


def select_plotted_corners(curve: DetCurve) -> IntArray:
    """Return the indices of the corners to plot. Sampling by arc length keeps the sparse tails exact."""
    if len(curve.false_accepts) <= 2 * _MAX_POINTS:
        return np.arange(len(curve.false_accepts))
    steps = sum(
        np.abs(np.diff(_to_normal_deviates(rates, 1e-7))) for rates in (curve.false_accepts, curve.false_rejects)
    )
    arc_lengths = np.append(0, np.cumsum(steps))
    indices = np.searchsorted(arc_lengths, np.linspace(0, arc_lengths[-1], _MAX_POINTS)).clip(1, len(arc_lengths) - 1)
    return np.union1d(indices - 1, indices)


def _format_system_labels(report: Report, fonts: FontSelection) -> list[str]:
    names = [fonts.wrap_text(system.name, f"System {number}") for number, system in enumerate(report.systems, 1)]
    return [f" {name}" if name.startswith("_") else name for name in names]  # matplotlib omits labels with "_"


def _get_threshold_label(report: Report) -> str:
    return report.threshold_label or "the threshold in use"


def _compute_empirical_llrs(curve: DetCurve) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the mean score, empirical LLR and standard error of each bin in which both classes have scores."""
    targets, nontargets = (scores[np.isfinite(scores)] for scores in (curve.targets, curve.nontargets))
    points = []
    if len(targets) and len(nontargets) and targets[0] < nontargets[-1]:
        lower = targets[0]
        for upper in np.linspace(lower, np.nextafter(nontargets[-1], np.inf), 16)[1:]:
            bins = [scores[slice(*scores.searchsorted([lower, upper]))] for scores in (targets, nontargets)]
            if min(map(len, bins)) >= _MIN_PER_BIN:
                ratio = len(bins[0]) / len(targets) / (len(bins[1]) / len(nontargets))
                error = np.sqrt(1 / len(bins[0]) + 1 / len(bins[1]))
                points.append(((bins[0].mean() + bins[1].mean()) / 2, np.log(ratio), error))
                lower = upper
    mean_scores, observed, errors = np.array(points).reshape(-1, 3).T
    return mean_scores, observed, errors


def _create_figure(x_label: str, y_label: str, height: float) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(_WIDTH, height), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=x_label, ylabel=y_label, axisbelow=True)
    axes.grid(color="#e4e4e4")
    return figure, axes


def _add_title_and_legend(figure: Figure, title: str, columns: int = 1) -> Figure:
    """Add the title above the axes and the legend below. The figure grows, so that the axes keep their size."""
    labels = [text.get_text() for text in figure.legend(loc="outside lower center", ncols=columns, frameon=False).texts]
    lines = sum(label.count("\n") + 1.2 for label in labels) / columns + len(title.splitlines())
    figure.set_figheight(figure.get_figheight() + _LINE_HEIGHT * lines)
    if title:
        figure.suptitle(title, fontsize=10)
    figure.draw_without_rendering()
    figure.set_layout_engine("none")  # freeze the layout for repeated saving
    return figure


def _to_normal_deviates(rates: FloatArray, low: float, high: float = 1 - 1e-9) -> FloatArray:
    """Return the normal deviates of `rates`, clipped to [`low`, `high`] so that 0 is drawn on the plot's edge."""
    return ndtri(np.clip(rates, low, high))


def _compute_bin_edges(curve: DetCurve, bins: int) -> FloatArray:
    """Return bin edges for the finite scores, ignoring outliers such as a sentinel of -1e30 for a failed trial."""
    finite_scores = [
        finite for scores in (curve.targets, curve.nontargets) if len(finite := scores[np.abs(scores) < _MAX_ABS_SCORE])
    ]
    ends = [scores[[len(scores) // 1000, -1 - len(scores) // 1000]] for scores in finite_scores]
    return np.histogram_bin_edges(np.concatenate([*ends, []]), bins)


def _count_per_bin(sorted_scores: FloatArray, edges: FloatArray) -> FloatArray:
    return np.diff(
        np.append(sorted_scores.searchsorted(edges[:-1]), sorted_scores.searchsorted(edges[-1], "right"))
    ).astype(float)

"""Plot the hyperparameter search like the paper's Figures 1, 2 and 4, with a row of panels for each study."""

from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from speakerver.evaluation.report.plots import COLORS
from speakerver.experiments.elastic.protocol import MIN_CONVERGED_FRACTION, Outcome
from speakerver.experiments.elastic.sweep import Runs


def draw_search(outcomes: Sequence[Outcome]) -> Figure:
    figure = Figure(figsize=(11, 2.8 * max(len(outcomes), 1)), layout="constrained")
    for row, outcome in enumerate(outcomes):
        _draw_row([figure.add_subplot(len(outcomes), 4, 4 * row + column) for column in (1, 2, 3, 4)], outcome)
    return figure


def _draw_row(panels: Sequence[Axes], outcome: Outcome) -> None:
    searched, (base, best) = outcome.searched, outcome.pairs["best"]
    same_objective = {training: runs for training, runs in searched.items() if training.objective == base.objective}
    elastic = {training: runs for training, runs in same_objective.items() if training.mode == "elastic"}
    curves = {
        "constant r": {training.rate: runs for training, runs in same_objective.items() if training.mode == "online"},
        f"elastic [r, {best.high:g}]": {
            training.low: runs for training, runs in elastic.items() if training.high == best.high
        },
        f"elastic [r, r + {best.high:g}]": {
            training.low: runs for training, runs in elastic.items() if training.high == training.low + best.high
        },
    }
    for color, (name, curve) in zip(COLORS, curves.items(), strict=False):
        _plot_curve(panels[:2], curve, color, name, f"r (objective {base.objective:g})")
    by_rate = [
        {
            training.objective: runs
            for training, runs in searched.items()
            if training.mode == "online" and training.rate == rate
        }
        for rate in outcome.study.rates
    ]
    rate, curve = max(zip(outcome.study.rates, by_rate, strict=True), key=lambda pair: len(pair[1]))
    _plot_curve(panels[2:], curve, COLORS[0], "", f"Objective (constant rate {rate:g})")
    panels[0].legend(fontsize=8)
    panels[0].set_title(outcome.study.name, loc="left", fontweight="bold", parse_math=False)


def _plot_curve(panels: Sequence[Axes], curve: Mapping[float, Runs], color: str, name: str, x_label: str) -> None:
    """Plot mean epochs and test error. A hollow marker is a setting that does not converge."""
    x_values = sorted(curve)
    face_colors = [color if curve[x].converged >= MIN_CONVERGED_FRACTION else "white" for x in x_values]
    epochs = [float(curve[x].epochs.mean()) for x in x_values]
    errors = [100 * float(curve[x].errors.mean()) for x in x_values]
    for axes, values, measure in zip(panels, (epochs, errors), ("Mean epochs", "Test error (%)"), strict=True):
        axes.plot(x_values, values, color=color, label=name)
        axes.scatter(x_values, values, 20, facecolors=face_colors, edgecolors=color, zorder=3)
        axes.set(xscale="log", xlabel=x_label, ylabel=measure)
        axes.xaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
    panels[0].set_yscale("log")
    panels[0].yaxis.set(
        major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_formatter=NullFormatter()
    )
    panels[1].update_datalim([(x_values[0], 0)])
    panels[1].autoscale_view()

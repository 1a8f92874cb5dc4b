"""Run the paper's experiments on sets of recordings and on tables, and write their report."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

import pandas as pd

from speakerver.evaluation.report.markdown import describe_machine, escape_markdown, format_table
from speakerver.experiments import tables
from speakerver.experiments.elastic import comparison, figures, protocol
from speakerver.experiments.elastic.comparison import CLAIMS, Comparison
from speakerver.experiments.elastic.protocol import Outcome, format_rate
from speakerver.experiments.elastic.speech import Reconstruction, SpeechStudy, prepare_study
from speakerver.experiments.elastic.study import TABLE_HIDDEN, Study, TableStudy
from speakerver.experiments.report_files import write_report
from speakerver.models.registry import resolve_model
from speakerver.output import TEXT, check_output

PAGE = "elastic-paper.md"
SETTINGS_FILE, COMPARISONS_FILE = "elastic-paper-settings.csv", "elastic-paper-comparisons.csv"

_MAX_SEPARATE_TABLES = 3  # beyond this, the page pools the tables


def reproduce_paper(
    sources: Sequence[Path],
    output_directory: Path,
    *,
    model: str | None = None,
    speakers: int = 16,
    rows: int = 20_000,
    label: str | None = None,
    seeds: int = 3,
    scheduler: str | None = None,
    progress: Callable[[str], object] = lambda message: None,
) -> list[Outcome]:
    """Run the protocol on each of `sources`, limited to `speakers` or `rows`, and write the report."""
    start_time, config = time.process_time(), resolve_model(model) if model else Reconstruction()
    is_table = {source: source.suffix.lower() in tables.SUFFIXES and not source.is_dir() for source in sources}
    tables.check_unique_names([source.stem if is_table[source] else source.resolve().name for source in sources])
    for name in (PAGE, SETTINGS_FILE, COMPARISONS_FILE):
        check_output(output_directory / name, TEXT, inputs=sources)
    studies: list[Study] = []
    for source in sources:
        progress(f"Reading {source}")
        if is_table[source]:
            studies.append(TableStudy.from_table(tables.read_table(source, rows, label)))
        else:
            studies.append(prepare_study(source, config, speakers, scheduler))
    fixed_pairs: dict[type, dict[str, protocol.Pair]] = {
        SpeechStudy: comparison.create_paper_pairs(SpeechStudy.epoch_limit)
    }
    outcomes = [
        protocol.run_protocol(study, seeds, fixed_pairs.get(type(study), {}), scheduler, progress) for study in studies
    ]
    plain_tables = [
        outcome
        for outcome, source in zip(outcomes, sources, strict=True)
        if is_table[source] and source.suffix != ".npz"
    ]
    pooled = plain_tables if len(plain_tables) > _MAX_SEPARATE_TABLES else []
    separate = [outcome for outcome in outcomes if outcome not in pooled]
    cost = "a Dask cluster, from" if scheduler else f"{(time.process_time() - start_time) / 60:.1f} CPU minutes on"
    origin = (
        f"Written by `speakerver experiments paper SET... --speakers {speakers} --rows {rows} --seeds {seeds}`"
        f"{f' with the model {escape_markdown(str(config))}' if model else ''}, in {cost} {describe_machine()}."
    )
    page = [*_format_results(separate, pooled), "## Method", origin, *_format_method(separate, pooled, seeds, config)]
    figure = figures.draw_search([outcome for outcome in separate if "best" in outcome.pairs])
    csv_tables = {SETTINGS_FILE: _tabulate_settings(outcomes), COMPARISONS_FILE: _tabulate_comparisons(outcomes)}
    write_report(output_directory / PAGE, page, figure, csv_tables, sources)
    return outcomes


def evaluate_claims(outcome: Outcome) -> list[dict[str, str]]:
    """Return each testable claim with its verdict, which uses the paper's measure: the gain in mean epochs."""
    return [
        {
            "claim": claim.text,
            "verdict": comparison.get_verdict(result.mean, claim.paper_gain),
            "evidence": f"mean {result.mean}, typical {result.typical}, "
            f"against a constant rate of {format_rate(outcome.pairs[name].base)}",
        }
        for name, claim in CLAIMS.items()
        if (result := comparison.compare_pairs(outcome).get(name))
    ]


def _format_results(separate: Sequence[Outcome], pooled: Sequence[Outcome]) -> list[str]:
    comparisons = {escape_markdown(outcome.study.name): comparison.compare_pairs(outcome) for outcome in separate}
    if usable := [comparison.compare_pairs(outcome) for outcome in pooled if outcome.pairs]:
        comparisons[f"{len(usable)} tables"] = {
            name: comparison.pool_comparisons([pairs[name] for pairs in usable]) for name in usable[0]
        }
    gains = [
        (claim.text, data, *_format_gain_cells(pairs[name], claim.paper_gain))
        for name, claim in CLAIMS.items()
        for data, pairs in comparisons.items()
        if name in pairs
    ]
    spreads = [(data, *_format_spread_cells(pairs)) for data, pairs in comparisons.items() if "best" in pairs]
    unconverged_names = ", ".join(
        escape_markdown(outcome.study.name) for outcome in (*separate, *pooled) if "best" not in outcome.pairs
    )
    unconverged_note = f"No search for limits was possible on {unconverged_names}: fewer than two rates converged."
    return [
        "# The elastic learning rate against a constant one",
        "A gain is the constant rate's epochs over the elastic rate's, less one, with a 95% interval. The paper "
        "reports +40% in mean epochs for its best limits, [0.5, 2], and +20% for [1, 2].",
        format_table(("Comparison", "Data", "Gain in mean epochs", "Verdict", "Typical gain", "Sooner / later"), gains),
        "A few long runs decide a mean. The typical gain is the geometric mean over pairs of runs. Sooner and later "
        "are the shares of pairs in which the elastic rate reached the objective before and after the constant one.",
        *([unconverged_note] if unconverged_names else []),
        "## The chosen settings",
        format_table(
            ("Data", "Objective", "Rate", "Converged", "Mean epochs", "Median", "Mean rate", "Test error (%)"),
            [row for outcome in separate if "best" in outcome.pairs for row in _format_chosen_settings(outcome)],
        ),
        "## Worst against best",
        "How many more epochs the slowest setting takes than the fastest, over the rates r that converge. h is the "
        "best upper limit.",
        format_table(("Data", "Constant r", "Elastic [r, r + h]"), [("The paper", "+336%", "+166%"), *spreads]),
        "![The search](elastic-paper.svg)",
        "Hollow points did not converge.",
    ]


def _format_gain_cells(result: Comparison, paper_gain: float | None) -> tuple[str, ...]:
    shares = f"{result.sooner:.0%} / {result.later:.0%}"
    return str(result.mean), comparison.get_verdict(result.mean, paper_gain), str(result.typical), shares


def _format_spread_cells(pairs: Mapping[str, Comparison]) -> list[str]:
    return [str(pairs[f"{kind} spread"].mean) for kind in ("constant", "elastic")]


def _format_chosen_settings(outcome: Outcome) -> list[tuple[object, ...]]:
    row = "{:.1%} {epochs:.1f} {median_epochs:.0f} {mean_rate:.3g}"
    return [
        (
            escape_markdown(outcome.study.name),
            training.objective,
            format_rate(training),
            *row.format(runs.converged, **runs.compute_summary()).split(),
            f"{100 * runs.errors.mean():.2f} ± {100 * runs.compute_summary()['error_sd']:.2f}",
        )
        for training in outcome.pairs["best"]
        for runs in [outcome.confirmed[training]]
    ]


def _format_method(separate: Sequence[Outcome], pooled: Sequence[Outcome], seeds: int, config: object) -> list[str]:
    system = "Networks train against the model's background."
    if isinstance(config, Reconstruction):
        system = (
            f"It has 50 mel bands up to {config.max_frequency:,.0f} Hz, "
            f"the steadier {config.steady:.0%} of voiced frames, "
            f"and a 50-2-1 network for each of nine sound classes. Up to {config.background} of the set's speakers "
            "are the background, and are in no trial."
        )
    kinds = {type(outcome.study) for outcome in (*separate, *pooled)}
    sizes = [f"- {escape_markdown(outcome.study.name)}: {outcome.study.size}." for outcome in separate]
    if pooled:
        sizes.append(
            f"- Pooled by geometric means: {', '.join(escape_markdown(outcome.study.name) for outcome in pooled)}."
        )
    parts = {
        SpeechStudy: "**Recordings.** The paper's corpus is not available and its system is reconstructed, unverified. "
        f"{system} The test error is the EER of the mean output over a recording's frames. The limit is "
        f"{SpeechStudy.epoch_limit:,} epochs, and intervals resample speakers.",
        TableStudy: f"**Tables.** One network of {TABLE_HIDDEN} hidden units trains on half of the rows and is tested "
        f"on the rest. The limit is {TableStudy.epoch_limit} epochs. Intervals resample seeds, or pooled tables.",
    }
    return [
        f"**The search** runs on {seeds} seeds. "
        f"A setting converges if {protocol.MIN_CONVERGED_FRACTION:.0%} of its runs reach the "
        "objective. The fastest constant rate at an objective of 0.01 tries the other objectives, and the one with the "
        f"lowest test error is kept, among those that converge and take {protocol.MIN_EPOCHS} epochs or more. Every "
        "two constant rates that converge there are tried as limits. Best means fewest mean epochs.",
        f"**The tables above** are from {protocol.CONFIRMATION_SEED_FACTOR * seeds} other seeds. "
        "Every constant rate that converges is run on them, and each verdict compares with the fastest there. "
        "Runs are paired: a seed gives the "
        "same first weights and sample order at every setting. A run that meets the epoch limit is censored. It "
        "counts at the limit in the gains, which are thus of restricted means, and as unfinished in sooner and later. "
        "A claim held if its interval lies above zero and reaches the paper's gain. It is not shown if the interval "
        "has both. ± is one standard deviation over seeds.",
        *(text for kind, text in parts.items() if kind in kinds),
        "\n".join(sizes),
        f"[{SETTINGS_FILE}]({SETTINGS_FILE}) has every setting, "
        f"and [{COMPARISONS_FILE}]({COMPARISONS_FILE}) every comparison.",
    ]


def _tabulate_settings(outcomes: Sequence[Outcome]) -> pd.DataFrame:
    return pd.DataFrame(
        {"data": outcome.study.name, "seeds": stage, **asdict(training), **runs.compute_summary()}
        for outcome in outcomes
        for stage, measured in (("search", outcome.searched), ("fresh", outcome.confirmed))
        for training, runs in measured.items()
    ).drop(columns="rate")


def _tabulate_comparisons(outcomes: Sequence[Outcome]) -> pd.DataFrame:
    gains = [f"{measure}_gain{end}" for measure in ("mean", "typical") for end in ("", "_low", "_high")]
    rows = [
        (
            outcome.study.name,
            name,
            *map(format_rate, outcome.pairs[name]),
            *result.mean,
            *result.typical,
            result.sooner,
            result.later,
        )
        for outcome in outcomes
        for name, result in comparison.compare_pairs(outcome).items()
    ]
    return pd.DataFrame(rows, columns=["data", "comparison", "base", "other", *gains, "sooner", "later"])

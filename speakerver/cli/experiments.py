"""`experiments paper`, `experiments automlp` and `experiments rates`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from speakerver.cli import options

_COUNT = click.IntRange(min=1)
_out_option = click.option(
    "--out", "output_directory", type=options.PATH, required=True, help="The directory for the report."
)
_label_option = click.option("--label", metavar="COLUMN", help="The column of classes in a table. Default: the last.")


@click.group()
def experiments() -> None:
    """Study the learner on your own recordings or tables."""


@contextmanager
def _show_status() -> Iterator[Callable[[str], object]]:
    """Yield a function that replaces the status line on a terminal."""
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status("") as status:
        yield lambda message: status.update(Text(message))


@experiments.command("paper")
@click.argument("sets", nargs=-1, required=True, type=options.PATH)
@_out_option
@click.option(
    "--model", metavar="MODEL", help="Use this model's front end and background. Default: fit them to the set."
)
@click.option(
    "--speakers", type=_COUNT, default=16, show_default=True, help="The maximum number of claimed speakers per set."
)
@click.option("--rows", type=_COUNT, default=20_000, show_default=True, help="The maximum number of rows per table.")
@_label_option
@click.option("--seeds", type=_COUNT, default=3, show_default=True, help="Runs of each setting in the search.")
@options.scheduler_option
@options.json_option
def reproduce_paper(sets: tuple[Path, ...], output_directory: Path, as_json: bool, **settings: Any) -> None:
    """Compare the elastic learning rate with a constant one, as its paper does.

    Each of SETS is a directory that 'evaluate' accepts, or a CSV, ARFF or NPZ table.
    """
    from speakerver.experiments.elastic import report

    with _show_status() as progress:
        outcomes = report.reproduce_paper(sets, output_directory, progress=progress, **settings)
    results = {
        outcome.study.name: {
            "claims": report.evaluate_claims(outcome),
            "points": [{"training": training, **runs.compute_summary()} for training, runs in outcome.searched.items()],
        }
        for outcome in outcomes
    }
    if as_json:
        options.print_json(results)
        return
    for outcome in outcomes:
        click.echo(outcome.study.name + ("" if "best" in outcome.pairs else ": fewer than two rates converged"))
        for claim in report.evaluate_claims(outcome):
            click.echo("  {claim}: {verdict}; {evidence}".format(**claim))
    click.echo(f"Report: {output_directory / report.PAGE}")


@experiments.command("automlp")
@click.argument("tables", nargs=-1, required=True, type=options.PATH)
@_out_option
@click.option("--rows", type=_COUNT, default=1500, show_default=True, help="The maximum number of rows per table.")
@_label_option
@options.scheduler_option
@options.json_option
def compare_automlp(tables: tuple[Path, ...], output_directory: Path, as_json: bool, **settings: Any) -> None:
    """Compare AutoMLP with grid searches of an MLP and of libsvm, as its paper does.

    Each of TABLES is a CSV or ARFF file with a row for each example.
    """
    from speakerver.experiments.automlp import report

    with _show_status() as progress:
        results = report.compare_methods(tables, output_directory, progress=progress, **settings)
    if as_json:
        options.print_json(results.to_dict("records"))
        return
    click.echo(f"{'Method':<14}{'Correct':>8}{'CPU seconds':>13}")
    for method, row in report.summarize_methods(results).iterrows():
        click.echo(f"{method:<14}{row.accuracy:>7.2f}%{row.seconds:>13.1f}")
    click.echo(f"Report: {output_directory / report.PAGE}")


@experiments.command("rates")
@click.argument("directory", metavar="DIRECTORY", type=options.PATH)
@click.option("--model", default="paper", show_default=True, metavar="MODEL", help="A name, or a file from 'adapt'.")
@click.option("--speakers", type=_COUNT, default=8, show_default=True, help="The maximum number of speakers.")
@click.option("--rate", "rates", type=float, multiple=True, help="A rate to try; repeat it. Default: 0.01 to 10.")
@click.option("--objective", type=float, help="The error energy to reach. Default: the model's.")
@click.option("--max-epochs", type=_COUNT, help="The epoch limit. Default: the model's.")
@options.name_pattern_option
@options.json_option
def search_rates(
    directory: Path,
    model: str,
    speakers: int,
    rates: tuple[float, ...],
    objective: float | None,
    max_epochs: int | None,
    name_pattern: str | None,
    as_json: bool,
) -> None:
    """Find the limits of the elastic rate, from the constant rates that converge.

    DIRECTORY has enrollment recordings, as for 'enroll'. No test recording is used.
    """
    from speakerver.experiments.elastic.speech import create_enrollment_jobs
    from speakerver.mlp.limits import RATES, search_limits
    from speakerver.models.registry import resolve_model

    resolved_model = resolve_model(model)
    training = resolved_model.config.training
    objective = training.objective if objective is None else objective
    training = replace(training, objective=objective, max_epochs=max_epochs or training.max_epochs)
    limits = search_limits(
        create_enrollment_jobs(directory, resolved_model, speakers, name_pattern), training, rates or RATES
    )
    if as_json:
        options.print_json(limits)
        return
    click.echo(f"{'Rate':<14}{'Converged':>10}{'Mean epochs':>13}")
    for trial in limits.attempts:
        rate = f"{trial.low:g}" if trial.low == trial.high else f"[{trial.low:g}, {trial.high:g}]"
        click.echo(f"{rate:<14}{trial.converged:>10.0%}{trial.epochs:>13.1f}")
    click.echo(f"Limits: low {limits.low:g}, high {limits.high:g}")

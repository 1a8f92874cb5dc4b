"""The `eer` command, and the options and output that it shares with `evaluate`."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from speakerver.cli import options
from speakerver.errors import InputError

if TYPE_CHECKING:
    from speakerver.evaluation.report.analysis import Report


def add_report_options[Command: Callable[..., None]](command: Command) -> Command:
    for option in (
        click.option("--title", help="The report's title."),
        click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True, help="The random seed."),
        click.option("--c-fa", default=1.0, show_default=True, help="The cost of a false accept."),
        click.option("--c-miss", default=1.0, show_default=True, help="The cost of a false reject."),
        click.option(
            "--p-target",
            type=float,
            multiple=True,
            default=[0.01],
            show_default=True,
            help="The target prior of the detection cost; repeat it for several.",
        ),
        click.option(
            "--by", multiple=True, metavar="COLUMN", help="Break the results down by this column; repeatable."
        ),
    ):
        command = option(command)
    return command


@click.command()
@click.argument("scores", nargs=-1, metavar="[NAME=]SCORES...")
@click.option("--key", type=options.PATH, help="The trial list with labels, unless the scores carry them.")
@click.option("--genuine", type=options.PATH, help="Instead of SCORES: the target scores, in the last column.")
@click.option("--impostor", type=options.PATH, help="With --genuine: the nontarget scores, in the last column.")
@click.option("--out", type=options.PATH, help="Write the full report, with intervals and plots, to this directory.")
@click.option("--threshold", type=float, help="Also give the error rates at this threshold.")
@click.option("--columns", metavar="NAMES", help="The score files' columns, as in 'speaker,recording,-,score,label'.")
@click.option("--key-columns", metavar="NAMES", help="The key's columns. Other names can be used with --by.")
@click.option("--shared-trials", is_flag=True, help="Count only the trials that every system has scored.")
@click.option("--spk2gender", type=options.PATH, help="Lines of <speaker> f|m, for the report's results by sex.")
@click.option("--utt2dur", type=options.PATH, help="Lines of <recording> <seconds>, for its results by duration.")
@add_report_options
@options.json_option
def eer(
    scores: tuple[str, ...],
    key: Path | None,
    genuine: Path | None,
    impostor: Path | None,
    out: Path | None,
    threshold: float | None,
    columns: str | None,
    key_columns: str | None,
    shared_trials: bool,
    spk2gender: Path | None,
    utt2dur: Path | None,
    by: tuple[str, ...],
    p_target: tuple[float, ...],
    c_miss: float,
    c_fa: float,
    seed: int,
    title: str | None,
    as_json: bool,
) -> None:
    """Compute the EER, minDCF and other metrics from score files.

    Several files of scores for the same trials are compared side by side. Name each as in
    ours=exp/a/scores.
    """
    from speakerver.datasets.kaldi import read_durations, read_sexes
    from speakerver.evaluation.lists.matching import load_class_scores, load_systems
    from speakerver.evaluation.metrics.rates import Costs
    from speakerver.evaluation.report.analysis import create_full_report, create_summary_report

    if not (scores or genuine or impostor):
        raise click.UsageError("Missing argument 'SCORES', or the options --genuine and --impostor.")
    if (genuine or impostor) and (not (genuine and impostor) or scores or key or key_columns or by):
        raise InputError("`genuine` and `impostor` require each other, and exclude SCORES, `key` and `by`")
    costs = [Costs(prior, c_miss, c_fa) for prior in dict.fromkeys(p_target)]
    files = _parse_score_files(scores)
    if threshold is not None and math.isnan(threshold):
        raise InputError("`threshold` must be a number")
    sexes = read_sexes(spk2gender) if spk2gender else None
    seconds = read_durations(utt2dur) if utt2dur else None
    if genuine and impostor:
        trial_key, systems, notes = load_class_scores(genuine, impostor, columns=columns)
    else:
        trial_key, systems, notes = load_systems(
            files, key, columns=columns, key_columns=key_columns, by=by, shared_trials=shared_trials
        )
    if threshold is not None:
        systems = [system.apply_threshold(threshold) for system in systems]
    if out or sexes or seconds or by or len(systems) > 1:
        report = create_full_report(trial_key, systems, costs, sexes=sexes, seconds=seconds, seed=seed)
    else:
        report = create_summary_report(trial_key, systems, costs)
    report.title = title or report.title
    report.notes[:0] = notes
    paths = {"key": key, "genuine": genuine, "impostor": impostor}
    arguments = {
        "scores": ", ".join(scores) or None,
        **{name: path and str(path) for name, path in paths.items()},
        "threshold": threshold,
    }
    report.settings = {name: value for name, value in arguments.items() if value is not None} | report.settings
    if out:
        from speakerver.evaluation.report.page import stage_report, write_report

        with stage_report(out, [*files.values(), *paths.values(), spk2gender, utt2dur]) as staging_directory:
            write_report(report, staging_directory)
    print_report(report, out, by, as_json=as_json)


def _parse_score_files(arguments: Sequence[str]) -> dict[str, Path]:
    """Return the score files by system name: the NAME of NAME=FILE, or the file name or, if ambiguous, the path."""
    named_files = []
    for text in arguments:
        name, _, file = text.partition("=")
        named_files.append((name, Path(file)) if file and not Path(text).exists() else ("", Path(text)))
    if len({file for _, file in named_files}) < len(named_files):
        raise InputError("the same score file is given twice")
    names = [name or file.name for name, file in named_files]
    if len(set(names)) < len(names):
        names = [name or str(file) for name, file in named_files]
    if len(set(names)) < len(names):
        raise InputError("two systems have the same name")
    return {name: file for name, (_, file) in zip(names, named_files, strict=True)}


def print_report(report: Report, out: Path | None, by: Sequence[str] = (), *, as_json: bool) -> None:
    from speakerver.evaluation.report import formatting

    is_comparison = len(report.systems) > 1
    if as_json:
        options.print_json(report.to_json())
    else:
        for sentence in formatting.format_comparisons(report):
            click.echo(sentence)
        if is_comparison:
            click.echo(formatting.format_comparison_scope(report))
        for system in report.systems:
            click.echo(f"{system.name}: " * is_comparison + formatting.format_error_counts(system, report))
            for kind in report.kinds:
                if kind.system == system.name:
                    click.echo(f"  {formatting.format_kind_rates(kind)}")
        header = [["", *(system.name for system in report.systems)]] if is_comparison else []
        _print_table(header + formatting.format_metric_rows(report))
        for name in dict.fromkeys(by):
            rows = formatting.format_breakdown_rows(report.breakdowns[name])
            _print_table(rows if is_comparison else [row[1:] for row in rows])
        if actions := report.collect_advice():
            click.echo("\nWhat to do:")
        for number, advice in enumerate(actions, 1):
            reference = f" See {out / advice.file}." if out and advice.file else ""
            click.echo(f"{number}. {advice.action} {advice.evidence}{reference}")
        if out:
            click.echo(f"\nReport: {out / 'report.html'}")
    for note in [*(report.failures_to_enroll or {}).values(), *report.collect_notes()]:
        print_note(note)


def print_note(message: str) -> None:
    click.echo(f"note: {options.format_flags(message)}", err=True)


def _print_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    click.echo("".join("\n" + "  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows))

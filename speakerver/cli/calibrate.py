"""The `calibrate` command."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from speakerver.cli import options
from speakerver.errors import InputError

if TYPE_CHECKING:
    from speakerver.evaluation.calibration import CalibrationReport
    from speakerver.evaluation.site_rates import SiteRates

SAME_SESSION_NOTE = (
    "False rejects cannot be estimated, since each speaker's recordings may be from one session. "
    "To estimate them and fit the scale of the scores, give each speaker a subdirectory per day or call."
)


@click.command()
@click.argument("source", type=options.PATH, required=False)
@click.option("--enroll", type=options.PATH, help="The enrollment recordings of a trial list's speakers.")
@click.option("--columns", metavar="NAMES", help="The trial list's columns, as in 'speaker,recording,-,label'.")
@click.option("--dry-run", is_flag=True, help="Print the error rates, without changing the store.")
@click.option("--undo", is_flag=True, help="Return to the models' own calibrations.")
@options.far_option
@options.add_model_options
@options.name_pattern_option
@options.channel_option
@options.store_option
@options.json_option
def calibrate(
    source: Path | None,
    enroll: Path | None,
    columns: str | None,
    dry_run: bool,
    undo: bool,
    far: float,
    model: str | None,
    encoder: str | None,
    name_pattern: str | None,
    channel: int | None,
    store: str | None,
    as_json: bool,
) -> None:
    """Fit the store's scores and thresholds to your recordings.

    SOURCE is a list of <speaker> <recording> target|nontarget, or a directory as for 'evaluate'. A list's
    speakers are those in --enroll, or in enroll/ beside it, or else those in the store. Profiles stay valid,
    and running services use the new calibration immediately.
    """
    from rich.console import Console
    from rich.text import Text

    from speakerver.verifier import Verifier

    if undo == bool(source) or (undo and dry_run):
        raise InputError("give either SOURCE, a trial list or a directory of speakers, or only --undo")
    with Verifier(store, model, encoder=encoder) as verifier:
        if source is None:
            is_undone = verifier.undo_calibration()
            if as_json:
                options.print_json({"undone": is_undone})
            else:
                click.echo("Returned to the models' own calibrations." if is_undone else "The store is not calibrated.")
            return
        with Console(stderr=True).status("Reading the trials") as status:
            reports = verifier.calibrate(
                source,
                far=far,
                enroll=enroll,
                columns=columns,
                name_pattern=name_pattern,
                channel=channel,
                dry_run=dry_run,
                progress=lambda message: status.update(Text(message)),
            )
    if as_json:
        options.print_json(reports)
        return
    for report in reports:
        _print_report(report)
    click.echo("Nothing was changed." if dry_run else f"Applied to {verifier.store}; --undo reverts it.")


def format_rates(rates: SiteRates) -> str:
    (low, high), (reject_low, reject_high) = rates.false_accept_interval, rates.false_reject_interval
    false_rejects = f"at least {reject_low:.1%}"
    if rates.false_rejects is not None:
        false_rejects = f"{rates.false_rejects:.1%} ({reject_low:.1%} to {reject_high:.1%}), Cllr {rates.cllr:.2f}"
    return f"false accepts {rates.false_accepts:.2%} ({low:.2%} to {high:.2%}), false rejects {false_rejects}"


def _print_report(report: CalibrationReport) -> None:
    for note in report.notes:
        click.echo(f"note: {options.format_flags(note)}", err=True)
    click.echo(
        f"Model {report.model} ({report.model_hash[:12]}): {report.speakers:,} speakers, "
        f"{report.target_trials:,} target and {report.nontarget_trials:,} non-target trials\n"
        f"  before: {format_rates(report.before)}\n"
        f"  after:  {format_rates(report.after)}\n"
        f"  scale {report.calibration.scale:.2f}, offset {report.calibration.offset:+.2f}, "
        f"threshold {report.threshold:.2f} at --far {report.far:g}\n"
        "  'after' is cross-validated by speaker. Intervals are 95%."
    )
    if report.after.false_rejects is None:
        click.echo(SAME_SESSION_NOTE)

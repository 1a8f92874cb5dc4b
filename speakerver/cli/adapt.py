"""The `adapt` command."""

from pathlib import Path

import click

from speakerver.cli import options
from speakerver.cli.calibrate import SAME_SESSION_NOTE, format_rates


@click.command()
@click.argument("directory", type=options.PATH)
@click.option("--out", "output_file", type=options.PATH, required=True, help="The model file to write.")
@click.option("--model", metavar="MODEL", help="The model to adapt: 'large' or 'small'. Default: as for a new store.")
@click.option(
    "--encoder",
    metavar="FILE.onnx | hf:OWNER/REPO/FILE",
    help="Fit a new model on this speaker encoder; or, for --model large, use it in place of the download.",
)
@options.name_pattern_option
@options.channel_option
@options.json_option
def adapt(
    directory: Path,
    output_file: Path,
    model: str | None,
    encoder: str | None,
    name_pattern: str | None,
    channel: int | None,
    as_json: bool,
) -> None:
    """Fit a model to your recording conditions, or to another speaker encoder.

    DIRECTORY has one subdirectory per background speaker, none of whom may be enrolled later. One long
    recording per speaker is sufficient. Use the result with: speakerver enroll --model FILE
    """
    from rich.console import Console

    from speakerver import output
    from speakerver.evaluation.adaptation import adapt_model

    output.check_output(output_file, output.MODEL, inputs=[directory, model, encoder])
    with Console(stderr=True).status("Loading the encoder") as status:
        report = adapt_model(
            directory,
            output_file,
            model=model,
            encoder=encoder,
            name_pattern=name_pattern,
            channel=channel,
            progress=status.update,
        )
    for message in report.unreadable:
        click.echo(f"left out {message}", err=True)
    if as_json:
        options.print_json(report)
        return
    click.echo(f"Wrote {output_file}, fitted to {report.speakers} speakers.")
    click.echo(
        f"Cross-validated on {report.targets:,} target and {report.impostors:,} non-target trials (95% intervals):"
    )
    click.echo(f"  {format_rates(report.rates)}")
    if report.rates.false_rejects is None:
        click.echo(SAME_SESSION_NOTE)

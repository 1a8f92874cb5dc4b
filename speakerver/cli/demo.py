"""The `demo` command."""

import tempfile
from pathlib import Path

import click

from speakerver.cli import options

_TARGET, _IMPOSTOR = "synthetic-tenor", "synthetic-baritone"
_NOTE = "These voices are synthetic. They show how speakerver works, and say nothing about its accuracy on people."


def find_demo_directory() -> Path:
    """Return the demo recordings' directory: inside the package in a wheel, and next to it in a checkout."""
    package = Path(__file__).parent.parent
    return package / "demo-voices" if (package / "demo-voices").is_dir() else package.parent / "data"


@click.command("demo")
@click.option(
    "--out",
    "output_directory",
    type=options.PATH,
    default="speakerver-demo",
    show_default=True,
    help="The report's directory.",
)
@options.json_option
def run_demo(output_directory: Path, as_json: bool) -> None:
    """Enroll, verify and evaluate synthetic speakers.

    The demo works offline and uses a temporary store.
    """
    from speakerver.cli.eer import print_report
    from speakerver.cli.enroll import collect_results
    from speakerver.cli.verify import format_verdict
    from speakerver.datasets.speakers import find_speakers
    from speakerver.evaluation.experiment import evaluate
    from speakerver.models.model import SMALL
    from speakerver.verifier import Verifier

    def print_line(text: str, *, is_heading: bool = False) -> None:
        if not as_json:
            click.secho(f"\n{text}" if is_heading else text, bold=is_heading)

    directory = find_demo_directory()
    print_line(_NOTE)
    with (
        tempfile.TemporaryDirectory() as store_directory,
        Verifier(Path(store_directory, "store.db"), SMALL) as verifier,
    ):
        print_line("1. Enroll (speakerver enroll DIRECTORY)", is_heading=True)
        speakers = find_speakers(directory / "enroll")
        enrollments = collect_results(verifier.enroll_many(speakers), len(speakers), quiet=as_json)
        print_line("2. Verify (speakerver verify NAME FILE)", is_heading=True)
        verdicts = {
            name: verifier.verify(_TARGET, directory / "test" / name / "00.flac") for name in (_TARGET, _IMPOSTOR)
        }
    for name, verdict in verdicts.items():
        print_line(f"{name} claims to be {_TARGET}\n  {format_verdict(verdict)}")
    print_line("3. Measure error rates (speakerver evaluate DIRECTORY --out DIR)", is_heading=True)
    report = evaluate(directory, output_directory, model=SMALL, title="Demo on synthetic voices", note=_NOTE)
    if as_json:
        options.print_json({"note": _NOTE, "enrolments": enrollments, "claims": verdicts, "report": report.to_json()})
    else:
        print_report(report, output_directory, as_json=False)

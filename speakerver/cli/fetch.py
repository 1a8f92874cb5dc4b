"""The `fetch` command."""

import shlex
from pathlib import Path

import click

from speakerver.cli import options


@click.command()
@click.argument("dataset", type=click.Choice(["fsdd"], case_sensitive=False))
@click.option("--out", type=options.PATH, default="fsdd", show_default=True, help="The directory to create.")
@click.option("--url", help="Download the zip file from a mirror instead.")
@options.json_option
def fetch(dataset: str, out: Path, url: str | None, as_json: bool) -> None:
    """Download recordings of real speakers: the Free Spoken Digit Dataset."""
    from speakerver.datasets import fsdd

    click.echo(f"Downloading {url or fsdd.URL}", err=True)
    counts = fsdd.download_dataset(out, url or fsdd.URL)
    if as_json:
        options.print_json({"dataset": dataset, "folder": str(out), "recordings": counts, "credit": fsdd.CREDIT})
    else:
        click.echo(f"{sum(counts.values()):,} recordings of {len(counts)} speakers are in {out}\n{fsdd.CREDIT}")
        click.echo(f"Next: speakerver evaluate {shlex.quote(str(out))} --out {dataset}-report")

"""Print the result of a command whose change to a store or file is already committed."""

import os
import sys
from collections.abc import Sequence

import click

from speakerver.cli.options import format_flags, print_json

EXIT_PARTIAL = 1


def report_outcome(
    result: object, text: str, as_json: bool, *, faults: Sequence[str] = (), warning: str | None = None
) -> None:
    """Print `result` or `text`, and exit with `EXIT_PARTIAL` if there are `faults`.

    Write errors, as on a full disk, are ignored, since exit status 2 would mean that nothing changed.
    """
    try:
        print_json(result) if as_json else click.echo(text)
        for message in filter(None, [*faults, warning]):
            click.echo(f"warning: {format_flags(message)}", err=True)
    except OSError:
        for stream in (sys.stdout, sys.stderr):  # or the interpreter's last flush would fail too
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    if faults:
        raise SystemExit(EXIT_PARTIAL)

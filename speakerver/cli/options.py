"""Options and output that several commands share."""

import dataclasses
import json
import re
from collections.abc import Callable
from pathlib import Path

import click

PATH = click.Path(path_type=Path, readable=False)

store_option = click.option(
    "--store",
    metavar="STORE",
    type=click.Path(readable=False),
    help="A file, or postgresql://… Default: $SPEAKERVER_STORE, or a file in the user data directory.",
)
allow_voice_only_option = click.option(
    "--allow-voice-only", is_flag=True, help="With --replace: let speakers who need a challenge become voice-only."
)
force_option = click.option("--force", is_flag=True, help="Use every recording, without checking who speaks in it.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_model_option = click.option(
    "--model",
    metavar="MODEL",
    help="'large', 'small', 'paper', or a file written by 'adapt'. Default: the store's; without one, 'large', "
    "or 'small' if its download fails.",
)
_encoder_option = click.option("--encoder", metavar="FILE.onnx", help="For --model large, in place of the download.")
far_option = click.option(
    "--far", type=float, default=0.01, show_default=True, metavar="RATE", help="The target false-accept rate."
)
channel_option = click.option("--channel", type=click.IntRange(min=1), help="The channel to use; 1 is the left.")
scheduler_option = click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster.")
name_pattern_option = click.option(
    "--name-pattern", metavar="PATTERN", help="Take speakers from file names, as in '{digit}_{speaker}_{take}'."
)


def add_model_options[Command: Callable[..., object]](command: Command) -> Command:
    return _model_option(_encoder_option(command))


def format_flags(message: str) -> str:
    """Return `message` with parameters as flags: `allow_voice_only` as --allow-voice-only, `model='x'` as --model x."""

    def format_flag(match: re.Match[str]) -> str:
        flag = "--" + match["name"].replace("_", "-")
        return f"{flag} {match['value']}" if match["value"] else flag

    return re.sub(r"`(?P<name>[a-z][a-z_]*)(?:='(?P<value>\w+)')?`", format_flag, message)


def print_json(value: object) -> None:
    """Print `value` as one line of JSON, with dataclasses as objects."""
    click.echo(json.dumps(value, default=dataclasses.asdict, allow_nan=False))

"""Live audio from standard input, for `verify` and `enroll`."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, BinaryIO, cast

import click

from speakerver.audio import RAW_ENCODINGS
from speakerver.errors import AudioError, InputError

if TYPE_CHECKING:
    from speakerver.audio.live import Chunk

_READ_BYTES = 1 << 16

raw_option = click.option(
    "--raw", type=click.Choice(list(RAW_ENCODINGS)), help="Standard input is mono audio with no header."
)
rate_option = click.option("--rate", type=int, metavar="HERTZ", help="The sample rate of --raw audio.")


def check_raw_options(raw: str | None, rate: int | None, channel: int | None) -> None:
    if (raw is None) != (rate is None):
        raise InputError("--raw and --rate go together, as in: --raw mulaw --rate 8000")
    if raw and channel not in (None, 1):
        raise InputError(f"--raw audio is mono, and has no channel {channel}")


def feed_standard_input(
    feed_chunk: Callable[[Chunk], bool], is_listening: Callable[[], bool], *, raw: bool, channel: int | None
) -> None:
    """Pass standard input to `feed_chunk` until it ends or `is_listening` returns False.

    Once `feed_chunk` returns True, only the bytes that are already buffered are read.
    """
    from speakerver.audio.waveform import read_piped_waveform
    from speakerver.streaming.pipe import DrainablePipe

    if sys.stdin is None or sys.stdin.isatty():
        command = click.get_current_context().command_path
        raise InputError(f"- reads audio from a pipe, as in: arecord -f S16_LE -r 16000 | {command} ...")
    # Unbuffered, so that a read returns whatever has arrived.
    drainable = DrainablePipe(cast(BinaryIO, getattr(sys.stdin.buffer, "raw", sys.stdin.buffer)))
    pipe, is_empty = cast(BinaryIO, drainable), True
    try:
        for chunk in iter(lambda: pipe.read(_READ_BYTES), b"") if raw else read_piped_waveform(pipe, channel):
            is_empty = False
            drainable.is_draining = feed_chunk(chunk)
            if not is_listening():
                break
    except AudioError as error:
        if drainable.is_draining:  # draining stopped in the middle of a packet
            return
        hint = "; audio with no header needs --raw and --rate" if is_empty and error.__cause__ else ""
        raise type(error)(f"standard input: {error}{hint}") from error
    if is_empty:
        raise AudioError("standard input: no audio arrived")

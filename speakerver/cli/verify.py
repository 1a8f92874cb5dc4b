"""The `verify` and `identify` commands."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

import click

from speakerver.audio import MAX_STREAM_SECONDS, SAMPLE_RATE
from speakerver.cli.options import PATH, channel_option, far_option, json_option, print_json, store_option
from speakerver.cli.standard_input import check_raw_options, feed_standard_input, rate_option, raw_option
from speakerver.errors import InputError

if TYPE_CHECKING:
    from speakerver.audio.live import Chunk
    from speakerver.results import Verdict, WatchlistMatch
    from speakerver.streaming.monitor import MonitorResult
    from speakerver.streaming.stream import Stream

EXIT_STATUS = {"accept": 0, "reject": 1, "no-decision": 3}


@click.command()
@click.argument("name")
@click.argument("file", type=click.Path(readable=False, allow_dash=True))
@click.option("--prompt", metavar="DIGITS", help="Also require that the recording contains these digits.")
@click.option("--fresh", is_flag=True, help="Reject replays: audio that was enrolled, or accepted with --fresh before.")
@click.option("--explain", is_flag=True, help="Print each feature's contribution to the score, on stderr.")
@click.option("--monitor", is_flag=True, help="After an acceptance, read on; exit 1 if the speaker changes.")
@raw_option
@rate_option
@click.option(
    "--max-seconds",
    type=float,
    help=f"The maximum duration to read from standard input. Default: {MAX_STREAM_SECONDS}.",
)
@far_option
@channel_option
@store_option
@json_option
def verify(
    name: str,
    file: str,
    prompt: str | None,
    fresh: bool,
    explain: bool,
    monitor: bool,
    raw: str | None,
    rate: int | None,
    max_seconds: float | None,
    far: float,
    channel: int | None,
    store: str | None,
    as_json: bool,
) -> None:
    """Verify that the speaker in FILE is NAME.

    With - as FILE, read standard input, and decide as soon as there is sufficient speech.

    Exits 0 to accept, 1 to reject, 2 on an error, and 3 for no decision.
    """
    if file != "-" and (raw, rate, max_seconds) != (None, None, None):
        raise InputError("--raw, --rate and --max-seconds are for standard input: give - in place of the file")
    if file != "-" and monitor:
        raise InputError("--monitor is for standard input: give - in place of the file")
    check_raw_options(raw, rate, channel)

    from speakerver.verifier import Verifier

    if explain:
        log, handler = logging.getLogger("speakerver.score"), logging.StreamHandler()
        log.setLevel(logging.DEBUG)
        log.addHandler(handler)
        context = click.get_current_context()
        context.call_on_close(lambda: log.removeHandler(handler))
        context.call_on_close(lambda: log.setLevel(logging.NOTSET))
    monitor_result = None
    with Verifier(store) as verifier:
        if file == "-":
            stream = verifier.stream(
                name,
                sample_rate=SAMPLE_RATE if rate is None else rate,
                far=far,
                prompt=prompt,
                fresh=fresh,
                monitor=monitor,
                encoding=raw,
                max_seconds=MAX_STREAM_SECONDS if max_seconds is None else max_seconds,
            )
            verdict = _verify_stdin(stream, raw=bool(raw), channel=channel, monitor=monitor, as_json=as_json)
            monitor_result = stream.monitor_result
        else:
            verdict = verifier.verify(name, Path(file), far=far, prompt=prompt, fresh=fresh, channel=channel)
            _print_verdict(verdict, as_json)
    if monitor_result:
        _print_monitor_result(monitor_result, as_json)
        if monitor_result.changed:
            raise SystemExit(EXIT_STATUS["reject"])
    raise SystemExit(EXIT_STATUS[verdict.decision])


def _verify_stdin(stream: Stream, *, raw: bool, channel: int | None, monitor: bool, as_json: bool) -> Verdict:
    """Feed standard input to `stream`, and print the verdict.

    With --fresh, the bytes already buffered are fed first. With --monitor, reading continues after the verdict.
    """
    is_printed = False

    def feed_chunk(chunk: Chunk) -> bool:
        nonlocal is_printed
        verdict = stream.feed(chunk)
        if monitor and verdict is not None and not is_printed:
            _print_verdict(verdict, as_json)
            is_printed = True
        return verdict is not None and (not monitor or stream.monitor_result is not None)

    feed_standard_input(feed_chunk, lambda: stream.is_listening, raw=raw, channel=channel)
    verdict = stream.finish()
    if not is_printed:
        _print_verdict(verdict, as_json)
    return verdict


def _print_verdict(verdict: Verdict, as_json: bool) -> None:
    if as_json:
        print_json(verdict)
    else:
        click.echo(format_verdict(verdict))
        if verdict.watchlist_match:
            click.echo(f"The voice {format_watchlist_match(verdict.watchlist_match)}")


def _print_monitor_result(result: MonitorResult, as_json: bool) -> None:
    if as_json:
        print_json(result)
    else:
        details = f"at {result.audio_seconds:.1f} s, after {result.speech_seconds:.1f} s of further speech"
        click.echo(f"{result.code}: {result.reason} ({details})")


@click.command()
@click.argument("file", type=PATH)
@click.option("--top", type=click.IntRange(min=1), default=5, show_default=True, help="The number of speakers to rank.")
@far_option
@channel_option
@store_option
@json_option
def identify(file: Path, top: int, far: float, channel: int | None, store: str | None, as_json: bool) -> None:
    """Find which enrolled speaker, if any, speaks in FILE.

    Exits 0 for a match, 1 for no match, 2 on an error, and 3 for no decision.
    """
    from speakerver.verifier import Verifier

    with Verifier(store) as verifier:
        identification = verifier.identify(file, far=far, top=top, channel=channel)
    if as_json:
        print_json(identification)
    else:
        answer, reason = identification.speaker or identification.decision, identification.reason
        if identification.code == "voice-mismatch":
            answer, reason = "nobody enrolled", "no voice matches"
        best_score = identification.ranking[0].score if identification.ranking else None
        click.echo(_format_result(answer, reason, best_score, identification.threshold, identification.speech_seconds))
        if identification.watchlist_match:
            click.echo(f"The voice {format_watchlist_match(identification.watchlist_match)}")
        for rank, candidate in enumerate(identification.ranking, 1):
            click.echo(f"{rank:3}. {candidate.score:7.2f}  {candidate.speaker}")
    raise SystemExit(EXIT_STATUS[identification.decision])


def format_verdict(verdict: Verdict) -> str:
    reason = verdict.reason + "; the recording holds two speakers" * (verdict.speaker_count > 1)
    return _format_result(verdict.decision, reason, verdict.score, verdict.threshold, verdict.speech_seconds)


def format_watchlist_match(match: WatchlistMatch) -> str:
    details = f"score {match.score:.2f}, threshold {match.threshold:.2f}"
    return f"matches {match.entry!r} on the watchlist {match.watchlist!r} ({details})"


def _format_result(answer: str, reason: str, score: float | None, threshold: float, seconds: float) -> str:
    details = "" if score is None else f" (score {score:.2f}, threshold {threshold:.2f}, {seconds:.1f} s of speech)"
    return f"{answer}: {reason}{details}"

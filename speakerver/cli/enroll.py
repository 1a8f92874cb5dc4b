"""The `enroll` command."""

import dataclasses
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import click

from speakerver.audio import SAMPLE_RATE
from speakerver.cli import EXIT_ERROR, options
from speakerver.cli.outcome import EXIT_PARTIAL
from speakerver.cli.standard_input import check_raw_options, feed_standard_input, rate_option, raw_option
from speakerver.cli.verify import format_watchlist_match
from speakerver.errors import InputError

if TYPE_CHECKING:
    from speakerver.operations.enrollment import Enrolment


@click.command()
@click.argument("paths", nargs=-1, required=True, type=options.PATH)
@click.option("--speaker", metavar="NAME", help="Enroll one speaker from all the given files and directories.")
@click.option("--text", type=options.PATH, help="Lines of <recording> <digits>, to learn the digits for prompts.")
@click.option("--add", is_flag=True, help="Add the audio to speakers who are already enrolled.")
@click.option("--replace", is_flag=True, help="Replace speakers who are already enrolled.")
@options.allow_voice_only_option
@click.option("--resume", is_flag=True, help="Skip speakers who are already enrolled.")
@options.force_option
@click.option("--auto", is_flag=True, help="Let AutoMLP choose each speaker's hidden size and learning rate limits.")
@click.option("--watchlist", metavar="LIST", help="Enroll known fraudsters as entries of this watchlist.")
@click.option("--consent", metavar="REFERENCE", help="Record consent, with your reference to a form or a call.")
@click.option("--consent-time", metavar="TIME", help="When --consent was given, in ISO 8601. Default: now.")
@click.option("--speech-seconds", type=float, help="The speech after which standard input is enrolled. Default: 15.")
@raw_option
@rate_option
@options.add_model_options
@options.name_pattern_option
@options.channel_option
@options.scheduler_option
@options.store_option
@options.json_option
def enroll(
    paths: tuple[Path, ...],
    speaker: str | None,
    text: Path | None,
    add: bool,
    replace: bool,
    allow_voice_only: bool,
    resume: bool,
    force: bool,
    auto: bool,
    watchlist: str | None,
    consent: str | None,
    consent_time: str | None,
    speech_seconds: float | None,
    raw: str | None,
    rate: int | None,
    model: str | None,
    encoder: str | None,
    name_pattern: str | None,
    channel: int | None,
    scheduler: str | None,
    store: str | None,
    as_json: bool,
) -> None:
    """Enroll speakers from recordings.

    PATHS is a directory with one subdirectory per speaker, a Kaldi data directory, a CSV manifest, or the
    recordings of one --speaker. Exits 0 on success, 1 if a file is unreadable or a speaker fails, and 2 if
    no speaker was enrolled.

    With - as PATHS, enroll --speaker from standard input, as soon as there is sufficient speech.
    """
    from speakerver.datasets.directories import find_recordings
    from speakerver.datasets.speakers import find_speakers
    from speakerver.datasets.transcripts import find_enrollment_transcripts, read_transcripts
    from speakerver.streaming.enrollment import DEFAULT_SPEECH_SECONDS
    from speakerver.verifier import Verifier

    if Path("-") in paths:
        if speaker is None or len(paths) > 1:
            raise InputError("- requires --speaker, and no other PATHS")
        if text or resume or name_pattern or scheduler or watchlist:
            raise InputError("--text, --resume, --name-pattern, --scheduler and --watchlist are for files, not for -")
        check_raw_options(raw, rate, channel)
        with Verifier(store, model, encoder=encoder) as verifier:
            stream = verifier.enroll_stream(
                speaker,
                sample_rate=SAMPLE_RATE if rate is None else rate,
                encoding=raw,
                speech_seconds=DEFAULT_SPEECH_SECONDS if speech_seconds is None else speech_seconds,
                add=add,
                replace=replace,
                allow_voice_only=allow_voice_only,
                auto=auto,
                force=force,
                consent=consent,
                consent_time=consent_time,
            )
            feed_standard_input(
                lambda chunk: stream.feed(chunk) is not None,
                lambda: stream.is_listening,
                raw=bool(raw),
                channel=channel,
            )
            results = collect_results([stream.finish()], 1, quiet=as_json)
        exit_with_results(results, as_json=as_json)
        return
    if (speech_seconds, raw, rate) != (None, None, None):
        raise InputError("--speech-seconds, --raw and --rate are for standard input: give - in place of PATHS")
    if speaker is None and len(paths) > 1:
        raise InputError("several PATHS require --speaker; otherwise give one directory of speakers")
    if speaker is None:
        speakers = find_speakers(paths[0], name_pattern=name_pattern)
        transcripts = find_enrollment_transcripts(paths[0], text, chain(*speakers.values()))
    else:
        speakers = {speaker: find_recordings(paths)}
        transcripts = None if text is None else read_transcripts(text, chain(*speakers.values()))
    if transcripts is not None and not any(clip in transcripts for clips in speakers.values() for clip in clips):
        raise InputError(f"{text}: lists none of the recordings; its paths must be relative to its own directory")
    with Verifier(store, model, encoder=encoder) as verifier:
        pending_results = verifier.enroll_many(
            speakers,
            transcripts=transcripts,
            add=add,
            replace=replace,
            allow_voice_only=allow_voice_only,
            resume=resume,
            auto=auto,
            force=force,
            watchlist=watchlist,
            consent=consent,
            consent_time=consent_time,
            channel=channel,
            scheduler=scheduler,
        )
        results = collect_results(pending_results, len(speakers), quiet=as_json)
    exit_with_results(results, as_json=as_json)


def exit_with_results(results: list[Enrolment], *, as_json: bool) -> None:
    """Print `results` if `as_json` is set, and exit with a nonzero status if any of them reports an error."""
    if as_json:
        options.print_json(results)
    if all(result.error for result in results):
        raise SystemExit(EXIT_ERROR)
    if any(result.error or result.unreadable for result in results):
        raise SystemExit(EXIT_PARTIAL)


def collect_results(
    pending_results: Iterable[Enrolment], total: int, *, quiet: bool, skipped_message: str = "already enrolled"
) -> list[Enrolment]:
    """Return the results as a list, printing a progress line for each unless `quiet`. Errors always go to stderr."""
    results = []
    for count, result in enumerate(pending_results, 1):
        for message in [*result.unreadable, *result.left_out]:
            if message not in (result.error or ""):
                click.echo(f"left out {options.format_flags(message)}", err=True)
        if result.error:
            result = dataclasses.replace(result, error=options.format_flags(result.error))
            click.echo(f"error: {result.error}", err=True)
        elif not quiet:
            summary = skipped_message if result.status == "skipped" else _format_summary(result)
            click.echo(f"[{count:{len(str(total))}}/{total}] {result.speaker}: {summary}")
        if names := ", ".join(map(repr, result.duplicate_of)):
            click.echo(f"warning: the voice of {result.speaker!r} is also enrolled as {names}", err=True)
        if match := result.watchlist_match:
            click.echo(f"warning: the voice of {result.speaker!r} {format_watchlist_match(match)}", err=True)
        results.append(result)
    return results


def _format_summary(result: Enrolment) -> str:
    from speakerver.models.profile import RECOMMENDED_SECONDS

    advice = "enough" if result.enough else f"not enough: --add more, to reach {RECOMMENDED_SECONDS:g} s"
    line = f"{result.speech_seconds:.1f} s of speech in {result.recordings} recording{'s' * (result.recordings > 1)}"
    if result.missing_digits is None:
        return f"{line}, {advice}"
    digits = f"digits still missing: {' '.join(result.missing_digits)}" if result.missing_digits else "all ten digits"
    return f"{line}, {advice}; {digits}"

"""Time the other features through each interface, on a usual input and on one ten times its size."""

import itertools
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from recorded_callers import copy_profiles, read_callers
from service_process import run_service
from speed.timing import SPEAKERVER_COMMAND, BenchmarkConfig, format_seconds, measure_command, time_function

from speakerver import Verifier
from speakerver.evaluation.report.markdown import format_table

SCALES = (1, 10)
CLAIM = "s01"

_WARM_REPEATS = 9


class Job(NamedTuple):
    """A job on a new copy of `store`. An interface that does not offer it is None."""

    size: str
    store: Path | None
    arguments: list[object]
    call: Callable[[Verifier], object] | None = None
    upload: Path | None = None  # for POST /verify
    repeats: int = _WARM_REPEATS


def create_jobs(config: BenchmarkConfig, source: Path, scale: int) -> Iterator[tuple[str, Job]]:
    directory = config.working_directory / f"scale-{scale}"
    directory.mkdir()
    file, digits = next(iter(read_callers(config.speech_directory, "test")[CLAIM].items()))
    recording, call = config.write_recording(2.5 * scale), config.write_recording(12 * scale, "s0[12]")

    def create_verify_job(size: str, store: Path, audio: Path, *flags: str, **options: object) -> Job:
        arguments = ["verify", CLAIM, audio, *flags]
        return Job(size, store, arguments, lambda verifier: verifier.verify(CLAIM, audio, **options), audio)

    enrollments, prompted = read_callers(config.speech_directory, "enroll"), file if scale == 1 else recording
    with Verifier(digit_store := directory / "digits.db") as verifier:
        verifier.enroll(CLAIM, list(texts := enrollments[CLAIM]), texts=list(texts.values()))
    prompt_job = create_verify_job(f"{2.5 * scale:g} s", digit_store, prompted, "--prompt", digits, prompt=digits)
    yield "Prompt check", prompt_job._replace(upload=None)
    yield "Replay check", create_verify_job(f"{2.5 * scale:g} s", source, recording, "--fresh", fresh=True)
    yield "Second speaker", create_verify_job(f"{12 * scale} s", source, call)
    yield "Watchlist", create_verify_job(f"{100 * scale:,} entries", _create_watchlist(source, directory, scale), file)

    count, large_store = 20 * scale, directory / "copies.db"
    speakers = config.link_speakers(count)
    size = f"{count} speakers"
    yield "`calibrate`", Job(size, source, ["calibrate", speakers], lambda v: v.calibrate(speakers), repeats=1)
    yield "`evaluate`", Job(size, None, ["evaluate", speakers, "--out", directory / "report"])
    with Verifier(paper_store := directory / "paper.db", "paper") as verifier:
        verifier.enroll_folder(speakers)
    arguments = ["upgrade", speakers, "--model", "small", "--force"]
    yield "`upgrade`", Job(size, paper_store, arguments, lambda v: v.upgrade(speakers, "small", force=True), repeats=1)

    copy_profiles(source, large_store, {f"copy-{index}": CLAIM for index in range(300 * scale)})
    (key_file := directory / "key").write_text(secrets.token_hex(32))
    size = f"{300 * scale:,} profiles"
    yield "`backup`", Job(size, large_store, ["backup", "--out", directory / "backup.db"])
    yield "`encrypt`", Job(size, large_store, ["encrypt", "--new-key", key_file])


def _create_watchlist(source: Path, directory: Path, scale: int) -> Path:
    store = shutil.copy(source, directory / "watchlist.db")
    with Verifier(source) as verifier:
        others = itertools.cycle(info.name for info in verifier.speakers() if info.name != CLAIM)
    copy_profiles(source, store, {f"entry-{index}": next(others) for index in range(100 * scale)}, watchlist="fraud")
    return store


def measure_job(job: Job, directory: Path) -> list[str]:
    def copy_store() -> Path:
        assert job.store
        return shutil.copy(job.store, directory / f"{secrets.token_hex(8)}.db")

    options = ["--store", copy_store()] if job.store else []
    seconds, _, megabytes, _ = measure_command(SPEAKERVER_COMMAND, *job.arguments, *options)
    python_seconds = http_seconds = None
    if call := job.call:
        with Verifier(copy_store()) as verifier:
            python_seconds = time_function(lambda: call(verifier), job.repeats)
    if upload := job.upload:
        # Repeated uploads are rejected as replays, which must not lock the speaker out.
        flags = ["--max-failures", "100"] + ["--allow-replay"] * ("--fresh" not in job.arguments)
        with run_service(copy_store(), *flags) as service, service.create_client() as client:
            data = upload.read_bytes()
            http_seconds = time_function(lambda: client.post("/verify", {"speaker": CLAIM}, [data]), job.repeats)
    return [job.size, format_seconds(seconds), f"{megabytes:.0f}", *map(format_seconds, (python_seconds, http_seconds))]


def measure_section(config: BenchmarkConfig) -> list[str]:
    with Verifier(source := config.working_directory / "source.db") as verifier:
        for name, recordings in read_callers(config.speech_directory, "enroll").items():
            verifier.enroll(name, list(recordings))
    rows = [
        [name, *measure_job(job, config.working_directory)]
        for jobs in zip(*(create_jobs(config, source, scale) for scale in SCALES), strict=True)
        for name, job in jobs
    ]
    return [
        "Wall time. The first four jobs include a whole verification. Their warm times are medians on one recording, "
        "which the replay check finds after the first call. The prompt "
        "check over HTTP is under [Service](#service), and `eer` under [Error rates](#error-rates).",
        format_table(["", "Input", "Process", "Peak MB", "Python", "HTTP"], rows),
    ]

"""Time the jobs that could slow down as a store grows."""

import contextlib
import itertools
import os
from collections.abc import Callable
from functools import partial

from recorded_callers import copy_profiles
from service_process import run_service
from speed.timing import BenchmarkConfig, format_seconds, time_command, time_function, time_interleaved

from speakerver import Verifier
from speakerver.evaluation.report.markdown import format_table

PROFILE_COUNTS = (30, 10_000, 100_000)
SPEAKER_COUNT = 30


def measure_section(config: BenchmarkConfig) -> list[str]:
    source, speakers = config.working_directory / "source.db", config.link_speakers(SPEAKER_COUNT)
    with Verifier(source) as verifier:
        verifier.enroll_folder(speakers)
    stores = [config.working_directory / f"{count}.db" for count in PROFILE_COUNTS]
    for store, count in zip(stores, PROFILE_COUNTS, strict=True):
        copy_profiles(source, store, {f"copy-{index}": f"speaker-{index % SPEAKER_COUNT}" for index in range(count)})
    os.sync()
    file, new_names = config.write_recording(2.5), (f"new-{index}" for index in itertools.count())

    def time_enrollment(verifier: Verifier) -> float:
        return time_function(lambda: verifier.enroll(next(new_names), speakers / "speaker-0"))

    def time_process(*arguments: object) -> Callable[[Verifier], float]:
        return lambda verifier: time_command(*arguments, file, "--store", verifier.store.path)

    def time_request(verifier: Verifier) -> float:
        with run_service(verifier.store.path, "--workers", "1") as service, service.create_client() as client:
            return time_function(lambda: client.post("/identify", {}, [file.read_bytes()]), 21)

    # The timer of each job, and its number of rounds.
    jobs: dict[str, tuple[Callable[[Verifier], float], int]] = {
        "`verify` process": (time_process("verify", "copy-0"), 5),
        "`identify` process": (time_process("identify"), 1),
        "Warm `verify`, Python": (lambda verifier: time_function(lambda: verifier.verify("copy-0", file), 9), 7),
        "Warm `identify`, Python": (lambda verifier: time_function(lambda: verifier.identify(file), 9), 7),
        "Warm `identify`, HTTP": (time_request, 1),
        "One more enrollment, Python": (time_enrollment, 3),
    }
    with contextlib.ExitStack() as stack:
        verifiers = [stack.enter_context(Verifier(store)) for store in stores]
        rows = [
            [job, *map(format_seconds, time_interleaved({v: partial(timer, v) for v in verifiers}, rounds).values())]
            for job, (timer, rounds) in jobs.items()
        ]
    kilobytes = stores[-1].stat().st_size / PROFILE_COUNTS[-1] / 1000
    return [
        f"SQLite stores with copies of {SPEAKER_COUNT} profiles of {kilobytes:.0f} kB, and a recording of 2.5 s. The "
        "first `identify` of a process reads every speaker's embedding. Warm times are medians on one recording, so "
        "its shortlist is cached.",
        format_table(["", *(f"{count:,} profiles" for count in PROFILE_COUNTS)], rows),
    ]

"""The inputs and timers that the sections of the speed benchmark share."""

import itertools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

from speakerver.audio import SAMPLE_RATE

SPEAKERVER_COMMAND = str(Path(sys.executable).with_name("speakerver"))
SETS = ("digits", "an4", "months", "audiobooks", "telephone", "fsdd")

# A child's peak memory starts from its parent's, so a small process does the measuring.
_MEASURING_PROGRAM = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.run(sys.argv[1:]).returncode
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print("\\n", time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, end="")
sys.exit(status)
"""

type Timer = Callable[[], float]  # runs a job, and returns its seconds


@dataclass(frozen=True)
class BenchmarkConfig:
    speech_directory: Path
    working_directory: Path
    peer_python: str
    campplus_file: str

    def link_speakers(self, count: int, part: str = "enroll") -> Path:
        """Return a directory of `count` speakers, from `SETS` in order. If those have fewer, they are repeated."""
        directory = self.working_directory / f"{part}-{count}"
        if not directory.exists():
            directory.mkdir()
            sources = [path for name in SETS for path in sorted(self.speech_directory.glob(f"{name}/{part}/*"))]
            for index, source in enumerate(itertools.islice(itertools.cycle(sources), count)):
                (directory / f"speaker-{index}").symlink_to(source)
        return directory

    def list_tests(self, pattern: str = "*") -> list[Path]:
        """Return the test recordings of the speakers of `digits` whose names match `pattern`."""
        return sorted(self.speech_directory.glob(f"digits/test/{pattern}/*"))

    def write_recording(self, seconds: float, speaker_pattern: str = "s01") -> Path:
        """Return a WAV file of `seconds`, joined from the test recordings of the matching speakers of `digits`."""
        file = self.working_directory / f"{seconds}-{speaker_pattern.encode().hex()}.wav"
        speech = np.concatenate([soundfile.read(test, dtype="int16")[0] for test in self.list_tests(speaker_pattern)])
        soundfile.write(file, np.resize(speech, int(seconds * SAMPLE_RATE)), SAMPLE_RATE)
        return file


class CommandRun(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_megabytes: float
    output: str


def measure_command(
    *arguments: object, variables: Mapping[str, str] | None = None, directory: Path | None = None
) -> CommandRun:
    """Run a process in `directory`. Exit status 1, as for a rejection, is allowed."""
    command = [sys.executable, "-S", "-c", _MEASURING_PROGRAM, *map(str, arguments)]
    environment = {**os.environ, **(variables or {})}
    completed = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=directory)
    if completed.returncode > 1 or "Traceback" in completed.stderr:
        raise SystemExit(f"{arguments} exited {completed.returncode}: {completed.stderr[-400:]}")
    output, _, usage = completed.stdout.rpartition("\n")
    return CommandRun(*map(float, usage.split()), output)


def time_command(*arguments: object) -> float:
    return measure_command(SPEAKERVER_COMMAND, *arguments).seconds


def time_function(function: Callable[[], object], repeats: int = 1) -> float:
    """Return the median wall time of `repeats` calls of `function`."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def time_interleaved[Key](timers: Mapping[Key, Timer], round_count: int) -> dict[Key, float]:
    """Return each timer's median. They take turns, so that drift in the machine's speed affects all equally."""
    rounds = [[timer() for timer in timers.values()] for _ in range(round_count)]
    return dict(zip(timers, np.median(rounds, 0).tolist(), strict=True))


def format_seconds(value: float | None) -> str:
    return "" if value is None else f"{value:.2f} s" if value >= 0.1 else f"{1000 * value:.1f} ms"

"""Time enrollment, verification and scoring with both models, beside CAM++ and Resemblyzer."""

import contextlib
import itertools
import os
import subprocess
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from service_process import Service, run_service
from speed.timing import (
    BenchmarkConfig,
    Timer,
    format_seconds,
    measure_command,
    time_command,
    time_function,
    time_interleaved,
)

from speakerver import Verifier
from speakerver.evaluation.report.markdown import format_table

MODELS, PEERS = ("small", "large"), ("CAM++", "Resemblyzer")
ROUND_COUNTS = {3: 3, 30: 3, 300: 1}  # by the number of speakers
RECORDING_SECONDS = (2.5, 25)
CLAIM = "speaker-0"

# Resemblyzer is faster on one thread, and its checkpoint has a format that `weights_only` cannot load.
_PEER_VARIABLES = {"CAM++": {}, "Resemblyzer": {"OMP_NUM_THREADS": "1", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"}}
_WARM_REPEATS, _WARM_ROUNDS, _PROCESS_ROUNDS = 5, 7, 7
# For each file name on its standard input, it prints the median time to read and embed that file.
_WARM_PEER_PROGRAM = f"""
import contextlib, runpy, statistics, sys, timeit, soundfile
peer = runpy.run_path(sys.argv[1])
with contextlib.redirect_stdout(sys.stderr):
    encode = peer["resemblyzer_encoder"]() if sys.argv[2] == "resemblyzer" else peer["onnx_encoder"](sys.argv[2])
for line in sys.stdin:
    embed_file = lambda: encode(soundfile.read(line.strip(), dtype="float32")[0])
    print(statistics.median(timeit.repeat(embed_file, number=1, repeat={_WARM_REPEATS})), flush=True)
"""

type Row = dict[str, float]  # seconds, by the name of a model or a peer


class Comparison:
    def __init__(self, config: BenchmarkConfig) -> None:
        self._config, self._script = config, config.speech_directory.parent / "bench/peer.py"
        self._networks = {"CAM++": config.campplus_file, "Resemblyzer": "resemblyzer"}
        self._store_numbers = itertools.count()
        self._stores: dict[tuple[str, int], Path] = {}  # the latest, by system and number of speakers

    def compare_enrollment(self, speaker_count: int) -> Row:
        directory = self._config.link_speakers(speaker_count)

        def time_enrollment(system: str) -> float:
            store = self._config.working_directory / f"{next(self._store_numbers)}.db"
            self._stores[system, speaker_count] = store
            options = ["--model", system, "--encoder", self._config.campplus_file] if system == "large" else []
            return self._time_process(system, "enroll", directory, "--store", store, *options)

        return self._compare_processes(time_enrollment, ROUND_COUNTS[speaker_count])

    def compare_scoring(self, speaker_count: int, recording_count: int) -> tuple[int, Row]:
        """Return the number of trials, and the times. Speakers whose enrollment was refused have no trials."""
        trials, scores = self._config.working_directory / "trials", self._config.working_directory / "scores"
        tests = self._config.list_tests()
        files = tests[:: len(tests) // recording_count][:recording_count]
        names = set.intersection(*(_list_speakers(self._stores[model, speaker_count]) for model in MODELS))
        trials.write_text("".join(f"{name} {file}\n" for name in sorted(names) for file in files))

        def time_scoring(system: str) -> float:
            scores.unlink(missing_ok=True)
            store = self._stores[system, speaker_count]
            return self._time_process(system, "score", trials, "--store", store, "--out", scores)

        return len(names) * len(files), self._compare_processes(time_scoring, ROUND_COUNTS[speaker_count])

    def compare_verify_processes(self, file: Path) -> Row:
        def time_verification(system: str) -> float:
            return self._time_process(system, "verify", CLAIM, file, "--store", self._stores[system, 30])

        return self._compare_processes(time_verification, _PROCESS_ROUNDS)

    def compare_warm_verification(self, files: list[Path]) -> Iterator[tuple[Row, Row]]:
        """Yield the times of Python and of HTTP for each of `files`. Both rows have the peers' times."""
        with contextlib.ExitStack() as stack:
            stores = {model: self._stores[model, 30] for model in MODELS}
            verifiers = {model: stack.enter_context(Verifier(store)) for model, store in stores.items()}
            services = {
                model: stack.enter_context(run_service(store, "--allow-replay")) for model, store in stores.items()
            }
            processes = {peer: stack.enter_context(self._start_warm_peer(peer)) for peer in PEERS}
            for file in files:
                timers: dict[str, Timer] = {peer: partial(_time_warm_peer, processes[peer], file) for peer in PEERS}
                for model in MODELS:
                    timers[model] = partial(time_function, partial(verifiers[model].verify, CLAIM, file), _WARM_REPEATS)
                    timers[f"{model} HTTP"] = partial(_time_request, services[model], file)
                row = time_interleaved(timers, _WARM_ROUNDS)
                yield row, row | {model: row[f"{model} HTTP"] for model in MODELS}

    def _compare_processes(self, time_system: Callable[[str], float], round_count: int) -> Row:
        timers = {system: partial(time_system, system) for system in (*MODELS, "CAM++")}
        row = time_interleaved(timers, round_count) | {"Resemblyzer": time_system("Resemblyzer")}
        print(row, flush=True)
        return row

    def _time_process(self, system: str, *arguments: object) -> float:
        if system in MODELS:
            return time_command(*arguments)
        command = self._config.peer_python, self._script, self._networks[system], *arguments
        return measure_command(*command, variables=_PEER_VARIABLES[system]).seconds

    def _start_warm_peer(self, peer: str) -> subprocess.Popen[str]:
        command = [self._config.peer_python, "-c", _WARM_PEER_PROGRAM, str(self._script), self._networks[peer]]
        variables = os.environ | _PEER_VARIABLES[peer]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=variables)


def _list_speakers(store: Path) -> set[str]:
    with Verifier(store) as verifier:
        return {info.name for info in verifier.speakers()}


def _time_warm_peer(process: subprocess.Popen[str], file: Path) -> float:
    assert process.stdin and process.stdout
    print(file, file=process.stdin, flush=True)
    return float(process.stdout.readline())


def _time_request(service: Service, file: Path) -> float:
    with service.create_client() as client:
        return time_function(lambda: client.post("/verify", {"speaker": CLAIM}, [file.read_bytes()]), _WARM_REPEATS)


def _format_row(job: str, row: Row) -> list[str]:
    fastest = min(row[peer] for peer in PEERS)
    speedups = [f"{seconds / row[model]:.1f}" for seconds in (row["CAM++"], fastest) for model in MODELS]
    return [job, *(format_seconds(row[system]) for system in (*MODELS, *PEERS)), *speedups]


def measure_section(config: BenchmarkConfig) -> list[str]:
    comparison, files = Comparison(config), [config.write_recording(seconds) for seconds in RECORDING_SECONDS]
    time_command("enroll", files[0], "--speaker", CLAIM, "--store", config.working_directory / "warm-up.db")
    rows = {f"Enroll {count} speakers": comparison.compare_enrollment(count) for count in ROUND_COUNTS}
    for seconds, file in zip(RECORDING_SECONDS, files, strict=True):
        rows[f"Verify {seconds} s"] = comparison.compare_verify_processes(file)
    for seconds, (python, http) in zip(RECORDING_SECONDS, comparison.compare_warm_verification(files), strict=True):
        rows |= {f"Verify {seconds} s, warm, Python": python, f"Verify {seconds} s, warm, HTTP": http}
    for speaker_count, recording_count in ((30, 50), (300, 500)):
        trial_count, row = comparison.compare_scoring(speaker_count, recording_count)
        rows[f"Score {trial_count:,} trials on {recording_count} files"] = row
    speedups = [f"`{model}` against {peer}" for peer in ("CAM++", "the faster peer") for model in MODELS]
    return [
        "Wall time of the whole process, unless a row says warm. The systems take turns, and each time is a median of "
        "three or more runs; jobs with 300 speakers, and Resemblyzer's processes, ran once. CAM++ runs on ONNX Runtime "
        "with both cores. A peer only averages and compares embeddings, and its warm time is that of reading and "
        "embedding a file. The first 30 speakers are those of `digits`; the 300 are the 214 of all sets, some twice. "
        "The last four columns say how many times as fast a model is.",
        format_table(
            ["", *(f"`{model}`" for model in MODELS), *PEERS, *speedups], itertools.starmap(_format_row, rows.items())
        ),
    ]

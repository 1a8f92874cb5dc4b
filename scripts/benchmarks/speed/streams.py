"""Load-test `speakerver serve` with concurrent real-time streams of speech."""

import asyncio
import contextlib
import gc
import itertools
import json
import secrets
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import uvloop
from recorded_callers import SPEAKER_COUNT, copy_profiles, enroll_callers, insert_challenge, read_callers
from service_process import Service, run_service
from speed.timing import BenchmarkConfig
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed
from websockets.frames import Frame, Opcode

from speakerver import Verdict, Verifier
from speakerver.audio import MAX_STREAM_SECONDS, SAMPLE_RATE
from speakerver.audio.waveform import DecodeOptions
from speakerver.evaluation.report.markdown import format_table
from speakerver.models.model import Model
from speakerver.store.profiles import Store

FRAME_SECONDS = 0.02  # as on a telephone
STREAM_COUNT = 200
LIGHTER_LOADS = (9, 48, 99)  # streams
LOAD_SECONDS = 40  # of the main run; the others are shorter
RAMP_SECONDS = 4
WINDOW_SECONDS = 5


@dataclass
class CallScript:
    """The audio frames of one call, with the verdict and the CPU time that the Python API gives for them."""

    speaker: str
    prompt: str | None
    frames: list[bytes]  # serialized WebSocket frames
    verdict_frame_index: int
    verdict: Verdict
    cpu_seconds: list[float]  # of each frame up to the verdict


def create_script(
    verifier: Verifier, speaker: str, samples: np.ndarray, prompt: str | None = None, far: float = 0.01
) -> CallScript:
    pcm = (np.resize(samples, MAX_STREAM_SECONDS * SAMPLE_RATE).clip(-1, 1) * 32767).astype("<i2")
    chunks = [chunk.tobytes() for chunk in pcm.reshape(-1, int(FRAME_SECONDS * SAMPLE_RATE))]
    stream, costs = verifier.stream(speaker, sample_rate=SAMPLE_RATE, encoding="s16le", prompt=prompt, far=far), []
    for chunk in chunks:
        start = time.thread_time()
        verdict = stream.feed(chunk)
        costs.append(time.thread_time() - start)
        if verdict is not None:
            break
    # A client keeps sending audio until the verdict arrives.
    frames = [Frame(Opcode.BINARY, chunk).serialize(mask=True) for chunk in chunks[: len(costs) + 250]]
    return CallScript(speaker, prompt, frames, len(costs) - 1, stream.finish(), costs)


def disable_early_rejection(model: Model) -> Model:
    rule = model.calibration.sequential
    return model.with_calibration(replace(model.calibration, sequential=replace(rule, gaps=[None] * len(rule.gaps))))


def create_scripts(
    verifier: Verifier, full_length_verifier: Verifier, speech_directory: Path
) -> dict[str, list[CallScript]]:
    enroll_callers(verifier, speech_directory)
    enrolled, tests = read_callers(speech_directory, "enroll"), read_callers(speech_directory, "test")
    waveforms = [[*map(DecodeOptions().load, recordings)] for recordings in tests.values()]
    noise, scripts = np.random.default_rng(0).normal(0, 3e-4, MAX_STREAM_SECONDS * SAMPLE_RATE), defaultdict(list)
    for speaker_index, (name, recordings) in enumerate(tests.items()):
        target_waveforms, voice_only_name = waveforms[speaker_index], f"{name} by voice alone"
        verifier.enroll(voice_only_name, list(enrolled[name]))
        scripts["impostor"].append(
            create_script(verifier, voice_only_name, np.concatenate(waveforms[speaker_index - 1]))
        )
        full_length_verifier.enroll(voice_only_name, list(enrolled[name]))
        scripts["undecided"].append(
            create_script(full_length_verifier, voice_only_name, np.concatenate(target_waveforms), far=1e-30)
        )
        scripts["silent"].append(create_script(verifier, voice_only_name, noise))
        for index, digits in enumerate([*recordings.values()][:4]):
            scripts["target"].append(create_script(verifier, voice_only_name, np.concatenate(target_waveforms[index:])))
            scripts["prompted"].append(create_script(verifier, name, np.append(target_waveforms[index], noise), digits))
    return scripts


type Call = tuple[CallScript, dict[str, object]]  # with its first message


def plan_calls(
    source: Path, store: Path, scripts: Sequence[CallScript], stream_count: int, seconds: float
) -> Iterator[Call]:
    """Return enough calls to fill `stream_count` streams. Each claims a new copy of a profile, so none is a replay."""
    mean_seconds = FRAME_SECONDS * np.mean([script.verdict_frame_index for script in scripts])
    count = int(stream_count * (2 + seconds / mean_seconds)) + len(scripts)
    claims = {secrets.token_hex(8): script for script in itertools.islice(itertools.cycle(scripts), count)}
    copy_profiles(source, store, {name: script.speaker for name, script in claims.items()})
    calls = []
    with Store(store) as open_store:
        for name, script in claims.items():
            challenge = script.prompt and insert_challenge(open_store, name, script.prompt)
            calls.append((script, {"speaker": name, "challenge": challenge, "sample_rate": SAMPLE_RATE}))
    return iter(calls)


@dataclass
class LoadResult:
    name: str
    latencies: list[float] = field(default_factory=list)
    outcomes: Counter[str] = field(default_factory=Counter)
    frame_count: int = 0
    mean_stream_count: float = 0.0  # computed from the duration of the audio sent
    cores: Sequence[float] = ()
    megabytes: float = 0.0

    @property
    def error_count(self) -> int:
        return sum(
            count for outcome, count in self.outcomes.items() if outcome not in ("accept", "reject", "no-decision")
        )

    def compute_latency_ms(self, quantile: float) -> float:
        return 1000 * float(np.quantile(self.latencies, quantile))


async def make_call(service: Service, call: Call, run: LoadResult) -> None:
    script, first_message = call
    loop = asyncio.get_running_loop()
    options = {"proxy": None, "compression": None, "ping_interval": None, "open_timeout": None}
    async with connect(service.stream_url, additional_headers=service.get_headers("verify"), **options) as socket:
        with contextlib.suppress(ConnectionClosed):  # a busy service has already sent its refusal
            await socket.send(json.dumps(first_message))
        start, sent_count = time.perf_counter(), 0

        def send_frame() -> None:
            nonlocal sent_count, timer
            if sent_count < len(script.frames) and socket.close_code is None and not socket.transport.is_closing():
                socket.transport.write(script.frames[sent_count])
                sent_count, run.frame_count = sent_count + 1, run.frame_count + 1
                timer = loop.call_later(start + sent_count * FRAME_SECONDS - time.perf_counter(), send_frame)

        timer = loop.call_soon(send_frame)
        try:
            while (message := json.loads(await socket.recv()))["type"] == "progress":
                pass
        finally:
            timer.cancel()
        if message["type"] == "error":
            run.outcomes[message["error"]] += 1
            await asyncio.sleep(message.get("retry_after", 0))
        elif (message["code"], message["speech_seconds"]) != (script.verdict.code, script.verdict.speech_seconds):
            run.outcomes["differs from the Python API"] += 1
        else:
            run.outcomes[message["decision"]] += 1
            run.latencies.append(time.perf_counter() - start - script.verdict_frame_index * FRAME_SECONDS)


async def run_load(service: Service, name: str, channels: list[Iterator[Call]], seconds: float) -> LoadResult:
    """Run the calls of each of `channels` back to back, all channels concurrently, and cancel them after `seconds`."""
    run = LoadResult(name)

    async def run_calls(index: int, calls: Iterator[Call]) -> None:
        await asyncio.sleep(RAMP_SECONDS * index / len(channels))
        for call in calls:
            await make_call(service, call, run)

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(run_calls(*item)) for item in enumerate(channels)]
        await asyncio.sleep(RAMP_SECONDS)
        start, start_frame_count, cpu = time.perf_counter(), run.frame_count, service.measure_cpu_seconds()
        await asyncio.sleep(seconds - RAMP_SECONDS)
        elapsed_seconds = time.perf_counter() - start
        run.mean_stream_count, run.cores = (
            (run.frame_count - start_frame_count) * FRAME_SECONDS / elapsed_seconds,
            (service.measure_cpu_seconds() - cpu) / elapsed_seconds,
        )
        run.megabytes = service.measure_memory_mb()
        for task in tasks:
            task.cancel()
    return run


def compute_window_costs(scripts: Sequence[CallScript]) -> list[float]:
    """Return the mean CPU milliseconds per second of audio, for each window that at least three streams complete."""
    size, costs = int(WINDOW_SECONDS / FRAME_SECONDS), []
    for start in itertools.count(0, size):
        cpu_seconds = [
            sum(script.cpu_seconds[start : start + size])
            for script in scripts
            if script.verdict_frame_index >= start + size
        ]
        if len(cpu_seconds) < 3:
            break
        costs.append(1000 * float(np.mean(cpu_seconds)) / WINDOW_SECONDS)
    return costs


def compute_cost_growth(costs: Sequence[float]) -> float:
    """Return the mean of the second half of `costs`, divided by the mean of the first half."""
    return float(np.mean(costs[len(costs) // 2 :]) / np.mean(costs[: len(costs) // 2]))


def run_benchmark(
    speech_directory: Path, stream_count: int, seconds: float
) -> tuple[list[LoadResult], dict[str, list[CallScript]]]:
    loads = [
        *(("All three kinds", ("target", "impostor", "prompted"), count, seconds / 2) for count in LIGHTER_LOADS),
        ("Targets and impostors", ("target", "impostor"), stream_count, seconds),
        ("Prompted targets", ("prompted",), stream_count, seconds / 2),
    ]
    runs = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        source, store = Path(temporary_directory, "source.db"), Path(temporary_directory, "store.db")
        model = disable_early_rejection(Model.load("small"))
        with (
            Verifier(source) as verifier,
            Verifier(Path(temporary_directory, "no-early-rejection.db"), model) as full_length_verifier,
        ):
            scripts = create_scripts(verifier, full_length_verifier, speech_directory)
        copy_profiles(source, store, {"first": scripts["target"][0].speaker})  # a service loads its models at the start
        # Most of these streams are meant to be rejected, which would suspend the key.
        with run_service(store, "--max-key-failures", "1000000") as service:
            for name, kinds, count, duration in loads:
                calls = [plan_calls(source, store, scripts[kind], count // len(kinds), duration) for kind in kinds]
                gc.freeze()  # a pause of the load generator would count as the service's
                runs.append(uvloop.run(run_load(service, name, calls * (count // len(kinds)), duration)))
    return runs, scripts


def measure_section(config: BenchmarkConfig) -> list[str]:
    runs, scripts = run_benchmark(config.speech_directory, STREAM_COUNT, LOAD_SECONDS)
    costs = {"Speech that stays undecided": scripts["undecided"], "Silence": scripts["silent"]}
    costs = {name: compute_window_costs(group) for name, group in costs.items()}
    cost_growth = max(map(compute_cost_growth, costs.values()))
    lengths = {
        kind: FRAME_SECONDS * np.mean([script.verdict_frame_index for script in group])
        for kind, group in scripts.items()
    }
    window_count = max(map(len, costs.values()))
    return [
        "The service has its default options and a SQLite store, and shares its cores with the load generator. Calls "
        f"send 16 kHz PCM in real time, in frames of {1000 * FRAME_SECONDS:g} ms, and each is followed at once by "
        "another on a new connection. Each claims a new copy of a profile, which no "
        "worker has in memory. Latency runs from when the deciding frame was due to be sent until the verdict has "
        "arrived; the Python API tells beforehand which frame that is, and the verdict.",
        f"The streams are divided equally among the kinds of call. Those of {SPEAKER_COUNT} targets of `digits` last "
        f"{lengths['target']:.1f} s on average. Impostors keep talking until they are rejected, for "
        f"{lengths['impostor']:.0f} s. Prompted targets answer a challenge, in "
        f"{lengths['prompted']:.1f} s; the challenges are put into the store to match their recordings.",
        f"Refusals, errors and changed verdicts: {sum(run.error_count for run in runs)}. A second of audio costs "
        f"{cost_growth:.2f} times as much in a stream's second half as in its first.",
        format_table(
            ["Calls", "Streams", "Median ms", "p99 ms", "Slowest ms", "Outcomes"],
            [
                [
                    *(
                        run.name,
                        f"{run.mean_stream_count:.0f}",
                        *(f"{run.compute_latency_ms(quantile):.1f}" for quantile in (0.5, 0.99, 1)),
                    ),
                    ", ".join(f"{count:,} {outcome}" for outcome, count in run.outcomes.most_common()),
                ]
                for run in runs
            ],
        ),
        "Busy cores, and the resident memory of the service's processes:",
        format_table(
            ["Calls", "Streams", "HTTP process", "Workers", "Load generator", "Memory, MB"],
            [
                [
                    run.name,
                    f"{run.mean_stream_count:.0f}",
                    *(f"{cores:.2f}" for cores in run.cores),
                    f"{run.megabytes:.0f}",
                ]
                for run in runs
            ],
        ),
        "Milliseconds of CPU for each second of audio as a stream goes on, in the Python API. To last, the "
        "speech is that of targets at a false-accept rate that nobody can pass, with early rejection off:",
        format_table(
            ["Until second", *(str(WINDOW_SECONDS * (index + 1)) for index in range(window_count))],
            [
                [name, *(f"{cost:.2f}" for cost in row), *[""] * (window_count - len(row))]
                for name, row in costs.items()
            ],
        ),
    ]

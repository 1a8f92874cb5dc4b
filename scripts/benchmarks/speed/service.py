"""Load-test `speakerver serve` with challenges and verifications."""

import contextlib
import io
import itertools
import random
import secrets
import sys
import threading
import time
import wave
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from http.client import HTTPException
from pathlib import Path

import numpy as np
import psutil
import soundfile
from postgres_server import run_postgres_server
from recorded_callers import SPEAKER_COUNT, copy_profiles, enroll_callers, insert_challenge, read_callers
from service_process import Service, run_service, sum_cpu_seconds
from speed.timing import BenchmarkConfig

from speakerver import Verifier
from speakerver.audio import SAMPLE_RATE
from speakerver.evaluation.report.markdown import format_table
from speakerver.prompts import DIGITS
from speakerver.store.profiles import Store

sys.path.append(str(Path(__file__).parents[2]))
from make_demo_voices import VOICES, synthesize_digits

RECORDING_SECONDS = 2.5
CONNECTIONS = 8
REQUEST_COUNT = 3000  # verifications at full load, on each engine
LARGE_PROFILE_COUNT = 100_000
_WORDS_PER_MINUTE = 185  # words per minute, at which six digits fill the recording
_ALLOW_REPLAY = "--allow-replay"  # spliced strings would otherwise be rejected as replays


class Voice:
    """Synthesizes any digit string quickly, by concatenating precomputed digits."""

    def __init__(self, name: str) -> None:
        rng = np.random.default_rng(0)
        self.name, self._words = name, {}
        for digit in DIGITS:
            word = synthesize_digits(digit, *VOICES[name][:2], _WORDS_PER_MINUTE, rng)
            first, *_, last = np.flatnonzero(np.abs(word) > 0.003)
            self._words[digit] = (word[first:last] * 32767).astype(np.int16).tobytes()

    def synthesize_wav(self, digits: str) -> bytes:
        samples, file = b"".join(self._words[digit] for digit in digits), io.BytesIO()
        padded = samples.ljust(2 * int(RECORDING_SECONDS * SAMPLE_RATE), b"\0")
        with wave.open(file, "wb") as writer:
            writer.setparams((1, 2, SAMPLE_RATE, len(padded) // 2, "NONE", ""))
            writer.writeframes(padded)
        return file.getvalue()

    def answer_challenge(self, issued: dict[str, str]) -> tuple[str, bytes]:
        return issued["challenge"], self.synthesize_wav(issued["digits"])


@dataclass(frozen=True)
class Recording:
    """Real speech. It ignores the issued challenge, and uses one with its own digits from the store."""

    challenge: str
    wav: bytes

    def answer_challenge(self, issued: dict[str, str]) -> tuple[str, bytes]:
        return self.challenge, self.wav


@dataclass
class Run:
    seconds: float = 0.0
    latencies: list[float] = field(default_factory=list)
    lengths: list[float] = field(default_factory=list)
    outcomes: list[str] = field(default_factory=list)

    def merge_run(self, other: Run) -> None:
        self.seconds += other.seconds
        self.latencies += other.latencies
        self.lengths += other.lengths
        self.outcomes += other.outcomes

    @property
    def rate(self) -> float:
        return len(self.outcomes) / self.seconds

    def compute_latency_ms(self, quantile: float) -> float:
        return 1000 * float(np.quantile(self.latencies, quantile))

    def to_row(self, name: str) -> list[str]:
        milliseconds = [f"{self.compute_latency_ms(quantile):.1f}" for quantile in (0.5, 0.99, 1)]
        outcomes = ", ".join(f"{count:,} {outcome}" for outcome, count in Counter(self.outcomes).most_common())
        return [name, f"{self.rate:.0f}", *milliseconds, outcomes]


type Claimant = tuple[str, Voice | Recording]  # a speaker's name, and the source of their audio


def generate_load(
    service: Service,
    claimants: Iterator[Claimant],
    count: int,
    rate: float | None = None,
    connection_count: int = CONNECTIONS,
) -> Run:
    """Run `count` verifications at `rate` per second, or as fast as possible. A late start counts as latency."""
    run, counter, start = Run(), itertools.count(), time.perf_counter()

    def run_client(_: int) -> None:
        with service.create_client("verify") as client:
            while (index := next(counter)) < count:
                due = start + index / rate if rate else time.perf_counter()
                if (delay := due - time.perf_counter()) > 0:
                    time.sleep(delay)
                name, voice = next(claimants)
                try:
                    challenge, audio = voice.answer_challenge(client.post("/challenges", {"speaker": name}))
                    response = client.post("/verify", {"speaker": name, "challenge": challenge}, [audio])
                    run.outcomes.append(response["decision"])
                    run.lengths.append(len(audio) / 2 / SAMPLE_RATE)
                except HTTPException, OSError:
                    run.outcomes.append("error")
                run.latencies.append(time.perf_counter() - due)

    with ThreadPoolExecutor(connection_count) as pool:
        list(pool.map(run_client, range(connection_count)))
    run.seconds = time.perf_counter() - start
    return run


def cycle_voices(voices: list[Voice]) -> Iterator[Claimant]:
    return itertools.cycle([(voice.name, voice) for voice in voices])


def enroll_voice(service: Service, voice: Voice) -> None:
    rng = np.random.default_rng(0)
    texts = ["".join(string) for _ in range(3) for string in rng.permutation(list(DIGITS)).reshape(2, 5)]
    with service.create_client() as client:
        client.post(
            "/speakers", {"speaker": voice.name, "text": texts, "replace": "true"}, map(voice.synthesize_wav, texts)
        )


def generate_load_during_enrollment(service: Service, voices: list[Voice], count: int, rate: float) -> tuple[Run, int]:
    finished = threading.Event()

    def enroll_repeatedly() -> int:
        enrollment_count = 0
        while not finished.is_set():
            enroll_voice(service, voices[0])
            enrollment_count += 1
        return enrollment_count

    with ThreadPoolExecutor(1) as pool:
        enrollments = pool.submit(enroll_repeatedly)
        try:
            run = generate_load(service, cycle_voices(voices[1:]), count, rate)
        finally:
            finished.set()
    return run, enrollments.result()


def create_unique_claims(
    speech: Path, source: Path, store: Path | str, count: int, max_claims: int | None
) -> Iterator[Claimant]:
    """Return claims on new copies of real speakers' profiles. Each gets `max_claims` recordings, or all."""
    callers, wavs = read_callers(speech, "test"), {}
    for file in itertools.chain(*callers.values()):
        soundfile.write(wav := io.BytesIO(), *soundfile.read(file, dtype="int16"), format="WAV")
        wavs[file] = wav.getvalue()
    originals: dict[str, str] = {}
    plan: list[tuple[str, Path, str]] = []
    while len(plan) < count:
        # The group is large enough that no profile has two concurrent claims.
        group = {secrets.token_hex(8): name for name in [*callers] * 2}
        claims_by_copy = [
            [(copy, *item) for item in callers[name].items()][:max_claims] for copy, name in group.items()
        ]
        originals |= group
        plan += itertools.chain(*zip(*claims_by_copy, strict=False))
    copy_profiles(source, store, originals)
    with Store(store) as opened_store, opened_store.state.database.open_transaction():
        return iter(
            [(name, Recording(insert_challenge(opened_store, name, text), wavs[file])) for name, file, text in plan]
        )


@dataclass
class Engine:
    """A service on one store engine, with its claimants and its measurements."""

    name: str
    service: Service
    claimants: Iterator[Claimant]
    database: int | None = None  # the server's process id
    full: Run = field(default_factory=Run)
    half: Run = field(default_factory=Run)
    cpu: np.ndarray = field(default_factory=lambda: np.zeros(4))
    memory: list[float] = field(default_factory=list)

    def measure_cpu_seconds(self) -> np.ndarray:
        postgres = [psutil.Process(self.database), *psutil.Process(self.database).children()] if self.database else []
        return np.append(self.service.measure_cpu_seconds(), sum_cpu_seconds(postgres))

    def measure_full_load(self, count: int) -> None:
        before = self.measure_cpu_seconds()
        self.full.merge_run(generate_load(self.service, self.claimants, count))
        self.cpu += self.measure_cpu_seconds() - before
        self.memory.append(self.service.measure_memory_mb())


def compare_engines(
    speech: Path, directory: Path, voices: list[Voice], requests: int
) -> tuple[list[Engine], dict[str, Run]]:
    """Measure the engines in interleaved rounds, so that drift in the machine's speed affects all equally."""
    batch_size, source = requests // 10, directory / "callers.db"
    with Verifier(source) as verifier:
        enroll_callers(verifier, speech)
    with contextlib.ExitStack() as stack:
        postgres, engines = stack.enter_context(run_postgres_server()), []
        configurations: list[tuple[str, Path | str, int | None, int | None]] = [
            ("SQLite", directory / "returning.db", None, None),
            ("PostgreSQL", postgres.create_database(), None, postgres.pid),
            ("SQLite, each speaker once", directory / "once.db", 1, None),
        ]
        for name, store, max_claims, database in configurations:
            service = stack.enter_context(run_service(store))
            engines.append(
                Engine(
                    name, service, create_unique_claims(speech, source, store, 13 * batch_size, max_claims), database
                )
            )
        spliced = stack.enter_context(run_service(directory / "store.db", _ALLOW_REPLAY))
        for voice in voices:
            enroll_voice(spliced, voice)
        engines.append(Engine(f"SQLite, `{_ALLOW_REPLAY}`", spliced, cycle_voices(voices)))
        for engine in engines:
            generate_load(engine.service, engine.claimants, batch_size)
        for _, engine in itertools.product(range(10), engines):
            engine.measure_full_load(batch_size)
        runs = {f"{engine.name}: as fast as it answers": engine.full for engine in engines}
        for engine in engines[:2]:
            engine.half = generate_load(engine.service, engine.claimants, 2 * batch_size, engine.full.rate / 2)
            runs[f"{engine.name}: half that"] = engine.half
        busy, enrollments = generate_load_during_enrollment(spliced, voices, batch_size, engines[-1].full.rate / 2)
    return engines, runs | {f"SQLite, `{_ALLOW_REPLAY}`: half, during {enrollments} enrollments": busy}


def clone_profiles(source: Path, target: Path, voices: list[Voice], count: int) -> list[Claimant]:
    """Fill a store with copies of the voices' profiles, under other names."""
    claimants = [(f"speaker {index}", voices[index % len(voices)]) for index in range(count)]
    copy_profiles(source, target, {name: voice.name for name, voice in claimants})
    return [*claimants]


def compare_sizes(directory: Path, voices: list[Voice], profiles: int, requests: int) -> tuple[Run, Run, float]:
    """Verify sequentially in stores of 10 and of `profiles` profiles. Return both runs, and the kB per profile.

    In the large store each claim is for a different speaker, so no worker has the profile cached.
    """
    stores = [directory / "small.db", directory / "large.db"]
    few, many = (
        clone_profiles(directory / "store.db", *pair) for pair in zip(stores, [voices] * 2, (10, profiles), strict=True)
    )
    random.Random(0).shuffle(many)
    runs, claimants = (Run(), Run()), (itertools.cycle(few), itertools.cycle(many))
    with run_service(stores[0], _ALLOW_REPLAY) as small, run_service(stores[1], _ALLOW_REPLAY) as large:
        for round_index in range(11):
            for service, run, store_claimants in zip((small, large), runs, claimants, strict=True):
                measured = generate_load(service, store_claimants, requests // 10, connection_count=1)
                if round_index:  # the first round is a warm-up
                    run.merge_run(measured)
    return *runs, (stores[1].stat().st_size - stores[0].stat().st_size) / (profiles - 10) / 1000


def measure_section(config: BenchmarkConfig) -> list[str]:
    voices = [Voice(name) for name in VOICES]
    directory = config.working_directory
    engines, runs = compare_engines(config.speech_directory, directory, voices, REQUEST_COUNT)
    small, large, kilobytes = compare_sizes(directory, voices, LARGE_PROFILE_COUNT, REQUEST_COUNT // 5)
    with run_service(directory / "store.db") as service:
        refused = generate_load(service, cycle_voices(voices), 4 * len(voices), connection_count=1)
    runs[f"SQLite, `{_ALLOW_REPLAY}`: one at a time, 10 profiles"] = small
    runs[f"SQLite, `{_ALLOW_REPLAY}`: one at a time, {LARGE_PROFILE_COUNT:,} profiles"] = large
    runs["SQLite: one at a time, spliced answers"] = refused

    sqlite, _, _, spliced = engines
    outcomes = [outcome for run in runs.values() for outcome in run.outcomes]
    errors, growth = outcomes.count("error"), spliced.memory[-1] - spliced.memory[0]
    return [
        "One verification is two requests: a challenge, and a 16 kHz WAV file that answers one. It includes every "
        "check, the lockout rules, the audit log and the request log. Latency runs from when the challenge was due "
        f"until the decision arrives, over {CONNECTIONS} keep-alive connections. The load generator shares the cores, "
        "and so does PostgreSQL, which has its default settings and is reached over loopback.",
        f"The service has its default options, replay check included, unless a row says otherwise. {SPEAKER_COUNT} "
        f"speakers of `digits` call, with real four-digit strings of {np.mean(sqlite.full.lengths):.2f} s on average. "
        "A recording cannot say random digits, so each answers a challenge that was put into the store for it. Their "
        "profiles are copied, and a copy receives each of its speaker's test recordings once; under "
        '"each speaker once" it receives only one, so that no worker ever has the profile cached.',
        f"The rows with `{_ALLOW_REPLAY}` need one speaker to answer hundreds of times. They say the six digits "
        f"that were issued, spliced from the enrollment of one of {len(voices)} synthetic voices "
        f"({np.mean(spliced.full.lengths):.2f} s on average), which the defaults refuse, as the last row shows.",
        f"Errors: {errors} in {len(outcomes):,} verifications. "
        f"With six speakers, resident memory changed by {growth:+.1f} MB during the run.",
        format_table(
            ["Load", "Verifications a second", "Median ms", "p99 ms", "Slowest ms", "Outcomes"],
            [run.to_row(name) for name, run in runs.items()],
        ),
        f"The large store is SQLite, and takes {kilobytes:.0f} kB a profile. Each claim in it is for another speaker, "
        "so each profile is read, checked and prepared; the file has just been written, so most of it is in the "
        "system's cache.",
        "Milliseconds of CPU for one verification at full load, and the resident memory of the service's processes:",
        format_table(
            ["Store", "HTTP process", "Workers", "Load generator", "Database server", "Memory, MB"],
            [
                [
                    engine.name,
                    *(f"{1000 * cpu / len(engine.full.outcomes):.1f}" for cpu in engine.cpu),
                    f"{engine.memory[-1]:.0f}",
                ]
                for engine in engines
            ],
        ),
    ]

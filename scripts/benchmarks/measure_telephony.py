"""Measure error rates through the telephony adapters, and the speaker change detector. Writes reports/telephony.md.

python scripts/benchmarks/measure_telephony.py ../shared/speech/telephone
"""

import argparse
import contextlib
import functools
import itertools
import random
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import numpy as np
import telephony_clients as clients

from speakerver import Verifier
from speakerver.audio import SAMPLE_RATE
from speakerver.audio.waveform import DecodeOptions
from speakerver.service.app import create_app, create_listener, create_server
from speakerver.service.connections import ConnectionLimits
from speakerver.service.policy import Policy
from speakerver.service.runtime import VerificationService
from speakerver.service.telephony.config import SignedEndpoint, TelephonyConfig

REPORT = Path(__file__).parents[2] / "reports" / "telephony.md"
CLIPS_PER_CALL, IMPOSTORS_PER_SPEAKER, CLIPS_BEFORE_SPLICE = 6, 5, 3
# Calls are sent faster than real time, the same audio goes through both adapters, and impostors must not cause locks.
POLICY = Policy(allow_replay=True, max_failures=10**6, max_lead_seconds=600)

type Clips = dict[str, list[Path]]  # by speaker


class Trial(NamedTuple):
    speaker: str
    files: list[Path]
    is_target: bool


@functools.cache
def load_clip(file: Path) -> np.ndarray:
    return DecodeOptions().load(file)


def join_clips(files: list[Path]) -> np.ndarray:
    return np.concatenate([load_clip(file) for file in files])


def read_clips(directory: Path) -> tuple[Clips, dict[str, Clips]]:
    """Return the clips of each profile's target trials, and those of its non-target trials by impostor."""
    clips: Clips = {}
    impostors: dict[str, Clips] = {}
    for speaker, path, label in map(str.split, (directory / "trials").read_text().splitlines()):
        if label == "target":
            clips.setdefault(speaker, []).append(directory / path)
        else:
            impostors.setdefault(speaker, {}).setdefault(Path(path).parent.name, []).append(directory / path)
    return clips, impostors


def sample_impostor_calls(rng: random.Random, impostor_clips: Clips) -> list[list[Path]]:
    return [files[:CLIPS_PER_CALL] for files in rng.sample(list(impostor_clips.values()), IMPOSTORS_PER_SPEAKER)]


def sample_trials(clips: Clips, impostors: dict[str, Clips]) -> Iterator[Trial]:
    rng = random.Random(0)
    for speaker, files in clips.items():
        for batch in itertools.batched(files, CLIPS_PER_CALL, strict=False):
            if len(batch) >= CLIPS_PER_CALL // 2:
                yield Trial(speaker, list(batch), True)
    for speaker, impostor_clips in impostors.items():
        yield from (Trial(speaker, files, False) for files in sample_impostor_calls(rng, impostor_clips))


@contextlib.contextmanager
def run_server(store: Path) -> Iterator[tuple[int, int]]:
    """Yield the HTTP port and the AudioSocket port of a service in this process."""
    service, ready = VerificationService(store, None, POLICY, 1), threading.Event()
    with create_listener("127.0.0.1", 0) as listener, create_listener("127.0.0.1", 0) as audiosocket_listener:
        telephony = TelephonyConfig(audiosocket_listener, SignedEndpoint(clients.TWILIO_URL, clients.TWILIO_TOKEN))
        server = create_server(create_app(service, ready.set, telephony), limits=ConnectionLimits(64))
        ports = listener.getsockname()[1], audiosocket_listener.getsockname()[1]
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            if not ready.wait(120):
                raise RuntimeError("the service did not start")
            yield ports
        finally:
            server.should_exit = True
            thread.join()


def run_call(client: httpx.Client, ports: tuple[int, int], adapter: str, trial: Trial) -> dict[str, Any]:
    """Register and send one call, and return its verdict."""
    fields = {"speaker": trial.speaker, "call_id": clients.create_call_sid() if adapter == "Twilio" else None}
    call_id, samples = client.post("/calls", json=fields).raise_for_status().json()["call_id"], join_clips(trial.files)
    if adapter == "Twilio":
        clients.send_twilio_call(ports[0], [*clients.create_twilio_events(call_id, samples), {"event": "stop"}])
    else:
        packets = clients.encode_audio_packets(samples) + clients.TERMINATE_PACKET
        clients.send_audiosocket_call(ports[1], call_id, packets)
    if (call := client.get("/calls", params={"call_id": call_id}).json())["status"] != "done":
        raise RuntimeError(f"the call failed: {call}")
    return call["verdict"]


def format_rate(flags: list[bool]) -> str:
    return f"{sum(flags)} of {len(flags)} ({100 * np.mean(flags):.1f}%)"


def format_seconds(values: list[float]) -> str:
    return f"{np.median(values):.1f} / {np.quantile(values, 0.9):.1f}" if values else "none"


def measure_adapters(store: Path, key: str, trials: list[Trial]) -> Iterator[str]:
    yield "| Adapter | False accepts | False rejects | Speech to an acceptance (s) | Speech to a rejection (s) |"
    yield "| --- | --- | --- | --- | --- |"
    with (
        run_server(store) as ports,
        httpx.Client(base_url=f"http://127.0.0.1:{ports[0]}", trust_env=False, timeout=60) as client,
    ):
        client.headers["Authorization"] = f"Bearer {key}"
        for adapter in ("AudioSocket", "Twilio"):
            verdicts = [run_call(client, ports, adapter, trial) for trial in trials]
            is_accepted = np.array([verdict["decision"] == "accept" for verdict in verdicts])
            is_target = np.array([trial.is_target for trial in trials])
            seconds = np.array([verdict["speech_seconds"] for verdict in verdicts])
            cells = [format_rate(list(is_accepted[~is_target])), format_rate(list(~is_accepted[is_target]))]
            cells += [format_seconds(list(seconds[mask])) for mask in (is_accepted, ~is_accepted)]
            yield f"| {adapter} | {' | '.join(cells)} |"


def measure_monitor(verifier: Verifier, clips: Clips, impostors: dict[str, Clips]) -> Iterator[str]:
    rng, unspliced_results, delays = random.Random(1), [], []
    early_alarm_count = miss_count = 0

    def start_stream(speaker: str, files: list[Path]) -> Any:
        stream = verifier.stream(speaker, sample_rate=8000, encoding="mulaw", monitor=True)
        return stream if stream.feed(clients.encode_audio(join_clips(files), "ULAW")) else None

    for speaker, files in clips.items():
        if stream := start_stream(speaker, files):
            stream.finish()
            unspliced_results.append(stream.monitor_result)
        for impostor_files in sample_impostor_calls(rng, impostors[speaker]):
            if not (stream := start_stream(speaker, files[:CLIPS_BEFORE_SPLICE])):
                break
            if stream.monitor_result:
                early_alarm_count += 1
                break
            stream.feed(clients.encode_audio(join_clips(impostor_files), "ULAW"))
            stream.finish()
            if (result := stream.monitor_result).changed:
                delays.append(result.audio_seconds - len(join_clips(files[:CLIPS_BEFORE_SPLICE])) / SAMPLE_RATE)
            else:
                miss_count += 1
    minutes = sum(result.speech_seconds for result in unspliced_results) / 60
    yield "| Measure | Result |"
    yield "| --- | --- |"
    yield f"| False alarms, in calls of one speaker | {format_rate([result.changed for result in unspliced_results])} |"
    yield f"| Speech monitored in those calls | {minutes:.1f} minutes |"
    yield f"| Alarms before the splice | {early_alarm_count} |"
    yield f"| Misses, in spliced calls | {format_rate([True] * miss_count + [False] * len(delays))} |"
    yield f"| Audio from the splice to the alarm (s) | {format_seconds(delays)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="The set, with enroll/, test/ and trials.")
    parser.add_argument("--model", default="large")
    parser.add_argument("--encoder", help="A local ONNX file of CAM++.")
    parser.add_argument("--output", type=Path, default=REPORT)
    arguments = parser.parse_args()
    clips, impostors = read_clips(arguments.directory)
    with (
        tempfile.TemporaryDirectory() as directory,
        Verifier(store := Path(directory) / "store.db", arguments.model, encoder=arguments.encoder) as verifier,
    ):
        enrollments = verifier.enroll_folder(arguments.directory / "enroll")
        if errors := [enrollment.error for enrollment in enrollments if enrollment.error]:
            raise RuntimeError(f"enrollment failed: {errors}")
        key = verifier.store.keys.create_key("benchmark", "admin")
        monitor_table = "\n".join(measure_monitor(verifier, clips, impostors))
        adapter_table = "\n".join(measure_adapters(store, key, list(sample_trials(clips, impostors))))
    arguments.output.write_text(f"""# Telephony with the model `{arguments.model}`

Written by `scripts/benchmarks/measure_telephony.py`, at the default `--far` and without a site calibration.
On the set `{arguments.directory.name}`, {len(impostors)} speakers are enrolled from files.
Only {len(clips)} of them have target trials, which are from later days.
Durations are the median and the 90th percentile.

## Verification through each adapter

A call is up to {CLIPS_PER_CALL} joined test clips of one speaker, in frames of 20 ms at 8 kHz: 16-bit PCM
for AudioSocket, and µ-law for Twilio. Both adapters get the same calls, with the replay check and locks off.
Each profile gets {IMPOSTORS_PER_SPEAKER} randomly drawn impostors, none of whom it was trained on.
The clients are written from the protocols' documentation; no real Asterisk or Twilio is involved.
The sample is too small to confirm a false-accept rate of 1%, and the shipped thresholds were fitted with this set.
[The stream report](streams-large.md) has more trials, with held-out thresholds.

{adapter_table}

## Speaker changes

Only accepted calls are monitored. A call of one speaker is all their test clips.
A spliced call is {CLIPS_BEFORE_SPLICE} clips of the speaker and then an impostor's call;
a miss is no alarm before its end.
The audio is µ-law, through `Verifier.stream`, which runs the same detector as the adapters.

{monitor_table}
""")


if __name__ == "__main__":
    main()

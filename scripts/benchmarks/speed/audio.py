"""Time the decoding of each kind of recording, short and long, and `embed`."""

import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import soundfile
import soxr
from speed.timing import BenchmarkConfig

from speakerver import Verifier
from speakerver.audio import SAMPLE_RATE, augment
from speakerver.audio.waveform import DecodeOptions
from speakerver.evaluation.report.markdown import format_table

ROOT = Path(__file__).parents[3]
SHORT_RUNS = 30
LONG_MINUTES = 60


def write_test_files(directory: Path, speech: np.ndarray, repeats: int) -> dict[str, Path]:
    """Write `speech`, repeated `repeats` times, in each format that takes a different code path in the decoder."""
    beeped = np.concatenate([0.9 * np.sin(2 * np.pi * 1000 * np.arange(4000) / SAMPLE_RATE), 0.1 * speech])
    far = np.convolve(speech, augment.draw_room_response(np.random.default_rng(0))[1:])[: len(speech)]
    variants = {
        "WAV": ("plain.wav", speech),
        "FLAC": ("plain.flac", speech),
        "WAV with beeps": ("beeps.wav", beeped),
        "WAV of a near and a far microphone": ("two.wav", np.column_stack([speech, 0.5 * far / np.abs(far).max()])),
        "WAV whose sizes are zero": ("unsized.wav", speech),
    }
    files = {label: directory / name for label, (name, _) in variants.items()}
    for label, (_, samples) in variants.items():
        soundfile.write(files[label], np.concatenate([samples] * repeats), SAMPLE_RATE)
    with files["WAV whose sizes are zero"].open("r+b") as file:
        for offset in (4, 40):
            file.seek(offset)
            file.write(bytes(4))
    for label, name, samples, rate, options in (
        ("Joined MP3s", "joined.mp3", speech, SAMPLE_RATE, {}),
        ("Joined Ogg Vorbis streams", "joined.ogg", speech, SAMPLE_RATE, {}),
        ("µ-law without a header", "call.ulaw", soxr.resample(speech, SAMPLE_RATE, 8000), 8000, {"format": "RAW"}),
    ):
        soundfile.write(
            files.setdefault(label, directory / name), samples, rate, "ULAW" if options else None, **options
        )
        files[label].write_bytes(files[label].read_bytes() * repeats)
    return files


def measure_min_seconds(call: Callable[[], object], runs: int) -> float:
    times = []
    for _ in range(runs):
        start = time.process_time()
        call()
        times.append(time.process_time() - start)
    return min(times)


def measure_peak_megabytes(call: Callable[[], object]) -> float:
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def measure_section(config: BenchmarkConfig) -> list[str]:
    load = DecodeOptions().load
    speech = load(ROOT / "data/test/synthetic-bass/00.flac")
    repeats = round(60 * LONG_MINUTES * SAMPLE_RATE / len(speech))
    with tempfile.TemporaryDirectory() as long:
        files = write_test_files(config.working_directory, speech, 1), write_test_files(Path(long), speech, repeats)
        calls = {label: [partial(load, paths[label]) for paths in files] for label in files[0]}
        verifier = Verifier(config.working_directory / "no store", "small")
        calls["`Verifier.embed`, on WAV"] = [partial(verifier.embed, paths["WAV"]) for paths in files]
        rows = [
            [
                label,
                f"{1000 * measure_min_seconds(on_short, SHORT_RUNS):.2f}",
                f"{measure_min_seconds(on_long, 1):.2f}",
                f"{measure_peak_megabytes(on_long):.0f}",
            ]
            for label, (on_short, on_long) in calls.items()
        ]
    header = ["Input", f"{len(speech) / SAMPLE_RATE:.1f} s: ms", f"{LONG_MINUTES} minutes: s", "and peak MB"]
    return [
        f"CPU time from a file to the voice's samples, in a warm process: the best of {SHORT_RUNS} runs on one demo "
        "recording, and one run on that recording repeated. Memory is what Python and NumPy allocate.",
        format_table(header, rows),
    ]

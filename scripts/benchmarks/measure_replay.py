"""Measure the detection rate and the false-alarm rate of the replay check.

python scripts/benchmarks/measure_replay.py SPEECH [--out reports/replay.md]

It needs sox, and ffmpeg with its rubberband filter.
"""

import argparse
import io
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import librosa
import numpy as np
import soundfile
import soxr
from scipy.signal import fftconvolve

from speakerver.arrays import FloatArray
from speakerver.audio import SAMPLE_RATE
from speakerver.audio.waveform import DecodeOptions
from speakerver.evaluation.report.markdown import describe_machine, format_table
from speakerver.features import vad
from speakerver.replay.detector import MAX_HISTORY_RECORDINGS, MAX_RECORDING_SECONDS
from speakerver.replay.index import LandmarkIndex
from speakerver.replay.landmarks import extract_excerpts, find_landmarks, get_speech_frames
from speakerver.replay.matching import COPY_THRESHOLD, compute_copy_score

SETS = ("digits", "fsdd", "an4", "audiobooks", "months", "telephone")
REPEAT_KIND = "Fresh: against all the speaker's others"
MAX_SPEAKERS, COPY_COUNT = 30, 4
SOX = f"sox -t f32 -r {SAMPLE_RATE} -c 1 - -t f32 -"
FFMPEG = f"ffmpeg -f f32le -ar {SAMPLE_RATE} -i -"
load_audio, rng = DecodeOptions().load, np.random.default_rng(0)


def choose_item(choices: list):
    return choices[rng.integers(len(choices))]


def apply_codec(samples: FloatArray, container: str, codec: str, rate: int = SAMPLE_RATE) -> FloatArray:
    file = io.BytesIO()
    samples = soxr.resample(samples, SAMPLE_RATE, rate)
    soundfile.write(file, 0.5 * samples / np.abs(samples).max(), rate, codec, format=container)
    return load_audio(file.getvalue())


def run_filter(command: str, samples: FloatArray) -> FloatArray:
    """Pass `samples` through a `command` that reads and writes raw 32-bit floats."""
    data = (0.5 * samples / np.abs(samples).max()).astype("<f4").tobytes()
    return np.frombuffer(subprocess.run(command.split(), input=data, capture_output=True, check=True).stdout, "<f4")


def draw_factor() -> float:
    return rng.uniform(0.9, 1.1)


def prepend_noise(samples: FloatArray) -> FloatArray:
    """Return 32 s of white noise, 10 dB below `samples`, followed by them."""
    return np.append(rng.standard_normal(32 * SAMPLE_RATE, np.float32) * samples.std() * 10**-0.5, samples)


def create_copy_transforms(augmentation_directory: Path) -> dict[str, Callable[[FloatArray], FloatArray]]:
    rooms, microphones, noises = (
        [load_audio(file) for file in sorted((augmentation_directory / kind).iterdir())]
        for kind in ("rooms", "microphones", "noise")
    )

    def simulate_playback(samples: FloatArray, noise_level: float) -> FloatArray:
        reverberant = fftconvolve(fftconvolve(samples, choose_item(rooms)), choose_item(microphones))[
            : len(samples) + 4000
        ]
        noise = np.resize(choose_item(noises), len(reverberant))
        return (reverberant / reverberant.std() + noise_level * noise / (noise.std() + 1e-9)).astype(np.float32)

    def trim_ends(samples: FloatArray) -> FloatArray:
        start, end = rng.integers(len(samples) // 4, size=2)
        return samples[start : len(samples) - end]

    return {
        "Copy: as MP3": lambda samples: apply_codec(samples, "MP3", "MPEG_LAYER_III"),
        "Copy: at 8 kHz, in GSM": lambda samples: apply_codec(samples, "WAV", "GSM610", 8000),
        "Copy: up to a quarter cut from each end": trim_ends,
        "Copy: louder, and clipped by 6 dB": lambda samples: np.clip(2 * samples / np.abs(samples).max(), -1, 1),
        "Copy: through a room and a microphone": lambda samples: simulate_playback(samples, 0),
        "Copy: through a room and a microphone, in noise": lambda samples: simulate_playback(samples, 0.1),
        "Copy: after 32 s of white noise": prepend_noise,
        "Copy: speed, by resampling": lambda samples: soxr.resample(samples, draw_factor(), 1),
        "Copy: tempo, by sox": lambda samples: run_filter(f"{SOX} tempo -s {draw_factor()}", samples),
        "Copy: pitch, by sox": lambda samples: run_filter(f"{SOX} pitch {1200 * np.log2(draw_factor())}", samples),
        "Copy: pitch, by Rubber Band, keeping the formants": lambda samples: run_filter(
            f"{FFMPEG} -af rubberband=formant=preserved:pitch={draw_factor()} -f f32le -", samples
        ),
        "Copy: pitch, by librosa's phase vocoder": lambda samples: librosa.effects.pitch_shift(
            samples, sr=SAMPLE_RATE, n_steps=12 * np.log2(draw_factor())
        ),
    }


def split_words(samples: FloatArray, text: list[str]) -> Iterator[tuple[str, FloatArray]]:
    """Yield each word of `text` with its samples, split at the longest pauses. Yields nothing if there are too few."""
    power = (samples[: len(samples) // 160 * 160].reshape(-1, 160) ** 2).mean(1)
    edges = np.flatnonzero(np.diff(np.r_[True, power < 1e-3 * np.sort(power)[-20:].mean(), True]))
    pauses = sorted(edges[1:-1].reshape(-1, 2).tolist(), key=lambda pause: pause[0] - pause[1])[: len(text) - 1]
    if len(pauses) == len(text) - 1:
        yield from zip(text, np.split(samples, sorted(80 * sum(pause) for pause in pauses)), strict=True)


def build_attempts(audio: list[FloatArray], texts: list[list[str]], transforms: dict) -> dict[str, list[FloatArray]]:
    """Return one speaker's attempts of each kind, against a history of the recordings at even indices."""
    attempts = {"Fresh: another recording": audio[1::2]}
    attempts |= {
        kind: [transform(samples) for samples in audio[::2][:COPY_COUNT]] for kind, transform in transforms.items()
    }
    if texts:
        recordings = list(zip(audio, texts, strict=True))
        stored_words, unused_words = (
            [word for recording in recordings[parity::2] for word in split_words(*recording)] for parity in (0, 1)
        )
        samples_by_digit = {
            digit: [samples for label, samples in unused_words if label == digit] for digit, _ in unused_words
        }
        repeatable_texts = (text for text in texts[::2] if samples_by_digit.keys() >= set(text))
        attempts["Fresh: the digits of an earlier one"] = [
            np.concatenate([choose_item(samples_by_digit[digit]) for digit in text]) for text in repeatable_texts
        ]
        attempts["Spliced from six earlier digits"] = [
            np.concatenate([choose_item(stored_words)[1] for _ in range(6)]) for _ in range(COPY_COUNT) if stored_words
        ]
    return attempts


def load_speakers(directory: Path) -> Iterator[tuple[list[FloatArray], list[list[str]]]]:
    """Yield each speaker's recordings and, in a set of spliced digits, their texts."""
    lines = (directory / "text").read_text().splitlines() if directory.name in ("digits", "fsdd") else []
    texts = {directory / path: text for path, *text in map(str.split, lines)}
    for speaker in sorted((directory / "test").iterdir())[:MAX_SPEAKERS]:
        files = sorted(directory.glob(f"*/{speaker.name}/*"))
        yield [load_audio(file) for file in files], [texts[file] for file in files if texts]


def score_attempt(samples: FloatArray, index: LandmarkIndex) -> tuple[float, float] | None:
    """Return the copy score and its CPU seconds, or None if there is no speech, which never reaches the check."""
    if not (speech := vad.detect_speech(samples)).segments:
        return None
    start = time.process_time()
    score = compute_copy_score(extract_excerpts(samples, get_speech_frames(speech)), [index])
    return score, time.process_time() - start


def measure_set(directory: Path, transforms: dict) -> dict[str, np.ndarray]:
    """Return a row of `score_attempt` for each attempt of each kind."""
    speakers, results = list(load_speakers(directory)), defaultdict(list)
    landmarks = [[find_landmarks(samples, MAX_RECORDING_SECONDS) for samples in audio] for audio, _ in speakers]
    for (audio, texts), speaker_landmarks in zip(speakers, landmarks, strict=True):
        fillers = [
            recording
            for other_landmarks in landmarks
            if other_landmarks is not speaker_landmarks
            for recording in other_landmarks
        ]
        index = LandmarkIndex((speaker_landmarks[::2] + fillers)[:MAX_HISTORY_RECORDINGS])
        for kind, attempts in build_attempts(audio, texts, transforms).items():
            results[kind] += [score_attempt(samples, index) for samples in attempts]
        if directory.name == "months":
            for position, samples in enumerate(audio):
                results[REPEAT_KIND].append(
                    score_attempt(
                        samples, LandmarkIndex(speaker_landmarks[:position] + speaker_landmarks[position + 1 :])
                    )
                )
    return {kind: np.array([row for row in rows if row]) for kind, rows in results.items()}


def format_rate(rows: np.ndarray | None) -> str:
    return "" if rows is None else f"{np.mean(rows[:, 0] >= COPY_THRESHOLD):.1%} of {len(rows)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("speech", type=Path)
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[2] / "reports" / "replay.md")
    args = parser.parse_args()
    transforms = create_copy_transforms(args.speech / "augment")
    results = {name: measure_set(args.speech / name, transforms) for name in SETS}
    kinds = sorted({kind for by_kind in results.values() for kind in by_kind})
    rows = [[kind, *(format_rate(results[name].get(kind)) for name in SETS)] for kind in kinds]
    fresh_scores = [
        [results_of_kind[:, 0].max() for kind, results_of_kind in results[name].items() if "Fresh" in kind]
        for name in SETS
    ]
    rows.append(["Highest score of a fresh attempt", *(f"{max(scores):.2f}" for scores in fresh_scores)])
    cpu_seconds = np.median(results["digits"]["Fresh: another recording"][:, 1])
    paragraphs = [
        "# Replay detection",
        f"Written by `python scripts/benchmarks/measure_replay.py SPEECH` on {describe_machine('numpy')}.",
        f"The fraction of attempts with speech that are refused, for up to {MAX_SPEAKERS} speakers of each set.\n"
        f"A score of {COPY_THRESHOLD:g} refuses. Half of a speaker's recordings are stored, and others' fill the\n"
        f"history of {MAX_HISTORY_RECORDINGS}. Rooms and microphones are measured responses;\n"
        "noise is real, at -20 dB.\n"
        "A change of speed, pitch or tempo is drawn uniformly from -10% to +10%. The digits of an earlier recording\n"
        "are joined from the speaker's other utterances of them. In `months`, speakers repeat their phrases. Many\n"
        "recordings of `an4` are one short word. The settings were chosen on all sets but `telephone`.",
        format_table(["", *SETS], rows),
        f"On a four-digit string, analyzing the speech and searching a full history took\n"
        f"{1000 * cpu_seconds:.2f} ms of CPU (median). An accepted recording also costs a write to the store.",
    ]
    args.out.write_text("\n\n".join(paragraphs) + "\n", encoding="utf-8")
    print(*paragraphs, sep="\n\n")


if __name__ == "__main__":
    main()

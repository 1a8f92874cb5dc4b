"""Write the synthetic demo voices in data/. Needs espeak-ng.

python scripts/make_demo_voices.py data [NAME...]

With names, only those voices are written. The tests of released stores expect the scores of the present files of the
alto, baritone, bass and tenor, so leave those as they are.
"""

import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import soundfile
import soxr

from speakerver.audio import SAMPLE_RATE

# Name: espeak-ng voice, pitch, words per minute. With "en-gb", espeak-ng would ignore the variant after "+".
VOICES = {
    "synthetic-alto": ("en-us+f2", 45, 150),
    "synthetic-baritone": ("en+Lee", 55, 155),
    "synthetic-bass": ("en-us+m1", 25, 145),
    "synthetic-mezzo": ("en+grandma", 50, 150),
    "synthetic-soprano": ("en+belinda", 70, 160),
    "synthetic-tenor": ("en-us+klatt2", 60, 150),
}
ENROLLMENT_STRING_COUNT = 10
TEST_STRING_COUNT = 6


def synthesize_digits(digits: str, voice: str, pitch: int, tempo: int, rng: np.random.Generator) -> np.ndarray:
    """Return `digits` synthesized at 16 kHz, with random deviations from `pitch` and `tempo`, and low-level noise."""
    settings = ["-v", voice, "-p", str(pitch + rng.integers(-4, 5)), "-s", str(tempo + rng.integers(-12, 13))]
    wav_data = subprocess.run(["espeak-ng", "--stdout", *settings, digits], capture_output=True, check=True).stdout
    samples, rate = soundfile.read(io.BytesIO(wav_data))
    samples = np.pad(soxr.resample(samples, rate, SAMPLE_RATE), (2400, 0))
    return 0.3 * samples / np.abs(samples).max() + rng.normal(0, 1e-4, len(samples))


def write_voice(name: str, output_directory: Path) -> dict[str, str]:
    """Write one voice's recordings, and return their texts by relative path."""
    rng, texts = np.random.default_rng(list(VOICES).index(name)), {}
    balanced_digits = np.concatenate([rng.permutation(10) for _ in range(ENROLLMENT_STRING_COUNT * 4 // 10)])
    parts = {"enroll": balanced_digits.reshape(-1, 4), "test": rng.integers(10, size=(TEST_STRING_COUNT, 4))}
    for part, strings in parts.items():
        (output_directory / part / name).mkdir(parents=True, exist_ok=True)
        for index, string in enumerate(strings):
            path, digits = f"{part}/{name}/{index:02}.flac", " ".join(map(str, string))
            soundfile.write(
                output_directory / path, synthesize_digits(digits, *VOICES[name], rng), SAMPLE_RATE, compression_level=1
            )
            texts[path] = digits
    return texts


def main(output_directory: Path, names: list[str]) -> None:
    text_file = output_directory / "text"
    texts = dict(line.split(maxsplit=1) for line in text_file.read_text().splitlines()) if names else {}
    for name in names or VOICES:
        texts |= write_voice(name, output_directory)
    text_file.write_text("".join(f"{path} {digits}\n" for path, digits in texts.items()))
    trials = (
        f"{claim} {path} {'target' if claim == path.split('/')[1] else 'nontarget'}\n"
        for path in texts
        if path.startswith("test/")
        for claim in VOICES
    )
    (output_directory / "trials").write_text("".join(sorted(trials)))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])

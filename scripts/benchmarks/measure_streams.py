"""Measure the checks of a stream other than the voice score: non-speech removal, prompts and replay detection.

python scripts/benchmarks/measure_streams.py SPEECH [--music DIRECTORY]
"""

import argparse
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import measure_prompts
import measure_replay
import numpy as np
from hold_sounds import SOUND_KINDS, synthesize_hold_sound

from speakerver import Verdict, Verifier
from speakerver.arrays import FloatArray
from speakerver.audio import SAMPLE_RATE
from speakerver.audio.decode import decode_audio
from speakerver.evaluation.report.markdown import format_table, write_page

MAX_SPEAKERS = 10
ENROLLMENT_SETS = ("digits", "fsdd")
SETS = (*ENROLLMENT_SETS, "digits-room")  # which has the speakers of "digits"
RECORDING_COUNTS = {"digits": 8, "fsdd": 12, "digits-room": 12}  # of each speaker, for prompts
SLOW_GAP_SECONDS = 1.3  # between the digits of a slow speaker

rng = np.random.default_rng(0)


class Recording(NamedTuple):
    speaker: str
    samples: FloatArray
    digits: str


def read_recordings(directory: Path, part: str) -> list[Recording]:
    speakers = sorted(path.name for path in (directory / part).iterdir())[:MAX_SPEAKERS]
    lines = sorted(map(str.split, (directory / "text").read_text().splitlines()))
    return [
        Recording(path.split("/")[1], decode_audio(directory / path)[:, 0], "".join(digits))
        for path, *digits in lines
        if path.startswith(part) and path.split("/")[1] in speakers
    ]


def select_per_speaker(recordings: list[Recording], count: int) -> Iterator[Recording]:
    for speaker in dict.fromkeys(recording.speaker for recording in recordings):
        yield from [recording for recording in recordings if recording.speaker == speaker][:count]


def verify_stream(verifier: Verifier, speaker: str, *sounds: FloatArray, **options) -> Verdict:
    stream = verifier.stream(speaker, sample_rate=SAMPLE_RATE, **options)
    stream.feed(np.concatenate(sounds))
    return stream.finish()


def create_silence(seconds: float) -> FloatArray:
    return np.zeros(round(seconds * SAMPLE_RATE), np.float32)


def format_rate(outcomes: list[bool]) -> str:
    return f"{np.mean(outcomes):.1%} of {len(outcomes)}"


def measure_non_speech(verifier: Verifier, tests: list[Recording], music_directory: Path | None) -> str:
    sounds = {kind: synthesize_hold_sound(kind, 30) for kind in SOUND_KINDS}
    sounds |= {
        file.stem: decode_audio(file)[:, 0] for file in (sorted(music_directory.iterdir()) if music_directory else ())
    }
    sounds, rows = {"(nothing)": create_silence(30)} | sounds, []
    for name, sound in sounds.items():
        starts = np.linspace(0, len(sound) - 10 * SAMPLE_RATE, 3).astype(int)
        excerpts = [sound[start : start + 10 * SAMPLE_RATE] for start in starts]
        excerpts += [
            measure_replay.apply_codec(excerpt, "WAV", "GSM610", 8000) for excerpt in excerpts if excerpt.any()
        ]
        is_decided = [
            verify_stream(verifier, tests[0].speaker, excerpt).decision != "no-decision" for excerpt in excerpts
        ]
        voice_verdicts, prompt_verdicts = [], []
        for recording in select_per_speaker(tests, 3):
            start = rng.integers(len(sound) - 3 * SAMPLE_RATE)
            prefix = sound[start : start + rng.integers(SAMPLE_RATE, 3 * SAMPLE_RATE)]
            prefix = prefix * np.abs(recording.samples).max() / (np.abs(sound).max() if name in list(sounds)[2:] else 1)
            voice_verdicts.append(verify_stream(verifier, recording.speaker, prefix, recording.samples))
            prompt_verdicts.append(
                verify_stream(verifier, recording.speaker, prefix, recording.samples, prompt=recording.digits)
            )
        rows.append(
            [
                name,
                f"{sum(is_decided)} of {len(is_decided)}",
                *(format_rate(list(map(bool, verdicts))) for verdicts in (voice_verdicts, prompt_verdicts)),
            ]
        )
    return format_table(["Sound", "Decided alone", "Targets accepted after it", "With a prompt"], rows)


def measure_prompt_pass_rates(verifier: Verifier, name: str, tests: list[Recording], *, slow: bool) -> list[list[str]]:
    passed = {"file": defaultdict(list), "stream": defaultdict(list)}
    for recording in select_per_speaker(tests, RECORDING_COUNTS[name]):
        words = (
            [word for _, word in measure_replay.split_words(recording.samples, list(recording.digits))]
            if slow
            else [recording.samples]
        )
        if not words:
            continue
        samples = np.concatenate(
            [sound for word in words for sound in (word, create_silence(SLOW_GAP_SECONDS))] + [create_silence(2)]
        )
        # One prompt of each kind. The last is the one that a stream might stop at too soon.
        kinds = dict(measure_prompts.generate_prompts(recording.digits, rng))
        kinds["One added at the end"] = recording.digits[:-1]
        for kind, prompt in kinds.items():
            file_verdict = verifier.verify(recording.speaker, samples, sample_rate=SAMPLE_RATE, prompt=prompt)
            for input_type, verdict in (
                ("file", file_verdict),
                ("stream", verify_stream(verifier, recording.speaker, samples, prompt=prompt)),
            ):
                passed[input_type][kind].append("the digits are those prompted" in verdict.reason)
    return [
        [
            name + ", slowly" * slow,
            input_type,
            len(kinds["Right prompt"]),
            *(f"{np.mean(outcomes):.1%}" for outcomes in kinds.values()),
        ]
        for input_type, kinds in passed.items()
    ]


def measure_replays(verifier: Verifier, tests: list[Recording], augmentation_directory: Path) -> str:
    """Stream each of `tests`, and then transformed copies of accepted ones. Return a table of the rejection rates."""
    refused, transforms = defaultdict(list), measure_replay.create_copy_transforms(augmentation_directory)
    accepted = []
    for recording in tests:
        verdict = verify_stream(verifier, recording.speaker, recording.samples, fresh=True)
        refused["Fresh"] += [not verdict] * (verdict.code in ("match", "heard-before"))
        accepted += [recording] * verdict.accepted
    for kind, transform in transforms.items():
        for recording in select_per_speaker(accepted, 4):
            verdict = verify_stream(verifier, recording.speaker, transform(recording.samples), fresh=True, far=0.3)
            refused[kind] += [not verdict] * (verdict.code in ("match", "heard-before"))
    return format_table(["", "Refused"], ([kind, format_rate(outcomes)] for kind, outcomes in refused.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("speech", type=Path)
    parser.add_argument("--music", type=Path, help="a directory of recorded hold music")
    args = parser.parse_args()
    music_option = " --music DIRECTORY" if args.music else ""
    tests = {name: read_recordings(args.speech / name, "test") for name in SETS}
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        Verifier(Path(temporary_directory) / "store.db") as verifier,
    ):
        for name in ENROLLMENT_SETS:
            enrollments = read_recordings(args.speech / name, "enroll")
            for speaker in dict.fromkeys(recording.speaker for recording in enrollments):
                _, audio, texts = zip(
                    *(recording for recording in enrollments if recording.speaker == speaker), strict=True
                )
                verifier.enroll(speaker, audio, texts=texts, sample_rate=SAMPLE_RATE, force=True)
        rows = [row for name in SETS for row in measure_prompt_pass_rates(verifier, name, tests[name], slow=False)]
        rows += measure_prompt_pass_rates(verifier, "digits", tests["digits"], slow=True)
        write_page(
            Path(__file__).parents[2] / "reports" / "streams-checks.md",
            "# Non-speech, prompts and replays in a stream",
            f"Written by `python scripts/benchmarks/measure_streams.py SPEECH{music_option}`\n"
            f"with the model `small`, for up to {MAX_SPEAKERS} speakers of each set.\n"
            "The settings were tuned on these figures.",
            "## Non-speech",
            "Each sound is streamed alone for 10 s, clean and through GSM. Then 1 to 3 s of it, as loud as the\n"
            "voice, comes straight before one four-digit string of `digits`. The sounds up to `band` are synthetic;\n"
            "any others are recorded hold music, from Debian's `asterisk-moh-opsound-wav`.",
            measure_non_speech(verifier, tests["digits"], args.music),
            "## Prompts",
            "The fraction of [each kind of prompt](prompts.md) whose digits pass, for the same audio as a file and\n"
            f"as a stream. A slow speaker leaves {SLOW_GAP_SECONDS} s between the digits.",
            format_table(["Speech", "As a", "Recordings", *measure_prompts.PROMPT_KINDS, "One added at the end"], rows),
            "## Replays",
            "Of the streams of `digits` and `fsdd` whose voice passes, the fraction rejected as replays. A\n"
            "history holds the enrollment and up to 40 accepted streams. Copies are tried at `--far 0.3`, so that\n"
            "most reach the check.",
            measure_replays(verifier, tests["digits"] + tests["fsdd"], args.speech / "augment"),
        )


if __name__ == "__main__":
    os.environ["SPEAKERVER_DEFAULT_MODEL"] = "small"
    main()

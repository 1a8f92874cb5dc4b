"""Measure the pass rates of the prompt check on real speech, always from the target speaker.

python scripts/benchmarks/measure_prompts.py SPEECH [--out reports/prompts.md]
"""

import argparse
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import soxr

from speakerver.arrays import FloatArray
from speakerver.audio import SAMPLE_RATE, augment
from speakerver.audio.waveform import DecodeOptions
from speakerver.evaluation.report.markdown import format_table
from speakerver.models.digit_config import DigitConfig
from speakerver.prompts import DIGITS, DigitModel, parse_digits
from speakerver.prompts.enrollment import train_digit_model
from speakerver.prompts.features import compute_mel_power
from speakerver.prompts.model import encode_digits
from speakerver.prompts.training import DigitUtterance

type TranscribedAudio = tuple[FloatArray, str]
type Margins = dict[str, FloatArray]

THRESHOLD = DigitConfig.threshold
TUNING_SETS = ("digits", "fsdd")
PROMPT_KINDS = ("Right prompt", "Random string", "One changed", "Two swapped", "One missing", "One added")


@dataclass
class Speaker:
    enroll: list[TranscribedAudio] = field(default_factory=list)
    test: list[TranscribedAudio] = field(default_factory=list)


def read_set(directory: Path) -> dict[str, Speaker]:
    """Return each speaker's recordings in `directory` whose transcripts contain only digits."""
    speakers: dict[str, Speaker] = {}
    for path, *words in map(str.split, (directory / "text").read_text().splitlines()):
        if digits := parse_digits(" ".join(words)):
            part, name, _ = path.split("/")
            getattr(speakers.setdefault(name, Speaker()), part).append((DecodeOptions().load(directory / path), digits))
    return speakers


def generate_prompts(transcript: str, rng: np.random.Generator) -> Iterator[tuple[str, str]]:
    """Yield (kind, prompt) pairs: `transcript` itself, and up to four incorrect prompts of each kind."""
    size = len(transcript)
    changed = [transcript[:index] + digit + transcript[index + 1 :] for index in range(size) for digit in DIGITS]
    swapped = [
        transcript[:first]
        + transcript[second]
        + transcript[first + 1 : second]
        + transcript[first]
        + transcript[second + 1 :]
        for first, second in itertools.combinations(range(size), 2)
    ]
    random_strings = ["".join(rng.choice(list(DIGITS), size))]
    # "Missing" and "added" describe the speech, so the prompt is longer and shorter.
    longer = [transcript[:index] + digit + transcript[index:] for index in range(size + 1) for digit in DIGITS]
    shorter = [transcript[:index] + transcript[index + 1 :] for index in range(size)]
    yield PROMPT_KINDS[0], transcript
    pools = random_strings, changed, swapped, longer, shorter
    for kind, pool, count in zip(PROMPT_KINDS[1:], pools, (1, 4, 1, 2, 4), strict=True):
        for prompt in rng.permutation([prompt for prompt in pool if prompt not in ("", transcript)])[:count]:
            yield kind, str(prompt)


def train_models(
    speakers: dict[str, Speaker], transform: Callable[[FloatArray], FloatArray] = np.asarray
) -> dict[str, DigitModel]:
    return {
        name: train_digit_model(
            [(transform(samples), text) for samples, text in speaker.enroll], None, DigitConfig()
        ).model
        for name, speaker in speakers.items()
    }


def measure_margins(
    models: dict[str, DigitModel],
    speakers: dict[str, Speaker],
    transform: Callable[[FloatArray], FloatArray] = np.asarray,
) -> Margins:
    rng = np.random.default_rng(1)
    margins: dict[str, list[float]] = {kind: [] for kind in PROMPT_KINDS}
    for name, model in models.items():
        for samples, transcript in speakers[name].test:
            power = compute_mel_power(transform(samples))
            for kind, prompt in generate_prompts(transcript, rng):
                utterance = DigitUtterance(power, encode_digits(prompt))
                margins[kind].append(model.check_utterance(utterance, DigitConfig()).margin)
    return {kind: np.array(values) for kind, values in margins.items()}


def remove_pauses(samples: FloatArray) -> FloatArray:
    """Drop every 10 ms frame that is 25 dB below the loudest 0.4 s. This also removes weak consonants."""
    blocks = samples[: len(samples) // 160 * 160].reshape(-1, 160)
    power = (blocks**2).mean(axis=1)
    return blocks[power > np.sort(power)[-40:].mean() * 10**-2.5].ravel()


def simulate_desk_recording(samples: FloatArray) -> FloatArray:
    """Add 1 s of padding and a click at each end, a breath at -20 dB, and stationary noise at -35 dB."""
    rng = np.random.default_rng(len(samples))
    level, padded = samples.std(), np.pad(samples, SAMPLE_RATE)
    breath = augment.draw_noise(6400, rng) * np.hanning(6400)
    padded[6000:12400] += 0.1 * level * breath / breath.std()
    for start in (1000, len(padded) - 4000):
        padded[start : start + 320] += 2 * level * rng.normal(size=320) * np.geomspace(1, 0.01, 320)
    noise = augment.draw_noise(len(padded), rng)
    return (padded + 10 ** (-35 / 20) * level * noise / noise.std()).astype(np.float32)


def limit_to_telephone_band(samples: FloatArray) -> FloatArray:
    return soxr.resample(soxr.resample(samples, SAMPLE_RATE, 8000), 8000, SAMPLE_RATE)


def join_test_pairs(speakers: dict[str, Speaker]) -> dict[str, Speaker]:
    return {
        name: Speaker(
            test=[
                (np.concatenate([first[0], second[0]]), first[1] + second[1])
                for first, second in zip(speaker.test[::2], speaker.test[1::2], strict=False)
            ]
        )
        for name, speaker in speakers.items()
    }


def pool_speakers_by_sex(directory: Path) -> dict[str, Speaker]:
    """Enroll half the speakers of each sex and test the other half, since no an4 speaker has enough digit strings."""
    speakers, sexes = read_set(directory), dict(map(str.split, (directory / "spk2gender").read_text().splitlines()))
    pools = {}
    for pool_sex, half in itertools.product("fm", (0, 1)):
        group = [speakers[name].enroll + speakers[name].test for name in sorted(speakers) if sexes[name] == pool_sex]
        pools[f"{pool_sex}{half}"] = Speaker(*(list(itertools.chain(*group[start::2])) for start in (half, 1 - half)))
    return pools


def format_row(name: str, margins: Margins) -> list[str]:
    cells = [f"{np.mean(margins[kind] > THRESHOLD):.1%}" for kind in PROMPT_KINDS]
    return [name, str(len(margins[PROMPT_KINDS[0]])), *cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", type=Path, help="the directory that contains digits, digits-room, fsdd and an4")
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[2] / "reports" / "prompts.md")
    args = parser.parse_args()

    sets = {name: read_set(args.speech / name) for name in (*TUNING_SETS, "digits-room")}
    models = {name: train_models(sets[name]) for name in TUNING_SETS}
    baseline_margins = {name: measure_margins(models[name], sets[name]) for name in TUNING_SETS}
    condition_margins = {"digits-room": measure_margins(models["digits"], sets["digits-room"])}
    for name in TUNING_SETS:
        condition_margins[f"{name}, pauses cut out"] = measure_margins(
            train_models(sets[name], remove_pauses), sets[name], remove_pauses
        )
        condition_margins[f"{name}, at a desk"] = measure_margins(
            train_models(sets[name], simulate_desk_recording), sets[name], simulate_desk_recording
        )
        condition_margins[f"{name}, two recordings joined"] = measure_margins(models[name], join_test_pairs(sets[name]))
    condition_margins["digits, tested at 8 kHz"] = measure_margins(
        models["digits"], sets["digits"], limit_to_telephone_band
    )
    pools = pool_speakers_by_sex(args.speech / "an4")
    condition_margins["an4, learned from other people"] = measure_margins(train_models(pools), pools)
    reversed_results = [
        models[name][speaker].check_prompt(samples[::-1], transcript).passed
        for name in TUNING_SETS
        for speaker, recordings in sets[name].items()
        for samples, transcript in recordings.test
    ]

    lines = [
        "# The prompt check",
        "",
        "Written by `python scripts/benchmarks/measure_prompts.py SPEECH`. The figures do not depend on the hardware.",
        "",
        "Each speaker's digits are learned from their own enrollment strings, which hold each digit three times. Each "
        "test recording of four digits is then checked against its own text and against wrong prompts: a random "
        "string, four with one digit changed, one with two digits swapped, two for which the speech lacks a digit "
        "and four for which it has one more. The table gives the fraction that passes; the voice is not scored.",
        "",
        "The settings were chosen on `digits` and `fsdd`, as recorded, with pauses cut out and at a desk, and on "
        "`digits-room`, so expect new speech to do somewhat worse.",
        "",
        format_table(
            ["Speech", "Recordings", *PROMPT_KINDS],
            [format_row(name, margins) for name, margins in (baseline_margins | condition_margins).items()],
        ),
        "",
        "- `digits-room` enrolls on `digits`, and is tested in other rooms with noise and Opus coding.",
        "- Cutting the pauses drops every 10 ms that is 25 dB below the loud speech, in enrollment and test alike. "
        "That also cuts faint consonants.",
        "- At a desk, every recording gets a second before and after, a click at each end, a simulated breath and "
        "steady noise, as the page's recordings have.",
        "- Joined recordings have eight digits, more than the service's challenges.",
        "- `an4` is naturally connected speech, and played no part in the design. Nobody in it says enough digit "
        "strings, so half the speakers of each sex enroll as one for the other half. That is harder than real use.",
        "",
        f"As a stand-in for other words in the right voice, the recordings of `digits` and `fsdd` were played "
        f"backwards against their own prompts: {sum(reversed_results)} of {len(reversed_results)} passed.",
    ]
    args.out.parent.mkdir(parents=True, exist_ok=True)
    args.out.write_text("\n".join(lines) + "\n", encoding="utf-8")
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()

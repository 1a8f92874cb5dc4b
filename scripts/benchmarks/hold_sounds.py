"""Synthetic non-speech sounds of telephone calls: hold music, DTMF tones, ringback and beeps."""

from collections.abc import Callable, Sequence

import numpy as np

from speakerver.arrays import FloatArray
from speakerver.audio import SAMPLE_RATE

_MAJOR_SCALE = np.array([0, 2, 4, 5, 7, 9, 11, 12])


def _get_sample_times(seconds: float) -> FloatArray:
    return np.arange(round(seconds * SAMPLE_RATE)) / SAMPLE_RATE


def _synthesize_note(
    frequency_hz: float, seconds: float, partials: Sequence[float], decay: float, vibrato: float = 0
) -> FloatArray:
    time = _get_sample_times(seconds)
    phase = 2 * np.pi * np.cumsum(frequency_hz * (1 + vibrato * np.sin(2 * np.pi * 5.5 * time))) / SAMPLE_RATE
    tone = sum(gain * np.sin(n * phase) for n, gain in enumerate(partials, 1) if n * frequency_hz < SAMPLE_RATE / 2)
    return tone * np.exp(-decay * time) * np.minimum(np.minimum(time, seconds - time) / 0.01, 1)


def _synthesize_melody(seconds: float, rng: np.random.Generator, root: float, beat: float, *timbre) -> FloatArray:
    """Return random notes of a major scale, each one or two beats long."""
    steps, beats = rng.choice(_MAJOR_SCALE, count := int(seconds / beat) + 1), rng.choice([1, 1, 2], count)
    notes = [_synthesize_note(root * 2 ** (step / 12), n * beat, *timbre) for step, n in zip(steps, beats, strict=True)]
    return np.concatenate(notes)[: len(_get_sample_times(seconds))]


def synthesize_piano(seconds: float, rng: np.random.Generator) -> FloatArray:
    partials = 1 / np.arange(1, 12) ** 1.5
    return _synthesize_melody(seconds, rng, 262, 0.3, partials, 4) + _synthesize_melody(
        seconds, rng, 131, 0.6, partials, 2
    )


def synthesize_organ(seconds: float, rng: np.random.Generator) -> FloatArray:
    return sum(
        _synthesize_melody(seconds, rng, root, 0.8, [1, 0.7, 0.3, 0.5, 0, 0.2, 0, 0.2], 0) for root in (131, 196, 330)
    )


def synthesize_cello(seconds: float, rng: np.random.Generator) -> FloatArray:
    """Return a monophonic melody with vibrato, in the pitch range of speech."""
    return _synthesize_melody(seconds, rng, 131, 0.45, 1 / np.arange(1, 25), 0.5, 0.008)


def synthesize_chiptune(seconds: float, rng: np.random.Generator) -> FloatArray:
    return _synthesize_melody(seconds, rng, 392, 0.16, [n % 2 / n for n in range(1, 12)], 1)


def synthesize_band(seconds: float, rng: np.random.Generator) -> FloatArray:
    """Return a piano with a bass and drums."""
    time = _get_sample_times(seconds)
    snare = rng.standard_normal(len(time)) * np.exp(-25 * ((time + 0.3) % 0.6))
    kick = np.sin(2 * np.pi * 4 * np.exp(-20 * (time % 0.6))) * np.exp(-12 * (time % 0.6))
    return (
        synthesize_piano(seconds, rng) + _synthesize_melody(seconds, rng, 65, 0.3, [1, 0.5, 0.3], 3) + snare + 2 * kick
    )


def synthesize_key_tones(seconds: float, rng: np.random.Generator) -> FloatArray:
    keys = []
    for _ in range(int(seconds / 0.1)):
        pair, length = (rng.choice([697, 770, 852, 941]), rng.choice([1209, 1336, 1477])), rng.uniform(0.07, 0.25)
        keys += [
            sum(_synthesize_note(frequency_hz, length, [1], 0) for frequency_hz in pair),
            0 * _get_sample_times(rng.uniform(0.05, 0.4)),
        ]
    return np.concatenate(keys)[: len(_get_sample_times(seconds))]


def synthesize_beeps(seconds: float, rng: np.random.Generator) -> FloatArray:
    time = _get_sample_times(seconds)
    return np.sin(2 * np.pi * rng.choice([425, 1000, 1400]) * time) * (time % 1.5 < 0.4)


def synthesize_ringing(seconds: float, rng: np.random.Generator) -> FloatArray:
    time = _get_sample_times(seconds)
    return (np.sin(2 * np.pi * 440 * time) + np.sin(2 * np.pi * 480 * time)) * (time % 6 < 2)


def synthesize_silence(seconds: float, rng: np.random.Generator) -> FloatArray:
    return 0 * _get_sample_times(seconds)


SOUND_KINDS: dict[str, Callable[[float, np.random.Generator], FloatArray]] = {
    function.__name__.removeprefix("synthesize_").replace("_", " "): function
    for function in (
        synthesize_silence,
        synthesize_beeps,
        synthesize_key_tones,
        synthesize_ringing,
        synthesize_piano,
        synthesize_organ,
        synthesize_cello,
        synthesize_chiptune,
        synthesize_band,
    )
}


def synthesize_hold_sound(kind: str, seconds: float, seed: int = 0) -> FloatArray:
    """Return `seconds` of the sound `kind` at 16 kHz, with a peak amplitude of 0.5 and low-level white noise."""
    rng = np.random.default_rng(seed)
    sound = SOUND_KINDS[kind](seconds, rng)
    return (0.5 * sound / (np.abs(sound).max() or 1) + 1e-4 * rng.standard_normal(len(sound))).astype(np.float32)

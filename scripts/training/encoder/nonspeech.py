"""Synthetic non-speech signals: the negative examples of the speech detector."""

import numpy as np

from speakerver.arrays import FloatArray
from speakerver.audio import SAMPLE_RATE, augment


def _draw_envelope(size: int, rng: np.random.Generator) -> FloatArray:
    time = np.linspace(0, 1, size)
    return (
        np.minimum(time / rng.uniform(0.005, 0.3), 1)
        * np.exp(-rng.uniform(0, 6) * time)
        * np.minimum(20 - 20 * time, 1)
    )


def _synthesize_tone(frequencies: FloatArray, partials: FloatArray) -> FloatArray:
    numbers = np.arange(1, len(partials) + 1, dtype=np.float32)
    audible = numbers * frequencies.max() < SAMPLE_RATE / 2
    phase = (2 * np.pi * (np.cumsum(frequencies) / SAMPLE_RATE % 1)).astype(np.float32)
    return partials[audible] @ np.sin(numbers[audible, None] * phase)


def _draw_partials(rng: np.random.Generator) -> FloatArray:
    numbers = np.arange(1, rng.integers(2, 25))
    return (numbers ** -rng.uniform(0.3, 2) * rng.lognormal(0, 0.7, len(numbers))).astype(np.float32)


def _draw_event_lengths(size: int, rng: np.random.Generator) -> list[int]:
    """Return lengths that add up to `size`."""
    cuts = np.cumsum(rng.uniform(0.5, 1.5, 40) * rng.uniform(0.12, 0.7) * SAMPLE_RATE).astype(int)
    return np.diff([0, *cuts[cuts < size - 400], size]).tolist()


def synthesize_music(size: int, rng: np.random.Generator) -> FloatArray:
    """Return a mix of up to three melodies of constant-pitch notes."""
    tracks = []
    for _ in range(rng.integers(1, 4)):
        root, partials = 2 ** rng.uniform(6.2, 9.5), _draw_partials(rng)
        notes = [
            (np.full(length, root * 2 ** (rng.integers(13) / 12)), _draw_envelope(length, rng))
            for length in _draw_event_lengths(size, rng)
        ]
        tracks.append(
            np.concatenate([envelope * _synthesize_tone(frequencies, partials) for frequencies, envelope in notes])
        )
    return np.sum(tracks, 0, np.float32)


def synthesize_glides(size: int, rng: np.random.Generator) -> FloatArray:
    """Return gliding tones above the pitch of speech, as of sirens, birds and other animals."""
    root, partials = 2 ** rng.uniform(8.7, 11), _draw_partials(rng)
    glides = [
        np.interp(np.linspace(0, 3, length), range(4), root * 2 ** rng.normal(0, 0.2, 4))
        for length in _draw_event_lengths(size, rng)
    ]
    return np.concatenate(
        [_draw_envelope(len(frequencies), rng) * _synthesize_tone(frequencies, partials) for frequencies in glides],
        dtype=np.float32,
    )


def synthesize_bursts(size: int, rng: np.random.Generator) -> FloatArray:
    """Return decaying noise bursts, which resemble knocks, footsteps and breaths."""
    noises = [augment.draw_noise(4096 * -(-length // 4096), rng)[:length] for length in _draw_event_lengths(size, rng)]
    return np.concatenate(
        [_draw_envelope(len(noise), rng) ** 2 * noise / noise.std() for noise in noises], dtype=np.float32
    )


def synthesize_signal_tones(size: int, rng: np.random.Generator) -> FloatArray:
    """Return one or two sinusoids, steady or keyed, such as dial tones, DTMF and beeps."""
    tone_count, is_repeated = rng.integers(1, 3), rng.random() < 0.5
    frequencies, events = 2 ** rng.uniform(7, 11.5, tone_count), []
    for length in _draw_event_lengths(size, rng) if rng.random() < 0.7 else [size]:
        frequencies = frequencies if is_repeated else 2 ** rng.uniform(8, 11, tone_count)
        time = np.arange(length) / SAMPLE_RATE
        gate = time < rng.uniform(0.5, 1.2) * time[-1]
        events.append(gate * np.sin(2 * np.pi * frequencies[:, None] * time).sum(0))
    return np.concatenate(events, dtype=np.float32)


def synthesize_hum(size: int, rng: np.random.Generator) -> FloatArray:
    """Return a harmonic tone with a constant or linearly swept pitch, such as mains hum, a buzzer or a motor."""
    start_frequency = 2 ** rng.uniform(5.5, 9)
    frequencies = np.linspace(start_frequency, start_frequency * 2 ** rng.choice([0, rng.normal(0, 1)]), size)
    partials = (np.arange(1, rng.integers(3, 60)) ** -rng.uniform(0, 1.5)).astype(np.float32)
    return _modulate_amplitude(_synthesize_tone(frequencies.clip(20, 7000), partials), rng)


def synthesize_noise(size: int, rng: np.random.Generator) -> FloatArray:
    """Return colored noise, stationary or amplitude-modulated."""
    return _modulate_amplitude(augment.draw_noise(size, rng), rng)


def _modulate_amplitude(samples: FloatArray, rng: np.random.Generator) -> FloatArray:
    depth, frequency = rng.choice([0, rng.uniform(0.3, 1)]), rng.uniform(1, 8)
    gains = 1 + depth * np.sin(2 * np.pi * frequency * np.arange(len(samples)) / SAMPLE_RATE)
    return (samples * gains).astype(np.float32)


SYNTHESIZERS = (
    synthesize_music,
    synthesize_music,
    synthesize_glides,
    synthesize_bursts,
    synthesize_signal_tones,
    synthesize_hum,
    synthesize_noise,
)

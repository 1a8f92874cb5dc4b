"""The encoder's training data as arrays: speech, noise, non-speech, and room and microphone responses."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import soundfile
import soxr
from encoder import nonspeech
from scipy import fft, ndimage

from speakerver.arrays import FloatArray, IntArray
from speakerver.audio import SAMPLE_RATE, augment
from speakerver.features.spectrum import HOP

EXCERPT_LENGTH = 1 << 15  # samples
HELD_OUT_NOISES = slice(3, None, 4)  # excluded from training, so that they can test the speech detector

_BANK_SIZE = 3000  # entries are precomputed because each costs more than the rest of an example


class Corpus(NamedTuple):
    speech: FloatArray  # all speakers, concatenated
    lengths: IntArray  # samples of each speaker
    sources: IntArray  # the index of each speaker's public corpus
    noises: FloatArray  # (bank, EXCERPT_LENGTH), mixed with speech
    nonspeech: FloatArray  # (bank, EXCERPT_LENGTH)
    rooms: np.ndarray  # (bank, bins): frequency responses
    microphones: FloatArray  # (bank, bins): gains

    @classmethod
    def load(cls, directory: Path) -> Self:
        return cls(*(np.load(directory / f"{name}.npy", mmap_mode="c") for name in cls._fields))


def decode_corpus(
    corpus_directory: Path, augment_directory: Path, output_directory: Path, bank_size: int = _BANK_SIZE
) -> None:
    """Write the arrays of a `Corpus`, from the output of build_corpus.py and with `bank_size` entries in each bank."""
    files = sorted(corpus_directory.glob("*.opus"))
    noises, rooms, microphones = (
        [read_audio(file) for file in sorted((augment_directory / kind).iterdir())]
        for kind in ("noise", "rooms", "microphones")
    )
    del noises[HELD_OUT_NOISES]
    responses = [np.abs(fft.rfft(response, EXCERPT_LENGTH)) for response in microphones]
    with ThreadPoolExecutor() as pool:
        lengths = np.array([info.frames for info in pool.map(soundfile.info, files)])
        speech = np.lib.format.open_memmap(output_directory / "speech.npy", "w+", np.float16, (int(lengths.sum()),))
        speakers = np.split(speech, lengths.cumsum()[:-1])
        list(pool.map(lambda file, out: np.copyto(out, _normalize_level(read_audio(file))), files, speakers))
        banks = {
            "noises": lambda rng: _normalize_level(_draw_interference(noises, speakers, rng)),
            "nonspeech": lambda rng: _normalize_level(_draw_nonspeech(noises, rng)),
            "rooms": lambda rng: fft.rfft(_draw_room(rooms, rng), EXCERPT_LENGTH).astype(np.complex64),
            "microphones": lambda rng: _draw_microphone(responses, rng).astype(np.float32),
        }
        for seed, (name, draw) in enumerate(banks.items()):
            entries = pool.map(draw, np.random.default_rng(seed).spawn(bank_size))
            np.save(output_directory / f"{name}.npy", np.stack(list(entries)))
    np.save(output_directory / "lengths.npy", lengths)
    sources = np.unique([file.name.split("-")[0] for file in files], return_inverse=True)[1]
    np.save(output_directory / "sources.npy", sources)


def read_audio(path: Path) -> FloatArray:
    samples, sample_rate = soundfile.read(path, dtype="float32", always_2d=True)
    return soxr.resample(samples[:, 0], sample_rate, SAMPLE_RATE)


def remove_pauses(samples: FloatArray) -> FloatArray:
    """Return the 10 ms frames within 60 ms of one above the noise floor."""
    frames = samples[: len(samples) // HOP * HOP].reshape(-1, HOP)
    level = 10 * np.log10(ndimage.uniform_filter1d(frames.var(1), 3).clip(1e-12))
    floor, peak = np.percentile(level, [5, 97])
    is_active = level >= min(max(floor + 6, peak - 32), peak - 12)
    return frames[ndimage.binary_dilation(is_active, iterations=6)].ravel()


def _normalize_level(samples: FloatArray) -> FloatArray:
    """Return the samples at unit variance, in half precision."""
    return (samples / (samples.std() + 1e-9)).astype(np.float16)


def _choose_item(items: Sequence[FloatArray], rng: np.random.Generator) -> FloatArray:
    return items[rng.integers(len(items))]


def _draw_excerpt(samples: FloatArray, rng: np.random.Generator) -> FloatArray:
    return samples.take(np.arange(EXCERPT_LENGTH) + rng.integers(len(samples)), mode="wrap").astype(np.float32)


def _draw_recorded_noise(noises: Sequence[FloatArray], rng: np.random.Generator) -> FloatArray:
    return soxr.resample(_choose_item(noises, rng), 2 ** rng.normal(0, 0.4), 1, "LQ")[:: rng.choice([1, 1, -1])]


def _draw_interference(
    noises: Sequence[FloatArray], speakers: Sequence[FloatArray], rng: np.random.Generator
) -> FloatArray:
    """Return colored noise, babble, music or a recorded noise."""
    kind = rng.random()
    if kind < 0.42:
        return augment.draw_noise(EXCERPT_LENGTH, rng)
    if kind < 0.52:
        return np.sum([_draw_excerpt(_choose_item(speakers, rng), rng) for _ in range(5)], 0)
    if kind < 0.6:
        return nonspeech.synthesize_music(EXCERPT_LENGTH, rng)
    return _draw_excerpt(_draw_recorded_noise(noises, rng), rng)


def _draw_nonspeech(noises: Sequence[FloatArray], rng: np.random.Generator) -> FloatArray:
    if rng.random() < 0.5:
        return _draw_excerpt(remove_pauses(_draw_recorded_noise(noises, rng)), rng)
    synthesize = nonspeech.SYNTHESIZERS[rng.integers(len(nonspeech.SYNTHESIZERS))]
    return _draw_excerpt(remove_pauses(synthesize(EXCERPT_LENGTH, rng)), rng)


def _draw_room(rooms: Sequence[FloatArray], rng: np.random.Generator) -> FloatArray:
    if rng.random() < 0.5:
        return augment.draw_room_response(rng)
    response = _choose_item(rooms, rng)
    response = response[max(np.abs(response).argmax() - 8, 0) :][: SAMPLE_RATE // 2]
    response = soxr.resample(response, rng.uniform(0.75, 1.3), 1, "QQ")
    response[40:] *= rng.uniform(0.2, 1.2)
    return response


def _draw_microphone(responses: Sequence[FloatArray], rng: np.random.Generator) -> FloatArray:
    """Return a random response, multiplied with probability 0.5 by a frequency-warped real one."""
    gains = augment.draw_microphone_response(EXCERPT_LENGTH, rng.uniform(1, 5), rng)
    if rng.random() < 0.5:
        bins, response = np.arange(len(gains)), _choose_item(responses, rng)
        gains = gains * np.interp(bins * 2 ** rng.normal(0, 0.25), bins, response / response.mean())
    return gains

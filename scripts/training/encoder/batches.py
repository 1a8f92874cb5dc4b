"""Training batches, drawn and augmented on the training device."""

import random
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from encoder.channels import ChannelSimulator, apply_to_fraction, draw_uniform
from encoder.corpus import EXCERPT_LENGTH, Corpus
from scipy import fft
from torch import Tensor
from torch.nn import functional

from speakerver.arrays import FloatArray
from speakerver.audio import SAMPLE_RATE
from speakerver.features.spectrum import HOP, LOG_FLOOR

SPEEDS = (1.0, 0.9, 1.1, 0.81, 1.21)  # speed perturbation; each speed of a speaker is a class of its own
FRAME_COUNT = 176

_ROW_SPEEDS = (0, 0, 0, 1, 1, 2, 2, 3, 4)  # the index in SPEEDS of each example that shares a channel
_SPLICE_RANGE = 4 * SAMPLE_RATE  # keeps an example inside one session
_SHORT_FRACTION = 0.12  # of examples that repeat 0.5 to 1.5 s of speech, to represent short recordings


class Batch(NamedTuple):
    """Rows of examples that share a channel. The rows after the first `len(labels)` hold non-speech."""

    bands: Tensor  # (rows, examples, frames, bands)
    labels: Tensor  # (rows with speech, examples)


class BatchSampler:
    def __init__(self, corpus: Corpus, filters: FloatArray, row_count: int) -> None:
        self.speech, self.nonspeech = torch.as_tensor(corpus.speech), torch.as_tensor(corpus.nonspeech)
        self.lengths = torch.tensor(corpus.lengths)
        self.starts = self.lengths.cumsum(0) - self.lengths
        weights = (np.unique(corpus.sources)[:, None] == corpus.sources) * corpus.lengths**0.7
        self.speaker_weights = torch.tensor(weights).float()  # (sources, speakers)
        self.channels, self.filters, self.row_count = ChannelSimulator(corpus), torch.tensor(filters), row_count
        self.row_speeds = torch.tensor(_ROW_SPEEDS)
        self.class_count = len(corpus.lengths) * len(SPEEDS)
        self.batch_size = row_count * len(_ROW_SPEEDS)

    def draw_batch(self, strength: float) -> Batch:
        """Return a new batch. `strength`, nominally 1, scales the fraction of examples that each distortion affects."""
        speakers, bins = self._draw_speech()
        negatives = self.nonspeech[torch.randint(len(self.nonspeech), (1 + self.row_count // 20, len(_ROW_SPEEDS)))]
        bins = torch.cat([bins, torch.fft.rfft(negatives.float())])
        hop_length = random.randint(140, 180)  # perturbs the tempo
        power = self.channels.compute_power(bins, hop_length, FRAME_COUNT, strength)
        bands = self._compute_log_bands(power)
        apply_to_fraction(0.5 * strength, _perturb_vocal_effort, bands.flatten(0, 1))
        apply_to_fraction(0.4 * strength**2, _mask_bands, bands.flatten(0, 1))
        return Batch(bands, speakers * len(SPEEDS) + self.row_speeds)

    def iterate_classes(self) -> Iterator[Batch]:
        """Yield one example of each class, with no distortion but a microphone."""
        for speakers in torch.arange(len(self.lengths))[:, None].split(self.row_count):
            bins = torch.cat([self._resample_excerpts(speakers, speed) for speed in SPEEDS], 1)
            bands = self._compute_log_bands(self.channels.compute_power(bins, HOP, FRAME_COUNT, 0))
            yield Batch(bands, speakers * len(SPEEDS) + torch.arange(len(SPEEDS)))

    def _compute_log_bands(self, power: Tensor) -> Tensor:
        bands = power @ self.filters
        return torch.log(bands / (bands.mean((-2, -1), keepdim=True) + 1e-30) + LOG_FLOOR)

    def _draw_speech(self) -> tuple[Tensor, Tensor]:
        """Return speaker indices, and the Fourier bins of an excerpt of each. A row comes from one corpus."""
        sources = torch.multinomial(self.speaker_weights.sum(1), self.row_count, replacement=True)
        speakers = torch.multinomial(self.speaker_weights[sources], len(_ROW_SPEEDS), replacement=True)
        columns = speakers.split([_ROW_SPEEDS.count(index) for index in range(len(SPEEDS))], 1)
        return speakers, torch.cat([self._resample_excerpts(*pair) for pair in zip(columns, SPEEDS, strict=True)], 1)

    def _resample_excerpts(self, speakers: Tensor, speed: float) -> Tensor:
        """Return the Fourier bins of an excerpt of each speaker. Their inverse transform plays it at `speed`."""
        length = fft.next_fast_len(int(EXCERPT_LENGTH * speed * random.uniform(0.985, 1.01)))
        bins = torch.fft.rfft(self._splice_excerpts(speakers[..., None], length))
        return functional.pad(bins, (0, EXCERPT_LENGTH // 2 + 1 - bins.shape[-1]))

    def _splice_excerpts(self, speakers: Tensor, length: int) -> Tensor:
        """Join three nearby excerpts of each speaker, so that word sequences cannot be memorized."""
        shape, int32 = speakers.shape, torch.int32
        periods = torch.randint(SAMPLE_RATE // 2, 3 * SAMPLE_RATE // 2, shape, dtype=int32)
        time = torch.arange(length, dtype=int32) % periods.masked_fill(torch.rand(shape) > _SHORT_FRACTION, length)
        cuts = torch.randint(length, (2, *shape), dtype=int32).sort(0)[0]
        offsets = torch.randint(1 << 30, shape, dtype=int32) + torch.randint(_SPLICE_RANGE, (3, *shape), dtype=int32)
        indices = time + torch.where(time > cuts[1], offsets[2], torch.where(time > cuts[0], offsets[1], offsets[0]))
        distances = torch.minimum((time - cuts[0]).abs(), (time - cuts[1]).abs()).minimum(time)
        indices = self.starts[speakers] + indices % self.lengths[speakers].int()
        samples = self.speech.index_select(0, indices.flatten()).view_as(indices)
        return samples * (distances.clamp(max=80) / 80)


def _perturb_vocal_effort(bands: Tensor) -> Tensor:
    """Apply a random level-dependent spectral tilt, as vocal effort and dynamic range compression do."""
    level = bands.logsumexp(2, keepdim=True)
    level = (level - level.mean(1, keepdim=True)) / (level.std(1, keepdim=True) + 0.1)
    knots = 0.2 * torch.randn(len(bands), 1, 6) + 0.25 * torch.randn(len(bands), 1, 1)
    above_floor = (bands.mean(1, keepdim=True) - np.log(LOG_FLOOR)).clamp(0, 1)
    return bands + level * above_floor * functional.interpolate(knots, bands.shape[2], mode="linear")


def _mask_bands(bands: Tensor) -> Tensor:
    center, half_width = draw_uniform(0, bands.shape[2], len(bands), 1, 1), draw_uniform(1, 5, len(bands), 1, 1)
    return bands.masked_fill((torch.arange(bands.shape[2]) - center).abs() < half_width, np.log(LOG_FLOOR))

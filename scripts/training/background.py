"""Fit the parts of the built-in models that precede calibration: front ends, mixtures and the cohort."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import soundfile

from speakerver import parallel
from speakerver.adaptation.background import extract_background_features, fit_background
from speakerver.arrays import FloatArray, normalize_l2
from speakerver.audio.augment import simulate_channel
from speakerver.audio.waveform import DecodeOptions
from speakerver.encoders.builtin import FrameEncoder
from speakerver.encoders.continuants import Continuants
from speakerver.features import vad
from speakerver.features.vad import Segment, Speech
from speakerver.models import config
from speakerver.models.calibration import Calibration
from speakerver.models.cohort import build_cohort
from speakerver.models.model import SMALL, Model

type Speakers = Mapping[str, Sequence[Speech]]

EXCERPT_SECONDS = 4
COHORT_CHANNELS = (None, "telephone", "room noise")  # every background speaker is in one entry for each


def read_background(speech_directory: Path) -> Speakers:
    """Return the speech in the first EXCERPT_SECONDS of each background speaker's file."""

    def read_excerpt(_: None, file: Path) -> Speech:
        samples, sample_rate = soundfile.read(file, frames=EXCERPT_SECONDS * soundfile.info(file).samplerate)
        return vad.detect_speech(DecodeOptions(sample_rate).load(samples))

    files = sorted(speech_directory.glob("background/*/*"))
    recordings = zip(files, parallel.map_items(read_excerpt, None, files), strict=True)
    return {file.parent.name: [speech] for file, speech in recordings if speech.segments}


def build_small(onnx: bytes, speakers: Speakers) -> Model:
    front_end = FrameEncoder.create_unfitted(onnx)
    features = extract_background_features(front_end, config.BUILT_IN_ENCODER_CONFIG.augmentations, speakers)
    model = fit_background(SMALL, front_end, config.BUILT_IN_ENCODER_CONFIG, list(features.values()))
    embeddings = np.array(list(parallel.map_items(_embed_speaker, model, enumerate(speakers.values()))))
    cohort = np.concatenate([build_cohort(channel) for channel in embeddings.swapaxes(0, 1)])
    return Model.build(SMALL, model.front_end, model.mixtures, model.config, Calibration(), cohort=cohort)


def _embed_speaker(model: Model, indexed_speech: tuple[int, Sequence[Speech]]) -> list[FloatArray]:
    """Return the embedding of a speaker's first segment on each of COHORT_CHANNELS."""
    seed, speech = indexed_speech
    rng, samples = np.random.default_rng(seed), speech[0].segments[0].samples
    segments = (Segment(simulate_channel(samples, channel, rng) if channel else samples) for channel in COHORT_CHANNELS)
    groups = (model.front_end.compute_groups(model.front_end.extract(segment)) for segment in segments)
    return [normalize_l2(group[model.config.embedding_group].mean(0)) for group in groups]


def build_paper(speakers: Speakers) -> Model:
    # Its background includes simulated rooms and channels, though its enrollments do not.
    augmentations = config.CHANNEL_AUGMENTATIONS
    front_end = Continuants.create_unfitted(max_frequency=7600, min_periodicity=0)
    front_end = front_end.fit_channel_compensation(
        list(extract_background_features(front_end, augmentations, speakers).values())
    )
    features = extract_background_features(front_end, augmentations, speakers)
    return fit_background("paper", front_end, config.PAPER_CONFIG, list(features.values()))

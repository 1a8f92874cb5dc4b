"""The seven benchmark sets, as recorded and under simulated conditions."""

import functools
import runpy
from collections.abc import Callable
from pathlib import Path

import numpy as np
import soundfile
from joblib import Memory
from scipy import signal

from speakerver import parallel
from speakerver.adaptation.conditions import CROP_SECONDS, JOINED, NOISY, SHORT_ENROLLMENT, simulate_condition
from speakerver.arrays import FloatArray
from speakerver.audio import SAMPLE_RATE, augment
from speakerver.audio.waveform import DecodeOptions
from speakerver.calibration.trials import AS_RECORDED
from speakerver.features import vad
from speakerver.features.vad import Segment, Speech, select_evenly_spaced

ROOT = Path(__file__).parents[3]
SETS = ("digits", "digits-room", "an4", "fsdd", "audiobooks", "months", "telephone")
# All speakers share one microphone: one from the encoder's training data, or one that is held out from all fitting.
TRAINING_MICROPHONE, TEST_MICROPHONE = "training microphone", "microphone"
# These change a recording's quality measures but not its speaker, so they must not raise an impostor's score.
FAINT_NOISE, HIGH_PASS = "faint noise", "high-pass"

# A simulated condition takes a sample of each set.
MAX_SPEAKERS, MAX_TESTS = 24, 160

cached = Memory(ROOT / "build/cache", verbose=0).cache
cached_by_hash = cached(ignore=["model"])  # for functions that also take the model's hash


def get_population(set_name: str) -> str:
    """Return the set that enrolls this set's speakers."""
    return set_name.removesuffix("-room")


def read_sexes(speech_directory: Path, set_name: str) -> dict[str, str]:
    """Return each speaker's sex, if the set's trials are same-sex."""
    file = speech_directory / set_name / "spk2gender"
    return dict(map(str.split, file.read_text().splitlines())) if file.exists() else {}


def list_files(speech_directory: Path, set_name: str, part: str, *, is_sampled: bool) -> dict[str, list[Path]]:
    """Return each speaker's files of one part: "enroll" or "test"."""
    directory = speech_directory / (get_population(set_name) if part == "enroll" else set_name) / part
    speakers = sorted(path.name for path in (speech_directory / get_population(set_name) / "enroll").iterdir())
    if is_sampled:
        speakers = [speakers[index] for index in select_evenly_spaced(len(speakers), MAX_SPEAKERS)]
    files = {speaker: paths for speaker in speakers if (paths := sorted(directory.glob(f"{speaker}/*")))}
    if is_sampled and part == "test":
        max_count = MAX_TESTS // len(speakers)
        return {
            name: [paths[index] for index in select_evenly_spaced(len(paths), max_count)]
            for name, paths in files.items()
        }
    return files


def read_pairs(speech_directory: Path, set_name: str, condition: str) -> list[tuple[str, str, int]]:
    """Return the set's trials as (claimed speaker, test speaker, index among that speaker's test recordings)."""
    files = list_files(speech_directory, set_name, "test", is_sampled=condition != AS_RECORDED)
    indices = {path: index for paths in files.values() for index, path in enumerate(paths)}
    trials = map(str.split, (speech_directory / set_name / "trials").read_text().splitlines())
    paths = ((claim, speech_directory / set_name / name) for claim, name, _ in trials)
    return [(claim, path.parent.name, indices[path]) for claim, path in paths if path in indices]


def read_speech(speech_directory: Path, set_name: str, part: str, condition: str) -> dict[str, list[Speech]]:
    """Return each speaker's recordings of one part under a condition."""
    is_cut = condition in (*CROP_SECONDS, SHORT_ENROLLMENT, JOINED)
    files = list_files(speech_directory, set_name, part, is_sampled=condition != AS_RECORDED)
    recordings = {}
    for speaker, detected in _detect_speech(files, AS_RECORDED if is_cut else condition).items():
        speech = [
            Speech(
                tuple(Segment(samples, samples_with_pauses=with_pauses) for samples, with_pauses in segments), seconds
            )
            for segments, seconds in detected
        ]
        recordings[speaker] = list(simulate_condition(speech, condition if is_cut else AS_RECORDED))
    return recordings


@cached
def _detect_speech(files: dict[str, list[Path]], condition: str) -> dict[str, list[tuple[list, float]]]:
    """Return the samples of each recording's segments, and its seconds of speech. Spectra would triple the cache."""

    def detect_file(_: None, indexed_path: tuple[int, Path]) -> tuple[list, float]:
        index, path = indexed_path
        seed = 2 * index + (path.parents[1].name == "test")
        speech = vad.detect_speech(apply_condition(*soundfile.read(path), path.parents[2], condition, seed))
        return [(segment.samples, segment.samples_with_pauses) for segment in speech.segments], speech.seconds

    results = parallel.map_items(detect_file, None, enumerate(path for paths in files.values() for path in paths))
    return {speaker: [next(results) for _ in paths] for speaker, paths in files.items()}


def apply_condition(
    samples: FloatArray, sample_rate: int, set_directory: Path, condition: str, seed: int
) -> FloatArray:
    """Return the waveform at 16 kHz after the condition's channel. Each set shares another microphone."""
    if channel := _load_channels(set_directory.parent).get(condition):
        rng = np.random.default_rng(SETS.index(get_population(set_directory.name)))
        samples, sample_rate = channel(samples, sample_rate, rng)
    samples, rng = DecodeOptions(sample_rate).load(samples), np.random.default_rng(seed)
    if condition == FAINT_NOISE:
        return augment.mix_at_snr(
            samples, augment.draw_noise(2 * len(samples), rng)[: len(samples)], rng.uniform(15, 30)
        )
    if condition == HIGH_PASS:
        return signal.sosfilt(signal.butter(6, 300, "high", fs=SAMPLE_RATE, output="sos"), samples).astype(np.float32)
    return augment.simulate_channel(samples, "room noise", rng) if condition == NOISY else samples


@functools.cache
def _load_channels(speech_directory: Path) -> dict[str, Callable]:
    channels = runpy.run_path(str(speech_directory.parent / "bench/channels.py"))["CHANNELS"]
    responses = speech_directory / "augment/microphones"
    return channels | {TRAINING_MICROPHONE: functools.partial(channels[TEST_MICROPHONE], folder=responses)}

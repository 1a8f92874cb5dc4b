"""Stream trials: each speaker's concatenated recordings pass through the stream decoder, for all claims at once."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
from grid.files import REAL, Condition, enroll_set, select_conditions
from grid.sets import (
    FAINT_NOISE,
    SETS,
    apply_condition,
    cached_by_hash,
    get_population,
    list_files,
    read_pairs,
    read_sexes,
)

from speakerver import parallel
from speakerver.adaptation.conditions import NOISY
from speakerver.arrays import FloatArray
from speakerver.audio import MAX_STREAM_SECONDS, SAMPLE_RATE
from speakerver.audio.live import LiveAudio
from speakerver.backends.speakers import SpeakerBatch
from speakerver.calibration.sequential import StreamTrials
from speakerver.calibration.trials import AS_RECORDED
from speakerver.decision import Claim
from speakerver.models.calibration import STAGE_SECONDS, Calibration
from speakerver.models.model import Model
from speakerver.streaming.accumulator import ScoreAccumulator
from speakerver.streaming.analysis import DecisionTask
from speakerver.streaming.decoder import SHORT_PAUSE_SECONDS, AccumulatingDecoder

CONDITIONS = [REAL, *((channel, channel) for channel in ("landline", "denoised", NOISY)), (AS_RECORDED, FAINT_NOISE)]
STREAM_LENGTH_SECONDS = 30

_MIN_STREAM_COUNT = 80  # of a set as recorded, and half as many otherwise; streams start at different recordings


class _Source(NamedTuple):
    speaker: str
    files: list[Path]
    is_target_trial: bool  # False if the files include the speaker's enrollment, or have no target trials


class _AllStagesDecoder(AccumulatingDecoder):
    """A decoder that never stops early, and records the features of every stage."""

    def __init__(self, audio: LiveAudio) -> None:
        super().__init__(audio, STAGE_SECONDS)
        self.accumulators: list[ScoreAccumulator] = []
        self.end_stage = len(STAGE_SECONDS)

    def _apply_stopping_rule(
        self, accumulator: ScoreAccumulator, stage: int, *, is_closing: bool
    ) -> DecisionTask | None:
        self.accumulators.append(accumulator)
        self.end_stage = stage if is_closing else self.end_stage
        return DecisionTask(np.zeros(0), 0) if is_closing or stage + 1 == len(STAGE_SECONDS) else None


def run_grid(speech_directory: Path, model: Model) -> list[StreamTrials]:
    """Return the trials of each set under each condition. They are cached in build/cache."""
    model = model.with_calibration(Calibration())
    return [
        _run_condition(speech_directory, name, model, model.hash, condition)
        for name in SETS
        for condition in select_conditions(name, CONDITIONS)
    ]


@cached_by_hash
def _run_condition(
    speech_directory: Path, set_name: str, model: Model, model_hash: str, condition: Condition
) -> StreamTrials:
    sexes = read_sexes(speech_directory, set_name)
    speaker_models = enroll_set(speech_directory, get_population(set_name), model, model_hash, condition[0])
    speakers, names = SpeakerBatch(model, speaker_models), np.array(list(speaker_models))
    sources = list(_list_sources(speech_directory, set_name, is_sampled=condition != REAL))

    def decode_source(_: None, index: int) -> _AllStagesDecoder:
        decoder = _AllStagesDecoder(LiveAudio(SAMPLE_RATE, MAX_STREAM_SECONDS))
        decoder.feed_chunk(_concatenate_files(sources[index].files, speech_directory / set_name, condition[1], index))
        decoder.close_input()
        while not isinstance(task := decoder.get_next_task(), DecisionTask):
            decoder.apply_result(task.run(Claim("", model, speakers)))
        return decoder

    rows, undecided_count = [], 0
    for source, decoder in zip(sources, parallel.map_items(decode_source, None, range(len(sources))), strict=True):
        if not decoder.accumulators[-1].seconds:
            undecided_count += source.is_target_trial
            continue
        is_claimed = np.array([sexes.get(name) == sexes.get(source.speaker) for name in names])
        is_claimed &= source.is_target_trial | (names != source.speaker)
        accumulators = (decoder.accumulators + decoder.accumulators[-1:] * len(STAGE_SECONDS))[: len(STAGE_SECONDS)]
        columns = [{**accumulator.features, "seconds": accumulator.seconds} for accumulator in accumulators]
        row = {
            name: np.column_stack([np.broadcast_to(column[name], len(names)) for column in columns]).astype(np.float32)
            for name in columns[0]
        }
        row |= {"is_target": names == source.speaker, "end_stages": np.full(len(names), decoder.end_stage)}
        rows.append({name: values[is_claimed] for name, values in row.items()})
    features = {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
    arrays = [features.pop(name) for name in ("seconds", "is_target", "end_stages")]
    return StreamTrials(set_name, condition, features, *arrays, undecided_count)


def _list_sources(speech_directory: Path, set_name: str, *, is_sampled: bool) -> Iterator[_Source]:
    enrollments = list_files(speech_directory, set_name, "enroll", is_sampled=is_sampled)
    tests = list_files(speech_directory, set_name, "test", is_sampled=False)
    targets = {
        (name, index) for claim, name, index in read_pairs(speech_directory, set_name, AS_RECORDED) if claim == name
    }
    start_count = -(-_MIN_STREAM_COUNT // (1 + is_sampled) // len(enrollments))
    for speaker, enrollment in enrollments.items():
        files = [file for index, file in enumerate(tests.get(speaker, ())) if (speaker, index) in targets]
        for first in sorted({index * len(files) // start_count for index in range(start_count)}) if files else ():
            yield _Source(speaker, files[first:] + files[:first], True)
        if sum(soundfile.info(file).duration for file in files) < STREAM_LENGTH_SECONDS / 2:
            yield _Source(speaker, enrollment + files, False)


def _concatenate_files(files: Sequence[Path], set_directory: Path, condition: str, seed: int) -> FloatArray:
    """Return the files on one channel. With an odd `seed`, a pause follows each file."""
    recordings, sample_rate = [], soundfile.info(files[0]).samplerate
    for file in files:
        if sum(map(len, recordings)) < STREAM_LENGTH_SECONDS * sample_rate:
            recordings.append(soundfile.read(file)[0])
    samples = apply_condition(np.concatenate(recordings), sample_rate, set_directory, condition, seed)
    boundaries = np.cumsum(list(map(len, recordings)))[:-1] * SAMPLE_RATE // sample_rate
    pause = np.zeros(int(1.2 * SHORT_PAUSE_SECONDS * SAMPLE_RATE) * (seed % 2), np.float32)
    return np.concatenate([part for recording in np.split(samples, boundaries) for part in (recording, pause)])

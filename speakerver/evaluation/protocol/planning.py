"""Plan an experiment from a data set: each speaker's enrollment recordings, and the trials."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from speakerver.arrays import BoolArray
from speakerver.audio.clip import Clip
from speakerver.datasets.directories import canonicalize_clip
from speakerver.datasets.lists import get_column_kind, normalize_header
from speakerver.datasets.manifest import read_manifest
from speakerver.datasets.speakers import find_sexes, find_speakers
from speakerver.errors import InputError
from speakerver.evaluation.lists.matching import check_conditions, check_duplicates
from speakerver.evaluation.lists.records import KINDS, Column, Key
from speakerver.evaluation.lists.tables import TrialTable, read_key
from speakerver.evaluation.lists.trials import RecordingFinder, TrialList
from speakerver.evaluation.protocol.issues import DataIssue
from speakerver.evaluation.protocol.splitting import Speakers, find_multi_session_speakers, split_speakers

MAX_CLAIMS_PER_RECORDING = 100  # the limit on generated nontarget trials per test recording


@dataclass
class Experiment:
    """`claims` and `key` describe the same trials. `text_files` are the transcript files found in the data set."""

    enrollment: Speakers
    claims: TrialList
    key: Key
    protocol: str
    notes: list[str] = field(default_factory=list)
    sexes: dict[str, str] = field(default_factory=dict)
    text_files: list[Path] = field(default_factory=list)
    same_session_speakers: set[str] = field(default_factory=set)  # split automatically, without session directories
    issues: list[DataIssue] = field(default_factory=list)

    @property
    def is_target(self) -> BoolArray:
        return self.key.is_target


def plan_experiment(
    source: Path,
    *,
    trials: Path | None = None,
    enroll: Path | None = None,
    columns: str | None = None,
    by: Sequence[str] = (),
    name_pattern: str | None = None,
    seed: int = 0,
) -> Experiment:
    """Return the trials of a trial list or, without one, of every test recording against the enrolled speakers."""
    if not source.exists():
        raise InputError(f"no such file or directory: {source}")
    if trials is None and (source / "trials").is_file():
        trials = source / "trials"
    has_test_directory, available_columns = (source / "test").is_dir(), []
    if trials is not None:
        finder = RecordingFinder(source.parent if source.is_file() else source)
        table = read_key(trials, columns=columns, by=by, is_recording=finder.has_recording)
        if not table.layout.is_pair_list:
            enroll = enroll or _find_enrollment_directory(source)
        experiment, available_columns = _plan_from_list(table, finder, enroll, name_pattern), table.layout.conditions
    elif enroll is not None or (has_test_directory and (source / "enroll").is_dir()):
        enrollment = find_speakers(enroll or source / "enroll", name_pattern=name_pattern)
        tests = find_speakers(source / "test" if has_test_directory else source, name_pattern=name_pattern)
        experiment = _plan_cross_trials(source, enrollment, tests, seed, "given enrollment and test recordings")
    else:
        speakers = find_speakers(source, name_pattern=name_pattern)
        enrollment, tests, issues = split_speakers(speakers, seed)
        experiment = _plan_cross_trials(source, enrollment, tests, seed, "automatic split")
        experiment.issues += issues
        experiment.same_session_speakers = enrollment.keys() - find_multi_session_speakers(speakers)
    if experiment.is_target.all() or not experiment.is_target.any():
        raise InputError(
            f"{source} gives no {'nontarget' if experiment.is_target.any() else 'target'} trials; "
            "an evaluation needs at least two speakers with at least two recordings each"
        )
    if source.is_file():
        available_columns = available_columns + _add_manifest_conditions(experiment, source, by)
    experiment.notes += check_conditions(by, experiment.key.conditions, available_columns)
    locations = [source / "test", enroll or source / "enroll", source]
    for location in locations:
        experiment.sexes |= find_sexes(location)
    locations += [enroll.parent] if enroll and enroll.name == "enroll" else []
    text_files = (location if location.is_file() else location / "text" for location in locations)
    experiment.text_files = list({file.resolve(): file for file in text_files if file.is_file()}.values())
    return experiment


def read_claims(table: TrialTable, finder: RecordingFinder) -> tuple[TrialList, Key]:
    """Return the claims of a labeled trial list, with their recordings resolved, and its key."""
    speaker, recording, is_pair_list = table.speaker, table.recording, table.layout.is_pair_list
    if not (speaker and recording and table.kinds is not None):
        raise table.create_error(0, "expected <speaker> <recording> target|nontarget")
    check_duplicates(table)

    def create_error(name: str, message: str) -> InputError:
        column = recording if name in recording.names else speaker
        return table.create_error(int(np.argmax(column.codes == column.names.index(name))), message)

    clips = finder.find_clips(dict.fromkeys(recording.names + speaker.names * is_pair_list), create_error)
    claims = TrialList(speaker.names, recording.names, speaker.codes, recording.codes, clips, is_pair_list)
    return claims, Key(table.kinds, speaker, recording, table.conditions)


def _plan_from_list(
    table: TrialTable, finder: RecordingFinder, enroll: Path | None, name_pattern: str | None
) -> Experiment:
    claims, key = read_claims(table, finder)
    if claims.is_pair_list or enroll is None:
        note = "Each profile is enrolled from a single recording, which raises the error rates."
        protocol = "pair list; one profile per first recording"
        return Experiment({name: [claims.clips[name]] for name in claims.speakers}, claims, key, protocol, [note])
    enrollment_clips = find_speakers(enroll, name_pattern=name_pattern)
    for index, name in enumerate(claims.speakers):
        if name not in enrollment_clips:
            raise table.create_error(
                int(np.argmax(claims.speaker_indices == index)), f"{enroll} has no speaker {name!r}"
            )
    return Experiment({name: enrollment_clips[name] for name in claims.speakers}, claims, key, "trial list")


def _add_manifest_conditions(experiment: Experiment, manifest: Path, by: Sequence[str]) -> list[str]:
    """Add the columns `by` of each test recording's manifest row to the key. Returns the names of all extra columns."""
    entries = {canonicalize_clip(entry.clip): entry for entry in read_manifest(manifest)}
    claims, names = experiment.claims, next((list(entry.cells) for entry in entries.values()), [])
    rows = [entries.get(canonicalize_clip(claims.clips[name])) for name in claims.recordings]
    headers = {normalize_header(header): header for header in names}
    conditions = {
        name: Column.from_values(row.cells[header] if row else "" for row in rows).select(claims.recording_indices)
        for name in by
        if (header := headers.get(normalize_header(name)))
    }
    experiment.key = replace(experiment.key, conditions={**conditions, **experiment.key.conditions})
    return [header for header in names if normalize_header(header) and not get_column_kind(header)]


def _find_enrollment_directory(source: Path) -> Path:
    """Return `source`/enroll or, for a test-only set named like `digits-room`, the sibling `digits`/enroll."""
    real_path = source.resolve()
    for directory in (source / "enroll", real_path.parent / real_path.name.rpartition("-")[0] / "enroll"):
        if directory.is_dir() and directory != real_path.parent / "enroll":
            return directory
    raise InputError(f"{source} has a trial list but no directory 'enroll'; give the enrollment set as `enroll`")


def _plan_cross_trials(source: Path, enrollment: Speakers, tests: Speakers, seed: int, protocol: str) -> Experiment:
    rng = np.random.default_rng(seed)
    speakers = sorted(enrollment)
    codes = {name: code for code, name in enumerate(speakers)}
    all_codes = np.arange(len(speakers))
    root = (source if source.is_dir() else source.parent).absolute()
    clips: dict[str, Clip] = {}
    claimed_codes, test_speaker_codes = [np.zeros(0, int)], []
    for speaker, test_clips in sorted(tests.items()):
        code = codes.get(speaker, -1)
        other_codes = all_codes[all_codes != code]
        for clip in test_clips:
            name = str(replace(clip, path=clip.path.relative_to(root)) if clip.path.is_relative_to(root) else clip)
            if name in clips:
                raise InputError(f"{clip} is listed twice among the test recordings")
            clips[name] = clip
            nontarget_codes = np.sort(rng.permutation(other_codes)[:MAX_CLAIMS_PER_RECORDING])
            claimed_codes.append(nontarget_codes if code < 0 else np.append(code, nontarget_codes))
            test_speaker_codes.append(code)
    recording = np.repeat(np.arange(len(clips)), [len(part) for part in claimed_codes[1:]])
    claims = TrialList(speakers, list(clips), np.concatenate(claimed_codes), recording, clips)
    is_target = claims.speaker_indices == np.array(test_speaker_codes, int)[recording]
    kinds = np.where(is_target, KINDS.index("target"), KINDS.index("nontarget")).astype(np.int8)
    key = Key(kinds, Column(claims.speaker_indices, speakers), Column(recording, claims.recordings))
    return Experiment(enrollment, claims, key, protocol)

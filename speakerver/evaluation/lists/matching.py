"""Match scores to the trials of their key. Every dropped trial raises an error or adds a note."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from speakerver.arrays import IntArray
from speakerver.errors import InputError
from speakerver.evaluation.lists.layout import LabelSource
from speakerver.evaluation.lists.records import KINDS, Column, Key, SystemScores, is_of_kind
from speakerver.evaluation.lists.tables import TrialTable, read_key, read_scores


class MatchedScores(NamedTuple):
    """A key, each system's scores in the key's order, and notes on dropped trials."""

    key: Key
    systems: list[SystemScores]
    notes: list[str]


def load_systems(
    score_files: Mapping[str, Path],
    key: Path | None,
    *,
    columns: str | None = None,
    key_columns: str | None = None,
    by: Sequence[str] = (),
    shared_trials: bool = False,
) -> MatchedScores:
    """Read `score_files`, which maps system names to files. `key` defaults to the first score file with labels.

    Every trial of the key needs a score from every system, unless `shared_trials` is set, which drops the others.
    """
    tables: dict[str, TrialTable] = {}
    for name, file in score_files.items():
        has_key = key or any(table.kinds is not None and not table.has_derived_labels for table in tables.values())
        label_source: LabelSource = "key" if has_key else "true_speaker"
        tables[name] = read_scores(file, columns=columns, by=by, label_source=label_source)
    labeled_tables = (table for table in tables.values() if table.kinds is not None)
    key_table = (
        read_key(key, columns=key_columns, by=by, columns_parameter="key_columns")
        if key
        else next(labeled_tables, None)
    )
    if key_table is None or key_table.kinds is None:
        file = next(iter(score_files.values()))
        raise InputError(
            f"{file} has no target and nontarget labels; give the trial list as `key`, "
            "or one score file per class as `genuine` and `impostor`"
        )
    systems, notes, conditions = [], _check_key_trials(key_table, tables.values()), dict(key_table.conditions)
    is_shared = np.ones(key_table.trial_count, bool)
    for name, table in tables.items():
        rows = _match_rows(table, key_table, shared_trials)
        is_scored = is_shared if isinstance(rows, slice) else rows >= 0
        if not isinstance(rows, slice) and (surplus_count := table.trial_count - np.count_nonzero(is_scored)):
            notes.append(f"{surplus_count:,} scores of {table.file} are not in {key_table.file} and were left out.")
        if table is not key_table and not (table.recording and key_table.recording):
            notes.append(f"The lines of {table.file} were matched to those of {key_table.file} by their order.")
        if table is not key_table and table.kinds is not None:
            is_target = is_of_kind(table.kinds[rows], "target", "TC")
            conflicts = is_scored & (is_target != is_of_kind(key_table.kinds, "target", "TC"))
            if conflicts.any():
                index = int(conflicts.argmax())
                raise key_table.create_error(
                    index, f"{table.file} has the opposite label for {key_table.format_trial(index)}"
                )
        is_shared &= is_scored
        for system in table.systems:
            column_name = system.name or "score"
            system_name = (
                name if len(table.systems) == 1 else column_name if len(tables) == 1 else f"{name}: {column_name}"
            )
            systems.append(replace(system.select(rows), name=system_name))
        for condition, column in table.conditions.items():
            conditions.setdefault(condition, Column(column.codes[rows], column.names))
    column_names = [name for table in (key_table, *tables.values()) for name in table.layout.conditions]
    notes += check_conditions(by, conditions, column_names, key_table.layout.columns_parameter)
    full_key = Key(key_table.kinds, key_table.speaker, key_table.recording, {name: conditions[name] for name in by})
    if is_shared.all():
        return MatchedScores(full_key, systems, notes)
    if not is_shared.any():
        raise InputError(f"no trial of {key_table.file} was scored by every system")
    notes.append(
        f"Only the {is_shared.sum():,} of {key_table.trial_count:,} trials in {key_table.file} "
        "that every system scored are counted."
    )
    return MatchedScores(full_key.select(is_shared), [system.select(is_shared) for system in systems], notes)


def load_class_scores(genuine: Path, impostor: Path, *, columns: str | None = None) -> MatchedScores:
    """Read one system's target scores from `genuine` and its nontarget scores from `impostor`, as pyeer does."""
    if genuine.resolve() == impostor.resolve():
        raise InputError(f"`genuine` and `impostor` are the same file, {genuine}")
    scores, kinds = [], []
    for kind, file in (("target", genuine), ("nontarget", impostor)):
        table = read_scores(file, columns=columns, label_source="file")
        if len(table.systems) > 1 or table.kinds is not None:
            raise InputError(f"{file} must have one score column and no labels, since all its trials are {kind} trials")
        scores.append(table.systems[0].scores)
        kinds.append(np.full(table.trial_count, KINDS.index(kind), np.int8))
    system = SystemScores(f"{genuine.name} and {impostor.name}", np.concatenate(scores))
    return MatchedScores(Key(np.concatenate(kinds)), [system], [])


def _check_key_trials(key: TrialTable, tables: Iterable[TrialTable]) -> list[str]:
    """Raise `InputError` for a repeated trial, except in bob's files, which list it once per model. Returns notes."""
    has_same_order = all(
        _is_same_column(table.speaker, key.speaker) and _is_same_column(table.recording, key.recording)
        for table in tables
    )
    if not (key.has_derived_labels and has_same_order):
        check_duplicates(key)
    if not key.has_derived_labels:
        return []
    notes = [f"A trial of {key.file} is a target if its claimed speaker equals its true speaker."]
    if key.recording and (repeat_count := key.trial_count - len(np.unique(_compute_trial_ids(key, key)))):
        notes.append(
            f"The {repeat_count:,} repeated speaker and recording pairs are counted as trials of further models."
        )
    return notes


def check_conditions(
    by: Sequence[str], conditions: Mapping[str, object], column_names: Sequence[str], columns_parameter: str = "columns"
) -> list[str]:
    """Raise `InputError` if a name in `by` is not in `conditions`. Without `by`, return a note on `column_names`."""
    available = ", ".join(dict.fromkeys(column_names))
    if missing := [name for name in by if name not in conditions]:
        hint = f"choose from {available}" if available else f"name it in a header, or with `{columns_parameter}`"
        raise InputError(f"there is no column {missing[0]!r} to break the results down by; {hint}")
    return [f"Use `by` to break the results down by a column: {available}."] if available and not by else []


def check_duplicates(table: TrialTable) -> None:
    if not table.recording:
        return
    trial_ids = _compute_trial_ids(table, table)
    sorted_ids = np.sort(trial_ids)
    repeated = sorted_ids[1:][sorted_ids[1:] == sorted_ids[:-1]]
    if repeated.size:
        first, second = np.flatnonzero(trial_ids == repeated[0])[:2].tolist()
        raise table.create_error(
            second, f"the trial {table.format_trial(second)} is already on {table.format_location(first)}"
        )


def _match_rows(table: TrialTable, key: TrialTable, allow_missing: bool) -> IntArray | slice:
    """Return the row in `table` of each trial of `key`, or -1 if it is missing. A full slice means the same order."""
    if table is key or (
        _is_same_column(table.speaker, key.speaker) and _is_same_column(table.recording, key.recording)
    ):
        return slice(None)
    if not (table.recording and key.recording):
        if table.kinds is None and table.layout.conditions:  # these may be trial IDs, in a different order
            raise InputError(f"{table.file} and {key.file} must both have columns named 'speaker' and 'recording'")
        if table.trial_count != key.trial_count:
            raise InputError(
                f"{table.file} has {table.trial_count:,} trials and {key.file} has {key.trial_count:,}; "
                "without the speaker and the recording in both, they can only be matched line by line"
            )
        return slice(None)
    key_ids, table_ids = _compute_trial_ids(key, key), _compute_trial_ids(table, key)
    if np.array_equal(key_ids, table_ids):
        return slice(None)
    rows = _find_indices(key_ids, table_ids)
    if len(table_ids) > np.count_nonzero(rows >= 0):
        check_duplicates(table)
    if not allow_missing and (missing := np.flatnonzero(rows < 0)).size:
        first, others = int(missing[0]), f" (nor for {missing.size - 1:,} more)" if missing.size > 1 else ""
        hint = "; use `shared_trials` to drop such trials" if missing.size < key.trial_count else ""
        raise key.create_error(first, f"{table.file} has no score for {key.format_trial(first)}{others}{hint}")
    return rows


def _is_same_column(first: Column | None, second: Column | None) -> bool:
    return bool(first and second and first.names == second.names and np.array_equal(first.codes, second.codes))


def _compute_trial_ids(table: TrialTable, reference: TrialTable) -> IntArray:
    """Return an integer ID per (speaker, recording) pair, or -1 if `reference` lacks either name."""
    trial_ids = np.zeros(table.trial_count, np.int64)
    is_unknown = np.zeros(table.trial_count, bool)
    for column, reference_column in ((table.speaker, reference.speaker), (table.recording, reference.recording)):
        assert column and reference_column, "matching needs speaker and recording columns"
        codes_by_name = {name: code for code, name in enumerate(map(_normalize_path, reference_column.names))}
        reference_codes = np.array([codes_by_name.get(_normalize_path(name), -1) for name in column.names], np.int32)
        codes = reference_codes[column.codes]
        trial_ids *= len(reference_column.names)
        trial_ids += codes
        is_unknown |= codes < 0
    trial_ids[is_unknown] = -1
    return trial_ids


def _normalize_path(name: str) -> str:
    return name.replace("\\", "/").removeprefix("./")


def _find_indices(queries: IntArray, values: IntArray) -> IntArray:
    """Return the index in `values` of each of `queries`, or -1. Sorting both makes the search cache-friendly."""
    (queries, query_order), (values, value_order) = _sort_with_indices(queries), _sort_with_indices(values)
    if not np.array_equal(queries, values):
        nearest = np.searchsorted(values, queries).clip(max=len(values) - 1)
        value_order = np.where(values[nearest] == queries, value_order[nearest], -1)
    indices = np.empty_like(query_order)
    indices[query_order] = value_order
    return indices


def _sort_with_indices(values: IntArray) -> tuple[IntArray, IntArray]:
    """Return the sorted `values` and their argsort.

    If it fits, each index is packed into the low bits of its value, because `sort` is much faster than `argsort`.
    """
    bits = len(values).bit_length()
    if int(values.max()).bit_length() + bits > 62:
        order = np.argsort(values)
        return values[order], order
    packed = values << bits
    packed |= np.arange(len(values))
    packed.sort()
    return packed >> bits, packed & ((1 << bits) - 1)

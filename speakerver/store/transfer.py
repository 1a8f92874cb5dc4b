"""Copying between stores. Export and import copy profiles; backup and restore also copy the service state.

An export or a backup is itself a SQLite store, encrypted if its source is.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from speakerver.errors import DamagedProfileError, InputError, OptedOutError, PartialTransferError, SpeakerExistsError
from speakerver.models.names import fold_apostrophes, format_profile_key
from speakerver.store import schema
from speakerver.store.atomic_file import create_database_file
from speakerver.store.codec import KEY_VARIABLE
from speakerver.store.database import Database
from speakerver.store.profiles import DecodedProfile, StaleProfileError, Store, decode_embedding
from speakerver.store.replacement import check_voice_only_replacement
from speakerver.store.restore import RestoreReport, restore_store
from speakerver.store.table import ARRAY_PARTS, ENTRY_PARTS, PARTS, Header

# Open challenges are not copied: once restored, one that had been consumed could be used again.
_BACKUP_STATE_TABLES = ("keys", "revocations", "lockouts", "audit", "history")


def export_profiles(store: Store, file: Path, names: list[str] | None) -> list[str]:
    """Write the profiles of `names`, or all profiles, to the new `file`, and return their names.

    Raises:
        PartialTransferError: Damaged profiles were skipped. The file is still written.
    """
    with _create_store(file, key_file=store.table.key_file) as target:
        names, faults = _copy_profiles(store, target, names, overwrite=False)
    if faults:
        raise PartialTransferError(names, faults)
    return names


def import_profiles(store: Store, file: Path, *, replace: bool, allow_voice_only: bool = False) -> list[str]:
    """Copy all profiles of `file` into `store` in one transaction, and return their names.

    Raises:
        PartialTransferError: Damaged profiles, or speakers who have opted out, were skipped. The others are
            still committed.
    """
    with _open_source(file, store) as source:
        names, faults = _copy_profiles(source, store, None, overwrite=replace, allow_voice_only=allow_voice_only)
    if faults:
        raise PartialTransferError(names, faults)
    return names


def create_backup(store: Store, file: Path) -> int:
    """Write a consistent snapshot of `store` to the new `file`, and return the profile count."""
    _require_header(store)
    with (
        _create_store(file, key_file=store.table.key_file) as target,
        _take_snapshot(store) as state,
        target.database.open_transaction(),
    ):
        target.table.create_tables()
        schema.create_tables(target.database, schema.STATE_TABLES)
        if state:
            for table in _BACKUP_STATE_TABLES:
                target.database.copy_table(state, table)
        source_header = _require_header(store)
        target.table.write_header(target_header := source_header.to_current_format())
        target.copy_models(store)
        for table in ("changes", "opt_outs", "opt_out_keys"):
            target.database.copy_table(store.database, table)
        target.lineage.insert_deletions(store.lineage.get_deleted_ids())
        speaker_ids = []
        for row in store.table.scan_rows(source_header, PARTS):
            target.table.copy_row(source_header, row, target_header)
            speaker_ids.append(row.metadata.id)
        target.lineage.insert_replacements(store.lineage.select_replacements("*", "speaker_id", speaker_ids))
    return len(speaker_ids)


def restore_backup(store: Store, file: Path, *, replace: bool, backup_key_file: Path | None = None) -> RestoreReport:
    """Restore the backup `file` into `store`, except for speakers that `store` has deleted and keys it has revoked."""
    with _open_source(file, store) as source:
        source.table.key_file = backup_key_file or source.table.key_file
        if _require_header(source).codec.key_check and not store.table.key_file:
            raise InputError(f"{file}: is encrypted, so the store will be too; set {KEY_VARIABLE} to the store's key")
        with _take_snapshot(source) as source_state:
            return restore_store(source, _require_header(source), source_state, store, replace=replace)


@contextlib.contextmanager
def _create_store(file: Path, *, key_file: Path | None) -> Iterator[Store]:
    with create_database_file(file) as database, Store(database) as store:
        store.table.key_file = key_file
        yield store


def _open_source(file: Path, target: Store) -> Store:
    source = Store(file, allow_unencrypted=True)
    if not file.exists():
        raise InputError(f"{file}: no such file")
    if target.path and target.path.exists() and file.samefile(target.path):
        raise InputError(f"{file}: is the store itself")
    return source


def _require_header(store: Store) -> Header:
    if header := store.read_header():
        return header
    raise InputError(f"{store}: contains no profiles")


@contextlib.contextmanager
def _take_snapshot(store: Store) -> Iterator[Database | None]:
    """Open snapshot transactions on the profiles and the state of `store`, and yield the state database."""
    state = store.state.find_readable_database()
    with store.database.open_snapshot(), (state or store.database).open_snapshot():
        yield state


def _copy_profiles(
    source: Store, target: Store, names: Sequence[str] | None, *, overwrite: bool, allow_voice_only: bool = False
) -> tuple[list[str], list[str]]:
    """Return the names that were copied, and a message for each skipped profile. Raises if none was copied."""
    _require_header(source)
    copied_names: list[str] = []
    faults: list[str] = []
    copied_keys: set[str] = set()
    with source.database.open_snapshot():
        header = _require_header(source)
        profiles = _read_profiles(source, header, names, faults)
        if (first_profile := next(profiles, None)) is None:
            raise DamagedProfileError("; ".join(faults)) if faults else InputError(f"{source}: contains no profiles")
        with target.open_write_transaction() as target_header:
            if not target_header.model:
                target.table.write_header(replace(target_header, model=header.model))
                if header.model in source.list_model_hashes():
                    target.ensure_model(header.model, functools.partial(source.read_model_data, header.model))
            for (metadata, info), parts in itertools.chain([first_profile], profiles):
                if overwrite and not (info.prompted or allow_voice_only):
                    check_voice_only_replacement(target, info.key)
                target.ensure_model(metadata.model, functools.partial(source.read_model_data, metadata.model))
                # An earlier release may have stored two spellings as two profiles. Neither may overwrite the other.
                is_exact = fold_apostrophes(info.key) in copied_keys
                revision = target.find_revision(info.key, exact_spelling=is_exact) if overwrite else None
                try:
                    target.write_profile(
                        target_header,
                        info,
                        parts,
                        revision,
                        embedding=decode_embedding(parts["info"]),
                        is_import=True,
                        exact_spelling=is_exact,
                    )
                except OptedOutError as error:
                    faults.append(str(error))
                    continue
                except StaleProfileError as error:
                    label = format_profile_key(info.key, quote=True)
                    raise SpeakerExistsError(f"{label} is already enrolled; use `replace` to overwrite") from error
                copied_keys.add(fold_apostrophes(info.key))
                copied_names.append(format_profile_key(info.key))
            if not copied_names:
                raise OptedOutError("; ".join(faults))
    return copied_names, faults


def _read_profiles(
    store: Store, header: Header, names: Sequence[str] | None, faults: list[str]
) -> Iterator[DecodedProfile]:
    """Yield the profiles of `names`, or all profiles. Append an error message to `faults` for each damaged one."""
    for item in store.table.scan_rows(header, (*ENTRY_PARTS, *ARRAY_PARTS)) if names is None else dict.fromkeys(names):
        try:
            yield store.read_parts(item, *ARRAY_PARTS) if isinstance(item, str) else store.decode_profile(header, item)
        except DamagedProfileError as error:
            faults.append(str(error))

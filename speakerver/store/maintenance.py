"""Integrity checking, encryption and pruning of a store. Each change to the profiles is one transaction."""

import time
from dataclasses import dataclass, replace
from pathlib import Path

from speakerver.errors import StoreError
from speakerver.models.names import format_profile_key
from speakerver.store.codec import Cipher, create_codec, read_key
from speakerver.store.database import CommitError, Database
from speakerver.store.profiles import LAST_USE_RESOLUTION_SECONDS, Store
from speakerver.store.table import PARTS, Header, ProfileMetadata
from speakerver.store.timestamps import format_timestamp

_DAY_SECONDS = 86_400
_AUDIT_BATCH_ROWS = 100_000  # on SQLite, a running service is blocked for at most one batch


def check_store(store: Store) -> tuple[int, list[str]]:
    """Verify every model and profile. Return the profile count, and an error message for each damaged profile."""
    store.check_models()
    if not (header := store.read_header()):
        return 0, []
    store.opt_outs.read_keys(header.codec)
    profile_count, faults = 0, []
    for row in store.table.scan_rows(header, PARTS):
        profile_count += 1
        if fault := store.table.find_fault(header, row):
            faults.append(fault)
            continue
        name = header.decode_name(row)
        # A profile that is not found by its ID either was deleted during the scan.
        if name and not store.find_metadata(name) and store.resolve_names([row.metadata.id]):
            label = format_profile_key(name, quote=True)
            faults.append(f"{store}: {label} is missing from the index; delete the profile and enroll again")
    return profile_count, faults


@dataclass(frozen=True)
class EncryptionReport:
    changed: bool  # False if the store was already encrypted with the key
    faults: list[str]  # an error message for each damaged profile
    warning: str | None  # set if the store is encrypted but VACUUM failed


def encrypt_store(store: Store, key_file: Path) -> EncryptionReport:
    """Re-encrypt every profile with the key in `key_file`, in one transaction. Nothing is raised after its commit."""
    faults, warning = [], None
    if is_changed := not _is_encrypted_with(store, key_file):
        try:
            faults = store.apply_change(lambda header: _encrypt_profiles(store, header, key_file))
        except CommitError as error:
            raise CommitError(f"{error}; keep {key_file} until 'speakerver check' works without it") from None
    store.table.key_file = key_file
    # Vacuum even if the key is unchanged: an earlier run may have been killed at this point.
    try:
        if not is_changed:
            with store.open_write_transaction():  # migrates to the current format
                pass
        store.database.execute_write("VACUUM")
    except (StoreError, KeyboardInterrupt) as error:
        cause = str(error) or "interrupted"
        warning = f"stale name hashes may remain because VACUUM failed ({cause}); run the same command again"
    return EncryptionReport(is_changed, faults, warning)


def _is_encrypted_with(store: Store, key_file: Path) -> bool:
    key, current_key_file = read_key(key_file), store.table.key_file
    store.table.key_file = key_file
    try:
        header = store.read_header()
        return bool(header and header.codec.key_check == Cipher(header.codec.salt, key).key_check)
    except StoreError:
        return False
    finally:
        store.table.key_file = current_key_file


def _encrypt_profiles(store: Store, old_header: Header, key_file: Path) -> list[str]:
    new_header, faults = replace(old_header, codec=create_codec(key_file)), []
    for row in store.table.scan_rows(old_header, PARTS):
        store.table.delete_row(row.metadata.number)
        is_kept = store.table.copy_row(old_header, row, new_header)
        if fault := store.table.find_fault(old_header, row):
            faults.append(fault if is_kept else store.table.describe_dropped_row(row))
    store.opt_outs.write_keys(new_header.codec, store.opt_outs.read_keys(old_header.codec))
    store.table.write_header(new_header)
    return faults


@dataclass(frozen=True)
class UnusedProfile:
    name: str
    last_used: str


@dataclass(frozen=True)
class PruningReport:
    profiles: list[UnusedProfile]
    audit_rows: int
    removed: bool
    faults: list[str]  # errors that stopped the deletion after `audit_rows` rows


def prune_store(store: Store, *, unused_days: float | None, audit_days: float | None, remove: bool) -> PruningReport:
    """Find profiles unused for `unused_days` and audit rows older than `audit_days`. Delete them if `remove`."""
    store.read_header()  # raises for a missing store or a wrong key
    state = store.state.find_database() if remove else store.state.find_readable_database()
    acceptance_times = _read_acceptance_times(state) if state else {}
    audit_cutoff = 0 if audit_days is None else time.time() - audit_days * _DAY_SECONDS
    if not remove:
        row_count = state.fetch_rows("SELECT count(*) FROM audit WHERE time < ?", audit_cutoff)[0][0] if state else 0
        unused = _find_unused_profiles(store, unused_days, acceptance_times)
        return PruningReport(list(unused.values()), row_count, False, [])
    with store.open_write_transaction(state):
        # Copy the acceptance times into the profiles, because their audit rows may be deleted below.
        uses = [(used, speaker_id, used - LAST_USE_RESOLUTION_SECONDS) for speaker_id, used in acceptance_times.items()]
        store.database.execute_many("UPDATE profiles SET used = ? WHERE id = ? AND used < ?", uses)
        unused = _find_unused_profiles(store, unused_days, acceptance_times)
        deleted_ids = [speaker_id for metadata in unused for speaker_id in store.remove_speaker(metadata)]
        batch_row_count = _delete_audit_batch(store.database, state, audit_cutoff) if state else 0
    store.erase_history(deleted_ids)
    row_count, faults = batch_row_count, []
    if state:
        try:
            while batch_row_count == _AUDIT_BATCH_ROWS:
                time.sleep(0.1)
                row_count += (batch_row_count := _delete_audit_batch(state, state, audit_cutoff))
        except StoreError as error:
            faults.append(f"{error}; old audit rows remain, so run the same command again")
        state.truncate_wal()
    return PruningReport(list(unused.values()), row_count, True, faults)


def _find_unused_profiles(
    store: Store, unused_days: float | None, acceptance_times: dict[str, int]
) -> dict[ProfileMetadata, UnusedProfile]:
    if unused_days is None:
        return {}
    # The recorded time can be earlier than the actual last use by up to its resolution.
    cutoff = time.time() - unused_days * _DAY_SECONDS - LAST_USE_RESOLUTION_SECONDS
    return {
        metadata: UnusedProfile(info.name, format_timestamp(last_use)[:10])
        for metadata, info in store.list_entries()
        if (last_use := max(metadata.used, acceptance_times.get(metadata.id, 0))) < cutoff
    }


def _read_acceptance_times(state: Database) -> dict[str, int]:
    """Return each speaker ID's latest acceptance time in the audit log, which `ProfileMetadata.used` may lack."""
    rows = state.fetch_rows("SELECT speaker_id, max(time) FROM audit WHERE outcome = 'accept' GROUP BY speaker_id")
    return {speaker_id: int(seconds) for speaker_id, seconds in rows}


def _delete_audit_batch(database: Database, state: Database, before: float) -> int:
    prefix = database.get_table_prefix(state)
    query = f"DELETE FROM {prefix}audit WHERE number IN (SELECT number FROM {prefix}audit WHERE time < ? LIMIT ?)"
    return database.execute_write(query, before, _AUDIT_BATCH_ROWS)

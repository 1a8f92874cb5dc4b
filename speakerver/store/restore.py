"""Restoring a backup's profiles into a store, in one transaction with its state.

The store's deletions and opt-outs are preserved, as are the last-use times and replay data of speakers who are in both.
"""

import dataclasses
import os
from dataclasses import dataclass, field
from typing import NamedTuple

from speakerver.errors import InputError
from speakerver.models.names import format_profile_key
from speakerver.store import migrations
from speakerver.store.codec import Codec, compute_checksum, create_codec
from speakerver.store.database import Database
from speakerver.store.profiles import Store
from speakerver.store.restore_state import KeyChanges, StateRestorer
from speakerver.store.table import ARRAY_PARTS, PARTS, DamagedHeaderError, Header, ProfileMetadata, Row


@dataclass
class RestoreReport:
    """The changes that a restore made. Speakers are listed by name."""

    profiles: int = 0  # the count after the restore
    added: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    reverted: list[str] = field(default_factory=list)  # to a different profile from the backup
    still_deleted: list[str] = field(default_factory=list)
    keys: KeyChanges = field(default_factory=KeyChanges)
    faults: list[str] = field(default_factory=list)  # a message for each damaged profile of the backup


class _ProfileSummary(NamedTuple):
    metadata: ProfileMetadata
    name: str  # "number N" if it is damaged
    secret: bytes | None
    checksums: list[bytes]  # of the parts, to tell whether two revisions differ
    fault: str | None


def restore_store(
    source: Store, source_header: Header, source_state: Database | None, target: Store, *, replace: bool
) -> RestoreReport:
    """Restore `source`, which must be in a snapshot transaction, into `target`."""
    source.check_models()
    _read_target_header(target)  # rejects an invalid file or a wrong key before anything is created or locked
    if not replace:
        _check_empty(target)
    new_header = source_header.to_current_format()
    if (key_file := target.table.key_file) and (key_file != source.table.key_file or not source_header.codec.key_check):
        new_header = dataclasses.replace(new_header, codec=create_codec(key_file))
    state = target.state.ensure_database() if source_state else target.state.find_database()
    with target.table.open_versioned_transaction(state):
        if not replace:
            _check_empty(target)
        old_header = _read_target_header(target)
        migrations.migrate_profiles(target.table, old_header)
        old_header = old_header and old_header.to_current_format()
        state_restorer = state and StateRestorer(source_state, target.database, target.database.get_table_prefix(state))
        if state_restorer:
            target.lineage.insert_deletions(state_restorer.find_audited_deletions())
        profile_restorer = _ProfileRestorer(source, source_header, target, old_header)
        secrets, report = profile_restorer.restore_profiles(new_header), profile_restorer.report
        if state_restorer:
            report.keys = state_restorer.restore_state(secrets)
        if source_state:
            target.database.execute_write("DELETE FROM changes")
            target.database.copy_table(source.database, "changes")
    return report


def _read_target_header(target: Store) -> Header | None:
    """Return the header, or None if it is missing or damaged. Raises `StoreError` for a missing or wrong key."""
    try:
        return target.find_header()
    except DamagedHeaderError:
        query = "SELECT 1 FROM header WHERE length(key_check) > 0"
        is_encrypted = migrations.format_has_table(target.database, "header") and target.database.fetch_rows(query)
        if is_encrypted and not target.table.key_file:
            raise target.table.create_missing_key_error() from None
        return None


def _check_empty(store: Store) -> None:
    state = store.state.find_readable_database()
    tables = [(store.database, "profiles")] if store.database.get_format() else []
    tables += [(state, "keys"), (state, "audit")] if state else []
    if any(database.fetch_rows(f"SELECT 1 FROM {table} LIMIT 1") for database, table in tables):
        raise InputError(f"{store}: is not empty; use `replace` to discard its contents")


def _summarize_profiles(store: Store, header: Header) -> list[_ProfileSummary]:
    return [
        _ProfileSummary(
            row.metadata,
            format_profile_key(header.decode_name(row) or f"number {row.metadata.number}"),
            header.decode_part(row, "secret"),
            [compute_checksum(header.decode_part(row, part) or b"") for part in ("info", *ARRAY_PARTS)],
            store.table.find_fault(header, row),
        )
        for row in store.table.scan_rows(header, PARTS)
    ]


class _ProfileRestorer:
    """Restores the profile tables. `old_header` is the target's header, or None if it is missing or damaged."""

    def __init__(self, source: Store, source_header: Header, target: Store, old_header: Header | None) -> None:
        self._source, self._source_header, self._target, self._old_header = source, source_header, target, old_header
        self.report = RestoreReport()
        self._selected: dict[int, _ProfileSummary] = {}  # by the backup's number
        self._kept_rows: dict[int, Row] = {}  # the target's intact profiles whose backup copy is damaged

    def restore_profiles(self, new_header: Header) -> dict[str, bytes]:
        """Replace the target's profiles. Return the secret of each restored speaker, by current and former ID."""
        source, target = self._source, self._target
        self._merge_opt_outs(new_header)
        self._select_profiles(new_header)
        target.database.execute_write("DELETE FROM profiles")
        target.table.write_header(new_header)
        target.copy_models(source)
        secrets = self._copy_profiles(new_header)
        target.drop_unused_models()
        target.lineage.insert_replacements(source.lineage.select_replacements("*", "speaker_id", secrets))
        target.lineage.insert_deletions(source.lineage.get_deleted_ids())
        target.lineage.drop_obsolete_rows()
        former_ids = target.lineage.select_replacements("former_id, speaker_id", "speaker_id", secrets)
        return {former_id: secrets[speaker_id] for former_id, speaker_id in former_ids} | secrets

    def _merge_opt_outs(self, new_header: Header) -> None:
        source, target = self._source, self._target
        # With a damaged header, the target's codec is unknown. It is usually the backup's, or one without encryption.
        codecs = [self._old_header.codec] if self._old_header else [self._source_header.codec, Codec(b"")]
        keys, damaged_count = target.opt_outs.recover_keys(codecs)
        source_keys, source_damaged_count = source.opt_outs.recover_keys([self._source_header.codec])
        for store, count in (target, damaged_count), (source, source_damaged_count):
            if count:
                self.report.faults.append(f"{store}: its opt-outs are damaged; record those that are now missing again")
        target.opt_outs.write_keys(new_header.codec, keys + source_keys)
        target.database.copy_table(source.database, "opt_outs")

    def _select_profiles(self, new_header: Header) -> None:
        current_profiles = _summarize_profiles(self._target, self._old_header) if self._old_header else []
        unmatched = {profile.metadata.number: profile for profile in current_profiles}
        numbers = {key: metadata.number for metadata, *_ in current_profiles for key in (metadata.subject, metadata.id)}
        deleted_ids = self._target.lineage.get_deleted_ids()
        for profile in _summarize_profiles(self._source, self._source_header):
            metadata = profile.metadata
            if metadata.number > 0 and self._target.opt_outs.find_time(new_header.codec, profile.name):
                self.report.still_deleted.append(profile.name)
            elif current := unmatched.pop(numbers.get(metadata.id) or numbers.get(metadata.subject, 0), None):
                self._selected[metadata.number] = self._merge_profiles(profile, current)
            elif deleted_ids & {metadata.id, metadata.subject}:
                self.report.still_deleted.append(profile.name)
            else:
                self.report.added.append(profile.name)
                self._selected[metadata.number] = profile
        self.report.removed = [profile.name for profile in unmatched.values()]

    def _merge_profiles(self, backup: _ProfileSummary, current: _ProfileSummary) -> _ProfileSummary:
        """Return the profile to store for a speaker who is in both the backup and the target."""
        header, metadata = self._old_header, backup.metadata
        assert header
        (current_row,) = self._target.table.select_rows(header, PARTS, "WHERE number = ?", current.metadata.number)
        if backup.fault and not current.fault:
            message = f"{self._source}: the profile of {current.name!r} is damaged, so the store's copy was kept"
            self.report.faults.append(message)
            self._kept_rows[metadata.number] = current_row
            return current
        if current.checksums != backup.checksums:
            self.report.reverted.append(backup.name)
            if secret := backup.secret:
                retained = header.decode_part(current_row, "retained")
                self._target.lineage.record_replacement(current.metadata.id, metadata.id, secret, retained)
        return backup._replace(metadata=metadata._replace(used=max(metadata.used, current.metadata.used)))

    def _copy_profiles(self, new_header: Header) -> dict[str, bytes]:
        table, secrets = self._target.table, {}
        for row in self._source.table.scan_rows(self._source_header, PARTS):
            if (number := row.metadata.number) not in self._selected:
                continue
            metadata, _, secret, _, fault = self._selected[number]
            # A new revision makes running workers reload the speaker.
            metadata = metadata._replace(number=number, revision=os.urandom(8))
            if self._old_header and number in self._kept_rows:
                is_copied = table.copy_row(self._old_header, self._kept_rows[number], new_header, metadata)
            else:
                is_copied = table.copy_row(self._source_header, row, new_header, metadata)
            self.report.profiles += is_copied
            if fault:
                self.report.faults.append(fault if is_copied else self._source.table.describe_dropped_row(row))
            if is_copied and secret:
                secrets[metadata.id] = secret
        return secrets

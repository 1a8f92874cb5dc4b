"""`Store`: the engine-independent interface to speaker profiles, their models and the service state."""

import base64
import contextlib
import contextvars
import itertools
import json
import logging
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import NamedTuple, Self

import numpy as np

from speakerver.arrays import FloatArray, NamedArrays, deserialize_arrays, serialize_arrays
from speakerver.errors import DamagedProfileError, OptedOutError, SpeakerChangedError, StoreError, UnknownSpeakerError
from speakerver.models.model import Model
from speakerver.models.names import format_profile_key, list_spellings, parse_profile_key
from speakerver.models.profile import Profile, RetainedFeatures, SpeakerInfo, SpeakerModel
from speakerver.store import migrations
from speakerver.store.audit import Actor, AuditLog, Event
from speakerver.store.challenges import Challenges
from speakerver.store.counters import KeyCounters, Lockouts
from speakerver.store.database import Database, format_placeholders
from speakerver.store.engines import Address, open_database
from speakerver.store.history import History
from speakerver.store.idempotency import IdempotencyCache
from speakerver.store.keys import ApiKeys
from speakerver.store.lineage import Lineage
from speakerver.store.model_store import ModelStore, get_model_reference
from speakerver.store.opt_outs import OptOuts
from speakerver.store.state_locator import StateLocator
from speakerver.store.table import ARRAY_PARTS, BATCH_ROWS, EMBEDDING_FIELD, ENTRY_PARTS, Header, ProfileMetadata, Row

LAST_USE_RESOLUTION_SECONDS = 86_400

_log = logging.getLogger(__name__)

_audit_scope: contextvars.ContextVar[tuple[Actor, str | None] | None] = contextvars.ContextVar("audit", default=None)


class StaleProfileError(Exception):
    """An optimistic write failed: the stored profile no longer has the expected revision."""


class ProfileEntry(NamedTuple):
    """A profile without its arrays."""

    metadata: ProfileMetadata
    info: SpeakerInfo


type DecodedProfile = tuple[ProfileEntry, dict[str, bytes]]  # with the data of the selected parts


class Store(ModelStore):
    """A thread-safe store. Reads create no files, and every call sees the latest committed changes.

    A `name` argument is a profile's key: a speaker's name, or `build_profile_key` of a watchlist entry.

    Args:
        required: Raise `StoreError` if the store does not exist, instead of treating it as empty.
        allow_unencrypted: Open an unencrypted store even if a key file is configured.
    """

    def __init__(
        self, address: Address | Database | None = None, *, required: bool = False, allow_unencrypted: bool = False
    ) -> None:
        database = address if isinstance(address, Database) else open_database(address)
        super().__init__(database, required=required, allow_unencrypted=allow_unencrypted)
        self.state = state = StateLocator(database)
        self.keys, self.challenges, self.lockouts = ApiKeys(state), Challenges(state), Lockouts(state)
        self.audit, self.idempotency_cache = AuditLog(database, state), IdempotencyCache(state)
        self.key_counters, self.lineage, self.opt_outs = KeyCounters(state), Lineage(database), OptOuts(database)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self.state.close()
        self.database.close()

    def find_metadata(self, name: str) -> ProfileMetadata | None:
        """Return the plaintext columns of the profile of `name`, even if it is damaged; None if it does not exist."""
        match = self._find_row(name, ())
        return match[1].metadata if match else None

    def find_revision(self, name: str, *, exact_spelling: bool = False) -> bytes | None:
        """Return a token that changes whenever the profile of `name` changes; None if it does not exist."""
        match = self._find_row(name, (), exact_spelling)
        return match[1].metadata.revision if match else None

    def read_parts(self, name: str, *parts: str) -> DecodedProfile:
        """Return the entry of `name` and the data of `parts`, all from the same revision."""
        if (match := self._find_row(name, (*ENTRY_PARTS, *parts))) is None:
            raise self._create_unknown_speaker_error(name)
        return self.decode_profile(*match)

    def decode_profile(self, header: Header, row: Row) -> DecodedProfile:
        """Decode `row`, which includes `ENTRY_PARTS`. Raises `DamagedProfileError` if a part is damaged."""
        parts = self.table.decode_row(header, row)
        info = migrations.parse_speaker_info(
            parts["info"], row.metadata.model, lambda model_hash: self.get_model(model_hash).name
        )
        return ProfileEntry(row.metadata, info), parts

    def read_entry(self, name: str) -> ProfileEntry:
        return self.read_parts(name)[0]

    def read_info(self, name: str) -> SpeakerInfo:
        return self.read_entry(name).info

    def read_for_scoring(self, name: str, *, with_digits: bool) -> tuple[ProfileEntry, SpeakerModel, NamedArrays]:
        entry, parts = self.read_parts(name, "voice", *["digits"] * with_digits)
        digits = deserialize_arrays(parts["digits"]) if with_digits else {}
        return entry, SpeakerModel.from_arrays(deserialize_arrays(parts["voice"])), digits

    def read_profile(self, name: str) -> Profile:
        entry, parts = self.read_parts(name, *ARRAY_PARTS)
        voice, digits, retained = (deserialize_arrays(parts[part]) for part in ARRAY_PARTS)
        return Profile(entry.info, SpeakerModel.from_arrays(voice), digits, RetainedFeatures.from_arrays(retained))

    def open_history(self, name: str) -> History:
        entry, parts = self.read_parts(name, "secret", "voice")
        return History(self.state, entry.metadata, self.get_speaker_ids(entry.metadata), parts["secret"])

    def get_speaker_ids(self, metadata: ProfileMetadata) -> list[str]:
        """Return the ID of the profile, followed by the IDs of the profiles that it replaced."""
        return [metadata.id, *self.lineage.get_former_ids(metadata.id)]

    def read_former_enrollments(self, name: str) -> list[RetainedFeatures]:
        """Return the replay fingerprints and landmarks of the replaced profiles of `name`."""
        entry, parts = self.read_parts(name, "secret")
        return self.lineage.read_former_enrollments(entry.metadata.id, parts["secret"])

    def count_profiles(self) -> int:
        """Return the number of speakers."""
        query = "SELECT count(*) FROM profiles WHERE number > 0"
        return self.database.fetch_rows(query)[0][0] if self.read_header() else 0

    def list_entries(self, *, after: int = 0, limit: int | None = None) -> list[ProfileEntry]:
        """Return up to `limit` speakers numbered above `after`, in enrollment order. Damaged profiles are skipped."""
        if not (header := self.read_header()):
            return []
        profiles = self._decode_intact_profiles(header, self.table.scan_rows(header, ENTRY_PARTS, after))
        return [entry for entry, _ in itertools.islice(profiles, limit)]

    def list_watchlist_entries(self, watchlist: str | None = None) -> list[SpeakerInfo]:
        """Return the entries of `watchlist` or of all watchlists, sorted. Damaged profiles are skipped."""
        infos = [entry.info for entry, _ in self._select_profiles("number", self.list_revisions(watchlists=True))]
        if watchlist is not None:
            spellings = list_spellings(watchlist)
            infos = [info for info in infos if info.watchlist in spellings]
        return sorted(infos, key=lambda info: (info.watchlist, info.sort_key))

    def list_revisions(self, *, watchlists: bool = False) -> dict[int, bytes]:
        """Return the revision of every speaker, or of every watchlist entry, keyed by profile number."""
        query = f"SELECT number, revision FROM profiles WHERE number {'<' if watchlists else '>'} 0"
        return dict(self.database.fetch_rows(query)) if self.read_header() else {}

    def read_embeddings(self, numbers: Sequence[int]) -> Iterator[tuple[ProfileEntry, FloatArray | None]]:
        """Yield the profiles of `numbers` with their `SpeakerModel.mean_embedding`, or None if it is not stored."""
        for entry, parts in self._select_profiles("number", numbers):
            yield entry, decode_embedding(parts["info"])

    def read_speaker_models(
        self, values: Sequence[int | str], *, column: str = "number"
    ) -> Iterator[tuple[ProfileEntry, SpeakerModel]]:
        for entry, parts in self._select_profiles(column, values, "voice"):
            yield entry, SpeakerModel.from_arrays(deserialize_arrays(parts["voice"]))

    def resolve_names(self, ids: Iterable[str]) -> dict[str, str]:
        """Map current or former speaker `ids` to names for display. Deleted speakers are omitted."""
        return {speaker_id: format_profile_key(key) for speaker_id, key in self.resolve_keys(ids).items()}

    def resolve_keys(self, ids: Iterable[str]) -> dict[str, str]:
        """Map current or former profile `ids` to keys. Deleted profiles are omitted."""
        current_ids = {speaker_id: speaker_id for speaker_id in ids}
        current_ids |= self.lineage.get_current_ids(current_ids)
        names = {entry.metadata.id: entry.info.key for entry, _ in self._select_profiles("id", current_ids.values())}
        return {speaker_id: names[current_id] for speaker_id, current_id in current_ids.items() if current_id in names}

    def save_profiles(
        self, model: Model, profiles: Iterable[tuple[Profile, bytes | None]], *, set_enrollment_model: bool = False
    ) -> None:
        """Write `profiles` atomically. Each is paired with the revision that it overwrites, or None if it is new.

        `model` becomes the model for new enrollments if the store has none, or if `set_enrollment_model` is true.
        """
        with self.open_write_transaction() as header:
            self.ensure_model(model.hash, lambda: model.data)
            if set_enrollment_model or not header.model:
                self.table.write_header(replace(header, model=get_model_reference(model)))
            for profile, revision in profiles:
                info = replace(profile.info, model=model.name, model_hash=model.hash)
                arrays = profile.speaker_model.to_arrays(), profile.digits, profile.retained.to_arrays()
                parts = dict(zip(ARRAY_PARTS, map(serialize_arrays, arrays), strict=True))
                self.write_profile(header, info, parts, revision, embedding=profile.speaker_model.mean_embedding)
        self._models.setdefault(model.hash, model)  # its encoders are already loaded

    def write_profile(
        self,
        header: Header,
        info: SpeakerInfo,
        array_parts: Mapping[str, bytes],
        revision: bytes | None,
        *,
        embedding: FloatArray | None = None,
        is_import: bool = False,
        exact_spelling: bool = False,
    ) -> None:
        """Write one profile if the stored one has `revision`, or raise `StaleProfileError`. Requires a transaction.

        The write counts as a replacement if `info.id` differs or `is_import` is true, and otherwise as an update. With
        `exact_spelling`, a name with other apostrophes is another profile. Raises `OptedOutError` for a blocked name.
        """
        if info.watchlist is None and self.opt_outs.find_time(header.codec, info.name):
            raise OptedOutError.from_name(info.name)
        _, old_row = self._find_row(info.key, ("secret", "retained"), exact_spelling) or (None, None)
        old = old_row.metadata if old_row else None
        if (old and old.revision) != revision:
            raise StaleProfileError(info.name)
        if old:
            self.table.delete_row(old.number)
        number = old.number if old else self._allocate_number(is_speaker=info.watchlist is None)
        if self.database.fetch_rows("SELECT 1 FROM profiles WHERE id = ?", info.id):  # a copy under another name
            info = replace(info, id=os.urandom(16).hex())
        name_hash, subject, now = header.codec.hash_name(info.key), old.subject if old else info.id, int(time.time())
        metadata = ProfileMetadata(number, name_hash, info.model_hash, os.urandom(8), now, info.id, subject)
        secret = (old_row and header.decode_part(old_row, "secret")) or os.urandom(32)
        info_json = json.dumps(asdict(info) | {EMBEDDING_FIELD: _encode_embedding(embedding)}, ensure_ascii=False)
        parts = {**array_parts, "name": info.key.encode(), "secret": secret, "info": info_json.encode()}
        self.table.insert_row(header.encode_row(metadata, parts))
        if old_row and (is_import or old_row.metadata.id != info.id):
            retained = header.decode_part(old_row, "retained")
            self.lineage.record_replacement(old_row.metadata.id, info.id, secret, retained)
        self._record_change("enroll" if old is None else "add" if old.id == info.id else "replace", info.id)

    def delete_profile(self, name: str) -> None:
        """Erase the profile and replay history of `name`, even if the profile is damaged."""
        self._locate_profile(name)  # an unknown name must not create or migrate the store
        self.erase_history(self.apply_change(lambda header: self.remove_speaker(self._locate_profile(name))))

    def opt_out(self, name: str) -> bool:
        """Block the enrollment of `name`, and erase its profile in the same transaction. Return whether it had one."""

        def block_and_erase(header: Header) -> list[str]:
            self.opt_outs.add_name(header.codec, name)
            speaker_ids: list[str] = []
            last_id = ""
            with contextlib.suppress(UnknownSpeakerError):
                while metadata := self._locate_profile(name):  # an earlier release may have stored several spellings
                    speaker_ids, last_id = [*speaker_ids, *self.remove_speaker(metadata)], metadata.id
            self._record_change("opt-out", last_id)
            return speaker_ids

        if self.read_header() is None:  # with a mistyped address, the opt-out would be recorded in a new store
            raise self._create_missing_store_error()
        self.erase_history(speaker_ids := self.apply_change(block_and_erase))
        return bool(speaker_ids)

    def lift_opt_out(self, name: str) -> bool:
        """Allow the enrollment of `name` again. Return False if it was not blocked."""
        if self.find_opt_out_time(name) is None:
            return False
        with self.open_write_transaction() as header:
            self.opt_outs.remove_name(header.codec, name)
            self._record_change("lift-opt-out", "")
        return True

    def find_opt_out_time(self, name: str) -> float | None:
        """Return the Unix time at which `name` opted out, or None."""
        header = self.read_header()
        return self.opt_outs.find_time(header.codec, name) if header else None

    def remove_speaker(self, metadata: ProfileMetadata) -> list[str]:
        """Delete a profile in a write transaction. Return the IDs to pass to `erase_history` after the commit."""
        self.table.delete_row(metadata.number)
        self._record_change("delete", metadata.id)
        return self.lineage.record_deletion(metadata)

    def erase_history(self, speaker_ids: Sequence[str]) -> None:
        """Delete the replay history of deleted speakers. Errors are ignored: remaining rows cannot be decrypted."""
        with contextlib.suppress(StoreError):
            if speaker_ids and (database := self.state.find_database()):
                with database.open_transaction(lock=None):
                    database.execute_many("DELETE FROM history WHERE speaker_id = ?", zip(speaker_ids))

    def record_use(self, profiles: Iterable[ProfileMetadata]) -> bool:
        """Update the last-use time of accepted `profiles`. Return False if the store is locked or not writable."""
        now = int(time.time())
        rows = [(now, metadata.id) for metadata in profiles if metadata.used < now - LAST_USE_RESOLUTION_SECONDS]
        return not rows or self.database.try_execute_many("UPDATE profiles SET used = ? WHERE id = ?", rows)

    @contextlib.contextmanager
    def audit_changes(self, actor: Actor, *, expected_id: str | None = None) -> Iterator[None]:
        """Record each profile change in the block as an audit event of `actor`.

        If `expected_id` is given, a change to a profile with another ID raises `SpeakerChangedError`.
        """
        with _audit_scope.set((actor, expected_id)):
            yield
        with contextlib.suppress(StoreError):  # the change and its queued audit row are already committed
            self.audit.collect_changes()

    def _record_change(self, action: str, speaker_id: str) -> None:
        if scope := _audit_scope.get():
            actor, expected_id = scope
            if expected_id not in (None, speaker_id):
                raise SpeakerChangedError("the profile was deleted or replaced during the request")
            self.audit.record_change(Event.from_actor(actor, action, speaker_id))

    def _allocate_number(self, *, is_speaker: bool) -> int:
        ((number,),) = self.database.fetch_rows(f"SELECT {'max' if is_speaker else 'min'}(number) FROM profiles")
        return max(number or 0, 0) + 1 if is_speaker else min(number or 0, 0) - 1

    def _create_unknown_speaker_error(self, key: str) -> UnknownSpeakerError:
        name, watchlist = parse_profile_key(key)
        if watchlist:
            return UnknownSpeakerError(f"no entry named {name!r} is on the watchlist {watchlist!r} in {self}")
        return UnknownSpeakerError(f"no speaker named {name!r} is enrolled in {self}")

    def _find_row(self, name: str, parts: Sequence[str], exact_spelling: bool = False) -> tuple[Header, Row] | None:
        """Return the row of `name` as spelled, or else of a spelling with other apostrophes."""

        def select_by_name(header: Header) -> tuple[Header, Row] | None:
            for spelling in [name] if exact_spelling else list_spellings(name):
                if rows := self.table.select_rows(
                    header, parts, "WHERE name_hash = ?", header.codec.hash_name(spelling)
                ):
                    return header, rows[0]
            return None

        # The name hash depends on the header's salt and key, so a hit shows that the cached codec is still valid.
        with contextlib.suppress(StoreError):
            if (header := self.table.cached_header) and header.has_row_context and (match := select_by_name(header)):
                return match
        if not (header := self.read_header()):
            return None
        if not (match := select_by_name(header)):
            migrations.check_format_1_salt(self.table, header)
        return match

    def _locate_profile(self, name: str) -> ProfileMetadata:
        """Return the metadata of `name`, by a full table scan if its name hash is damaged."""
        if metadata := self.find_metadata(name):
            return metadata
        if header := self.read_header():
            spellings = list_spellings(name)
            for row in self.table.scan_rows(header, ENTRY_PARTS):
                if header.decode_name(row) in spellings:
                    return row.metadata
        raise self._create_unknown_speaker_error(name)

    def _select_profiles(self, column: str, values: Iterable[object], *parts: str) -> Iterator[DecodedProfile]:
        if header := self.read_header():
            for batch in itertools.batched(values, BATCH_ROWS, strict=False):
                clause = f"WHERE {column} IN ({format_placeholders(batch)})"
                rows = self.table.select_rows(header, (*ENTRY_PARTS, *parts), clause, *batch)
                yield from self._decode_intact_profiles(header, rows)

    def _decode_intact_profiles(self, header: Header, rows: Iterable[Row]) -> Iterator[DecodedProfile]:
        for row in rows:
            try:
                yield self.decode_profile(header, row)
            except DamagedProfileError as error:
                _log.warning("skipped: %s", error)


def _encode_embedding(embedding: FloatArray | None) -> str | None:
    return None if embedding is None else base64.b64encode(embedding.astype("<f2").tobytes()).decode()


def decode_embedding(info_part: bytes) -> FloatArray | None:
    """Return the `SpeakerModel.mean_embedding` in the `info` part of a profile, or None if it is not stored."""
    text = json.loads(info_part).get(EMBEDDING_FIELD)
    return np.frombuffer(base64.b64decode(text), "<f2").astype(np.float32) if text else None

"""Profiles as rows of sealed blobs, in the current format or, for reading and migrating, an earlier one."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from speakerver.errors import DamagedProfileError, StoreError
from speakerver.models.site_calibration import SiteCalibration
from speakerver.store import migrations, schema
from speakerver.store.codec import KEY_VARIABLE, Cipher, Codec, checksum, new_codec, read_key
from speakerver.store.database import FORMAT_VERSION, CommitError, CorruptError, Database, marks

PARTS = ("name", "secret", "info", "voice", "digits", "retained")

_BATCH = 200  # rows a read: writers wait for no longer than that
_CALIBRATIONS_CONTEXT = b"site calibrations"

# The built-in models of 0.1.0, by their SHA-256.
RELEASED_MODELS = {
    "c9866e53145dce7723860a66bab322517c2294d925bca16b44d9f1822618b21c": "default",
    "2b99e70b037d463c0c80fe381b49d280e6fae43d1fdca87eba54e6f54c23e159": "paper",
}


class DamagedHeaderError(StoreError):
    """The header cannot be read, so no profile can. A restore repairs the store."""


class ProfileMetadata(NamedTuple):
    """The columns of a profile's row that are not sealed."""

    number: int  # in the order of enrolment
    name_hash: bytes
    model: str  # its SHA-256
    revision: bytes  # random; new with every change
    used: int  # when it was last written or accepted, to within a day
    id: str  # random; new when the profile is replaced
    subject: str  # random; outlasts replacement, so that a lock-out does

    def context(self, part: str) -> bytes:
        """Return what ties a part to this row. The name depends on least, so that it can name a damaged row."""
        ties = [self.number] if part == "name" else [self.name_hash, self.model, self.revision, self.id, self.subject]
        return "\0".join([part, *(tie.hex() if isinstance(tie, bytes) else str(tie) for tie in ties)]).encode()


class Row(NamedTuple):
    head: ProfileMetadata
    blobs: dict[str, bytes]  # those that were read, still sealed


@dataclass(frozen=True)
class Header:
    """What holds for all of a store's profiles."""

    format: int
    codec: Codec
    model: str  # for new enrolments: a built-in model's name or a stored one's hash; empty before the first
    version: object = None  # changes whenever a profile does
    site_calibrations: Mapping[str, SiteCalibration] = field(default_factory=dict)  # by model hash

    @property
    def models_table(self) -> str:
        return "models" if self.format > 1 else "model"

    @property
    def profiles_table(self) -> str:
        return "profiles" if self.format > 1 else migrations.FORMAT_1_PROFILES.format(table="profiles")

    def open(self, row: Row, part: str) -> bytes | None:
        return self.codec.open(row.blobs[part], row.head.context(part) if self.format > 1 else b"")

    def open_secret(self, row: Row) -> bytes | None:
        return self.open(row, "secret") if self.format > 1 else _format_1_secret(self.open(row, "voice"))

    def name(self, row: Row) -> str | None:
        """Return the name from whichever of its two copies is whole."""
        if "name" in row.blobs and (name := self.open(row, "name")):
            return name.decode()
        info = self.open(row, "info")
        return json.loads(info)["name"] if info else None

    def seal(self, head: ProfileMetadata, parts: Mapping[str, bytes]) -> Row:
        return Row(head, {part: self.codec.seal(parts[part], head.context(part)) for part in PARTS})


class ProfileTable:
    """`key_file` is that of an encrypted store, or of one yet to be made.

    With a key, a store that is not encrypted is refused unless `plain_too`.
    """

    def __init__(self, database: Database, key_file: Path | None, *, plain_too: bool = False) -> None:
        self.database, self.key_file, self._plain_too = database, key_file, plain_too
        self.last_header: Header | None = None

    def header(self) -> Header | None:
        """Read the header afresh. It is None if nothing was ever stored."""
        header, version = None, self.database.format()
        if version:
            header = self._read_header(version) if version > 1 else self._read_format_1_header()
        self.last_header = header
        return header

    def select(self, header: Header, parts: Sequence[str], clause: str, *values: object) -> list[Row]:
        return self._select(header.profiles_table, parts, clause, *values)

    def scan(self, header: Header, parts: Sequence[str], after: int = 0) -> Iterator[Row]:
        """Yield the rows in the order of enrolment."""
        return self.scan_table(header.profiles_table, parts, after)

    def scan_table(self, table: str, parts: Sequence[str] = PARTS, after: int = 0) -> Iterator[Row]:
        while rows := self._select(table, parts, "WHERE number > ? ORDER BY number LIMIT ?", after, _BATCH):
            yield from rows
            after = rows[-1].head.number

    def opened(self, header: Header, row: Row) -> dict[str, bytes]:
        """Return the data of the row's blobs, or raise if any is damaged."""
        parts = {part: header.open(row, part) for part in row.blobs if header.format > 1 or part not in PARTS[:2]}
        whole = {part: data for part, data in parts.items() if data is not None}
        if len(whole) < len(parts):
            raise self._damaged(header, row)
        if header.format == 1:
            name = json.loads(whole["info"])["name"]
            if header.codec.name_hash(name) != row.head.name_hash:
                raise self._damaged(header, row)
            whole |= {"name": name.encode(), "secret": _format_1_secret(whole.get("voice"))}
        return whole

    def find_fault(self, header: Header, row: Row) -> str | None:
        """Return the message for a row whose blobs are damaged, or None."""
        try:
            self.opened(header, row)
        except DamagedProfileError as error:
            return str(error)
        return None

    def describe_dropped_row(self, row: Row) -> str:
        return f"{self.database.label}: the profile number {row.head.number} is damaged, name and all, and was dropped"

    def copy_row(self, source: Header, row: Row, target: Header, head: ProfileMetadata | None = None) -> bool:
        """Insert a row with all its parts, as `target` stores it and optionally under another `head`.

        Damaged parts stay damaged. Return False, and insert nothing, if the name is lost and needs a new hash.
        """
        same_codec = (source.codec.salt, source.codec.key_check) == (target.codec.salt, target.codec.key_check)
        head = head or row.head
        if same_codec and source.format > 1 and head == row.head:
            self.insert(row)
            return True
        if (name := source.name(row)) is not None:
            head = head._replace(name_hash=target.codec.name_hash(name))
        elif not same_codec:
            return False
        elif source.format == 1:  # the id was lost with the name
            head = head._replace(id=os.urandom(16).hex(), subject=os.urandom(16).hex())
        parts = {part: source.open(row, part) for part in PARTS}
        parts |= {"secret": source.open_secret(row), "name": name.encode() if name else None}
        blobs = {}
        for part, data in parts.items():
            if data is not None:
                blobs[part] = target.codec.seal(data, head.context(part))
            else:  # sealed for no row, so that its bytes are neither lost nor left unencrypted
                blobs[part] = target.codec.seal(blob if isinstance(blob := row.blobs[part], bytes) else b"", b"damaged")
        self.insert(Row(head, blobs))
        return True

    def insert(self, row: Row) -> None:
        values = [*row.head, self.database.padding, *(row.blobs[part] for part in PARTS)]
        columns = ", ".join([*ProfileMetadata._fields, "padding", *PARTS])
        self.database.write(f"INSERT INTO profiles ({columns}) VALUES ({marks(values)})", *values)

    def remove(self, number: int) -> None:
        if not self.database.write("DELETE FROM profiles WHERE number = ?", number):
            raise CorruptError(f"{self.database.label}: the index of the profiles is damaged")

    def write_header(self, header: Header) -> None:
        fields = header.codec.salt, header.model, header.codec.key_check
        sealed = None
        if header.site_calibrations:
            text = json.dumps(header.site_calibrations, default=asdict)
            sealed = header.codec.seal(text.encode(), _CALIBRATIONS_CONTEXT)
        self.database.write("DELETE FROM header")
        self.database.insert("header", [(*fields, _header_checksum(*fields), os.urandom(8), sealed)])

    @contextlib.contextmanager
    def transaction(self, state: Database | None = None) -> Iterator[None]:
        """A transaction that changes the header's version, and may include the tables of `state`.

        A commit can fail after taking effect, as when the connection is lost. The version shows that, and then
        nothing is raised.
        """
        version = os.urandom(8)
        self.database.create()
        try:
            with self.database.joint_transaction(state):
                yield
                self.database.write("UPDATE header SET version = ?", version)
        except CommitError as error:
            try:
                with self.database.transaction():  # waits for a commit that is still in progress
                    versions = self.database.read("SELECT version FROM header") if self.database.format() > 1 else []
            except StoreError:
                raise CommitError(f"{error}; the store cannot be read to tell whether the change was made") from None
            if versions != [(version,)]:
                raise

    @contextlib.contextmanager
    def writing(self, state: Database | None = None) -> Iterator[Header]:
        """As `transaction`, on a store of the present format, which it makes or migrates if need be."""
        header = self.header()  # a file that cannot be used is refused before it is locked
        first = header or Header(FORMAT_VERSION, new_codec(self.key_file), "")
        with self.transaction(state):
            header = self.header()
            if header is None:
                self.create_tables()
                self.write_header(header := first)
            elif header.format == 1:
                migrations.migrate_format_1_profiles(self, header)
            elif header.format == 2:
                migrations.migrate_format_2(self.database)
            yield replace(header, format=FORMAT_VERSION)

    def create_tables(self) -> None:
        self.database.set_format()
        schema.create_tables(self.database, schema.PROFILE_TABLES)
        if self.database.path is None:
            schema.create_tables(self.database, schema.STATE_TABLES)

    def drop_unused_models(self) -> None:
        self.database.write(
            """DELETE FROM models WHERE hash NOT IN (SELECT model FROM header)
            AND NOT EXISTS (SELECT 1 FROM profiles WHERE model = hash)"""
        )

    def _select(self, table: str, parts: Sequence[str], clause: str, *values: object) -> list[Row]:
        rows = self.database.read(
            f"SELECT {', '.join([*ProfileMetadata._fields, *parts])} FROM {table} {clause}", *values
        )
        width = len(ProfileMetadata._fields)
        return [Row(ProfileMetadata(*row[:width]), dict(zip(parts, row[width:], strict=True))) for row in rows]

    def _damaged(self, header: Header, row: Row) -> DamagedProfileError:
        name = header.name(row)
        whose = repr(name) if name else f"number {row.head.number}"
        return DamagedProfileError(
            f"{self.database.label}: the profile of {whose} is damaged: it fails its checksum; "
            "delete it, and enroll again"
        )

    def _read_header(self, store_format: int) -> Header:
        columns = f"salt, model, key_check, checksum, version, {'site_calibrations' if store_format > 2 else 'NULL'}"
        for *fields, expected, version, sealed in self.database.read(f"SELECT {columns} FROM header"):
            if list(map(type, fields)) == [bytes, str, bytes] and _header_checksum(*fields) == expected:
                salt, model, key_check = fields
                codec = self._codec(salt, key_check)
                if text := b"{}" if sealed is None else codec.open(sealed, _CALIBRATIONS_CONTEXT):
                    sites = {model_hash: SiteCalibration(**site) for model_hash, site in json.loads(text).items()}
                    return Header(store_format, codec, model, version, sites)
        raise DamagedHeaderError(str(self.database.damaged("its header fails its checksum")))

    def _read_format_1_header(self) -> Header:
        for model, salt in self.database.read("SELECT hash, salt FROM model"):
            if isinstance(salt, bytes) and len(salt) == 16:
                revisions = self.database.read("SELECT revision FROM profiles ORDER BY number DESC LIMIT 1")
                # Format 1 has no version; the file's time stands in for it.
                version = revisions, self.database.path and self.database.path.stat().st_ctime_ns
                return Header(1, self._codec(salt, b""), RELEASED_MODELS.get(model, model), version)
        raise DamagedHeaderError(str(self.database.damaged("its model is missing")))

    def _codec(self, salt: bytes, key_check: bytes) -> Codec:
        label, last = self.database.label, self.last_header
        if last and (last.codec.salt, last.codec.key_check) == (salt, key_check):
            return last.codec
        if not key_check:
            if self.key_file and not self._plain_too:
                raise StoreError(f"{label}: is not encrypted, though {KEY_VARIABLE} is set; run: speakerver encrypt")
            return Codec(salt)
        if self.key_file is None:
            raise StoreError(f"{label}: is encrypted; set {KEY_VARIABLE} to the file that holds its key")
        cipher = Cipher(salt, read_key(self.key_file))
        if cipher.key_check != key_check:
            raise StoreError(f"{label}: is encrypted with another key than that in {self.key_file}")
        return cipher


def _format_1_secret(voice: bytes | None) -> bytes:
    """Format 1 has no place for a secret. One made from the profile lets a replay history begin before migration."""
    return hashlib.sha256(voice).digest() if voice else os.urandom(32)


def _header_checksum(salt: bytes, model: str, key_check: bytes) -> bytes:
    return checksum(b"\0".join([salt, model.encode(), key_check]))

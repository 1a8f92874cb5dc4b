"""The names under which enrollment is blocked, stored only as keyed hashes."""

import hashlib
import os
import time
from collections.abc import Sequence
from typing import NamedTuple

from speakerver.models.names import fold_apostrophes
from speakerver.store import migrations
from speakerver.store.codec import Codec
from speakerver.store.database import Database, format_placeholders

_KEY_CONTEXT = b"opt-out key"
_KEY_FAULT = "a key of its opt-outs fails its checksum"


class HashKeys(NamedTuple):
    keys: list[bytes]
    damaged_count: int


class OptOuts:
    """The tables `opt_outs` and `opt_out_keys`. Writes require a transaction.

    A hash cannot be recomputed without the name, so its key is independent of the store's salt and encryption key, and
    is only encoded by the store's codec. A restore merges the keys of two stores, so there can be several.
    """

    def __init__(self, database: Database) -> None:
        self._database = database

    def find_time(self, codec: Codec, name: str) -> float | None:
        """Return the Unix time at which `name` opted out, or None."""
        if not (hashes := [_hash_name(name, key) for key in self.read_keys(codec)]):
            return None
        query = f"SELECT min(time) FROM opt_outs WHERE name_hash IN ({format_placeholders(hashes)})"
        return self._database.fetch_rows(query, *hashes)[0][0]

    def add_name(self, codec: Codec, name: str) -> None:
        if self.find_time(codec, name) is None:
            if not (keys := self.read_keys(codec)):
                self.write_keys(codec, keys := [os.urandom(32)])
            self._database.insert_rows("opt_outs", [(_hash_name(name, keys[0]), time.time())])

    def remove_name(self, codec: Codec, name: str) -> None:
        hashes = [(_hash_name(name, key),) for key in self.read_keys(codec)]
        self._database.execute_many("DELETE FROM opt_outs WHERE name_hash = ?", hashes)

    def read_keys(self, codec: Codec) -> list[bytes]:
        """Return the hash keys. Raises `StoreError` if one is damaged, since its names would no longer be blocked."""
        keys, damaged_count = self.recover_keys([codec])
        if damaged_count:
            raise self._database.create_damage_error(_KEY_FAULT)
        return keys

    def recover_keys(self, codecs: Sequence[Codec]) -> HashKeys:
        """Return the hash keys that any of `codecs` decodes."""
        has_table = migrations.format_has_table(self._database, "opt_out_keys")
        rows = self._database.fetch_rows("SELECT data FROM opt_out_keys") if has_table else []
        keys = [
            next(filter(None, (codec.decode_blob(blob, _KEY_CONTEXT) for codec in codecs)), b"") for (blob,) in rows
        ]
        return HashKeys([key for key in keys if key], keys.count(b""))

    def write_keys(self, codec: Codec, keys: Sequence[bytes]) -> None:
        """Replace the hash keys with `keys`, encoded by `codec`."""
        self._database.execute_write("DELETE FROM opt_out_keys")
        self._database.insert_rows("opt_out_keys", [(codec.encode_blob(key, _KEY_CONTEXT),) for key in set(keys)])


def _hash_name(name: str, key: bytes) -> bytes:
    return hashlib.blake2b(fold_apostrophes(name).encode(), key=key, digest_size=16).digest()

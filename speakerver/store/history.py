"""The replay history: a speaker's most recent accepted recordings, stored as opaque items for replay detection."""

from collections.abc import Sequence

from speakerver.store.codec import Cipher
from speakerver.store.database import format_placeholders
from speakerver.store.state_locator import StateLocator
from speakerver.store.table import ProfileMetadata


class History:
    """The replay history of a profile and of the profiles that it replaced (together, `speaker_ids`).

    Items are always encrypted with `secret`, which is stored only in the profile. Erasing or encrypting the profile
    therefore does the same to every copy of an item, including stale copies inside the database engine.

    Item numbers are local to an instance and strictly increasing. Row numbers can decrease after any restore,
    including one by the database server or by copying files. Every item is then returned again under a new number.
    """

    def __init__(
        self, state: StateLocator, metadata: ProfileMetadata, speaker_ids: Sequence[str], secret: bytes
    ) -> None:
        self._state, self._metadata, self._cipher = state, metadata, Cipher(b"", secret)
        self._speaker_ids = speaker_ids
        self._condition = f"speaker_id IN ({format_placeholders(speaker_ids)})"
        self._offset = 0  # item number minus row number
        self._last_item_number, self._last_blob = 0, b""

    def add_item(self, data: bytes, *, keep: int) -> int:
        """Append `data`, keep the latest `keep` items, and return the new item's number.

        Writers are serialized, so a later item never gets a lower number.
        """
        database, speaker_id = self._state.ensure_database(), self._metadata.id
        blob = self._cipher.encode_blob(data, speaker_id.encode())
        with database.open_transaction(lock=self._metadata.subject):
            database.execute_write("INSERT INTO history (speaker_id, data) VALUES (?, ?)", speaker_id, blob)
            query = f"SELECT number FROM history WHERE {self._condition} ORDER BY number DESC LIMIT ?"
            latest_rows = database.fetch_rows(query, *self._speaker_ids, keep)
            if len(latest_rows) == keep:
                query = f"DELETE FROM history WHERE {self._condition} AND number < ?"
                database.execute_write(query, *self._speaker_ids, *latest_rows[-1])
        return self._offset + latest_rows[0][0]

    def read_items(self, after: int = 0) -> list[tuple[int, bytes]]:
        """Return the (number, data) of each item whose number is greater than `after`, oldest first."""
        if not (database := self._state.find_readable_database()):
            return []
        query = f"SELECT number, speaker_id, data FROM history WHERE {self._condition} AND number >= ? ORDER BY number"
        rows = database.fetch_rows(query, *self._speaker_ids, after - self._offset)
        is_continuation = after and after == self._last_item_number
        if is_continuation and not (rows and rows[0][0] + self._offset == after and rows[0][2] == self._last_blob):
            self._offset, rows = after, database.fetch_rows(query, *self._speaker_ids, 0)
        items = []
        for row_number, speaker_id, blob in rows:
            if (item_number := self._offset + row_number) <= after:
                continue
            if (data := self._cipher.decode_blob(blob, speaker_id.encode())) is not None:
                items.append((item_number, data))
                self._last_item_number, self._last_blob = item_number, blob
            elif speaker_id == self._metadata.id:  # a replaced profile's damaged secret is not inherited
                raise database.create_damage_error("a speaker's replay history cannot be decrypted")
        return items

"""Selection of the database engine from a store address."""

import os
import re
from pathlib import Path

from speakerver.errors import InputError, StoreError
from speakerver.store.database import Database
from speakerver.store.sqlite import SqliteFile

type Address = str | os.PathLike[str]


def open_database(address: Address | None) -> Database:
    """Return the database for a file path or PostgreSQL URL, without connecting. None selects the default store."""
    address = os.fspath(address or os.environ.get("SPEAKERVER_STORE") or "")
    if not address:
        import platformdirs

        return SqliteFile(platformdirs.user_data_path("speakerver") / "speakers.db")
    if address.startswith(("postgresql://", "postgres://")):
        try:
            from speakerver.store.postgres import Postgres
        except ImportError as error:
            raise StoreError("PostgreSQL requires the 'postgres' extra: pip install '.[postgres]'") from error
        return Postgres(address)
    # A malformed URL may contain a password, so it is neither quoted nor used as a file name.
    if re.search(r"\w://|^\s*postgres\S*:/|\bpassword=", address, re.IGNORECASE):
        raise InputError("`store` must be a file path, or a string that starts with postgresql://")
    return SqliteFile(Path(address).expanduser())

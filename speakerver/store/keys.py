"""The service's API keys. Only their hashes are stored, so a key can be shown only when it is created."""

import re
import secrets
import time
from dataclasses import dataclass
from typing import Literal, get_args

from speakerver.errors import InputError
from speakerver.store.codec import hash_api_key
from speakerver.store.state_locator import StateLocator
from speakerver.store.timestamps import format_timestamp

Role = Literal["admin", "verify"]


class LastAdminKeyError(InputError):
    """Revoking the key would leave no admin key."""


@dataclass(frozen=True)
class ApiKeyInfo:
    name: str
    role: Role
    created: str


class ApiKeys:
    def __init__(self, state: StateLocator) -> None:
        self._state = state

    def create_key(self, name: str, role: Role) -> str:
        """Generate a key, store its hash under `name`, and return the key."""
        if not re.fullmatch(r"[\w.@-]{1,64}", name):
            raise InputError(f"a key name must have 1 to 64 letters, digits or . @ _ -, not {name!r}")
        database, key = self._state.ensure_database(), f"{role}-{secrets.token_hex(20)}"
        query = "INSERT INTO keys VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING"
        if not database.execute_and_insert(None, query, name, role, hash_api_key(key), time.time(), durable=True):
            raise InputError(f"there is already a key named {name!r}")
        return key

    def create_role_keys(self, *, replace: bool = False) -> dict[Role, str]:
        """Create and return one key per role, unless keys exist. With `replace`, first revoke all existing keys."""
        with self._state.ensure_database().open_transaction(durable=True):
            for key in self.list_keys() if replace else ():
                self.revoke_key(key.name)
            return {} if self.list_keys() else {role: self.create_key(role, role) for role in get_args(Role)}

    def revoke_key(self, name: str, *, keep_last_admin: bool = False) -> None:
        """Delete the key `name`, and record its hash so that restoring a backup does not reinstate it.

        Raises:
            LastAdminKeyError: `keep_last_admin` is set, and `name` is the only admin key.
        """
        # A name that is not printable cannot be a key's, and PostgreSQL refuses NUL in a query.
        if name.isprintable() and (database := self._state.find_database()):
            with database.open_transaction(durable=True):
                if keep_last_admin and [key.name for key in self.list_keys() if key.role == "admin"] == [name]:
                    raise LastAdminKeyError(f"{name!r} is the last admin key; create another admin key first")
                for _, _, key_hash, _ in database.pop_rows("keys", "name = ?", name):
                    database.execute_write("INSERT INTO revocations VALUES (?) ON CONFLICT DO NOTHING", key_hash)
                    database.execute_write("DELETE FROM key_limits WHERE name = ?", name)
                    return
        raise InputError(f"there is no key named {name!r}")

    def list_keys(self) -> list[ApiKeyInfo]:
        database = self._state.find_readable_database()
        rows = database.fetch_rows("SELECT name, role, created FROM keys ORDER BY name") if database else []
        return [ApiKeyInfo(name, role, format_timestamp(created)) for name, role, created in rows]

    def authenticate_key(self, key: str) -> tuple[Role, str] | None:
        """Return the role and name of `key`, or None. Nothing is cached, so a revocation applies immediately."""
        rows = self._state.database.fetch_rows("SELECT role, name FROM keys WHERE hash = ?", hash_api_key(key))
        return rows[0] if rows else None

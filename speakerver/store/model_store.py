"""The base class of `Store`: the header, write transactions, and the stored models with their site calibrations."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from speakerver.errors import StoreError
from speakerver.models.model import BUILT_IN, Model
from speakerver.models.site_calibration import SiteCalibration
from speakerver.store import migrations
from speakerver.store.codec import create_codec, get_default_key_file
from speakerver.store.database import FORMAT_VERSION, CorruptError, Database
from speakerver.store.table import Header, ProfileTable

_load_built_in_model = functools.cache(Model.load)


class ModelStore:
    def __init__(self, database: Database, *, required: bool, allow_unencrypted: bool) -> None:
        self.database, self.path, self.required = database, database.path, required
        self.table = ProfileTable(database, get_default_key_file(), allow_unencrypted=allow_unencrypted)
        self._models: dict[str, Model] = {}

    def __str__(self) -> str:
        return self.database.label

    def find_header(self) -> Header | None:
        """Read the header from the database, or return None if the store does not exist."""
        self.table.cached_header = header = migrations.read_header(self.table)
        return header

    def read_header(self) -> Header | None:
        """Return `find_header()`, but raise `StoreError` for a missing store if `required` is set."""
        if (header := self.find_header()) is None and self.required:
            raise self._create_missing_store_error()
        return header

    def ensure_tables(self) -> None:
        """Create the store if it does not exist."""
        if self.find_header() is None:
            with self._open_migrating_transaction():
                pass

    @contextlib.contextmanager
    def open_write_transaction(self, state: Database | None = None) -> Iterator[Header]:
        """Open a transaction on the profiles and on the tables of `state`, and yield the header.

        The store is first created or migrated if necessary. Models that become unused are deleted.
        """
        self.read_header()
        with self._open_migrating_transaction(state) as header:
            yield header
            self.drop_unused_models()

    def apply_change[T](self, change: Callable[[Header], T]) -> T:
        """Call `change` in a write transaction. If the profile index is corrupt, rebuild it and retry once."""
        with contextlib.suppress(CorruptError), self.open_write_transaction() as header:
            return change(header)
        with self.open_write_transaction() as header:
            self.database.rebuild_indexes("profiles")
            return change(header)

    def get_enrollment_model(self) -> Model | None:
        """Return the model for new enrollments, or None if unset. A built-in name resolves to the installed version."""
        header = self.read_header()
        if not (header and header.model):
            return None
        name = migrations.get_current_model_name(header.model)
        return self.apply_site_calibration(_load_built_in_model(name)) if name in BUILT_IN else self.get_model(name)

    def list_model_hashes(self) -> list[str]:
        header = self.read_header()
        rows = self.database.fetch_rows(f"SELECT hash FROM {header.models_table}") if header else []
        return [model_hash for (model_hash,) in rows]

    def get_model(self, model_hash: str) -> Model:
        """Return the stored model with the SHA-256 `model_hash`, with its current site calibration applied."""
        model = self._models.get(model_hash) or Model(self.read_model_data(model_hash), model_hash)
        self._models[model_hash] = model = self.apply_site_calibration(model)
        return model

    def read_model_data(self, model_hash: str) -> bytes:
        if header := self.read_header():
            query = f"SELECT data FROM {header.models_table} WHERE hash = ?"
            for (data,) in self.database.fetch_rows(query, model_hash):
                if isinstance(data, bytes) and hashlib.sha256(data).hexdigest() == model_hash:
                    return data
        raise self.database.create_damage_error("a model fails its checksum")

    def check_models(self) -> None:
        for model_hash in self.list_model_hashes():
            self.read_model_data(model_hash)

    def ensure_model(self, model_hash: str, read_data: Callable[[], bytes]) -> None:
        """Store the model from `read_data()`, or verify the stored copy. Requires a write transaction."""
        if model_hash in self.list_model_hashes():
            self.get_model(model_hash)
        else:
            self.database.execute_write("INSERT INTO models VALUES (?, ?)", model_hash, read_data())

    def copy_models(self, source: ModelStore) -> None:
        """Store all models of `source`, overwriting existing copies, which may be damaged. Requires a transaction."""
        for model_hash in source.list_model_hashes():
            self.database.execute_write("DELETE FROM models WHERE hash = ?", model_hash)
            self.database.insert_rows("models", [(model_hash, source.read_model_data(model_hash))])

    def drop_unused_models(self) -> None:
        self.database.execute_write(
            """DELETE FROM models WHERE hash NOT IN (SELECT model FROM header)
            AND NOT EXISTS (SELECT 1 FROM profiles WHERE model = hash)"""
        )

    def apply_site_calibration(self, model: Model) -> Model:
        """Return `model` with this store's site calibration for it, or without one if the store has none."""
        header = self.read_header()
        return model.with_site_calibration(header.site_calibrations.get(model.hash) if header else None)

    def save_site_calibrations(self, calibrations: Mapping[str, SiteCalibration], default_model: Model) -> None:
        """Save `calibrations`, keyed by model hash. `default_model` becomes the enrollment model if that is unset."""
        with self.open_write_transaction() as header:
            if not header.model:
                self.ensure_model(default_model.hash, lambda: default_model.data)
                header = replace(header, model=get_model_reference(default_model))
            self.table.write_header(replace(header, site_calibrations={**header.site_calibrations, **calibrations}))

    def delete_site_calibrations(self) -> bool:
        """Delete all site calibrations, and return whether there were any."""
        if (header := self.read_header()) is None:
            raise self._create_missing_store_error()
        if header.site_calibrations:
            with self.open_write_transaction() as current_header:
                self.table.write_header(replace(current_header, site_calibrations={}))
        return bool(header.site_calibrations)

    @contextlib.contextmanager
    def _open_migrating_transaction(self, state: Database | None = None) -> Iterator[Header]:
        # An unusable database or key file is rejected before anything is created or locked.
        initial_header = self.find_header() or Header(FORMAT_VERSION, create_codec(self.table.key_file), "")
        with self.table.open_versioned_transaction(state):
            header = self.find_header()
            migrations.migrate_profiles(self.table, header)
            if header is None:
                self.table.write_header(header := initial_header)
            yield header.to_current_format()

    def _create_missing_store_error(self) -> StoreError:
        return StoreError(f"{self}: there is no such store")


def get_model_reference(model: Model) -> str:
    """Return the `Header.model` for `model`: a built-in model's name, which follows upgrades, or else the hash."""
    is_built_in = model.name in BUILT_IN and _load_built_in_model(model.name).hash == model.hash
    return model.name if is_built_in else model.hash

import functools
import hashlib
import json
import lzma
import os
import shutil
import signal
import sqlite3
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import psycopg
import pytest
import soundfile

from speakerver.arrays import serialize_arrays
from speakerver.models.profile import RetainedFeatures, SpeakerInfo
from speakerver.store import model_store, schema
from speakerver.store.audit import Actor, Event
from speakerver.store.profiles import Store

RELEASED_DIRECTORY = Path(__file__).parent / "released"
SCORE_TOLERANCE = 0.002  # scores are log-likelihood ratios, rounded to four decimals


@pytest.fixture
def create_key_file(tmp_path):
    """A function that writes a new random encryption key and returns its path."""

    def create_key_file():
        file = tmp_path / f"{os.urandom(4).hex()}.key"
        file.write_text(os.urandom(32).hex() + "\n")
        return file

    return create_key_file


@pytest.fixture
def limit_file_size():
    """A context manager that simulates a full disk: writes fail beyond `byte_count` bytes of a file."""
    resource = pytest.importorskip("resource")

    @contextmanager
    def limit_file_size(byte_count):
        limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            signal.signal(signal.SIGXFSZ, handler)

    return limit_file_size


@pytest.fixture
def bass_recording(demo_directory):
    return demo_directory / "test/synthetic-bass/00.flac"


@pytest.fixture
def write_random_profile(monkeypatch):
    """A function that enrolls or replaces a speaker with a profile of random bytes, which cannot be scored."""
    monkeypatch.setattr(model_store, "Model", lambda data, model_hash: Mock(hash=model_hash))
    monkeypatch.setattr(Store, "apply_site_calibration", lambda store, model: model)

    def write_random_profile(store, name):
        model_hash = hashlib.sha256(b"model").hexdigest()
        info = SpeakerInfo(name, os.urandom(16).hex(), 9, 1, "2027-01-01", [], [], [], None, False, "tiny", model_hash)
        retained = RetainedFeatures((), np.zeros(0), np.frombuffer(os.urandom(20), np.uint8).reshape(-1, 2))
        parts = {"voice": os.urandom(40), "digits": b"", "retained": serialize_arrays(retained.to_arrays())}
        with store.open_write_transaction() as header:
            if not store.list_model_hashes():
                store.ensure_model(model_hash, lambda: b"model")
            store.write_profile(header, info, parts, store.find_revision(name))

    return write_random_profile


@pytest.fixture
def create_small_store(write_random_profile):
    """A function that adds the speakers ana, bo and cy, the key "web" and old audit rows to the store at `address`."""

    def create_small_store(address):
        with Store(address) as store:
            for name in ("ana", "bo", "cy"):
                write_random_profile(store, name)
            store.keys.create_key("web", "verify")
            for name in ("ana", "bo"):
                event = Event.from_actor(Actor("admin", "ops", "request"), "unlock", store.find_metadata(name).id)
                store.audit.record_event(event._replace(time=1000))
                store.open_history(name).add_item(name.encode(), keep=5)
        return address

    return create_small_store


@pytest.fixture(scope="session")
def reusable_addresses(address_factory):
    return [address_factory(), address_factory()]


@pytest.fixture
def get_empty_address(address_factory, reusable_addresses):
    """Like `new_address`, for at most two calls per test. It reuses PostgreSQL databases, which are slow to create."""

    def get_empty_address():
        if "://" not in (address := next(addresses)):
            return address_factory()
        with psycopg.connect(address) as connection:
            connection.execute("DROP SCHEMA IF EXISTS speakerver CASCADE")
        return address

    addresses = iter(reusable_addresses)
    return get_empty_address


@pytest.fixture
def small_address(get_empty_address, create_small_store):
    return create_small_store(get_empty_address())


@pytest.fixture
def read_tables():
    """A function that returns all rows of the profile and state tables, without requiring the encryption key."""

    def read_tables(address):
        store = open_store(address)
        databases = [(store.database, schema.PROFILE_TABLES), (store.state.database, schema.STATE_TABLES)]
        return {
            table: rows
            for database, tables in databases
            for table in tables
            if (rows := sorted(database.fetch_rows(f"SELECT * FROM {table}"), key=repr))
        }

    with ExitStack() as stack:
        open_store = functools.cache(lambda address: stack.enter_context(Store(address)))
        yield read_tables


@pytest.fixture
def copy_released_store(tmp_path, monkeypatch, request):
    """A function that copies the store `stem` from released/, sets its key file if any, and returns its address."""

    def copy_released_store(stem):
        file_stem = stem.removesuffix("-in-postgres")
        if stem == "format-2-postgres":
            return load_released_dump(request.getfixturevalue("postgres").create_database())
        for file in RELEASED_DIRECTORY.glob(f"{file_stem}.db*"):
            shutil.copy(file, tmp_path)
        if (key_file := RELEASED_DIRECTORY / f"{file_stem}.key").exists():
            monkeypatch.setenv("SPEAKERVER_KEY_FILE", str(key_file))
        file = tmp_path / f"{file_stem}.db"
        return str(file) if stem == file_stem else replace_rows(copy_released_store("format-2-postgres"), file)

    return copy_released_store


def load_released_dump(address):
    """Load the format 2 dump into `address`. The dump omits the model, which is read from format-2-backup.db."""
    with closing(
        sqlite3.connect(f"{(RELEASED_DIRECTORY / 'format-2-backup.db').as_uri()}?immutable=1", uri=True)
    ) as backup:
        model_row = backup.execute("SELECT * FROM models").fetchone()
    with psycopg.connect(address) as connection:
        connection.execute(lzma.decompress((RELEASED_DIRECTORY / "format-2-postgres.sql.xz").read_bytes()))
        connection.execute("INSERT INTO speakerver.models VALUES (%s, %s)", model_row)
    return address


def replace_rows(address, file):
    """Fill a PostgreSQL store of format 2 with the rows of a SQLite one, whose tables have the same columns."""
    with psycopg.connect(address) as connection:
        for source_file in (file, f"{file}.service"):
            with closing(sqlite3.connect(source_file)) as source:
                query = "SELECT name FROM sqlite_master WHERE type = 'table' AND name <> 'sqlite_sequence'"
                for (table,) in source.execute(query).fetchall():
                    connection.execute(f"DELETE FROM speakerver.{table}")
                    for row in source.execute(f"SELECT * FROM {table}"):
                        connection.execute(
                            f"INSERT INTO speakerver.{table} VALUES ({', '.join(['%s'] * len(row))})", row
                        )
    return address


@pytest.fixture
def read_expected_results():
    """A function that loads the trials (".json") or service state (".state.json") recorded with a released store."""

    def read_expected_results(stem, suffix):
        file_stem = stem.removesuffix("-in-postgres").replace("postgres", "backup")
        return json.loads((RELEASED_DIRECTORY / f"{file_stem}{suffix}").read_text())

    return read_expected_results


@pytest.fixture
def check_scores(demo_directory, read_expected_results):
    """A function that compares the scores, thresholds and decisions of `verifier` with those recorded for `stem`."""

    def run_trial(verifier, trial):
        file = demo_directory / trial["recording"]
        if trial["operation"] == "identify":
            result = verifier.identify(file)
            return result, result.ranking[0].score
        if trial["operation"] == "verify":
            result = verifier.verify(trial["speaker"], file, prompt=trial["prompt"])
            return result, result.score
        samples, sample_rate = soundfile.read(file, dtype="float32")
        stream = verifier.stream(trial["speaker"], sample_rate=sample_rate, prompt=trial["prompt"])
        for start in range(0, len(samples), sample_rate // 10):
            stream.feed(samples[start : start + sample_rate // 10])
        result = stream.finish()
        return result, result.score

    def check_scores(verifier, stem, operations=("verify", "stream", "identify")):
        for trial in read_expected_results(stem, ".json"):
            if trial["operation"] in operations:
                result, score = run_trial(verifier, trial)
                actual = {field: getattr(result, field) for field in ("speaker", "decision", "code", "threshold")}
                assert trial | actual | {"score": score} == pytest.approx(trial, abs=SCORE_TOLERANCE)

    return check_scores

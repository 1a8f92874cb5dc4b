"""The last-use time is recorded in every kind of store, and writing it never blocks a verification."""

import psycopg

from speakerver import Verifier
from speakerver.store import maintenance
from speakerver.store.audit import Actor, Event
from speakerver.store.profiles import Store

BASS = "synthetic-bass"


def get_unused_names(store, **options):
    report = maintenance.prune_store(store, **{"unused_days": 30, "audit_days": None, "remove": False} | options)
    return [profile.name for profile in report.profiles]


def test_backup_opened_as_store_records_last_use(copy_released_store, bass_recording):
    with Verifier(copy_released_store("format-2-backup")) as verifier:
        verifier.store.database.execute_write("UPDATE profiles SET used = 1000")
        verifier.store.database.execute_write("DELETE FROM audit")
        assert verifier.verify(BASS, bass_recording)
        assert get_unused_names(verifier.store) == ["synthetic-alto", "synthetic-tenor"]


def test_prune_keeps_speaker_whose_acceptance_is_only_in_audit_log(small_address):
    with Store(small_address) as store:
        store.database.execute_write("UPDATE profiles SET used = 1000")
        for name, outcome in (("ana", "accept"), ("bo", "reject")):
            event = Event.from_actor(Actor("verify", "web", "request"), "verify", store.find_metadata(name).id, outcome)
            store.audit.record_event(event._replace(time=event.time - 10 * 86_400))
        assert get_unused_names(store) == ["bo", "cy"]
        assert get_unused_names(store, unused_days=None, audit_days=1, remove=True) == []
        assert (store.audit.list_events(9), get_unused_names(store)) == ({}, ["bo", "cy"])


def test_verify_does_not_wait_for_a_row_lock(copy_released_store, bass_recording):
    with Verifier(address := copy_released_store("format-2-postgres")) as verifier, psycopg.connect(address) as blocker:
        verifier.store.database.execute_write("UPDATE profiles SET used = 1000")
        # If `verify` blocked, it would update `used` once this session timed out.
        blocker.execute("SET idle_in_transaction_session_timeout = '30s'; SELECT 1 FROM speakerver.profiles FOR UPDATE")
        assert verifier.verify(BASS, bass_recording)
        assert verifier.store.find_metadata(BASS).used == 1000
        blocker.rollback()
        assert verifier.verify(BASS, bass_recording)
        assert verifier.store.find_metadata(BASS).used > 1000

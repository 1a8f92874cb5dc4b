"""A speaker's replay history and audit rows survive a replacement, and are erased on deletion."""

from speakerver import Verifier
from speakerver.store import lineage, transfer
from speakerver.store.profiles import Store

BASS = "synthetic-bass"


def test_running_workers_detect_replays_after_replace_and_restore(
    address_factory, template_store, demo_directory, tmp_path
):
    def get_code(verifier, subset, index):
        return verifier.verify(BASS, demo_directory / subset / BASS / f"{index:02}.flac", fresh=True).code

    address = address_factory(template_store)
    with Verifier(address) as verifier, Verifier(address) as worker, Verifier(address) as idle_worker:
        transfer.create_backup(verifier.store, tmp_path / "backup.db")
        assert [get_code(idle_worker, "test", 0), get_code(worker, "test", 1)] == ["match"] * 2
        recordings = [
            *sorted((demo_directory / "enroll" / BASS).iterdir())[1:],
            demo_directory / "test" / BASS / "05.flac",
        ]
        verifier.enroll(BASS, recordings, replace=True, allow_voice_only=True)
        assert [get_code(worker, subset, 0) for subset in ("enroll", "test")] == ["heard-before"] * 2
        assert get_code(worker, "test", 2) == "match"

        transfer.restore_backup(verifier.store, tmp_path / "backup.db", replace=True)
        assert [get_code(idle_worker, "test", index) for index in (0, 1, 2, 5)] == ["heard-before"] * 4
        assert [get_code(instance, "test", 3) for instance in (worker, worker, idle_worker)] == ["match"] + [
            "heard-before"
        ] * 2


def test_history_and_ids_persist_across_replacements_until_deletion(
    small_address, write_random_profile, read_tables, monkeypatch
):
    monkeypatch.setattr(lineage, "MAX_FORMER_ENROLLMENTS", 2)
    with Store(small_address) as store:
        speaker_ids = [store.find_metadata("ana").id]
        for index in range(3):
            write_random_profile(store, "ana")
            speaker_ids.append(store.find_metadata("ana").id)
            store.open_history("ana").add_item(bytes([index]), keep=3)
        assert [data for _, data in store.open_history("ana").read_items()] == [b"\0", b"\1", b"\2"]
        assert len(store.read_former_enrollments("ana")) == 2
        assert store.resolve_names(speaker_ids) == dict.fromkeys(speaker_ids, "ana")
        assert len(store.audit.list_events(9, speaker_ids=store.get_speaker_ids(store.find_metadata("ana")))) == 1
        store.delete_profile("ana")
        write_random_profile(store, "ana")
        assert (store.resolve_names(speaker_ids), store.open_history("ana").read_items()) == ({}, [])
    tables = read_tables(small_address)
    assert (len(tables["history"]), "replacements" in tables) == (1, False)


def test_import_with_replace_keeps_history(small_address, write_random_profile, tmp_path):
    with Store(small_address) as store:
        transfer.export_profiles(store, tmp_path / "ana.db", ["ana"])
        write_random_profile(store, "ana")
        store.open_history("ana").add_item(b"later", keep=5)
        transfer.import_profiles(store, tmp_path / "ana.db", replace=True)
        assert [data for _, data in store.open_history("ana").read_items()] == [b"ana", b"later"]
        assert len(store.read_former_enrollments("ana")) == 2


def test_replacing_a_profile_with_a_damaged_secret_gives_a_usable_history(small_address, write_random_profile):
    with Store(small_address) as store:
        store.database.execute_write("UPDATE profiles SET secret = ?", b"damaged")
        write_random_profile(store, "ana")
        store.open_history("ana").add_item(b"later", keep=5)
        assert [data for _, data in store.open_history("ana").read_items()] == [b"later"]


def test_format_2_store_links_a_replaced_profile_to_its_first_id(copy_released_store):
    with Store(copy_released_store("format-2")) as store:
        metadata = store.find_metadata(BASS)
        assert metadata.subject != metadata.id
        for expected_format in (2, 3):
            assert (store.read_header().format, store.resolve_names([metadata.subject])) == (
                expected_format,
                {metadata.subject: BASS},
            )
            with store.open_write_transaction():
                pass

import json
import time

import pytest

from speakerver import Verifier
from speakerver.errors import StoreError
from speakerver.store.audit import Actor, Event
from speakerver.store.profiles import Store

BASS, ALTO = "synthetic-bass", "synthetic-alto"
KEY_VARIABLE = "SPEAKERVER_KEY_FILE"
DAY_SECONDS = 86_400


def get_plaintext_fragments(store):
    entry, parts = store.read_parts(BASS, "voice", "digits", "retained", "secret")
    return [BASS.encode(), entry.metadata.name_hash, *(data[-2000:][:32] for data in parts.values())]


def test_encryption_and_key_rotation_preserve_scores_and_remove_plaintext(
    address, bass_recording, create_key_file, run_cli, monkeypatch, tmp_path
):
    first_key_file, second_key_file = create_key_file(), create_key_file()
    with Verifier(address) as plain_verifier:
        expected, fragments = plain_verifier.verify(BASS, bass_recording), get_plaintext_fragments(plain_verifier.store)
        plain_verifier.store.open_history(BASS).add_item(b"recording", keep=5)
        monkeypatch.setenv(KEY_VARIABLE, str(first_key_file))
        assert "speakerver encrypt" in run_cli("list", "--store", address).stderr
        assert json.loads(run_cli("encrypt", "--store", address, "--json").stdout)["changed"]
        with pytest.raises(StoreError, match=KEY_VARIABLE):
            plain_verifier.verify(BASS, bass_recording)
    for command in ("backup", "export"):
        assert run_cli(command, "--out", tmp_path / f"{command}.db", "--store", address).exit_code == 0
    with Verifier(address) as verifier:
        assert verifier.verify(BASS, bass_recording) == expected
        files = [tmp_path / "backup.db", tmp_path / "export.db", *filter(None, [verifier.store.path])]
        stored = b"".join(file.read_bytes() for file in files)
        rows = verifier.store.database.fetch_rows("SELECT * FROM profiles")
        stored += b"".join(value for row in rows for value in row if isinstance(value, bytes))
        assert not [fragment for fragment in fragments if fragment in stored]

        for changed in (True, False):  # the second run simulates a retry after a crash
            assert (
                json.loads(run_cli("encrypt", "--new-key", second_key_file, "--store", address, "--json").stdout)[
                    "changed"
                ]
                == changed
            )
        with pytest.raises(StoreError, match="another key"):
            verifier.verify(BASS, bass_recording)
        assert run_cli("verify", BASS, bass_recording, "--store", tmp_path / "backup.db").exit_code == 0
        first_key_file.write_text(second_key_file.read_text())
        assert verifier.verify(BASS, bass_recording) == expected
        assert [data for _, data in verifier.store.open_history(BASS).read_items()] == [b"recording"]


def test_commands_with_missing_or_wrong_key_leave_store_unchanged(
    store, template_store, bass_recording, create_key_file, run_cli, monkeypatch, tmp_path
):
    assert run_cli("encrypt", "--new-key", create_key_file(), "--store", store).exit_code == 0
    original_bytes = store.read_bytes()
    (tmp_path / "short").write_text("secret")
    commands = [
        ["list"],
        ["verify", BASS, bass_recording],
        ["delete", BASS],
        ["enroll", "--speaker", "new", bass_recording],
    ]
    commands += [
        ["import", template_store],
        ["encrypt", "--new-key", create_key_file()],
        ["prune", "--unused-days", 1, "--yes"],
    ]
    for key, message in (
        ("", KEY_VARIABLE),
        (create_key_file(), "another key"),
        (tmp_path / "none", "No such"),
        (tmp_path / "short", "64"),
    ):
        monkeypatch.setenv(KEY_VARIABLE, str(key))
        for command in commands:
            result = run_cli(*command, "--store", store)
            assert (result.exit_code, message in result.stderr) == (2, True), (command, result.stderr)
    assert store.read_bytes() == original_bytes


@pytest.mark.parametrize("command", ["import", "restore"])
def test_import_and_restore_encrypt_new_store_if_key_is_set(
    template_store, create_key_file, run_cli, monkeypatch, tmp_path, command
):
    monkeypatch.setenv(KEY_VARIABLE, str(create_key_file()))
    assert run_cli(command, template_store, "--store", tmp_path / "new.db").exit_code == 0
    assert BASS in run_cli("list", "--store", tmp_path / "new.db").stdout
    assert BASS.encode() not in (tmp_path / "new.db").read_bytes()


def test_prune_defaults_to_dry_run_and_keeps_accepted_speakers(address, bass_recording, run_cli):
    with Store(address) as store:
        store.database.execute_write("UPDATE profiles SET used = ?", int(time.time()) - 40 * DAY_SECONDS)
        store.state.ensure_database()
        for age in (100, 10):
            store.audit.record_event(
                Event.from_actor(Actor("admin", "a", "r"), "unlock", None)._replace(
                    time=time.time() - age * DAY_SECONDS
                )
            )
        assert [run_cli("verify", name, bass_recording, "--store", address).exit_code for name in (BASS, ALTO)] == [
            0,
            1,
        ]
        arguments = ["prune", "--audit-days", 30, "--store", address, "--unused-days"]
        assert "0 profiles" in run_cli(*arguments, 40).stdout
        output = run_cli(*arguments, 30).stdout
        assert (ALTO in output, BASS in output, "5 profiles and 1 audit row would be removed" in output) == (
            True,
            False,
            True,
        )
        assert (len(store.list_entries()), len(store.audit.list_events(9))) == (6, 2)
        assert run_cli(*arguments, 30, "--yes").exit_code == 0
        assert ([entry.info.name for entry in store.list_entries()], len(store.audit.list_events(9))) == ([BASS], 1)


def test_api_keys_are_stored_hashed_and_revoked_individually(address, run_cli):
    old, new = (run_cli("keys", "add", name, "--store", address).stdout.strip() for name in ("old", "new"))
    assert run_cli("keys", "add", "old", "--store", address).exit_code == 2
    assert [run_cli("keys", "revoke", "old", "--store", address).exit_code for _ in range(2)] == [0, 2]
    assert [key["name"] for key in json.loads(run_cli("keys", "list", "--store", address, "--json").stdout)] == ["new"]
    with Store(address) as store:
        assert (store.keys.authenticate_key(old), store.keys.authenticate_key(new)) == (None, ("verify", "new"))
        assert new[-20:] not in str(store.state.database.fetch_rows("SELECT * FROM keys"))


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://owner:hunter2@127.0.0.1:{port}/postgres",
        "postgresql://owner@127.0.0.1:{port}/postgres?password=hunter2",
        "postgresql://owner@127.0.0.1:{port}/postgres?password=x&hunter2",
        "postgresql://owner:x@hunter2@127.0.0.1:{port}/postgres",
        "postgresql://owner:hunter2/x@127.0.0.1:{port}/postgres",
        "postgresql://owner:hunter2%zz@127.0.0.1:{port}/postgres",
        "postgresql+psycopg://owner:hunter2@127.0.0.1:{port}/postgres",
        "postgresql:/owner:hunter2@127.0.0.1:{port}/postgres",
        "host=127.0.0.1 port={port} password=hunter2",
    ],
)
def test_error_message_omits_database_password(postgres, template, run_cli, template_store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = run_cli("restore", template_store, "--store", template.format(port=postgres.port))
    assert (result.exit_code, len(result.stderr.splitlines())) == (2, 1)
    assert "hunter2" not in result.output
    assert not list(tmp_path.iterdir())


def test_postgres_reads_connection_settings_from_environment(postgres, bass_recording, run_cli, monkeypatch):
    database = postgres.create_database().rpartition("/")[2]
    settings = {"HOST": "127.0.0.1", "PORT": postgres.port, "USER": "owner", "PASSWORD": postgres.password}
    for name, value in settings.items():
        monkeypatch.setenv(f"PG{name}", str(value))
    monkeypatch.setenv("SPEAKERVER_STORE", f"postgresql:///{database}")
    assert run_cli("list").stdout == f"No speaker is enrolled in postgresql:///{database}\n"
    assert run_cli("enroll", "--speaker", "100% '?'", bass_recording).exit_code == 0
    assert run_cli("list").stdout.startswith("100% '?'")

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import soundfile

from speakerver.cli.options import format_flags

BASS = "synthetic-bass"


@pytest.fixture
def bass_recording(demo_directory):
    return demo_directory / "test" / BASS / "00.flac"


def test_verify_exit_status_distinguishes_four_outcomes(run_cli, store, bass_recording, tmp_path):
    soundfile.write(tmp_path / "silence.wav", np.zeros(32_000), 16_000)
    claims = [
        (BASS, bass_recording),
        ("synthetic-alto", bass_recording),
        ("nobody", bass_recording),
        (BASS, tmp_path / "silence.wav"),
    ]
    results = [run_cli("verify", *claim, "--store", store, "--json") for claim in claims]
    assert [result.exit_code for result in results] == [0, 1, 2, 3]
    accepted, rejected, undecided = (json.loads(results[index].stdout) for index in (0, 1, 3))
    assert accepted.keys() >= {"decision", "score", "threshold", "speech_seconds", "reason"}
    assert accepted["score"] >= accepted["threshold"] > rejected["score"]
    assert (undecided["decision"], undecided["score"]) == ("no-decision", None)


@pytest.mark.parametrize(
    ("arguments", "expected_name"),
    [
        (["verify", BASS, "gone.wav"], "gone.wav"),
        (["verify", BASS, "notes.wav"], "notes.wav"),
        (["verify", BASS, "empty"], "empty"),
        (["show", "Maria"], "Maria"),
        (["delete", "Maria"], "Maria"),
        (["enroll", "empty"], "empty"),
        (["enroll", "--speaker", "Maria", "gone"], "gone"),
        (["enroll", "--speaker", "Maria", "notes.wav"], "notes.wav"),
        (["enroll", "--speaker", "Maria", "notes.wav", "--model", "notes.wav"], "notes.wav"),
        (["import", "notes.wav"], "notes.wav"),
    ],
)
def test_error_is_one_line_and_names_invalid_input(run_cli, store, tmp_path, monkeypatch, arguments, expected_name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    (tmp_path / "notes.wav").write_text("These are notes and not audio.")
    result = run_cli(*arguments, "--store", store)
    assert result.exit_code == 2
    (line,) = result.stderr.splitlines()
    assert expected_name in line


def test_enroll_list_show_identify_and_delete_use_default_store(run_cli, demo_directory, bass_recording):
    assert "enough" in run_cli("enroll", "--speaker", "Ana María", demo_directory / "enroll" / BASS).stdout
    assert run_cli("enroll", "--speaker", "Ana María", bass_recording).exit_code == 2
    assert [row["name"] for row in json.loads(run_cli("list", "--json").stdout)] == ["Ana María"]
    assert json.loads(run_cli("show", "Ana María", "--json").stdout)["recordings"] == 10
    assert run_cli("identify", bass_recording).stdout.startswith("Ana María")
    assert run_cli("identify", demo_directory / "test/synthetic-alto/00.flac").stdout.startswith("nobody enrolled")
    assert run_cli("delete", "Ana María").exit_code == 0
    assert json.loads(run_cli("list", "--json").stdout) == []


def test_resume_skips_enrolled_speakers_and_exits_1_on_unreadable_file(run_cli, store, demo_directory, tmp_path):
    directory = shutil.copytree(demo_directory / "enroll", tmp_path / "speakers")
    (directory / BASS / "broken.mp3").write_bytes(b"")
    run_cli("delete", BASS, "--store", store)
    result = run_cli("enroll", directory, "--resume", "--store", store, "--json")
    assert result.exit_code == 1
    assert "broken.mp3" in result.stderr
    assert [row["speaker"] for row in json.loads(result.stdout) if row["status"] != "skipped"] == [BASS]


@pytest.mark.parametrize("command", ["verify", "--help"])
def test_verify_and_help_do_not_import_slow_modules(store, bass_recording, command):
    arguments = (
        [command, BASS, bass_recording, "--prompt", "1234", "--store", store] if command == "verify" else [command]
    )
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "speakerver", *arguments], capture_output=True, text=True
    )
    assert process.stdout
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"numpy.random", "numba", "pandas", "scipy", "librosa", "sklearn", "matplotlib", "torch"}
    assert not [name for name in imported if name.startswith(("speakerver.released", "speakerver.models.format"))]


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("use `allow_voice_only`", "use --allow-voice-only"),
        ("`encoder` requires `model='large'`", "--encoder requires --model large"),
        ("`Verifier.enroll` and 'force'", "`Verifier.enroll` and 'force'"),
    ],
)
def test_format_flags_converts_only_parameters(message, expected):
    assert format_flags(message) == expected


def test_demo_prints_verdicts_and_writes_report(run_cli, tmp_path):
    result = run_cli("demo", "--out", tmp_path / "report")
    assert result.exit_code == 0
    assert all(word in result.stdout for word in ("synthetic", "accept:", "reject:", "EER"))
    assert "synthetic" in (tmp_path / "report" / "report.html").read_text()
    assert not os.path.lexists(os.environ["SPEAKERVER_STORE"])


def test_shell_completion_lists_commands():
    environment = {"_SPEAKERVER_COMPLETE": "bash_complete", "COMP_WORDS": "speakerver ver", "COMP_CWORD": "1"}
    process = subprocess.run(
        [sys.executable, "-m", "speakerver"], env=os.environ | environment, capture_output=True, text=True
    )
    assert process.stdout.split() == ["plain,verify"]

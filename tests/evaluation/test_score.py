import errno
import json
import shutil
from collections import Counter
from importlib.resources import files

import numpy as np
import pytest
import soundfile

from speakerver import Verifier
from speakerver.audio.waveform import DecodeOptions
from speakerver.evaluation import scoring

ALTO, BASS = "synthetic-alto", "synthetic-bass"


@pytest.fixture
def run_score(run_cli, store, tmp_path, demo_directory):
    """A function that runs `score` on a trial list, in a directory with a.flac (alto), 'b b.flac' and silence.wav."""
    shutil.copy(demo_directory / "test" / ALTO / "00.flac", tmp_path / "a.flac")
    shutil.copy(demo_directory / "test" / BASS / "00.flac", tmp_path / "b b.flac")
    soundfile.write(tmp_path / "silence.wav", np.zeros(16000), 16000)

    def run_score(text, *options):
        (tmp_path / "trials").write_text(text)
        result = run_cli("score", tmp_path / "trials", "--store", store, "--out", tmp_path / "out", *options)
        return result, (tmp_path / "out").read_text().splitlines() if result.exit_code == 0 else None

    return run_score


def test_scores_match_verify_and_preserve_order_and_names(run_score, verifier, tmp_path):
    text = f"{BASS} a.flac nontarget\n{ALTO} b b.flac\n{ALTO} {tmp_path}/a.flac target\n{ALTO} silence.wav\n"
    result, lines = run_score(text, "--decisions", "--json")
    trials = [(BASS, "a.flac"), (ALTO, "b b.flac"), (ALTO, "a.flac")]
    verdicts = [verifier.verify(name, tmp_path / file) for name, file in trials]
    expected_names = [f"{BASS} a.flac", f'{ALTO} "b b.flac"', f"{ALTO} {tmp_path}/a.flac"]
    assert lines[:3] == [
        f"{names} {verdict.score} {verdict.decision}" for names, verdict in zip(expected_names, verdicts, strict=True)
    ]
    assert lines[3] == f"{ALTO} silence.wav -inf no-decision"
    assert json.loads(result.stdout)["decisions"]["no-decision"] == 1


def test_each_recording_is_decoded_once_across_batches_and_spellings(run_score, monkeypatch):
    text = f"{ALTO} a.flac\n{ALTO} b b.flac\n{BASS} ./a.flac\n{BASS} b b.flac\n{ALTO} silence.wav\n"
    expected_lines = run_score(text)[1]
    load_counts, load = Counter(), DecodeOptions.load
    monkeypatch.setattr(
        DecodeOptions, "load", lambda self, clip: load_counts.update([clip.path.name]) or load(self, clip)
    )
    monkeypatch.setattr(scoring, "BATCH_SIZE", 1)
    assert run_score(text)[1] == expected_lines
    assert load_counts == {"a.flac": 1, "b b.flac": 1, "silence.wav": 1}


def test_prompts_reject_target_speaker_with_wrong_digits(run_score, demo_directory, tmp_path):
    spoken_digits = next(
        line for line in (demo_directory / "text").read_text().splitlines() if f"test/{ALTO}/00" in line
    ).split()[1:]
    for digits, decision in (
        (spoken_digits, "accept"),
        ([str((int(digit) + 3) % 10) for digit in spoken_digits], "reject"),
    ):
        (tmp_path / "prompts").write_text(f"./a.flac {' '.join(digits)}\n")
        assert run_score(f"{ALTO} a.flac\n", "--decisions", "--prompts", tmp_path / "prompts")[1][0].endswith(decision)


def test_kaldi_utterance_ids_resolve_to_recordings(run_score, tmp_path):
    by_path = run_score(f"{ALTO} a.flac\n")[1]
    (tmp_path / "data").mkdir()
    (tmp_path / "data/wav.scp").write_text("utt1 ../a.flac\n")
    assert run_score(f"{ALTO} utt1\n", "--recordings", tmp_path / "data")[1] == [by_path[0].replace("a.flac", "utt1")]


def test_pair_list_enrolls_first_recording(run_score, tmp_path):
    result, lines = run_score("0 a.flac b b.flac\n0 silence.wav a.flac\n1 a.flac a.flac\n")
    with Verifier(tmp_path / "alone.db") as reference:
        reference.enroll("a", tmp_path / "a.flac")
        assert lines[0] == f'a.flac "b b.flac" {reference.verify("a", tmp_path / "b b.flac").score}'
    assert lines[1] == "silence.wav a.flac -inf"
    assert "no decision for the pairs of silence.wav" in result.stderr
    assert "a.flac is paired with itself" in result.stderr


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (f"{ALTO} a.flac\n{ALTO} gone.wav\n", "line 2: no such recording"),
        ("nobody a.flac\n", "nobody"),
        (f"{ALTO} trials\n", "cannot be decoded"),
        (f"{ALTO} a.flac\n{ALTO}\n", "line 2: expected <speaker> <recording>"),
    ],
)
def test_errors_are_single_line_and_write_no_output(run_score, tmp_path, text, expected_message):
    result, _ = run_score(text)
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert expected_message in result.stderr
    assert not (tmp_path / "out").exists()


def test_leading_label_and_missing_extension_are_accepted(run_score):
    expected = run_score(f"{ALTO} a.flac\n")[1]
    assert run_score(f"1 {ALTO} a.flac\n")[1] == expected
    assert run_score(f"a - {ALTO}\n", "--columns", "recording,-,speaker")[1] == [expected[0].replace("a.flac", "a")]


def test_output_overwrites_only_score_files(run_score, store, tmp_path):
    other_store = shutil.copy(store, tmp_path / "other")
    model = shutil.copy(files("speakerver") / "models/data/paper.model", tmp_path / "own.model")
    for protected_file in (store, other_store, model, tmp_path / "a.flac", tmp_path / "silence.wav"):
        before = protected_file.read_bytes()
        assert "exists and is not" in run_score(f"{ALTO} a.flac\n", "--out", protected_file)[0].stderr
        assert protected_file.read_bytes() == before
    assert "is an input" in run_score(f"{ALTO} a.flac\n", "--out", tmp_path / "trials")[0].stderr


def test_full_disk_preserves_previous_scores(run_score, tmp_path, monkeypatch):
    def generate_rows(*_, **__):
        yield ["a", "b", "1.0"]
        raise OSError(errno.ENOSPC, "No space left on device")

    previous_lines = run_score(f"{ALTO} a.flac\n")[1]
    monkeypatch.setattr(scoring.TrialResults, "generate_rows", generate_rows)
    assert "No space left" in run_score(f"{BASS} a.flac\n")[0].stderr
    assert (tmp_path / "out").read_text().splitlines() == previous_lines

import errno
import os
import sqlite3
import threading
from pathlib import Path

import numpy as np
import pytest
import soundfile

import speakerver
from speakerver.errors import InputError
from speakerver.output import (
    EMBEDDINGS,
    MODEL,
    NEW_FILE,
    SCORES,
    TEXT,
    check_output,
    write_atomically,
    write_directory_atomically,
)

BUILT_IN_MODEL = Path(speakerver.__file__).parent / "models/data/paper.model"
OLD_SCORES = 'ann "my take.wav" -1.25 reject\n'


def write_output(file, file_type, text="new", **options):
    with write_atomically(file, file_type, **options) as temporary_path:
        temporary_path.write_text(text)


def make_database(file):
    with sqlite3.connect(file) as database:
        database.execute("CREATE TABLE anything (value)")
    database.close()


PROTECTED_FILE_WRITERS = {
    "database": make_database,
    "wav": lambda file: soundfile.write(file, np.zeros(800), 8000, format="WAV"),
    "sphere": lambda file: soundfile.write(file, np.zeros(800), 8000, format="NIST"),
    "headerless": lambda file: soundfile.write(file, np.zeros(800), 8000, "ULAW", format="RAW"),
}


@pytest.mark.parametrize("file_type", [TEXT, SCORES, MODEL, EMBEDDINGS, NEW_FILE], ids=lambda file_type: file_type.name)
@pytest.mark.parametrize("content", PROTECTED_FILE_WRITERS)
def test_databases_and_audio_are_not_overwritten_under_any_name(tmp_path, file_type, content):
    PROTECTED_FILE_WRITERS[content](file := tmp_path / "result.txt")
    (tmp_path / "link").symlink_to(file)
    before = file.read_bytes()
    for name in (file, tmp_path / "link"):
        with pytest.raises(InputError, match="exists"):
            write_output(name, file_type)
    assert file.read_bytes() == before


@pytest.mark.parametrize(
    "text", ["ann a.wav target\n", "ann a.wav 1\n", "a.wav 4 8\n", "u1 r1 0.0 1.5\n", "u1 a.wav\n"]
)
def test_scores_do_not_overwrite_other_lists(tmp_path, text):
    (tmp_path / "list").write_text(text)
    with pytest.raises(InputError, match="is not a score file"):
        write_output(tmp_path / "list", SCORES)


@pytest.mark.parametrize("old", ["", OLD_SCORES, "a b -inf\n", "a b 1e-05 nontarget no-decision\n"])
def test_earlier_output_is_replaced_through_a_symlink_with_its_permissions(tmp_path, old):
    (file := tmp_path / "scores").write_text(old)
    file.chmod(0o600)
    (tmp_path / "link").symlink_to(file)
    write_output(tmp_path / "link", SCORES)
    assert (file.read_text(), file.stat().st_mode & 0o777) == ("new", 0o600)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["link", "scores"]


def test_check_output_rejects_other_types_inputs_and_invalid_paths(tmp_path):
    (model_file := tmp_path / "own.model").write_bytes(BUILT_IN_MODEL.read_bytes())
    check_output(model_file, MODEL)
    for file, file_type, inputs, message in (
        (model_file, SCORES, [], "is not a score file"),
        (model_file, MODEL, [None, model_file], "is an input"),
        (BUILT_IN_MODEL, MODEL, [], "part of speakerver"),
        (model_file / "below", MODEL, [], "is not a directory"),
        (tmp_path, MODEL, [], "it is a directory"),
    ):
        with pytest.raises(InputError, match=message):
            check_output(file, file_type, inputs=inputs)


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_failed_write_leaves_the_directory_unchanged(tmp_path, failure):
    (tmp_path / "old").write_text(OLD_SCORES)
    for name in ("old", "new"):
        with (
            pytest.raises((InputError, KeyboardInterrupt)),
            write_atomically(tmp_path / name, SCORES) as temporary_path,
        ):
            temporary_path.write_text("half")
            raise failure
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old": OLD_SCORES}


def test_store_created_during_the_write_is_not_overwritten(tmp_path):
    with pytest.raises(InputError, match="exists"), write_atomically(tmp_path / "out", SCORES) as temporary_path:
        temporary_path.write_text("new")
        make_database(tmp_path / "out")
    assert (tmp_path / "out").read_bytes().startswith(b"SQLite")


def test_directory_output_writes_all_files_or_none(tmp_path):
    def write_report(text):
        with write_directory_atomically(tmp_path) as temporary_path:
            for name in ("a.html", "z.csv"):
                (temporary_path / name).write_text(text)

    write_report("first")
    write_report("second")
    (tmp_path / "z.csv").unlink()
    make_database(tmp_path / "z.csv")
    with pytest.raises(InputError, match=r"z\.csv exists"):
        write_report("third")
    assert (tmp_path / "a.html").read_text() == "second"
    assert len(list(tmp_path.iterdir())) == 2
    with pytest.raises(InputError, match="not a directory"), write_directory_atomically(tmp_path / "z.csv"):
        pass


def test_pipe_is_written_directly(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=write_output, args=[pipe, SCORES]).start()
    assert pipe.read_text() == "new"

"""Write output files atomically, and overwrite only an earlier output of the same file type.

The type of an existing file is checked by its signature. This allowlist protects stores, state files, keys, lists
and audio under any name, also when they are not inputs of the command. Suffixes cannot do that: a score file and
a trial list often have none.
"""

import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from speakerver.errors import InputError

_SIGNATURE_BYTES = 1 << 16
_PACKAGE_DIRECTORY = Path(__file__).resolve().parent
_FIELD = rb'(?:"(?:[^"]|"")*"|[^\s"]+)'


class FileType(NamedTuple):
    """An output file type: its name in error messages, and a regular expression that matches a file's start."""

    name: str
    signature: bytes


NEW_FILE = FileType("", rb"(?!)")  # matches no existing file
TEXT = FileType("a text file", rb"[^\0-\x08\x0e-\x1f\xf5-\xff]*\Z")
# Speaker, recording, a float, and optional labels. The float distinguishes it from a trial list.
SCORES = FileType("a score file", _FIELD + b" " + _FIELD + rb" -?(?:inf|\d+[.e][-+e\d]+)(?: [a-z-]+)*\r?\n")
MODEL = FileType("a model", rb'.{8}\{".*"settings"')  # safetensors
EMBEDDINGS = FileType("a file of embeddings", rb"\x93NUMPY|\S+ \0BFV ")  # NumPy, or a Kaldi archive
_REPORT_FILE_TYPES = {
    "scores": SCORES,
    ".png": FileType("a PNG image", rb"\x89PNG"),
    ".pdf": FileType("a PDF file", rb"%PDF"),
}

type Inputs = Iterable[str | os.PathLike[str] | None]


def check_output(file: Path, file_type: FileType, *, inputs: Inputs = ()) -> None:
    """Raise `InputError` if `file` is not writable or must not be overwritten. Call it before a long computation."""
    with report_write_errors(file):
        if file.is_file():
            _check_replaceable(file, file_type, inputs)
        elif file.exists() and not _is_stream(file):
            raise InputError(f"cannot write {file}: it is {'a directory' if file.is_dir() else 'not a regular file'}")
        nearest = next(path for path in (file, *file.absolute().parents) if path.exists())
        if nearest != file and not nearest.is_dir():
            raise InputError(f"cannot write {file}: {nearest} is not a directory")
        if not os.access(nearest, os.W_OK):
            raise InputError(f"cannot write {file}: Permission denied")


@contextmanager
def write_atomically(file: Path, file_type: FileType, *, inputs: Inputs = ()) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `file` if the block ends without an error."""
    check_output(file, file_type, inputs=inputs)
    with report_write_errors(file):
        if _is_stream(file):
            yield file
            return
        with _create_temporary_directory(file) as temporary_directory:
            yield (temporary_file := temporary_directory / file.name)
            _sync_file(temporary_file)
            check_output(file, file_type)  # again, since `file` may have been created during the write
            _replace_file(temporary_file, file)


@contextmanager
def write_directory_atomically(directory: Path, *, inputs: Inputs = ()) -> Iterator[Path]:
    """Yield a temporary directory for text, PNG and PDF files, which are all moved to `directory` on success."""
    if directory.exists() and not directory.is_dir():
        raise InputError(f"cannot write into {directory}: it is not a directory")
    with report_write_errors(directory), _create_temporary_directory(directory / "report") as temporary_directory:
        yield temporary_directory
        temporary_files, inputs = sorted(temporary_directory.iterdir()), list(inputs)
        for temporary_file in temporary_files:
            _sync_file(temporary_file)
            file_type = _REPORT_FILE_TYPES.get(temporary_file.suffix or temporary_file.name, TEXT)
            check_output(directory / temporary_file.name, file_type, inputs=inputs)
        for temporary_file in temporary_files:
            _replace_file(temporary_file, directory / temporary_file.name)


def _check_replaceable(file: Path, file_type: FileType, inputs: Inputs) -> None:
    if file_type is NEW_FILE:
        raise InputError(f"{file}: already exists")
    key_file = os.environ.get("SPEAKERVER_KEY_FILE")  # an input of every command that opens a store
    if any(path and Path(path).exists() and file.samefile(path) for path in (*inputs, key_file)):
        raise InputError(f"{file} is an input of this command; write the result to another file")
    if file.resolve().is_relative_to(_PACKAGE_DIRECTORY):
        raise InputError(f"{file} is part of speakerver; write the result to another file")
    with file.open("rb") as stream:
        header = stream.read(_SIGNATURE_BYTES)
    if header and not re.match(file_type.signature, header, re.DOTALL):
        raise InputError(f"{file} exists and is not {file_type.name}; write the result to another file")


def _is_stream(file: Path) -> bool:
    """Return whether `file` is a pipe, a terminal or /dev/stdout, which a rename cannot replace."""
    return file.is_fifo() or file.is_char_device() or (file.is_file() and str(file.parent) in ("/dev", "/dev/fd"))


@contextmanager
def _create_temporary_directory(file: Path) -> Iterator[Path]:
    """Yield a temporary directory next to `file`, on the same file system, so that a rename is atomic."""
    directory = Path(os.path.realpath(file)).parent
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".speakerver-", dir=directory) as temporary_directory:
        yield Path(temporary_directory)


def _sync_file(temporary_file: Path) -> None:
    with temporary_file.open("rb+") as stream:
        os.fsync(stream.fileno())


def _replace_file(temporary_file: Path, file: Path) -> None:
    if file.exists():
        shutil.copymode(file, temporary_file)
    temporary_file.replace(os.path.realpath(file))  # follows a symlink, as `open` would


@contextmanager
def report_write_errors(path: Path) -> Iterator[None]:
    """Convert an OSError, such as a full disk, to a one-line `InputError` that names `path`."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None

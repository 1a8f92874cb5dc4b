"""Download the Free Spoken Digit Dataset (FSDD)."""

import http.client
import re
import tempfile
import urllib.request
import zipfile
import zlib
from pathlib import Path
from typing import IO

from speakerver.errors import InputError, SpeakerverError

URL = "https://github.com/Jakobovski/free-spoken-digit-dataset/archive/refs/tags/v1.0.10.zip"
CREDIT = "Free Spoken Digit Dataset, by Zohar Jackson and contributors, under CC BY-SA 4.0"
MAX_BYTES = 200 << 20  # several times the dataset's size, compressed or not
TEST_TAKE_COUNT = 5  # the official split: takes 0 to 4 are the test set

_RECORDING_PATH = re.compile(r"(?:.*/)?recordings/((\d)_([A-Za-z]+)_(\d{1,4})\.wav)")


def download_dataset(output_directory: Path, url: str = URL) -> dict[str, int]:
    """Download the dataset into enroll/<speaker>/, test/<speaker>/ and `text`. Returns the file count per speaker.

    The files are moved to `output_directory` only after all of them have been extracted.
    """
    if not url.startswith(("https://", "http://")):
        raise InputError(f"{url} is not an http or https URL")
    try:
        if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
            raise InputError(f"{output_directory} already exists; remove it, or choose another output directory")
        output_directory.parent.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryDirectory(prefix=".fsdd-", dir=output_directory.parent) as temporary_directory,
            tempfile.TemporaryFile() as archive_file,
        ):
            _download_file(url, archive_file)
            extracted_directory = Path(temporary_directory, "set")
            file_counts = _extract_recordings(archive_file, extracted_directory, url)
            if output_directory.exists():
                for entry in extracted_directory.iterdir():
                    entry.rename(output_directory / entry.name)
            else:
                extracted_directory.rename(output_directory)
    except OSError as error:
        raise InputError(f"cannot write {output_directory}: {error.strerror}") from None
    return file_counts


def _download_file(url: str, file: IO[bytes]) -> None:
    try:
        with urllib.request.urlopen(url, timeout=30) as response:
            while block := response.read(1 << 20):
                file.write(block)
                if file.tell() > MAX_BYTES:
                    raise SpeakerverError(f"{url} is larger than {MAX_BYTES >> 20} MiB, so it is not the dataset")
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise SpeakerverError(f"cannot download {url}: {getattr(error, 'reason', error)}") from None


def _extract_recordings(file: IO[bytes], output_directory: Path, url: str) -> dict[str, int]:
    """Extract the recordings. Paths are built from the groups of `_RECORDING_PATH`, which prevents path traversal."""
    file_counts: dict[str, int] = {}
    transcript_lines = []
    try:
        with zipfile.ZipFile(file) as archive:
            members = [
                (member, match)
                for member in archive.infolist()
                if (match := _RECORDING_PATH.fullmatch(member.filename))
            ]
            if not members or sum(member.file_size for member, _ in members) > MAX_BYTES:
                raise SpeakerverError(f"{url} does not contain the dataset's recordings")
            for member, match in members:
                name, digit, speaker, take = match.groups()
                relative_path = Path("test" if int(take) < TEST_TAKE_COUNT else "enroll", speaker, name)
                (output_directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
                (output_directory / relative_path).write_bytes(archive.read(member))
                file_counts[speaker] = file_counts.get(speaker, 0) + 1
                transcript_lines.append(f"{relative_path.as_posix()} {digit}\n")
    except zipfile.BadZipFile, zlib.error, EOFError:
        raise SpeakerverError(f"{url} returned a damaged or incomplete zip file; try again") from None
    (output_directory / "text").write_text("".join(sorted(transcript_lines)), encoding="utf-8")
    (output_directory / "CREDITS.txt").write_text(
        f"{CREDIT}\nhttps://creativecommons.org/licenses/by-sa/4.0/\n{url}\n", "utf-8"
    )
    return dict(sorted(file_counts.items()))

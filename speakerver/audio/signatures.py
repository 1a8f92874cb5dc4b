"""Checks of a file's first bytes, for files that the decoders would misread."""

import codecs
import re
from typing import BinaryIO

from speakerver.errors import AudioError

NOT_AUDIO_MESSAGE = "cannot be decoded: it is damaged or not audio"
PREFIX_BYTES = 4096

# FFmpeg would find MP3 frames that are embedded in these, and libsndfile would read a MATLAB matrix as samples.
_OTHER_FORMATS = re.compile(
    rb"%PDF-|\x89PNG\r\n|\xff\xd8\xff[\xe0\xe1\xdb]\0|GIF8[79]a|SQLite format 3|PK\x03\x04|\xd0\xcf\x11\xe0|MATLAB \d"
    rb"|\x7fELF|\x93NUMPY|\x89HDF|VOX .\0\0\0MAIN|.{257}ustar",
    re.DOTALL,
)
_TEXT_LINES = re.compile(r"[^\0-\x08\x0e-\x1f]*")
_MAX_SPHERE_HEADER_BYTES = 1 << 19


def is_other_format(prefix: bytes) -> bool:
    """Return whether `prefix`, the first `PREFIX_BYTES` of a file, is text, an image, an archive or a database."""
    if _OTHER_FORMATS.match(prefix):
        return True
    encoding = "utf-16" if prefix.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(prefix)
    except UnicodeError:
        return False
    # G.711 silence can be printable, but has no spaces. The header of SPHERE is text.
    is_ascii_like = encoding == "utf-8" or 2 * sum(map(str.isascii, text)) > len(text)
    return is_ascii_like and " " in text and not text.startswith("NIST") and bool(_TEXT_LINES.fullmatch(text))


def check_sphere_header(file: BinaryIO) -> int:
    """Read the SPHERE header at the position of `file`, and return its size, or 0 for another format.

    Raises:
        AudioError: Neither decoder would read the samples correctly.
    """
    if not (match := re.match(rb"NIST_1A\n *(\d+)\n", header := file.read(16))):
        return 0
    size = int(match[1])
    header = (header + file.read(min(max(size, 16), _MAX_SPHERE_HEADER_BYTES) - 16)).partition(b"\nend_head")[0]
    fields = dict(re.findall(rb"^(\w+) -\w+ (\S+)", header, re.MULTILINE))
    if re.match(rb"(u|a|mu-)law,embedded-shorten", fields.get(b"sample_coding", b"")):
        raise AudioError("is SPHERE with Shorten-compressed µ-law, which only the LDC's sph2pipe reads; convert it")
    if fields.get(b"sample_n_bytes") == b"1" and b"sample_coding" not in fields:
        raise AudioError(
            "is SPHERE with one-byte samples and no sample_coding, so it may be µ-law, A-law or PCM; "
            "add the field to its header, as in: sample_coding -s4 ulaw"
        )
    return size

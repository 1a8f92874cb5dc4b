"""Blob encodings: a CRC-32 prefix, or authenticated encryption. Both bind a blob to a context, such as its row."""

import hashlib
import os
import re
import zlib
from pathlib import Path

from speakerver.errors import StoreError

KEY_VARIABLE = "SPEAKERVER_KEY_FILE"

NONCE_BYTES = 12


def get_default_key_file() -> Path | None:
    return Path(name).expanduser().absolute() if (name := os.environ.get(KEY_VARIABLE)) else None


def read_key(file: Path) -> bytes:
    hint = "a key file contains 64 hexadecimal digits; generate one with: openssl rand -hex 32"
    try:
        with file.open(encoding="utf-8-sig", errors="replace") as stream:
            text = stream.read(200).strip()
    except OSError as error:
        raise StoreError(f"{file}: cannot read the encryption key: {error.strerror}; {hint}") from error
    if not re.fullmatch("[0-9a-fA-F]{64}", text):
        raise StoreError(f"{file}: not an encryption key; {hint}")
    return bytes.fromhex(text)


def hash_api_key(key: str) -> bytes:
    """Return the SHA-256 of `key`. An API key has 160 random bits, so it needs no salt and no slow hash."""
    return hashlib.sha256(key.encode()).digest()


def compute_checksum(data: bytes, context: bytes = b"") -> bytes:
    return zlib.crc32(data, zlib.crc32(context)).to_bytes(4)


class Codec:
    """Prefixes blobs with a checksum. Decoding requires the `context` that was passed for encoding."""

    key_check = b""  # the key check value, which detects a wrong key; empty without encryption
    _name_key = b""

    def __init__(self, salt: bytes) -> None:
        self.salt = salt

    def hash_name(self, name: str) -> bytes:
        return hashlib.blake2b(name.encode(), key=self._name_key, salt=self.salt, digest_size=16).digest()

    def encode_blob(self, data: bytes, context: bytes) -> bytes:
        return compute_checksum(data, context) + data

    def decode_blob(self, blob: object, context: bytes) -> bytes | None:
        """Return the data, or None if `blob` is damaged or was encoded with another `context`."""
        return data if isinstance(blob, bytes) and blob[:4] == compute_checksum(data := blob[4:], context) else None


class Cipher(Codec):
    """Encrypts blobs with AES-256-GCM, under a key that is derived from `key` and `salt`."""

    def __init__(self, salt: bytes, key: bytes) -> None:
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        super().__init__(salt)
        self.key_check, self._name_key, blob_key = (
            hashlib.blake2b(key=key, salt=salt, person=purpose, digest_size=32).digest()
            for purpose in (b"check", b"names", b"blobs")
        )
        self._aes, self._decryption_errors = AESGCM(blob_key), (InvalidTag, ValueError)

    def encode_blob(self, data: bytes, context: bytes) -> bytes:
        nonce = os.urandom(NONCE_BYTES)
        return nonce + self._aes.encrypt(nonce, data, context)

    def decode_blob(self, blob: object, context: bytes) -> bytes | None:
        if not isinstance(blob, bytes):
            return None
        try:
            return self._aes.decrypt(blob[:NONCE_BYTES], blob[NONCE_BYTES:], context)
        except self._decryption_errors:
            return None


def create_codec(key_file: Path | None) -> Codec:
    """Return a codec with a new random salt. It encrypts if `key_file` is given."""
    salt = os.urandom(16)
    return Cipher(salt, read_key(key_file)) if key_file else Codec(salt)

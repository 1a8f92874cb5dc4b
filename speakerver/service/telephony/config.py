"""The operator's telephony configuration. Secrets come from files or the environment, never from arguments."""

import os
import re
import socket
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from speakerver.errors import InputError

_MIN_CALLBACK_SECRET_LENGTH = 16


@dataclass(frozen=True)
class SignedEndpoint:
    url: str
    secret: bytes = field(repr=False)


@dataclass(frozen=True)
class TelephonyConfig:
    """Each feature is disabled unless its field is set."""

    audiosocket_listener: socket.socket | None = None
    twilio: SignedEndpoint | None = None  # the public URL of /twilio, and the account's auth token
    callback: SignedEndpoint | None = None


def read_twilio_config(twilio_url: str | None, token_file: Path | None) -> SignedEndpoint | None:
    if twilio_url is None:
        if token_file:
            raise InputError("`twilio_token_file` requires `twilio_url`")
        return None
    _validate_url("twilio_url", twilio_url, ("wss",))
    if "?" in twilio_url:
        raise InputError("`twilio_url` must have no query string, which Twilio does not support")
    return SignedEndpoint(twilio_url, _read_secret("twilio_token_file", token_file, "TWILIO_AUTH_TOKEN"))


def read_callback_config(callback_url: str | None, secret_file: Path | None) -> SignedEndpoint | None:
    if callback_url is None:
        if secret_file:
            raise InputError("`callback_secret_file` requires `callback_url`")
        return None
    _validate_url("callback_url", callback_url, ("https", "http"))
    secret = _read_secret("callback_secret_file", secret_file, "SPEAKERVER_CALLBACK_SECRET")
    if len(secret) < _MIN_CALLBACK_SECRET_LENGTH:
        raise InputError(f"the secret of `callback_url` must have at least {_MIN_CALLBACK_SECRET_LENGTH} characters")
    return SignedEndpoint(callback_url, secret)


def _validate_url(parameter: str, url: str, schemes: tuple[str, ...]) -> None:
    try:
        parts = urlsplit(url)
        is_valid = bool(parts.scheme in schemes and parts.hostname and parts.port != 0 and "@" not in parts.netloc)
    except ValueError:
        is_valid = False
    if not (is_valid and re.fullmatch("[!-~]+", url)):
        prefixes = " or ".join(f"{scheme}://" for scheme in schemes)
        raise InputError(f"`{parameter}` must be an ASCII URL that starts with {prefixes} and has no credentials")


def _read_secret(parameter: str, file: Path | None, variable: str) -> bytes:
    try:
        secret = (file.read_bytes() if file else os.fsencode(os.environ.get(variable, ""))).strip()
    except OSError as error:  # the path is omitted, because it may be the secret, passed by mistake
        raise InputError(f"cannot read `{parameter}`: {error.strerror}") from None
    if not secret:
        raise InputError(f"`{parameter}` is empty" if file else f"set `{parameter}` or the variable {variable}")
    return secret

"""Download a pinned file into the Hugging Face cache.

`hf_hub_download` retries for minutes when the network hangs, which is too long for a download that has a fallback.
"""

import hashlib
import logging
import queue
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path

from speakerver.errors import ModelError

_CHUNK_BYTES = 1 << 16

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PinnedFile:
    repository: str
    revision: str  # a commit hash
    name: str
    size: int  # in bytes
    sha256: str


def fetch_pinned_file(pinned: PinnedFile, timeout: float) -> Path:
    """Return the path of `pinned` in the cache. If it is missing or corrupt, log a warning and download it.

    Raises:
        ModelError: The download fails, has the wrong checksum, or stalls for `timeout` seconds.
    """
    from huggingface_hub import constants, hf_hub_url
    from huggingface_hub.file_download import repo_folder_name

    repository_directory = repo_folder_name(repo_id=pinned.repository, repo_type="model")
    path = Path(constants.HF_HUB_CACHE, repository_directory, "snapshots", pinned.revision, pinned.name)
    try:
        if path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == pinned.sha256:
            return path
        if constants.HF_HUB_OFFLINE:
            raise ModelError("HF_HUB_OFFLINE is set")
        path.parent.mkdir(parents=True, exist_ok=True)
        _log.warning("Downloading %s (%.0f MB) from %s, once.", pinned.name, pinned.size / 1e6, constants.ENDPOINT)
        data = _download_bytes(
            hf_hub_url(pinned.repository, pinned.name, revision=pinned.revision), pinned.size, timeout
        )
        if hashlib.sha256(data).hexdigest() != pinned.sha256:
            raise ModelError("the download fails its checksum")
        with tempfile.NamedTemporaryFile(dir=path.parent, delete_on_close=False) as temporary_file:
            temporary_file.write(data)
            temporary_file.close()
            Path(temporary_file.name).replace(path)
    except OSError as error:
        raise ModelError(f"{path.parent}: {error.strerror}") from error
    return path


def _download_bytes(url: str, max_bytes: int, timeout: float) -> bytes:
    """Return the response body, read until it ends or exceeds `max_bytes`.

    The request runs on a daemon thread, since a socket timeout bounds neither DNS resolution nor a very slow transfer.
    """
    from huggingface_hub import get_session
    from huggingface_hub.utils import build_hf_headers

    chunks: queue.SimpleQueue[bytes | ModelError] = queue.SimpleQueue()
    is_abandoned = threading.Event()

    def receive_chunks() -> None:
        try:
            request = get_session().stream("GET", url, headers=build_hf_headers(), timeout=timeout)
            with request as response:
                if not response.is_success:
                    raise ModelError(f"HTTP status {response.status_code}")
                for chunk in response.iter_bytes(_CHUNK_BYTES):
                    if is_abandoned.is_set():
                        return
                    chunks.put(chunk)
            chunks.put(b"")
        except Exception as error:  # the hub's errors and its HTTP client's share no base class
            chunks.put(ModelError(str(error).strip().partition("\n")[0] or type(error).__name__))

    threading.Thread(target=receive_chunks, name="download", daemon=True).start()
    data = bytearray()
    try:
        while len(data) <= max_bytes and (chunk := chunks.get(timeout=timeout)):
            if isinstance(chunk, ModelError):
                raise chunk
            data += chunk
    except queue.Empty:
        raise ModelError(f"timed out after {timeout:g} s") from None
    finally:
        is_abandoned.set()
    return bytes(data)

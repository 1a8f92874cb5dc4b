"""Start `speakerver serve` and post files to it, for benchmarks and tests.

with run_service(store) as service, service.create_client() as client:
    print(client.post("/verify", {"speaker": "ana"}, [Path("ana.wav").read_bytes()]))
"""

import contextlib
import http.client
import itertools
import json
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

import numpy as np
import psutil

from speakerver.store.profiles import Store


class Client:
    """One keep-alive connection, for one thread. It uses a fraction of the CPU time of a general HTTP client."""

    def __init__(self, url: str, key: str) -> None:
        address = urlsplit(url)
        self._socket = socket.create_connection((address.hostname, address.port), timeout=300)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._reader = self._socket.makefile("rb")
        self._boundary = secrets.token_hex(16)
        self._headers = (
            f"Host: {address.netloc}\r\nAuthorization: Bearer {key}\r\n"
            f"Content-Type: multipart/form-data; boundary={self._boundary}"
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._reader.close()
        self._socket.close()

    def post(self, path: str, fields: Mapping[str, str | list[str]], audio: Iterable[bytes] = ()) -> Any:
        """Return the response's JSON, or raise for an error status. The service disconnects after 5 idle seconds."""
        values = [
            (name, item) for name, value in fields.items() for item in ([value] if isinstance(value, str) else value)
        ]
        parts = [(f'name="{name}"', value.encode()) for name, value in values]
        parts += [('name="audio"; filename="audio"', data) for data in audio]
        delimiter = f"--{self._boundary}"
        body = b"".join(
            f"{delimiter}\r\nContent-Disposition: form-data; {parameters}\r\n\r\n".encode() + data + b"\r\n"
            for parameters, data in parts
        )
        body += f"{delimiter}--\r\n".encode()
        self._socket.sendall(
            f"POST {path} HTTP/1.1\r\n{self._headers}\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
        )
        header_lines = list(itertools.takewhile(bytes.strip, self._reader))
        if not header_lines:
            raise ConnectionError("the service closed the connection")
        length = next(
            int(line.partition(b":")[2]) for line in header_lines if line.lower().startswith(b"content-length:")
        )
        status, response_body = int(header_lines[0].split()[1]), self._reader.read(length)
        if status >= 300:
            raise http.client.HTTPException(f"{path} answered {status}: {response_body.decode()}")
        return json.loads(response_body)


@dataclass(frozen=True)
class Service:
    url: str
    keys: dict[str, str]  # by role
    process: subprocess.Popen[str]
    log: Path

    @property
    def stream_url(self) -> str:
        return f"ws{self.url.removeprefix('http')}/stream"

    def get_headers(self, role: str) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.keys[role]}"}

    def list_processes(self) -> list[psutil.Process]:
        """Return the HTTP process, followed by its workers."""
        server = psutil.Process(self.process.pid)
        return [server, *server.children(recursive=True)]

    def measure_cpu_seconds(self) -> np.ndarray:
        """Return the CPU time of the HTTP process, of its workers, and of this process (the load generator)."""
        server, *workers = self.list_processes()
        return np.array([sum_cpu_seconds(group) for group in ([server], workers, [psutil.Process()])])

    def measure_memory_mb(self) -> float:
        return sum(process.memory_info().rss for process in self.list_processes()) / 1e6

    def create_client(self, role: str = "admin") -> Client:
        return Client(self.url, self.keys[role])


def sum_cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


@contextlib.contextmanager
def run_service(store: Path | str, *options: str) -> Iterator[Service]:
    """Yield a ready service on a free port, with new keys. `store` is created if it does not exist."""
    with Store(store) as opened_store:
        opened_store.ensure_tables()
        keys = {
            role: opened_store.keys.create_key(f"{role}-{secrets.token_hex(4)}", role) for role in ("admin", "verify")
        }
    command = [sys.executable, "-m", "speakerver", "serve", "--json", "--store", str(store), "--port", "0", *options]
    with (
        tempfile.NamedTemporaryFile("a") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, process_group=0) as process,
    ):
        try:
            startup_line = process.stdout and process.stdout.readline()
            if not startup_line:
                raise RuntimeError(f"the service did not start: {Path(log.name).read_text()}")
            yield Service(json.loads(startup_line)["url"], keys, process, Path(log.name))
        finally:
            process.terminate()

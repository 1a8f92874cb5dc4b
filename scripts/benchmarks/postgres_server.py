"""A temporary PostgreSQL server on the loopback interface, for benchmarks and tests."""

import contextlib
import itertools
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psycopg

# Debian keeps the server's programs off the PATH.
INITDB = shutil.which("initdb") or max(map(str, Path("/usr/lib/postgresql").glob("*/bin/initdb")), default=None)


class PostgresServer:
    def __init__(self, directory: Path, *, durable: bool) -> None:
        self.password, self._directory, self._database_indexes = secrets.token_hex(12), directory, itertools.count()
        self._user = "postgres" if os.geteuid() == 0 else None  # the server refuses to run as root
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        self._settings = f"-p {self.port} -h 127.0.0.1 -k '' -c fsync={'on' if durable else 'off'}"
        (directory / "password").write_text(self.password)
        if self._user:
            shutil.chown(directory, self._user)
        self._run_program(
            "initdb", "-N", "-E", "UTF8", "--no-locale", "-U", "owner", "-A", "scram-sha-256", "--pwfile=password"
        )

    def start(self) -> None:
        self._run_program("pg_ctl", "start", "-l", "log", "-o", self._settings)

    def stop(self, mode: str = "immediate") -> None:
        """Stop the server. The default `mode` skips the shutdown checkpoint, like a crash."""
        self._run_program("pg_ctl", "stop", "-m", mode)

    @property
    def pid(self) -> int:
        return int((self._directory / "data/postmaster.pid").read_text().split()[0])

    def get_url(self, database: str) -> str:
        return f"postgresql://owner:{self.password}@127.0.0.1:{self.port}/{database}"

    def create_database(self) -> str:
        """Create an empty database and return its URL."""
        name = f"store{next(self._database_indexes)}"
        with psycopg.connect(self.get_url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.get_url(name)

    def _run_program(self, program: str, *arguments: str) -> None:
        command = [Path(INITDB or "").with_name(program), *arguments, "-D", "data"]
        subprocess.run(command, cwd=self._directory, user=self._user, stdout=subprocess.DEVNULL, check=True)


@contextlib.contextmanager
def run_postgres_server(*, durable: bool = True) -> Iterator[PostgresServer]:
    """Yield a running server. If `durable` is false, fsync is off: commits survive a server crash, not an OS crash."""
    with tempfile.TemporaryDirectory() as directory:
        server = PostgresServer(Path(directory), durable=durable)
        server.start()
        try:
            yield server
        finally:
            server.stop()

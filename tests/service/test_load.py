"""Slow clients, overload, worker failures and deleted store files, over real sockets with short timeouts."""

import contextlib
import json
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import httpx
import psutil
import pytest

from speakerver import Verifier
from speakerver.errors import StoreError
from speakerver.service.policy import Policy
from speakerver.service.runtime import VerificationService
from speakerver.store.profiles import Store

ALTO = "synthetic-alto"
POLICY = Policy(
    allow_replay=True, max_failures=999, max_unanswered=999, max_queued_per_worker=3, read_timeout=1, health_timeout=1
)


class Server:
    def __init__(self, service, port, keys, audio):
        self.service, self.port, self.keys, self.audio = service, port, keys, audio
        self.client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=90, trust_env=False)

    def send_request(self, operation, role="admin", **arguments):
        headers = {"Authorization": f"Bearer {self.keys[role]}"}
        return self.client.request(*operation.split(), headers=headers, **arguments)

    def create_claim(self):
        return {
            "speaker": ALTO,
            "challenge": self.send_request("POST /challenges", data={"speaker": ALTO}).json()["challenge"],
        }

    def verify_claim(self, claim):
        return self.send_request("POST /verify", data=claim, files={"audio": self.audio})

    def get_health_status(self):
        return self.client.get("/health").status_code

    def get_worker(self):
        [worker] = self.service._scorers._workers
        return psutil.Process(worker.process.pid)


@pytest.fixture(scope="module")
def server(start_server, template_store, demo_directory, tmp_path_factory):
    path = Path(shutil.copy(template_store, tmp_path_factory.mktemp("load")))
    with Store(path) as store:
        keys = store.keys.create_role_keys()
    service = VerificationService(path, None, POLICY, 1)
    with start_server(service) as port:
        yield Server(service, port, keys, (demo_directory / f"test/{ALTO}/00.flac").read_bytes())


def test_slow_uploads_time_out_and_block_no_other_request(server):
    request_start = (
        f"POST /verify HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {server.keys['verify']}\r\n"
        "Content-Type: multipart/form-data; boundary=b\r\nContent-Length: 999999\r\n\r\n"
        '--b\r\nContent-Disposition: form-data; name="audio"; filename="a"\r\n\r\n'
    )
    with contextlib.ExitStack() as stack:
        slow = [stack.enter_context(socket.create_connection(("127.0.0.1", server.port))) for _ in range(40)]
        for connection in slow:
            connection.sendall(request_start.encode())
        assert (
            server.send_request("GET /speakers").status_code
            == server.verify_claim(server.create_claim()).status_code
            == 200
        )
        response, slow_client = b"", slow[0]
        slow_client.settimeout(0.2)
        for _ in range(100):  # each gap is shorter than `read_timeout`
            with contextlib.suppress(TimeoutError):
                response = slow_client.recv(999)
                break
            slow_client.sendall(bytes(100))
        assert response.startswith(b"HTTP/1.1 408")


def test_full_queue_refuses_claims_preserves_challenges_and_serves_admin(server):
    claims, worker = [server.create_claim() for _ in range(10)], server.get_worker()
    worker.suspend()
    with ThreadPoolExecutor(10) as pool:
        try:
            claims_by_future = {pool.submit(server.verify_claim, claim): claim for claim in claims}
            finished = as_completed(claims_by_future)
            refused = [next(finished) for _ in range(10 - POLICY.max_queued_per_worker)]
            assert server.send_request("GET /audit").status_code == 200
            assert server.create_claim()
            assert server.get_health_status() == 503
        finally:
            worker.resume()
    for future in refused:
        assert (future.result().json()["error"], future.result().headers["Retry-After"]) == ("busy", "1")
    assert [future.result().status_code for future in claims_by_future if future not in refused] == [
        200
    ] * POLICY.max_queued_per_worker
    assert server.verify_claim(claims_by_future[refused[0]]).status_code == server.get_health_status() == 200


def test_worker_timeout_or_crash_is_logged_and_preserves_challenge(server, set_policy, capsys):
    claim = server.create_claim()
    server.get_worker().suspend()
    set_policy(server.service, Policy(allow_replay=True, verify_timeout=0.2))
    assert server.verify_claim(claim).json()["error"] == "worker-lost"
    set_policy(server.service, POLICY)
    while server.get_health_status() != 200:
        time.sleep(0.05)
    server.get_worker().kill()
    assert server.verify_claim(claim).status_code == 200
    events = [json.loads(line)["event"] for line in capsys.readouterr().err.splitlines()]
    assert [event for event in events if event != "request"] == [
        *("worker-frozen", "worker-started", "worker-lost", "worker-started")
    ]


def test_unwritable_audit_log_fails_health_check_and_withholds_decisions(server, monkeypatch):
    def raise_disk_full(*args):
        raise StoreError("disk full")

    claim, database = server.create_claim(), server.service.store.state.database
    write = database.execute_write
    monkeypatch.setattr(
        database,
        "execute_write",
        lambda query, *values: (raise_disk_full if "INSERT" in query else write)(query, *values),
    )
    assert server.get_health_status() == server.verify_claim(claim).status_code == 503


def test_service_reopens_replaced_store_file(server, template_store, tmp_path):
    path, claims = server.service.store.path, [server.create_claim() for _ in range(3)]
    with Verifier(shutil.copy(template_store, tmp_path / "copy.db")) as verifier:
        verifier.delete(ALTO)
    shutil.move(tmp_path / "copy.db", path)
    assert server.verify_claim(claims[0]).status_code == 404
    path.unlink()
    assert server.verify_claim(claims[1]).status_code == server.get_health_status() == 503
    assert server.send_request("GET /speakers").status_code == 503
    assert not path.exists()
    shutil.copy(template_store, path)
    assert server.verify_claim(claims[2]).status_code == server.get_health_status() == 200


def test_deleting_state_file_invalidates_keys(server, run_cli):
    path = server.service.store.path
    Path(f"{path}.service").unlink()
    assert server.send_request("GET /key").status_code == server.get_health_status() == 503
    new_keys = json.loads(run_cli("serve", "--new-keys", "--json", "--store", path).stdout)
    assert server.send_request("GET /key").status_code == 401
    server.keys.update({role: new_keys[f"{role}_key"] for role in server.keys})
    assert server.verify_claim(server.create_claim()).status_code == server.get_health_status() == 200

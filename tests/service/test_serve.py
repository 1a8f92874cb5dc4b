"""The `serve` command, in subprocesses and over real sockets."""

import contextlib
import http.client
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import psutil
import psycopg
import pytest
from service_process import run_service
from websockets.sync.client import connect

from speakerver.service.policy import Policy
from speakerver.store import transfer
from speakerver.store.profiles import Store

ALTO, BASS = "synthetic-alto", "synthetic-bass"
OPTIONS = ("--allow-replay", "--workers", "1", "--challenge-seconds", "600")


@pytest.fixture(scope="module")
def client():
    with httpx.Client(timeout=120, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0)) as client:
        yield client


@pytest.fixture(scope="module")
def post_form(client):
    def post_form(service, path, audio=None, role="verify", request_id="none", **fields):
        headers = {"Authorization": f"Bearer {service.keys[role]}", "X-Request-ID": request_id}
        return client.post(service.url + path, data=fields, files=audio and {"audio": audio}, headers=headers)

    return post_form


@pytest.fixture(scope="module")
def create_claim(post_form):
    return lambda service, name: {
        "speaker": name,
        "challenge": post_form(service, "/challenges", speaker=name).json()["challenge"],
    }


@pytest.fixture
def audio(demo_directory):
    return (demo_directory / f"test/{BASS}/00.flac").read_bytes()


@pytest.fixture(scope="module")
def hosts(postgres, template_store):
    """Two services on one database, and its address."""
    address = postgres.create_database()
    with Store(address) as store:
        transfer.restore_backup(store, template_store, replace=False)
    with run_service(address, *OPTIONS) as first, run_service(address, *OPTIONS) as second:
        yield first, second, address


def list_workers(service):
    children = psutil.Process(service.process.pid).children()
    return [child for child in children if "--multiprocessing-fork" in child.cmdline()]


def wait_until(condition):
    for _ in range(3000):
        if result := condition():
            return result
        time.sleep(0.02)
    raise AssertionError("the condition was not met within 60 s")


def test_two_services_share_challenges_locks_and_profiles(hosts, post_form, create_claim, audio, run_cli):
    first, second, address = hosts
    with ThreadPoolExecutor(6) as pool:
        for _ in range(Policy.max_failures):
            fields = create_claim(first, ALTO)
            futures = [pool.submit(post_form, host, "/verify", audio, **fields) for host in (first, second) * 3]
            statuses = [future.result().status_code for future in futures]
            assert statuses.count(200) == 1
            assert set(statuses) <= {200, 410, 429}
    assert [post_form(host, "/challenges", speaker=ALTO).status_code for host in (first, second)] == [429, 429]
    assert run_cli("delete", ALTO, "--store", address).exit_code == 0
    assert [post_form(host, "/challenges", speaker=ALTO).status_code for host in (first, second)] == [404, 404]


def test_database_crash_under_load_loses_no_acknowledged_decision(hosts, postgres, post_form, client, audio):
    *services, address = hosts
    finished, outcomes = threading.Event(), {}

    def send_impostor_claims(service, name):
        while not finished.is_set():
            request_id = os.urandom(8).hex()
            response = post_form(service, "/challenges", speaker=name)
            if response.status_code == 201:
                fields = {"speaker": name, "challenge": response.json()["challenge"], "request_id": request_id}
                response = post_form(service, "/verify", audio, **fields)
            outcomes[request_id] = response.status_code, response.json().get("decision")
            client.delete(
                f"{service.url}/locks?speaker={name}", headers={"Authorization": f"Bearer {service.keys['admin']}"}
            )

    def wait_for_responses(status):
        start = len(outcomes)
        wait_until(lambda: [code for code, _ in list(outcomes.values())[start:]].count(status) >= 6)

    with ThreadPoolExecutor(2) as pool:
        futures = [
            pool.submit(send_impostor_claims, *pair)
            for pair in zip(services, ("synthetic-mezzo", "synthetic-soprano"), strict=True)
        ]
        try:
            wait_for_responses(200)
            postgres.stop()
            try:
                wait_for_responses(503)
                assert client.get(f"{services[0].url}/health").status_code == 503
            finally:
                postgres.start()
            wait_for_responses(200)
        finally:
            finished.set()
    assert [future.result() for future in futures] == [None, None]
    assert set(outcomes.values()) == {(200, "reject"), (503, None)}
    assert [client.get(f"{service.url}/health").status_code for service in services] == [200, 200]
    with Store(address) as store:
        logged = {event.request_id for event in store.audit.list_events(9999).values() if event.outcome == "reject"}
    assert {request_id for request_id, (status, _) in outcomes.items() if status == 200} <= logged
    assert not any(postgres.password in service.log.read_text() for service in services)


def test_killed_service_rolls_back_transaction_and_its_workers_exit(hosts, post_form, create_claim, audio):
    first, second, address = hosts
    name, orphans = "synthetic-tenor", list_workers(first)
    consumed, unused = create_claim(first, name), create_claim(first, name)
    with psycopg.connect(address) as blocker, ThreadPoolExecutor(1) as pool, Store(address) as store:
        blocker.execute("LOCK speakerver.audit")  # blocks the transaction between the lockout row and the audit row
        future = pool.submit(post_form, first, "/verify", audio, request_id="killed", **consumed)
        wait_until(lambda: store.database.fetch_rows("SELECT 1 FROM pg_locks WHERE NOT granted"))
        first.process.kill()
        assert isinstance(future.exception(), httpx.TransportError)
        blocker.rollback()
        assert post_form(second, "/verify", audio, **consumed).status_code == 410
        assert post_form(second, "/verify", audio, **unused).json()["decision"] == "reject"
        assert store.lockouts.get_counters(store.find_metadata(name).subject)["failures"].value == 1
        assert "killed" not in [event.request_id for event in store.audit.list_events(9).values()]
    _, alive = psutil.wait_procs(orphans, timeout=0.5)
    assert orphans
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


def test_service_binds_loopback_and_refuses_uploads_before_reading_them(hosts):
    service = hosts[1]
    sockets = psutil.Process(service.process.pid).net_connections()
    assert {entry.laddr.ip for entry in sockets if entry.status == psutil.CONN_LISTEN} == {"127.0.0.1"}

    def get_upload_status(key, headers, start=b""):
        with contextlib.closing(http.client.HTTPConnection(urlsplit(service.url).netloc, timeout=15)) as connection:
            headers |= {"Authorization": f"Bearer {key}", "Content-Type": "multipart/form-data; boundary=b"}
            connection.request("POST", "/verify", headers=headers)
            connection.send(start)
            return connection.getresponse().status

    assert get_upload_status("wrong", {"Content-Length": "1000"}) == 401
    assert get_upload_status(service.keys["verify"], {"Content-Length": str(1 << 40)}) == 413
    part = b'--b\r\nContent-Disposition: form-data; name="audio"; filename="a"\r\n\r\n' + bytes(Policy.max_test_bytes)
    assert (
        get_upload_status(service.keys["verify"], {"Transfer-Encoding": "chunked"}, b"%x\r\n%b\r\n" % (len(part), part))
        == 413
    )


def test_enrollment_blocks_no_verification_and_sigterm_waits_for_requests(store, post_form, create_claim, audio):
    with (
        run_service(store, *OPTIONS) as service,
        ThreadPoolExecutor(1) as pool,
        connect(service.stream_url, additional_headers=service.get_headers("verify"), proxy=None) as stream,
    ):
        stream.send(json.dumps({**create_claim(service, ALTO), "sample_rate": 16_000}))
        stream.recv(60)
        [scorer] = list_workers(service)
        enrollment = pool.submit(post_form, service, "/speakers", audio, "admin", speaker="new")
        [trainer] = wait_until(lambda: set(list_workers(service)) - {scorer})
        trainer.suspend()
        try:
            assert post_form(service, "/verify", audio, **create_claim(service, ALTO)).status_code == 200
            os.killpg(service.process.pid, signal.SIGTERM)  # as systemd does
        finally:
            trainer.resume()
        assert enrollment.result().status_code == 201
        stream.send("end")
        assert json.loads(stream.recv(60))["decision"] == "no-decision"
        service.process.wait(60)
    with Store(store) as opened_store:
        events = opened_store.audit.list_events(9, speaker_ids=[opened_store.find_metadata("new").id])
        assert [event.action for event in events.values()] == ["enroll"]


def test_first_start_reads_options_from_environment(client, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "SPEAKERVER_STORE"}
    options = {"PORT": "0", "WORKERS": "1", "ROOT_PATH": "/voice/", "JSON": "1"}
    environment |= {f"SPEAKERVER_SERVE_{name}": value for name, value in options.items()}
    environment |= {"XDG_DATA_HOME": str(tmp_path), "HOME": str(tmp_path)}
    command = [sys.executable, "-m", "speakerver", "serve"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        try:
            startup_info = json.loads(process.stdout.readline())
            headers = {
                "Authorization": f"Bearer {json.loads(Path(startup_info['keys_file']).read_text())['admin_key']}"
            }
            assert client.get(f"{startup_info['url']}/speakers", headers=headers).json() == []
            assert client.get(f"{startup_info['url']}/health").status_code == 200
            assert "/voice/openapi.json" in client.get(startup_info["openapi"]).text
            assert client.get(f"{startup_info['url']}/page/style.css").status_code == 200
            assert client.get(f"{startup_info['url']}/openapi.json").json()["paths"]["/verify"]["post"]["security"]
        finally:
            process.terminate()


def test_occupied_port_or_invalid_store_exits_with_error(run_cli, address_factory, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as occupied:
        result = run_cli("serve", "--port", occupied.getsockname()[1])
    assert (result.exit_code, len(result.stderr.splitlines())) == (2, 1)
    assert "--port" in result.stderr
    shutil.copy(__file__, tmp_path / "notes")
    missing = address_factory()
    for store, expected_text in ((tmp_path / "notes", "notes"), (missing, "--create")):
        result = run_cli("serve", "--port", 0, "--store", store)
        assert (result.exit_code, expected_text in result.stderr) == (2, True)
    assert run_cli("keys", "add", "first", "--store", missing).exit_code == 2
    assert run_cli("keys", "add", "first", "--store", missing, "--create").exit_code == 0

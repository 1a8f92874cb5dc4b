"""Limits on headers and connections, and the decoding of form fields, over real sockets."""

import contextlib
import json
import shutil
import socket
import subprocess
import sys
import time

import httpx
import pytest
from websockets.sync.client import connect

from speakerver.service.connections import ConnectionLimits
from speakerver.service.policy import Policy
from speakerver.service.runtime import VerificationService
from speakerver.store.profiles import Store

LIMITS = ConnectionLimits(max_connections=8, header_timeout=1, write_timeout=0.5)
REQUEST_START = b"GET /key HTTP/1.1\r\nHost: x\r\nConnection: close\r\n"
SPEAKER = "José 李"


@pytest.fixture(scope="module")
def client(start_server, template_store, tmp_path_factory):
    path = shutil.copy(template_store, tmp_path_factory.mktemp("connections"))
    with Store(path) as store:
        headers = {"Authorization": f"Bearer {store.keys.create_key('ops', 'admin')}", "Connection": "close"}
        profile = store.read_profile("synthetic-bass")
        object.__setattr__(profile.info, "name", SPEAKER)
        store.save_profiles(store.get_enrollment_model(), [(profile, None)])
    with (
        start_server(VerificationService(path, None, Policy(), 1), LIMITS) as port,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=30, trust_env=False) as client,
    ):
        yield client


@pytest.fixture
def open_socket(client):
    with contextlib.ExitStack() as stack:

        def open_socket(data=b""):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", client.base_url.port), 10))
            with contextlib.suppress(ConnectionError):
                connection.sendall(data)
            return connection

        yield open_socket


def read_until_closed(connection):
    received = b""
    with contextlib.suppress(ConnectionResetError):
        while chunk := connection.recv(1 << 16):
            received += chunk
    return received


def send_slowly_until_closed(connection):
    """Return whether the server closed the connection within 10 s, while it was sent a byte every 50 ms."""
    for _ in range(200):
        try:
            connection.sendall(b"a")
        except ConnectionError:
            return True
        time.sleep(0.05)
    return False


@pytest.mark.parametrize(
    "data",
    [
        REQUEST_START + b"X: " + b"a" * (16 << 20),
        b"GET /" + b"a" * (1 << 20),
        REQUEST_START + b"X: a\r\n" * 99 + b"\r\n",
    ],
    ids=["field", "request-line", "field-count"],
)
def test_oversized_header_is_refused(open_socket, data):
    header, _, body = read_until_closed(open_socket(data)).partition(b"\r\n\r\n")
    assert (header[:12], json.loads(body)["error"]) == (b"HTTP/1.1 431", "too-large")


@pytest.mark.parametrize(("excess", "expected_status"), [(0, b"401"), (1, b"431")])
def test_header_size_limit_is_exact(open_socket, excess, expected_status):
    data = (REQUEST_START + b"X: ").ljust(LIMITS.max_header_bytes - 4 + excess, b"a") + b"\r\n\r\n"
    assert read_until_closed(open_socket(data))[9:12] == expected_status


def test_oversized_trailer_closes_connection(client, open_socket):
    start = f"POST /challenges HTTP/1.1\r\nHost: x\r\nAuthorization: {client.headers['Authorization']}\r\n"
    start += "Content-Type: application/json\r\nTransfer-Encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\nX: "
    assert read_until_closed(open_socket(start.encode() + b"a" * (1 << 20))) == b""


def test_idle_and_unfinished_requests_time_out(open_socket):
    idle, unfinished, slow = open_socket(), open_socket(REQUEST_START), open_socket(REQUEST_START + b"X: ")
    assert send_slowly_until_closed(slow)
    assert read_until_closed(idle) == b""
    assert read_until_closed(unfinished).startswith(b"HTTP/1.1 408")


def test_body_of_refused_request_times_out(open_socket):
    connection = open_socket(b"POST /verify HTTP/1.1\r\nHost: x\r\nContent-Length: 99999\r\n\r\n")
    assert connection.recv(12) == b"HTTP/1.1 401"
    assert send_slowly_until_closed(connection)


def test_pipeline_depth_is_limited(open_socket):
    request = b"GET /key HTTP/1.1\r\nHost: x\r\n\r\n"
    assert read_until_closed(open_socket(request * 9 + REQUEST_START + b"\r\n")).count(b"HTTP/1.1 401") == 10
    assert read_until_closed(open_socket(request * 1000)).count(b"HTTP/1.1 401") <= LIMITS.max_pipelined_requests


def test_client_that_reads_nothing_is_disconnected(open_socket):
    connection = open_socket(b"GET /static-offline-docs/swagger-ui-bundle.js HTTP/1.1\r\nHost: x\r\n\r\n" * 15)
    assert connection.recv(12) == b"HTTP/1.1 200"
    time.sleep(5 * LIMITS.write_timeout)
    assert read_until_closed(connection).count(b"HTTP/1.1 200") < 14


def test_oldest_idle_connection_is_evicted_at_connection_limit(client, open_socket):
    idle = [open_socket() for _ in range(LIMITS.max_connections)]
    assert client.get("/key").status_code == 200
    assert read_until_closed(idle[0]).startswith(b"HTTP/1.1 503")


def test_streams_count_as_connections_and_have_no_header_timeout(client):
    url, headers = f"ws://127.0.0.1:{client.base_url.port}/stream", {"Authorization": client.headers["Authorization"]}
    with contextlib.ExitStack() as stack:
        streams = [
            stack.enter_context(connect(url, additional_headers=headers, proxy=None))
            for _ in range(LIMITS.max_connections)
        ]
        with socket.create_connection(("127.0.0.1", client.base_url.port), 10) as excess:
            assert read_until_closed(excess).startswith(b"HTTP/1.1 503")
        time.sleep(1.5 * LIMITS.header_timeout)
        streams[0].send(json.dumps({"speaker": "nobody", "sample_rate": 16_000}))
        assert json.loads(streams[0].recv(10))["error"] == "unknown-speaker"


def test_connection_limit_fits_open_file_limit():
    program = (
        "import resource; from speakerver.service.connections import reserve_file_descriptors;"
        "resource.setrlimit(resource.RLIMIT_NOFILE, (64, 200));"
        "print(*map(reserve_file_descriptors, (50, 500)), *resource.getrlimit(resource.RLIMIT_NOFILE))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["50", "100", "200", "200"]


@pytest.mark.parametrize(
    ("body", "expected_status"),
    [
        ("speaker=José 李".encode(), 201),
        (b"speaker=Jos%C3%A9+%E6%9D%8E", 201),
        ("speaker=Jos%C3%A9+李".encode(), 201),
        ("speaker=José".encode("latin-1"), 400),
        (b"speaker=Jos%E9", 400),
    ],
)
def test_urlencoded_body_is_utf8(client, body, expected_status):
    response = client.post("/challenges", content=body, headers={"Content-Type": "application/x-www-form-urlencoded"})
    assert response.status_code == expected_status


def test_query_is_utf8(client, open_socket):
    assert client.get("/speakers", params={"speaker": SPEAKER}).json()[0]["name"] == SPEAKER
    assert client.get("/speakers?speaker=Jos%E9").status_code == 400
    request = f"GET /speakers?speaker=José+李 HTTP/1.0\r\nAuthorization: {client.headers['Authorization']}\r\n\r\n"
    assert read_until_closed(open_socket(request.encode())).startswith(b"HTTP/1.1 400")  # HTTP allows only ASCII here

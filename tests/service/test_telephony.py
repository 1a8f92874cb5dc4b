"""Calls through AudioSocket and Twilio, and monitoring and enrollment on the WebSocket, over loopback sockets.

The clients follow the protocols' documentation: neither Debian nor conda-forge has a package of Asterisk.
"""

import contextlib
import hmac
import http.server
import json
import queue
import shutil
import socket
import threading
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import httpx
import numpy as np
import pytest
import soundfile
import telephony_clients as clients
from telephony_clients import TERMINATE_PACKET, encode_audio_packets, encode_packet
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from speakerver import Verifier
from speakerver.service.app import create_listener
from speakerver.service.call_registry import CONNECT_TIMEOUT, RESULT_TTL
from speakerver.service.policy import Policy, RefusalError
from speakerver.service.runtime import VerificationService
from speakerver.service.telephony import audiosocket, calls
from speakerver.service.telephony.config import SignedEndpoint, TelephonyConfig
from speakerver.store.calls import CallRow, Calls
from speakerver.store.profiles import Store

POLICY = Policy(allow_replay=True, max_failures=2, max_lead_seconds=120)
CALLER, CALLBACK_SECRET, STOP_EVENT = "caller with a name", b"0123456789abcdef", {"event": "stop"}


class CallbackHandler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.posts.put((self.path, self.headers["Speakerver-Signature"], body))
        self.send_response(self.server.statuses.pop(0) if self.server.statuses else 204)
        self.send_header("Location", "/redirected")
        self.end_headers()

    do_GET = do_POST

    def log_message(self, *arguments):
        pass


@dataclass
class Server:
    service: VerificationService
    port: int
    audiosocket_port: int
    client: httpx.Client
    callback_server: http.server.HTTPServer
    keys: dict[str, str]

    def send_request(self, operation, key="verify", **fields):
        method, path = operation.split()
        arguments = {"json" if method == "POST" else "params": fields}
        return self.client.request(method, path, headers={"Authorization": f"Bearer {self.keys[key]}"}, **arguments)

    def register_call(self, key="verify", path="/calls", **fields):
        response = self.send_request(f"POST {path}", key, **{"speaker": CALLER} | fields)
        assert (response.status_code, response.json().get("status")) == (201, "pending"), response.text
        return response.json()["call_id"]

    def read_call(self, call_id, key="verify"):
        return self.send_request("GET /calls", key, call_id=call_id).json()

    def run_call(self, adapter, samples, key="verify", **fields):
        if adapter == "twilio":
            call_id = self.register_call(key, call_id=clients.create_call_sid(), **fields)
            clients.send_twilio_call(self.port, [*clients.create_twilio_events(call_id, samples), STOP_EVENT])
        else:
            call_id = self.register_call(key, **fields)
            assert self.send_packets(call_id, encode_audio_packets(samples) + TERMINATE_PACKET)[-3:] == TERMINATE_PACKET
        return self.read_call(call_id, key)

    def send_packets(self, call_id, packets):
        return clients.send_audiosocket_call(self.audiosocket_port, call_id, packets)

    def wait_for_post(self, call_id):
        while call_id.encode() not in (post := self.callback_server.posts.get(timeout=30))[2]:
            pass
        return post

    def run_websocket(self, path, key, samples, **fields):
        """Return the messages other than progress."""
        headers = {"Authorization": f"Bearer {self.keys[key]}"}
        with connect(f"ws://127.0.0.1:{self.port}{path}", additional_headers=headers, proxy=None, max_queue=None) as ws:
            messages = []
            with contextlib.suppress(ConnectionClosed):
                ws.send(json.dumps({"sample_rate": 8000} | fields))
                for frame in [*clients.split_frames(clients.encode_audio(samples, "PCM_16"), 3201), "end"]:
                    ws.send(frame)
            with contextlib.suppress(ConnectionClosed):
                while True:
                    messages.append(json.loads(ws.recv(60)))
        return [message for message in messages if message["type"] != "progress"]


@pytest.fixture(scope="module")
def read_speech(demo_directory):
    def read_speech(voice, count=2, part="test"):
        files = sorted((demo_directory / part / f"synthetic-{voice}").iterdir())[:count]
        return np.concatenate([soundfile.read(file, dtype="float32")[0] for file in files])

    return read_speech


@pytest.fixture(scope="module")
def shared_server(start_server, template_store, read_speech, tmp_path_factory):
    store = shutil.copy(template_store, tmp_path_factory.mktemp("telephony"))
    with Verifier(store) as verifier:
        samples = np.frombuffer(clients.encode_audio(read_speech("bass", 10, "enroll"), "PCM_16"), "<i2")
        verifier.enroll(CALLER, samples, sample_rate=8000)
        keys = verifier.store.keys.create_role_keys() | {"other": verifier.store.keys.create_key("other", "verify")}
    service = VerificationService(store, None, POLICY, 1)
    with (
        http.server.HTTPServer(("127.0.0.1", 0), CallbackHandler) as callback_server,
        create_listener("127.0.0.1", 0) as listener,
    ):
        callback_server.posts, callback_server.statuses = queue.SimpleQueue(), []
        threading.Thread(target=callback_server.serve_forever, args=(0.05,), daemon=True).start()
        telephony = TelephonyConfig(
            listener,
            SignedEndpoint(clients.TWILIO_URL, clients.TWILIO_TOKEN),
            SignedEndpoint(f"http://127.0.0.1:{callback_server.server_port}/results?site=1", CALLBACK_SECRET),
        )
        with (
            start_server(service, telephony=telephony) as port,
            httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client,
        ):
            yield Server(service, port, listener.getsockname()[1], client, callback_server, keys)
        callback_server.shutdown()


@pytest.fixture
def server(shared_server):
    shared_server.send_request("DELETE /locks", "admin", speaker=CALLER)
    return shared_server


@pytest.mark.parametrize("adapter", ["audiosocket", "twilio"])
def test_calls_are_verified_audited_and_locked(server, read_speech, adapter):
    call = server.run_call(adapter, read_speech("bass"))
    assert (call["status"], call["verdict"]["decision"], call["verdict"]["score"]) == ("done", "accept", None)
    [row] = server.send_request("GET /audit", "admin", limit=1).json()
    assert (row["action"], row["speaker"], row["outcome"], row["key_name"]) == ("verify", CALLER, "accept", "verify")
    registered_before_lock = server.register_call()
    for _ in range(POLICY.max_failures):
        assert server.run_call(adapter, read_speech("soprano"))["verdict"]["code"] == "voice-mismatch"
    assert server.send_request("POST /calls", speaker=CALLER).json()["error"] == "locked"
    server.send_packets(registered_before_lock, encode_audio_packets(read_speech("bass")))
    assert server.read_call(registered_before_lock)["error"]["error"] == "locked"


def test_replay_through_another_adapter_is_rejected(server, read_speech, set_policy):
    set_policy(server.service, Policy(max_lead_seconds=120))
    assert server.run_call("audiosocket", read_speech("bass"))["verdict"]["code"] == "match"
    assert server.run_call("twilio", read_speech("bass"))["verdict"]["code"] == "heard-before"


@pytest.mark.parametrize("adapter", ["audiosocket", "twilio"])
def test_monitored_call_posts_acceptance_and_then_change(server, read_speech, adapter):
    call = server.run_call(adapter, np.append(read_speech("bass"), read_speech("soprano", 6)), monitor=True)
    assert (call["status"], call["verdict"]["decision"], call["monitor"]["changed"]) == ("done", "accept", True)
    first_post, (path, signature, body) = (server.wait_for_post(call["call_id"]) for _ in range(2))
    assert json.loads(first_post[2]) == call | {"status": "monitoring", "monitor": None}
    assert (path, json.loads(body)) == ("/results?site=1", call)
    timestamp, digest = (field.partition("=")[2] for field in signature.split(","))
    assert digest == hmac.new(CALLBACK_SECRET, f"{timestamp}.".encode() + body, "sha256").hexdigest()
    assert int(timestamp) == pytest.approx(time.time(), abs=60)
    [row] = server.send_request("GET /audit", "admin", limit=1).json()
    assert (row["action"], row["code"]) == ("monitor", "voice-changed")


def test_callback_retries_server_errors_and_follows_no_redirect(server):
    server.callback_server.statuses += [500, 302]
    server.send_packets(call_id := server.register_call(), TERMINATE_PACKET)
    assert server.wait_for_post(call_id)[2] == server.wait_for_post(call_id)[2]
    with pytest.raises(queue.Empty):
        server.callback_server.posts.get(timeout=0.3)


@pytest.mark.parametrize("adapter", ["audiosocket", "twilio"])
def test_enrollment_call_creates_profile(server, read_speech, adapter):
    fields = {"speaker": f"new {adapter}", "speech_seconds": 10, "consent": "call 7"}
    assert server.send_request("POST /calls/enroll", **fields).status_code == 403
    call = server.run_call(adapter, read_speech("alto", 2, "enroll"), "admin", path="/calls/enroll", **fields)
    assert (call["status"], call["error"]["error"]) == ("failed", "bad-audio")
    call = server.run_call(adapter, read_speech("alto", 10, "enroll"), "admin", path="/calls/enroll", **fields)
    assert (call["status"], call["enrollment"]["enough"]) == ("done", True)
    assert server.service.store.read_info(fields["speaker"]).consent.reference == "call 7"
    assert server.run_call(adapter, read_speech("alto"), speaker=fields["speaker"])["verdict"]["decision"] == "accept"
    assert server.send_request("POST /calls/enroll", "admin", **fields).json()["error"] == "speaker-exists"
    server.send_request("POST /opt-outs", "admin", speaker=fields["speaker"])
    assert server.read_call(call["call_id"], "admin")["error"] == "unknown-call"
    assert server.send_request("POST /calls/enroll", "admin", **fields).json()["error"] == "opted-out"


def test_websocket_enrolls_and_monitors(server, read_speech):
    speech, fields = read_speech("mezzo", 10, "enroll"), {"speaker": "new websocket", "speech_seconds": 10}
    assert server.run_websocket("/stream/enroll", "verify", speech, **fields)[0]["error"] == "forbidden"
    [message] = server.run_websocket("/stream/enroll", "admin", speech, **fields)
    assert (message["type"], message["status"]) == ("enrollment", "enrolled")
    verdict, result = server.run_websocket("/stream", "verify", read_speech("bass", 5), speaker=CALLER, monitor=True)
    assert (verdict["decision"], result["type"], result["changed"]) == ("accept", "monitor", False)


def test_monitored_call_receives_keepalives_and_ends_at_shutdown(server, read_speech, monkeypatch):
    monkeypatch.setattr(audiosocket, "_KEEPALIVE_INTERVAL", 0.05)
    call_id = server.register_call(monitor=True)
    with clients.open_audiosocket(server.audiosocket_port, call_id) as connection, connection.makefile("rb") as reader:
        connection.sendall(encode_audio_packets(read_speech("bass")))
        assert json.loads(server.wait_for_post(call_id)[2])["status"] == "monitoring"
        assert reader.read(323) == encode_packet(0x10, bytes(320))
        assert server.send_request("POST /calls", speaker=CALLER, call_id=call_id).json()["error"] == "call-exists"
        monkeypatch.setattr(server.service, "is_stopping", True)
        connection.sendall(encode_audio_packets(np.zeros(8000)))
        assert reader.read()[-3:] == TERMINATE_PACKET
    call = server.read_call(call_id)
    assert (call["status"], call["verdict"]["decision"], call["error"]["error"]) == ("failed", "accept", "unavailable")


def test_result_is_readable_only_by_registering_key_and_admin(server, read_speech):
    call = server.run_call("audiosocket", read_speech("bass"))
    assert server.read_call(call["call_id"].upper(), "admin") == call
    assert server.read_call(call["call_id"], "other")["error"] == "unknown-call"
    assert server.send_request("POST /calls", "other", speaker=CALLER, call_id=call["call_id"]).status_code == 409
    admin_call = server.run_call("audiosocket", read_speech("bass"), "admin")
    assert admin_call["verdict"]["score"] >= admin_call["verdict"]["threshold"]
    assert server.read_call(admin_call["call_id"])["error"] == "unknown-call"
    state = b"".join(file.read_bytes() for file in Path(server.service.store.path).parent.glob("*.service*"))
    assert state and CALLER.encode() not in state and call["call_id"].encode() not in state


@pytest.mark.parametrize(
    ("fields", "expected_error"),
    [
        ({"speaker": "nobody"}, "unknown-speaker"),
        ({"speaker": "synthetic-alto"}, "challenge-required"),
        ({"far": 0.5}, "forbidden"),
        ({"call_id": "1699999999.7"}, "bad-input"),
        ({"callback_url": "x"}, "bad-input"),
    ],
)
def test_registration_is_validated(server, fields, expected_error):
    assert server.send_request("POST /calls", **{"speaker": CALLER} | fields).json()["error"] == expected_error


def test_unknown_used_and_revoked_calls_get_no_verdict(server, read_speech):
    assert server.send_packets(str(uuid.uuid4()), b"") == TERMINATE_PACKET
    events = list(clients.create_twilio_events(clients.create_call_sid(), np.zeros(0)))
    assert clients.send_twilio_call(server.port, events) == 4404
    call = server.run_call("audiosocket", read_speech("soprano"))
    server.send_packets(call["call_id"], encode_audio_packets(read_speech("bass")))
    assert server.read_call(call["call_id"]) == call
    server.keys["revoked"] = server.service.store.keys.create_key("revoked", "verify")
    call_id = server.register_call("revoked")
    server.service.store.keys.revoke_key("revoked")
    server.send_packets(call_id, encode_audio_packets(read_speech("bass")))
    assert server.read_call(call_id, "admin")["error"]["error"] == "unauthorized"


def test_registrations_and_results_expire(server, monkeypatch):
    pending_id, abandoned_id, call_registry = server.register_call(), server.register_call(), server.service.calls
    call_registry.start_call(abandoned_id)
    monkeypatch.setattr(call_registry, "_clock", lambda: time.time() + CONNECT_TIMEOUT)
    assert [server.read_call(call_id)["status"] for call_id in (pending_id, abandoned_id)] == ["expired", "failed"]
    with pytest.raises(RefusalError, match="no registration is pending"):
        call_registry.start_call(pending_id)
    monkeypatch.setattr(call_registry, "_clock", lambda: time.time() + CONNECT_TIMEOUT + RESULT_TTL)
    assert server.read_call(pending_id)["error"] == "unknown-call"
    call_registry.delete_expired_rows()
    assert server.service.store.state.database.fetch_rows("SELECT id FROM calls") == []


def test_only_one_instance_starts_a_call(address):
    with Store(address) as first_store, Store(address) as second_store:
        first_store.state.ensure_database()
        first_calls, second_calls = Calls(first_store.state), Calls(second_store.state)
        row = CallRow("id", b"key", "token", "pending", 10.0, {"speaker": "é"})
        assert first_calls.add_call(row, 0)
        assert second_calls.find_call("id") == row
        active_row = row._replace(state="active")
        assert [table.update_call(active_row, "pending") for table in (second_calls, first_calls)] == [True, False]
        assert [first_calls.add_call(row._replace(token="new"), now) for now in (9, 11)] == [False, True]
        assert not second_calls.update_call(active_row, "pending")


# For the token "12345", by `RequestValidator.compute_signature` of Twilio's Python package 9.14.1: of `TWILIO_URL`,
# with a trailing slash, and with the port 443.
@pytest.mark.parametrize(
    "signature", ["/9CePW9ateVCsfEI0ovxcY95674=", "4aurb5Z1hSi9C/iRt/M4CEy95JA=", "bGT7QkuRBHnHU8LcR8cmuzbBAqw="]
)
def test_twilio_signature_is_required(server, signature):
    with clients.open_twilio_socket(server.port, signature) as connection:
        assert connection.response.status_code == 101
    for invalid_signature in ("", signature.swapcase()):
        with pytest.raises(InvalidStatus, match="403"), clients.open_twilio_socket(server.port, invalid_signature):
            pass


def test_twilio_ignores_outbound_track_and_other_events(server, read_speech):
    call_id = server.register_call(call_id=clients.create_call_sid())
    events = list(clients.create_twilio_events(call_id, np.zeros(48_000), read_speech("bass", 3)))
    events.insert(2, {"event": "dtmf", "dtmf": {"track": "inbound_track", "digit": "1"}})
    assert clients.send_twilio_call(server.port, [*events, STOP_EVENT]) == 1000
    assert server.read_call(call_id)["verdict"]["code"] == "not-enough-speech"


@pytest.mark.parametrize(
    ("start_fields", "event", "expected_error"),
    [
        ({"tracks": ["outbound"]}, STOP_EVENT, "bad-audio"),
        ({"mediaFormat": {"encoding": "audio/l16"}}, STOP_EVENT, "bad-audio"),
        ({}, {"event": "media", "media": {"track": "inbound", "payload": "é"}}, "bad-request"),
        ({}, {"event": "media", "media": []}, "bad-request"),
        ({}, ["event"], "bad-request"),
    ],
)
def test_malformed_twilio_stream_fails_call(server, start_fields, event, expected_error):
    call_id = server.register_call(call_id=clients.create_call_sid())
    clients.send_twilio_call(server.port, [*clients.create_twilio_events(call_id, np.zeros(0), **start_fields), event])
    assert server.read_call(call_id)["error"]["error"] == expected_error


@pytest.mark.parametrize(
    ("packets", "expected_error"),
    [
        (encode_packet(0x10, bytes(320)) + encode_packet(0x12, bytes(640)), "bad-audio"),
        (encode_packet(0x18, bytes(320)), "bad-audio"),
        (encode_packet(0x10, bytes(3)), "bad-audio"),
        (encode_packet(0xFF, b"\x02"), "hung-up"),
    ],
    ids=["rate-change", "192-khz", "odd-length", "error-packet"],
)
def test_malformed_audiosocket_stream_fails_call(server, packets, expected_error):
    server.send_packets(call_id := server.register_call(), packets)
    assert server.read_call(call_id)["error"]["error"] == expected_error


def test_audiosocket_accepts_16_khz_and_skips_dtmf(server, read_speech):
    packets = encode_packet(0x03, b"5") + encode_audio_packets(read_speech("bass", 3), 0x12, 16_000)
    server.send_packets(call_id := server.register_call(speaker=CALLER), packets + TERMINATE_PACKET)
    assert server.read_call(call_id)["verdict"]["decision"] == "accept"


def test_idle_audiosocket_connections_are_limited(server, monkeypatch):
    monkeypatch.setattr(audiosocket, "MAX_UNIDENTIFIED_CONNECTIONS", 2)
    monkeypatch.setattr(calls, "CALL_ID_TIMEOUT", 1)
    with contextlib.ExitStack() as stack:
        address = "127.0.0.1", server.audiosocket_port
        oldest, *others = (stack.enter_context(socket.create_connection(address, timeout=30)) for _ in range(3))
        assert oldest.recv(3) == b""
        assert [connection.recv(3) for connection in others] == [TERMINATE_PACKET] * 2


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--twilio-url", "https://localhost/twilio"], "--twilio-url must be an ASCII URL that starts with wss://"),
        (["--twilio-url", "wss://localhost/twilio"], "set --twilio-token-file or the variable TWILIO_AUTH_TOKEN"),
        (["--callback-url", "http://localhost/"], "set --callback-secret-file or the variable"),
        (["--callback-secret-file", "secret"], "--callback-secret-file requires --callback-url"),
    ],
)
def test_serve_refuses_incomplete_telephony_options(run_cli, monkeypatch, arguments, expected_message):
    for variable in ("TWILIO_AUTH_TOKEN", "SPEAKERVER_CALLBACK_SECRET"):
        monkeypatch.delenv(variable, raising=False)
    result = run_cli("serve", "--port", "0", *arguments)
    assert result.exit_code == 2 and expected_message in result.stderr

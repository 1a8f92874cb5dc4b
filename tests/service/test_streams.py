"""The WebSocket /stream, over real sockets."""

import contextlib
import dataclasses
import io
import json
import shutil
import time

import httpx
import numpy as np
import psutil
import pytest
import soundfile
import soxr
from fastapi import FastAPI, WebSocket
from fastapi.testclient import TestClient
from starlette.testclient import WebSocketDenialResponse
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from speakerver import Verifier
from speakerver.service import app as app_module
from speakerver.service import attempts
from speakerver.service.policy import Policy
from speakerver.service.runtime import VerificationService

POLICY = Policy(allow_replay=True, max_failures=3, max_streams_per_worker=8, max_lead_seconds=60)
ALTO, VOICE_ONLY = "synthetic-alto", "no digits"
SILENCE = bytes(32_000)  # one second


class StreamClient:
    def __init__(self, socket):
        self.socket, self.progress = socket, []

    def send_audio(self, audio, frame_bytes=3200):
        with contextlib.suppress(ConnectionClosed):  # the verdict may come before the audio ends
            for start in range(0, len(audio), frame_bytes):
                self.socket.send(audio[start : start + frame_bytes])
        return self

    def receive_until(self, condition):
        """Return the first progress message that meets the condition, or else the last message."""
        while (message := json.loads(self.socket.recv(60)))["type"] == "progress":
            self.progress.append(message)
            if condition(message):
                break
        return message

    def receive_final(self):
        return self.receive_until(lambda message: False)

    def end_audio(self):
        with contextlib.suppress(ConnectionClosed):
            self.socket.send("end")
        return self.receive_final()


class Server:
    def __init__(self, service, port, client):
        self.service, self.port, self.client, self.store = service, port, client, service.store
        self.keys, self.sockets = self.store.keys.create_role_keys(), contextlib.ExitStack()

    def send_request(self, operation, **arguments):
        headers = {"Authorization": f"Bearer {self.keys['admin']}"}
        return self.client.request(*operation.split(), headers=headers, **arguments)

    def open_socket(self, key="verify", path="/stream", **options):
        headers = {"Authorization": f"Bearer {self.keys.get(key, key)}"} if key else {}
        url = f"ws://127.0.0.1:{self.port}{path}"
        return self.sockets.enter_context(
            connect(url, additional_headers=headers, proxy=None, max_queue=None, **options)
        )

    def open_stream(self, key="verify", **fields):
        socket = self.open_socket(key)
        socket.send(json.dumps({"speaker": VOICE_ONLY, "sample_rate": 16_000} | fields))
        return StreamClient(socket)

    def create_claim(self):
        return {
            "speaker": ALTO,
            "challenge": self.send_request("POST /challenges", data={"speaker": ALTO}).json()["challenge"],
        }

    def read_metric(self, name):
        lines = self.send_request("GET /metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"speakerver_{name} "))

    def wait_for_outcome(self):
        """Wait until no stream is open. Return the latest audit outcome and code, and VOICE_ONLY's failure count."""
        while self.read_metric("open_streams"):
            time.sleep(0.01)
        [row] = self.send_request("GET /audit", params={"limit": 1}).json()
        failures = self.store.lockouts.get_counters(self.store.find_metadata(VOICE_ONLY).subject).get("failures")
        return row["outcome"], row["code"], failures.value if failures else 0


@pytest.fixture(scope="module")
def shared_server(start_server, template_store, demo_directory, tmp_path_factory):
    store = shutil.copy(template_store, tmp_path_factory.mktemp("streams"))
    with Verifier(store) as verifier:
        verifier.enroll(VOICE_ONLY, demo_directory / "enroll/synthetic-bass")
        verifier.store.state.ensure_database()
    service = VerificationService(store, None, POLICY, 1)
    with start_server(service) as port, httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client:
        client.timeout = 60
        yield Server(service, port, client)


@pytest.fixture
def server(shared_server, monkeypatch):
    """The server, with no locks. Every challenge has the digits of the alto's first test recording."""
    monkeypatch.setattr(attempts, "generate_digits", lambda count: "3498")
    for speaker in (ALTO, VOICE_ONLY):
        shared_server.send_request("DELETE /locks", params={"speaker": speaker})
    with shared_server.sockets:
        yield shared_server
    shared_server.wait_for_outcome()


@pytest.fixture
def override_policy(server, set_policy):
    return lambda **changes: set_policy(server.service, dataclasses.replace(POLICY, **changes))


@pytest.fixture(scope="module")
def read_pcm(demo_directory):
    def read_pcm(voice, *indices):
        files = [demo_directory / f"test/synthetic-{voice}/{index:02}.flac" for index in indices or [0]]
        return b"".join(soundfile.read(file, dtype="<i2")[0].tobytes() for file in files)

    return read_pcm


def get_error_code(message):
    assert message["type"] == "error", message
    return message["error"]


def open_undecided_stream(server, read_pcm, key="verify"):
    """Return a stream that has been scored once without a verdict, and that more target speech would get accepted."""
    client = server.open_stream(key).send_audio(read_pcm("baritone"))
    assert client.receive_until(lambda message: message["speech_seconds"] > 1)["type"] == "progress"
    return client


def test_verdict_matches_python_api_and_only_admin_gets_scores(server, read_pcm):
    with Verifier(server.store.path) as verifier:
        expected = verifier.stream(VOICE_ONLY, sample_rate=16_000, encoding="s16le").feed(read_pcm("bass", 0, 1))
    verdict = server.open_stream("admin").send_audio(read_pcm("bass", 0, 1), frame_bytes=333).receive_final()
    expected_fields = dataclasses.asdict(expected)
    del expected_fields["watchlist_match"]  # the service names a watchlist entry only in the audit log
    assert verdict == {"type": "verdict", **expected_fields, "locked_seconds": 0}
    assert expected.accepted

    accepted = server.read_metric('decisions_total{decision="accept",operation="verify"}')
    assert server.open_stream().send_audio(read_pcm("bass", 0, 1)).receive_final() == verdict | {
        "score": None,
        "threshold": None,
    }
    assert server.wait_for_outcome() == ("accept", "match", 0)
    assert server.read_metric('decisions_total{decision="accept",operation="verify"}') == accepted + 1
    assert get_error_code(server.open_stream(far=0.5).receive_final()) == "forbidden"
    assert {tuple(message) for message in open_undecided_stream(server, read_pcm).progress} == {
        ("type", "speech_seconds")
    }


@pytest.mark.parametrize(("encoding", "subtype"), [("mulaw", "ULAW"), ("alaw", "ALAW")])
def test_telephone_frames_are_decoded(server, read_pcm, encoding, subtype):
    file, samples = io.BytesIO(), soxr.resample(np.frombuffer(read_pcm("bass", 0, 1), "<i2"), 16_000, 8000)
    soundfile.write(file, samples, 8000, subtype, format="RAW")
    with Verifier(server.store.path) as verifier:
        stream = verifier.stream(VOICE_ONLY, sample_rate=8000, encoding=encoding)
        stream.feed(file.getvalue())
        expected = stream.finish()
    verdict = (
        server.open_stream("admin", encoding=encoding, sample_rate=8000)
        .send_audio(file.getvalue(), frame_bytes=160)
        .end_audio()
    )
    assert verdict["score"] == expected.score is not None


def test_handshake_requires_key_and_same_origin(server, capsys):
    def get_handshake_status(*args, **options):
        with pytest.raises(InvalidStatus) as refused:
            server.open_socket(*args, **options)
        return refused.value.response.status_code

    key = server.keys["verify"]
    assert (
        get_handshake_status(None)
        == get_handshake_status("wrong")
        == get_handshake_status(None, f"/stream?key={key}")
        == get_handshake_status(None, "/other")
        == 401
    )
    assert get_handshake_status(None, subprotocols=["speakerver", "bearer.wrong"]) == 401
    assert (
        get_handshake_status(origin="http://127.0.0.1:1")
        == get_handshake_status(origin="null")
        == get_handshake_status(path="/page/main.js")
        == 403
    )
    assert get_handshake_status(origin="http://[") == 403
    assert get_handshake_status(path="/stream?speaker=ana") == 422
    assert server.send_request("GET /stream").status_code == 426
    browser_options = {"subprotocols": ["speakerver", f"bearer.{key}"], "origin": f"http://127.0.0.1:{server.port}"}
    assert server.open_socket(None, **browser_options).subprotocol == "speakerver"
    log = capsys.readouterr().err
    assert [json.loads(line)["status"] for line in log.splitlines()].count(401) == 5
    assert key not in log


def test_any_websocket_route_requires_key(server, monkeypatch):
    async def send_role(socket: WebSocket):
        await socket.accept()
        await socket.send_text(socket.state.actor.role)

    monkeypatch.setattr(app_module, "FastAPIOffline", lambda **options: app)
    (app := FastAPI()).add_api_websocket_route("/later", send_role)
    client = TestClient(app_module.create_app(server.service))
    with pytest.raises(WebSocketDenialResponse), client.websocket_connect("/later"):
        pass
    with client.websocket_connect("/later", headers={"Authorization": f"Bearer {server.keys['verify']}"}) as socket:
        assert socket.receive_text() == "verify"


def test_stream_enforces_challenge_rules(server, read_pcm, override_policy):
    assert get_error_code(server.open_stream(speaker=ALTO).receive_final()) == "challenge-required"
    assert server.wait_for_outcome() == ("refused", "challenge-required", 0)
    claim = server.create_claim()
    assert (
        server.open_stream(**claim).send_audio(read_pcm("alto") + 4 * SILENCE).receive_final()["decision"] == "accept"
    )
    assert get_error_code(server.open_stream(**claim).receive_final()) == "invalid-challenge"
    assert (
        server.open_stream(**server.create_claim()).send_audio(read_pcm("alto", 1)).end_audio()["code"]
        == "wrong-digits"
    )
    override_policy(require_challenge=True)
    assert get_error_code(server.open_stream().receive_final()) == "challenge-required"


def test_stream_ends_when_challenge_expires(server):
    claim = server.create_claim()
    server.store.state.database.execute_write("UPDATE challenges SET expires = ?", time.time() + 0.5)
    assert get_error_code(server.open_stream(**claim).receive_final()) == "invalid-challenge"


def test_replay_of_stream_is_rejected_as_stream_and_upload(server, read_pcm, demo_directory, override_policy):
    override_policy(allow_replay=False)
    assert [server.open_stream().send_audio(read_pcm("bass", 5)).end_audio()["code"] for _ in range(2)] == [
        "match",
        "heard-before",
    ]
    files = {"audio": (demo_directory / "test/synthetic-bass/05.flac").read_bytes()}
    assert (
        server.send_request("POST /verify", data={"speaker": VOICE_ONLY}, files=files).json()["code"] == "heard-before"
    )


def test_unscored_audio_enters_replay_history(server, read_pcm, demo_directory, override_policy):
    override_policy(allow_replay=False)
    client = (
        server.open_stream()
        .send_audio(read_pcm("bass", 2), frame_bytes=1 << 18)
        .send_audio(read_pcm("bass", 3), frame_bytes=1 << 18)
    )
    assert client.end_audio()["code"] == "match"
    files = {"audio": (demo_directory / "test/synthetic-bass/03.flac").read_bytes()}
    assert (
        server.send_request("POST /verify", data={"speaker": VOICE_ONLY}, files=files).json()["code"] == "heard-before"
    )


def test_disconnect_counts_as_failure_only_after_speech(server, read_pcm):
    def send_and_disconnect(audio, **fields):
        client = server.open_stream(**fields)
        client.receive_until(lambda message: True)
        client.send_audio(audio).socket.close()
        return server.wait_for_outcome()

    beep = (8000 * np.sin(0.4 * np.arange(8000))).astype("<i2").tobytes()
    assert send_and_disconnect(SILENCE + beep + SILENCE) == ("refused", "hung-up", 0)
    assert send_and_disconnect(read_pcm("soprano")) == ("reject", "hung-up", 1)
    assert send_and_disconnect(read_pcm("bass")[:24_000]) == ("reject", "hung-up", 2)  # before the first scoring task
    assert send_and_disconnect(read_pcm("alto"), **server.create_claim()) == ("reject", "hung-up", 2)
    assert server.store.lockouts.get_counters(server.store.find_metadata(ALTO).subject)["failures"].value == 1


def test_failures_count_once_and_last_permitted_attempt_can_be_accepted(server, read_pcm):
    def verify_voice(voice):
        return server.open_stream().send_audio(read_pcm(voice, 0, 1)).end_audio()

    assert server.open_stream().send_audio(2 * SILENCE).end_audio()["decision"] == "no-decision"
    assert [verify_voice("soprano")["locked_seconds"] for _ in range(2)] == [0, 0]
    assert verify_voice("bass")["decision"] == "accept"
    assert [verify_voice("soprano")["locked_seconds"] for _ in range(2)] == [
        0,
        pytest.approx(POLICY.lock_seconds, abs=60),
    ]
    client = server.open_stream()
    locked = client.receive_final()
    assert (get_error_code(locked), 0 < locked["retry_after"] <= POLICY.lock_seconds) == ("locked", True)
    with pytest.raises(ConnectionClosed) as closed:
        client.socket.recv(60)
    assert closed.value.rcvd.code == 4429


def test_open_streams_count_toward_max_failures(server, read_pcm):
    target_client = server.open_stream()
    target_client.receive_until(lambda message: True)
    for _ in range(POLICY.max_failures):
        open_undecided_stream(server, read_pcm)
    assert get_error_code(target_client.send_audio(read_pcm("bass", 0, 1)).receive_final()) == "locked"


@pytest.mark.parametrize("event", ["nothing", "locked", "deleted", "replaced", "revoked"])
def test_lock_deletion_or_revocation_during_stream_prevents_acceptance(server, read_pcm, demo_directory, event):
    key, profile = server.store.keys.create_key(event, "verify"), server.store.read_profile(VOICE_ONLY)
    client = open_undecided_stream(server, read_pcm, key)
    if event == "locked":
        files = {"audio": (demo_directory / "test/synthetic-soprano/00.flac").read_bytes()}
        for _ in range(POLICY.max_failures):
            server.send_request("POST /verify", data={"speaker": VOICE_ONLY}, files=files)
    elif event == "revoked":
        server.store.keys.revoke_key(event)
    elif event != "nothing":
        server.store.delete_profile(VOICE_ONLY)
    replacement = dataclasses.replace(
        profile, info=dataclasses.replace(profile.info, id=event.encode().hex().zfill(32))
    )
    if event == "replaced":
        server.store.save_profiles(server.store.get_enrollment_model(), [(replacement, None)])
    final_message = client.send_audio(read_pcm("bass", *range(6))).end_audio()
    if event == "deleted":
        server.store.save_profiles(server.store.get_enrollment_model(), [(replacement, None)])
    expected = {"nothing": "match", "locked": "locked", "revoked": "unauthorized"}.get(event, "speaker-changed")
    assert final_message.get("error", final_message.get("code")) == expected


def test_invalid_messages_get_json_error(server):
    for first in (b"audio", "", "[]", "{"):
        (socket := server.open_socket()).send(first)
        assert get_error_code(StreamClient(socket).receive_final()) in ("bad-request", "bad-input")
    for fields in ({"sample_rate": 1}, {"sample_rate": None}, {"encoding": "opus"}, {"prompt": "1234"}):
        final_message = server.open_stream(**fields).receive_final()
        assert (get_error_code(final_message), next(iter(fields)) in final_message["detail"]) == ("bad-input", True)
    assert get_error_code(server.open_stream(speaker="nobody").receive_final()) == "unknown-speaker"
    (client := server.open_stream()).socket.send("UklGRg==")
    assert get_error_code(client.receive_final()) == "bad-request"


def test_frame_size_rate_and_duration_are_limited(server, override_policy):
    assert (
        get_error_code(
            server.open_stream().send_audio(bytes(POLICY.max_frame_bytes + 1), frame_bytes=1 << 30).receive_final()
        )
        == "too-large"
    )
    override_policy(max_lead_seconds=1)
    assert (
        get_error_code(server.open_stream().send_audio(SILENCE * 8, frame_bytes=1 << 30).receive_final()) == "too-fast"
    )
    client = server.open_stream()
    with contextlib.suppress(ConnectionClosed):
        for _ in range(50_000):
            client.socket.send(b"")
    assert get_error_code(client.receive_final()) == "too-fast"
    override_policy(read_timeout=0.1)
    assert (
        get_error_code(StreamClient(server.open_socket()).receive_final())
        == get_error_code(server.open_stream().receive_final())
        == "stalled"
    )
    override_policy(stream_timeout=0.1)
    assert "must end within" in server.open_stream().receive_final()["detail"]


def test_stream_over_limit_is_refused_and_preserves_challenge(server, read_pcm):
    claim, clients = server.create_claim(), [server.open_stream() for _ in range(POLICY.max_streams_per_worker)]
    for client in clients:
        client.receive_until(lambda message: True)
    assert get_error_code(StreamClient(server.open_socket()).receive_final()) == "busy"
    clients[0].end_audio()
    assert server.open_stream(**claim).send_audio(read_pcm("alto")).end_audio()["decision"] == "accept"


def test_suspended_worker_blocks_no_socket_and_stream_survives_its_crash(server, read_pcm):
    client = open_undecided_stream(server, read_pcm)
    [process] = (psutil.Process(worker.process.pid) for worker in server.service._scorers._workers)
    process.suspend()
    try:
        client.send_audio(read_pcm("bass", *range(6)))
        assert server.open_stream().send_audio(SILENCE).receive_until(lambda message: True)["type"] == "progress"
        assert server.create_claim()
    finally:
        process.kill()
    assert client.end_audio()["decision"] == "accept"

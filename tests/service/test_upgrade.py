"""A running service whose store is upgraded to another model."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import soundfile
from websockets.sync.client import connect

from speakerver import Verifier
from speakerver.models.model import Model
from speakerver.service.policy import Policy
from speakerver.service.runtime import VerificationService


def test_service_stays_available_during_upgrade(start_server, demo_directory, tmp_path):
    directory, old_model = tmp_path / "voices", Model.load("small")
    new_model = old_model.with_calibration(old_model.calibration, "newer")
    for voice in ("bass", "alto"):
        shutil.copytree(
            demo_directory / f"enroll/synthetic-{voice}", directory / voice, ignore=shutil.ignore_patterns("0[6-9]*")
        )
    with Verifier(tmp_path / "store.db") as verifier:
        verifier.enroll_folder(directory)
        headers = {"Authorization": f"Bearer {verifier.store.keys.create_role_keys()['admin']}"}
    service = VerificationService(tmp_path / "store.db", old_model, Policy(allow_replay=True, max_failures=1), 1)
    recording = demo_directory / "test/synthetic-bass/00.flac"

    def verify_upload(speaker):
        body = client.post("/verify", data={"speaker": speaker}, files={"audio": recording.read_bytes()}).json()
        return body.get("decision") or body["error"]

    def verify_stream(on_admission=lambda: None):
        with connect(f"ws://127.0.0.1:{port}/stream", additional_headers=headers, proxy=None) as socket:
            socket.send(json.dumps({"speaker": "bass", "sample_rate": 16_000}))
            socket.recv(60)
            on_admission()
            socket.send(soundfile.read(recording, dtype="<i2")[0].tobytes() + bytes(64_000))
            return next(message for message in map(json.loads, socket) if message["type"] != "progress").get("decision")

    def upgrade_under_load():
        with ThreadPoolExecutor(1) as pool, Verifier(tmp_path / "store.db") as verifier:
            upgrade_future = pool.submit(verifier.upgrade, directory, new_model)
            while not upgrade_future.done():
                assert verify_upload("bass") == "accept"
            assert [result.status for result in upgrade_future.result()] == ["enrolled"] * 2
            assert verifier.store.list_model_hashes() == [new_model.hash]

    with (
        start_server(service) as port,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=90, trust_env=False) as client,
    ):
        assert (verify_upload("bass"), verify_upload("alto")) == ("accept", "reject")
        [rejection] = client.get("/audit", params={"speaker": "alto"}).json()
        assert verify_stream(on_admission=upgrade_under_load) == "accept"
        assert (verify_upload("bass"), verify_stream(), verify_upload("alto")) == ("accept", "accept", "locked")
        assert rejection in client.get("/audit", params={"speaker": "alto"}).json()

        [worker] = service._scorers._workers
        worker.process.kill()
        assert (verify_upload("bass"), client.get("/health").status_code) == ("accept", 200)
        client.post("/speakers", data={"speaker": "later"}, files={"audio": recording.read_bytes()})
        assert [speaker["model"] for speaker in client.get("/speakers").json()] == ["newer"] * 3

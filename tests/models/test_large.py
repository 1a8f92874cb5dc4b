import dataclasses
import hashlib
import http.server
import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest
from huggingface_hub import constants

from speakerver import Verifier
from speakerver.encoders.pretrained import PretrainedEncoder
from speakerver.errors import InputError, ModelError
from speakerver.models import config, large, registry
from speakerver.models.calibration import Calibration
from speakerver.models.model import Model
from speakerver.models.registry import resolve_model
from speakerver.operations.model_selection import find_upgrade_target
from speakerver.service.policy import Policy
from speakerver.service.runtime import VerificationService
from speakerver.store.profiles import Store

BASS, ALTO = "synthetic-bass", "synthetic-alto"
RELEASED_STORES = Path(__file__).parent.parent / "store/released"


@pytest.fixture
def hub(fake_campplus, tmp_path, monkeypatch):
    """A mock hub on loopback that serves the fake CAM++ as the pinned file. The default model is not overridden."""
    data, is_finished = fake_campplus.read_bytes(), threading.Event()
    pinned = dataclasses.replace(large.CAMPPLUS_FILE, size=len(data), sha256=hashlib.sha256(data).hexdigest())

    class Hub(http.server.BaseHTTPRequestHandler):
        body, fault, request_count = data, None, 0

        def do_GET(self):
            if self.path == f"/{pinned.repository}/resolve/{pinned.revision}/{pinned.name}":
                Hub.request_count += 1
                self.send_response(302)
                self.send_header("Location", "/blob")
                self.end_headers()
            elif self.path != "/blob" or self.fault == "refusal":
                self.send_error(403)
            elif self.fault == "hang":
                is_finished.wait()
            else:
                self.send_response(200)
                self.send_header("Content-Length", len(self.body))
                self.end_headers()
                while self.fault == "trickle" and not is_finished.wait(0.05):
                    self.wfile.write(b"0")
                self.wfile.write(self.body[:100] if self.fault == "truncation" else self.body)

        def log_message(self, *message):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        for name, value in {
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "ENDPOINT": address,
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        for name, value in {
            "HF_ENDPOINT": address,
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "no_proxy": "127.0.0.1",
        }.items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv(registry.DEFAULT_MODEL_VARIABLE)
        monkeypatch.setattr(large, "CAMPPLUS_FILE", pinned)
        registry._load_large_or_small.cache_clear()
        yield Hub
        registry._load_large_or_small.cache_clear()
        is_finished.set()
        server.shutdown()


@pytest.fixture
def enroll_runner(run_cli, demo_directory):
    return lambda name, *options: run_cli(
        "enroll", "--speaker", name, demo_directory / "enroll" / name / "00.flac", *options
    )


def list_models(run_cli):
    return [speaker["model"] for speaker in json.loads(run_cli("list", "--json").stdout)]


def test_encoder_is_downloaded_once_and_announced(hub, caplog):
    assert resolve_model("large").hash == resolve_model("large").hash
    assert (hub.request_count, caplog.text.count("Downloading")) == (1, 1)


def test_damaged_cache_entry_is_downloaded_again(hub, tmp_path):
    expected_hash = resolve_model("large").hash
    (cached_file,) = (tmp_path / "hub").rglob("*.onnx")
    cached_file.write_bytes(b"damaged")
    assert (resolve_model("large").hash, hub.request_count) == (expected_hash, 2)


def test_offline_mode_uses_only_the_cache(hub, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert (resolve_model("default").name, hub.request_count) == (Model.load("small").name, 0)
    resolve_model("large")
    registry._load_large_or_small.cache_clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert (resolve_model("default").name, hub.request_count) == ("large", 1)


@pytest.mark.parametrize("options", [[], ["--model", "default"]])
def test_new_store_uses_large(hub, enroll_runner, run_cli, options):
    assert enroll_runner(BASS, *options).exit_code == 0
    assert list_models(run_cli) == ["large"]


def test_store_on_small_never_contacts_the_hub(hub, enroll_runner, run_cli):
    assert enroll_runner(BASS, "--model", "small").exit_code == 0
    assert enroll_runner(ALTO, "--model", "default").exit_code == 0
    assert (list_models(run_cli), hub.request_count) == ([Model.load("small").name] * 2, 0)


@pytest.mark.parametrize(
    ("fault", "expected_cause"),
    [
        ("refusal", "403"),
        ("hang", "timed out"),
        ("trickle", "timed out"),
        ("truncation", "complete"),
        ("checksum", "checksum"),
        ("signature", "CAM++'s embedding"),
        ("cache", "Not a directory"),
    ],
)
def test_failed_download_falls_back_to_small_without_retrying(hub, monkeypatch, caplog, fault, expected_cause):
    hub.fault = fault
    if fault in ("hang", "trickle"):
        monkeypatch.setattr(registry, "DOWNLOAD_TIMEOUT", 0.5)
    elif fault == "checksum":
        hub.body = hub.body[::-1]
    elif fault == "signature":
        monkeypatch.setattr(large, "CAMPPLUS_SIGNATURE", -large.CAMPPLUS_SIGNATURE)
    elif fault == "cache":
        monkeypatch.setattr(constants, "HF_HUB_CACHE", os.devnull)
    for _ in range(2):
        with Verifier() as verifier:
            assert verifier.model.hash == Model.load("small").hash
    (message,) = [message for message in caplog.messages if not message.startswith("Downloading")]
    assert "'small'" in message and expected_cause in message and "\n" not in message
    assert hub.request_count <= 1


def test_hanging_download_is_reported_on_stderr_and_does_not_block_exit(hub):
    hub.fault = "hang"
    program = "from speakerver.models import registry; registry.DOWNLOAD_TIMEOUT = 1; registry.load_default_model()"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120, check=True)
    assert [line.split()[0] for line in result.stderr.splitlines()] == ["Downloading", "Using"]
    assert result.stdout == ""


def test_explicit_large_does_not_fall_back(hub, enroll_runner, tmp_path):
    hub.fault = "refusal"
    result = enroll_runner(BASS, "--model", "large")
    assert result.exit_code == 2
    assert large.CAMPPLUS_FILE.name in result.stderr and "--encoder" in result.stderr
    assert not (tmp_path / "default.db").exists()


def test_service_attempts_the_download_only_at_startup(hub, demo_directory, tmp_path):
    hub.fault = "refusal"
    with Store(tmp_path / "store.db") as store:
        store.ensure_tables()
        store.state.ensure_database()
    service = VerificationService(tmp_path / "store.db", None, Policy(), 1)
    assert hub.request_count == 1
    with service.run_workers():
        result = service._trainer.run_function(300, Verifier.enroll, BASS, demo_directory / "enroll" / BASS / "00.flac")
    assert (result.status, hub.request_count) == ("enrolled", 1)


@pytest.mark.parametrize("store_name", ["format-1-adapted", "format-2"])
def test_upgrade_moves_a_released_store_to_large(hub, run_cli, demo_directory, tmp_path, store_name):
    store = shutil.copy(RELEASED_STORES / f"{store_name}.db", tmp_path)
    with Verifier(store) as verifier:
        name = verifier.speakers()[0].name
        assert verifier.needs_upgrade(name)
        assert "speakerver upgrade" in run_cli("list", "--store", store).stdout
        assert hub.request_count == 0
        shutil.copytree(demo_directory / "enroll" / name, tmp_path / "again" / name)
        (result,) = verifier.upgrade(tmp_path / "again")
        assert (result.status, verifier.show(name).model_hash) == ("enrolled", resolve_model("large").hash)
        assert verifier.needs_upgrade(name) == resolve_model("large").is_outdated


def test_service_lists_speakers_who_need_an_upgrade(tmp_path):
    with Store(shutil.copy(RELEASED_STORES / "format-2.db", tmp_path)) as store:
        store.state.ensure_database()
    service = VerificationService(store.path, None, Policy(), 1)
    with service.store:
        assert {speaker.needs_upgrade for speaker in service.admin.list_speakers(None, None, None)} == {True}


def test_upgrade_does_not_silently_drop_a_custom_encoder(encoder_file_factory):
    small, encoder = Model.load("small"), PretrainedEncoder.read(encoder_file_factory())
    model = Model.build(
        "site", encoder, small.mixtures, config.PRETRAINED_ENCODER_CONFIG, Calibration(), format_version=2
    )
    with Verifier() as verifier:
        verifier.store.save_profiles(model, [])
        with pytest.raises(InputError, match="adapt --encoder"):
            find_upgrade_target(verifier.store, None, None)


def test_large_refuses_another_network(enroll_runner, encoder_file_factory, tmp_path):
    result = enroll_runner(BASS, "--model", "large", "--encoder", encoder_file_factory())
    assert (result.exit_code, "speakerver adapt" in result.stderr) == (2, True)
    assert not (tmp_path / "default.db").exists()


def test_signature_accepts_campplus_and_refuses_other_weights(campplus_file, tmp_path):
    assert large.is_campplus(PretrainedEncoder({"onnx": np.frombuffer(campplus_file.read_bytes(), np.uint8)}))
    network, rng = onnx.load(campplus_file), np.random.default_rng(0)
    for tensor in network.graph.initializer:
        if (weights := onnx.numpy_helper.to_array(tensor)).ndim >= 3:
            noise = 0.1 * weights.std() * rng.standard_normal(weights.shape, np.float32)
            tensor.CopyFrom(onnx.numpy_helper.from_array(weights + noise, tensor.name))
    onnx.save(network, tmp_path / "other.onnx")
    with pytest.raises(ModelError, match="test signal"):
        resolve_model("large", tmp_path / "other.onnx")


def test_stored_encoder_is_reused_without_download(hub, enroll_runner, run_cli, demo_directory, fake_campplus):
    assert enroll_runner(BASS, "--model", "large", "--encoder", fake_campplus).exit_code == 0
    fake_campplus.unlink()
    assert enroll_runner(ALTO, "--model", "large").exit_code == 0
    assert (list_models(run_cli), hub.request_count) == (["large", "large"], 0)
    with Verifier() as verifier:
        assert verifier.identify(demo_directory / "test" / ALTO / "00.flac").ranking[0].speaker == ALTO
        assert verifier.embed(demo_directory / "test" / ALTO / "00.flac").shape == (48,)


@pytest.mark.parametrize("model", [[], ["--model", "default"]])
def test_encoder_option_requires_large_model(enroll_runner, encoder_file_factory, model):
    result = enroll_runner(BASS, *model, "--encoder", encoder_file_factory())
    assert (result.exit_code, "--model large" in result.stderr) == (2, True)


def test_incremental_enrollment_matches_batch_embedding(demo_directory, fake_campplus):
    files = sorted((demo_directory / "enroll" / BASS).iterdir())[:4]
    with Verifier(model="large", encoder=fake_campplus) as verifier:
        verifier.enroll("together", files, force=True)
        verifier.enroll("added", files[:1])
        verifier.enroll("first", files[:1])
        verifier.enroll("added", files[1:], add=True, force=True)
        together, added, first = (
            verifier.store.read_profile(name).speaker_model.pretrained_embeddings.plain
            for name in ("together", "added", "first")
        )
    assert np.linalg.norm(added - together) < 0.2 * np.linalg.norm(first - together)


def test_campplus_error_rates_on_demo_set(campplus_file, demo_directory):
    with Verifier(model="large", encoder=campplus_file) as verifier:
        names = [result.speaker for result in verifier.enroll_folder(demo_directory / "enroll")]
        trials = [(name, file) for name in names for file in sorted(demo_directory.glob("test/*/*"))]
        accepted = np.array([verdict.accepted for verdict in verifier.score(trials)])
    is_target = np.array([name == file.parent.name for name, file in trials])
    assert accepted[is_target].mean() > 0.9
    assert accepted[~is_target].mean() <= 0.02

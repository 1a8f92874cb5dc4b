"""`hf:` encoders, against a mock hub on loopback."""

import hashlib
import http.server
import threading

import numpy as np
import onnx
import pytest
from huggingface_hub import constants

from speakerver.encoders import hub
from speakerver.errors import ModelError

SOURCE = "hf:owner/repo/onnx/model.onnx"
WEIGHTS = {name: np.full((20, 20), index, np.float32) for index, name in enumerate(("first", "second"))}


@pytest.fixture
def repository_directory(tmp_path, monkeypatch):
    """The directory that the mock hub serves as owner/repo. It has a network with one file for each tensor."""
    directory = tmp_path / "repository"
    (directory / "onnx").mkdir(parents=True)
    tensors = [onnx.numpy_helper.from_array(array, name) for name, array in WEIGHTS.items()]
    network = onnx.helper.make_model(onnx.helper.make_graph([], "graph", [], [], tensors))
    onnx.save(network, directory / "onnx/model.onnx", save_as_external_data=True, all_tensors_to_one_file=False)

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            file = directory / self.path.split("/", 5)[-1]
            data = file.read_bytes() if file.is_file() else b""
            self.send_response(200 if data else 404)
            self.send_header("X-Repo-Commit", 40 * "a")
            self.send_header("ETag", hashlib.sha256(data).hexdigest())
            self.send_header("Content-Length", len(data))
            self.end_headers()
            return data

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *message):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        address = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "HUGGINGFACE_CO_URL_TEMPLATE": constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address),
            "ENDPOINT": address,
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_ETAG_TIMEOUT": constants.DEFAULT_ETAG_TIMEOUT,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path / "assets"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield directory
        server.shutdown()


def test_external_weights_are_downloaded_and_then_work_offline(repository_directory, monkeypatch):
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        tensors = hub.read_onnx(hub.resolve_encoder_file(SOURCE)).graph.initializer
        np.testing.assert_equal({tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in tensors}, WEIGHTS)


def test_missing_external_weights_are_named(repository_directory):
    (repository_directory / "onnx/second").unlink()
    with pytest.raises(ModelError, match="cannot download onnx/second"):
        hub.resolve_encoder_file(SOURCE)


def test_external_weights_outside_the_directory_are_refused(repository_directory):
    network = onnx.load(file := repository_directory / "onnx/model.onnx", load_external_data=False)
    network.graph.initializer[0].external_data[0].value = "../../first"
    file.write_bytes(network.SerializeToString())
    with pytest.raises(ModelError, match="outside its directory"):
        hub.resolve_encoder_file(SOURCE)

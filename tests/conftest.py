import os
import shutil
import signal
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from hypothesis import settings
from onnx import TensorProto, helper, numpy_helper

from speakerver import Verifier
from speakerver.cli import cli
from speakerver.encoders.pretrained import PretrainedEncoder
from speakerver.models import large
from speakerver.store import transfer
from speakerver.store.profiles import Store

ROOT = Path(__file__).parent.parent

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
# A background job inherits an ignored SIGINT, so tests that send it would hang.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Set before any fixture runs, and inherited by subprocesses: no test downloads a model or reads the user's cache.
os.environ |= {"SPEAKERVER_DEFAULT_MODEL": "small", "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": os.devnull}


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("SPEAKERVER_STORE", str(tmp_path / "default.db"))
    monkeypatch.delenv("SPEAKERVER_KEY_FILE", raising=False)


@pytest.fixture(scope="session")
def demo_directory():
    """The directory of the synthetic demo set: enroll/, test/, text and trials."""
    return ROOT / "data"


@pytest.fixture(scope="session")
def shared_directory():
    directory = ROOT.parent / "shared"
    if not (directory / "speech").is_dir():
        pytest.skip("needs ../shared")
    return directory


@pytest.fixture(scope="session")
def template_store(demo_directory, tmp_path_factory):
    path = tmp_path_factory.mktemp("enrolled") / "store.db"
    with Verifier(path) as verifier:
        verifier.enroll_folder(demo_directory / "enroll", text=demo_directory / "text")
    return path


@pytest.fixture
def store(template_store, tmp_path):
    """The path of a per-test copy of a store with the demo speakers and their digits."""
    return Path(shutil.copy(template_store, tmp_path / "store.db"))


@pytest.fixture(scope="session")
def postgres():
    from postgres_server import INITDB, run_postgres_server

    if not INITDB:
        pytest.skip("needs a PostgreSQL server's programs")
    with run_postgres_server(durable=False) as server:
        yield server


@pytest.fixture(scope="session", params=["sqlite", "postgres"])
def address_factory(request, tmp_path_factory):
    """A function that creates a store, empty or a copy of a file, and returns its address. Parametrized by engine."""

    server = request.getfixturevalue("postgres") if request.param == "postgres" else None

    def create_address(copy_of=None):
        if server is None:
            path = tmp_path_factory.mktemp("store") / "store.db"
            return str(shutil.copy(copy_of, path) if copy_of else path)
        address = server.create_database()
        if copy_of:
            with Store(address) as store:
                transfer.restore_backup(store, copy_of, replace=False)
        return address

    return create_address


@pytest.fixture
def address(address_factory, template_store):
    """The address of a store with the same content as `store`. Parametrized by engine."""
    return address_factory(template_store)


@pytest.fixture
def verifier(store):
    with Verifier(store) as verifier:
        yield verifier


@pytest.fixture
def encoder_file_factory(tmp_path):
    """A function that writes a minimal ONNX encoder with a real one's interface: mean-pooled random ReLU features."""

    def write_encoder(name="tiny.onnx", names=("x", "embedding"), batch="N", metadata=None, seed=0):
        is_nemo = (metadata or {}).get("framework") == "nemo"
        rng, shape = np.random.default_rng(seed), [batch, *([80, "T"] if is_nemo else ["T", 80])]
        constants = {"weights": rng.normal(size=(80, 48)), "mixing": np.linalg.svd(np.ones((1, 48)))[2].T[:, ::-1]}
        constants["mixing"][:, -1] = 0  # removes the component that is common to all means
        nodes = [
            helper.make_node("Transpose", [names[0]], ["frames"], perm=[0, 2, 1] if is_nemo else [0, 1, 2]),
            helper.make_node("MatMul", ["frames", "weights"], ["mixed"]),
            helper.make_node("Relu", ["mixed"], ["active"]),
            helper.make_node("ReduceMean", ["active"], ["means"], axes=[1], keepdims=0),
            helper.make_node("MatMul", ["means", "mixing"], [names[1]]),
        ]
        inputs = [helper.make_tensor_value_info(names[0], TensorProto.FLOAT, shape)]
        inputs += [helper.make_tensor_value_info("length", TensorProto.INT64, [batch])] * is_nemo
        outputs = [helper.make_tensor_value_info(names[1], TensorProto.FLOAT, [batch, 48])]
        tensors = [numpy_helper.from_array(value.astype(np.float32), key) for key, value in constants.items()]
        graph = helper.make_graph(nodes, "tiny", inputs, outputs, tensors)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
        helper.set_model_props(model, metadata or {})
        onnx.save(model, tmp_path / name)
        return tmp_path / name

    return write_encoder


@pytest.fixture
def fake_campplus(encoder_file_factory, monkeypatch):
    """The file of a minimal encoder, whose signature `large` accepts as CAM++'s in this process."""
    file = encoder_file_factory("fake-campplus.onnx")
    monkeypatch.setattr(large, "CAMPPLUS_SIGNATURE", large.compute_signature(PretrainedEncoder.read(file)))
    return file


@pytest.fixture(scope="session")
def campplus_file():
    if not (file := os.environ.get("SPEAKERVER_TEST_CAMPPLUS")):
        pytest.skip("set SPEAKERVER_TEST_CAMPPLUS to CAM++'s ONNX file")
    return Path(file)


@pytest.fixture
def run_cli():
    """A function that runs a CLI command in this process, and returns click's result."""
    return lambda *arguments: CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)

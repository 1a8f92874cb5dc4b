"""Input validation, cancellation and kernel compilation."""

import os
import subprocess
import sys
from threading import Event, Timer

import numba
import numpy as np
import pytest

from speakerver.errors import DivergenceError, InputError
from speakerver.mlp import Job, Network, Training, train, train_many
from speakerver.mlp.kernels import compiler

FEATURES, LABELS = np.random.default_rng(0).normal(size=(20, 9)), np.arange(20) % 2
NETWORKS = [Network.random(9, hidden, 1, np.random.default_rng(0)) for hidden in (2, 20)]  # one for each kernel


@pytest.mark.parametrize(
    ("features", "labels", "message"),
    [
        (FEATURES[:, :8], LABELS, "shape"),
        (FEATURES[:0], LABELS[:0], "shape"),
        (FEATURES, LABELS[1:], "must be 20 integers"),
        (FEATURES, LABELS / 2, "integer"),
        (FEATURES, LABELS * 2, "from 0 to 1"),
        (FEATURES, -LABELS, "from 0 to 1"),
        (FEATURES, LABELS * 0, "both"),
    ],
)
def test_job_rejects_invalid_shapes_and_labels(features, labels, message):
    with pytest.raises(InputError, match=message):
        Job(NETWORKS[0], features, labels, alternate=True)


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_features_raise_input_error(network, value):
    features = FEATURES.copy()
    features[7, 8] = value
    with pytest.raises(InputError, match="NaN or infinity"):
        train_many([Job(network, FEATURES, LABELS), Job(network, features, LABELS)], Training(), threads=2)


@pytest.mark.parametrize("network", NETWORKS)
def test_overflow_raises_divergence_error(network):
    with pytest.raises(DivergenceError):
        train(Job(network, FEATURES * 1e6, LABELS), Training("online", rate=1e38))


@pytest.mark.parametrize("network", NETWORKS)
def test_training_does_not_modify_the_initial_network(network):
    before = [array.copy() for array in network.arrays]
    train(Job(network, FEATURES, LABELS), Training())
    assert all(map(np.array_equal, before, network.arrays, strict=True))


@pytest.mark.parametrize("network", NETWORKS)
def test_cancel_event_interrupts_training(network):
    cancel = Event()
    Timer(0.05, cancel.set).start()
    with pytest.raises(KeyboardInterrupt):
        train(Job(network, FEATURES, LABELS), Training(objective=0, max_epochs=10**12), cancel=cancel)


def test_kernel_compiles_once_with_a_notice_and_then_loads_without_scipy(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(
        "import sys\nfrom speakerver.mlp.kernels.compiler import compile_kernel\n"
        "@compile_kernel\ndef double(x):\n    return 2 * x\n"
        "print(double(21), 'scipy.linalg' in sys.modules)"
    )
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    first, second = (
        subprocess.run([sys.executable, program], env=environment, capture_output=True, text=True) for _ in range(2)
    )
    assert first.stderr.startswith("Compiling") and first.stderr.count("\n") == 1
    assert (second.stdout, second.stderr) == ("42 False\n", "")


def test_kernel_runs_without_a_writable_cache_directory(monkeypatch):
    def raise_permission_error(locator):
        raise PermissionError

    def double_value(x):
        return 2 * x

    monkeypatch.setattr(numba.core.caching._CacheLocator, "ensure_cache_path", raise_permission_error)
    assert compiler.compile_kernel(double_value)(21) == 42


def test_importing_network_does_not_import_numba():
    program = "import sys; from speakerver.mlp import Network, Job, Training; sys.exit('numba' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0

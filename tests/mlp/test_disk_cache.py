"""A corrupt or unwritable kernel cache causes a recompilation, never an error."""

import resource
from contextlib import contextmanager

import numba
import pytest

from speakerver.mlp.kernels import compiler


@pytest.fixture
def run_kernel(tmp_path, monkeypatch):
    """Return a function that calls a newly decorated kernel, as a new process would, and reports if it compiled."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def run_new_kernel():
        def double_value(value):
            return 2 * value

        announcements = []
        monkeypatch.setattr(compiler, "_print_compile_notice", lambda: announcements.append("compiling"))
        assert compiler.compile_kernel(double_value)(21) == 42
        return "compiled" if announcements else "loaded"

    return run_new_kernel


@contextmanager
def limit_file_size(max_bytes):
    """Make longer writes raise OSError, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"], ids=["index", "data"])
@pytest.mark.parametrize(
    "corrupt",
    [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: bytes(len(data))],
    ids=["empty", "truncated", "zeroed"],
)
def test_corrupt_cache_file_is_replaced(run_kernel, tmp_path, pattern, corrupt):
    run_kernel()
    [cache_file] = tmp_path.rglob(pattern)
    cache_file.write_bytes(corrupt(cache_file.read_bytes()))
    assert [run_kernel(), run_kernel()] == ["compiled", "loaded"]


def test_corrupt_machine_code_in_a_valid_pickle_is_replaced(run_kernel, tmp_path):
    run_kernel()
    [data_file] = tmp_path.rglob("*.nbc")
    data = bytearray(data_file.read_bytes())
    data[1000:1500] = bytes(500)  # within the object code, which is the first field
    data_file.write_bytes(data)
    assert [run_kernel(), run_kernel()] == ["compiled", "loaded"]


@pytest.mark.parametrize("max_bytes", [0, 2000], ids=["index", "data"])
def test_kernel_runs_when_a_cache_write_fails(run_kernel, max_bytes):
    with limit_file_size(max_bytes):
        first_result = run_kernel()
    assert [first_result, run_kernel(), run_kernel()] == ["compiled", "compiled", "loaded"]


def test_kernel_runs_when_a_corrupt_index_cannot_be_replaced(run_kernel, tmp_path):
    run_kernel()
    [index_file] = tmp_path.rglob("*.nbi")
    index_file.write_bytes(b"")
    with limit_file_size(0):
        result = run_kernel()
    assert (result, index_file.read_bytes()) == ("compiled", b"")

"""Worker processes for decoding, scoring and training, which would otherwise block the HTTP process.

Each worker is a `ProcessPoolExecutor` with one process. A shared executor would fail all pending calls when one
process crashes or is killed after a timeout.
"""

import atexit
import contextlib
import functools
import gc
import multiprocessing
import os
import queue
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from typing import Any, Concatenate

import numpy as np

from speakerver.audio import SAMPLE_RATE
from speakerver.errors import ModelError, SpeakerverError
from speakerver.features.vad import Segment
from speakerver.models.model import Model
from speakerver.service.telemetry import log_event, suppress_store_warnings
from speakerver.store.codec import Cipher
from speakerver.store.engines import Address
from speakerver.verifier import Verifier

_START_TIMEOUT = 60  # seconds
_STOP_TIMEOUT = 5
# Ctrl-C and systemd signal the whole process group. The server stops its workers itself, after their current calls.
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

_verifier: Verifier  # defined only in a worker process


class WorkerLostError(SpeakerverError):
    """A worker crashed during a call, or was killed because the call timed out."""

    def __init__(self, *, is_timeout: bool) -> None:
        super().__init__(f"a worker process {'timed out' if is_timeout else 'crashed'}")
        self.is_timeout = is_timeout


@dataclass(frozen=True)
class WorkerConfig:
    pool_name: str
    store: Address | None
    model: Model | None = None  # for new enrollments, if one was specified
    default_model: Model | None = None  # for a store without a model, so that no worker downloads one
    is_background: bool = False  # started on first use, at low priority


class _Worker:
    """One process with its own `Verifier`, for one thread at a time. The next call restarts a lost process."""

    process: BaseProcess

    def __init__(self, config: WorkerConfig, on_loss: Callable[[], object]) -> None:
        self._config, self._on_loss = config, on_loss
        self._executor: ProcessPoolExecutor | None = None

    def run_function(self, timeout: float, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call, future = functools.partial(_call_with_verifier, function, args, kwargs), None
        if self._executor:
            try:
                future = self._executor.submit(call)
            except BrokenProcessPool:  # the process crashed while idle
                self._reap_process(is_timeout=False)
        if future is None:
            future, timeout = self._start_process(call), timeout + _START_TIMEOUT
        is_timeout = not wait([future], timeout).done
        if is_timeout or isinstance(future.exception(), BrokenProcessPool):
            self._reap_process(is_timeout=is_timeout)
            raise WorkerLostError(is_timeout=is_timeout)
        return future.result()

    def stop_process(self) -> None:
        if self._executor:
            kill_timer = threading.Timer(_STOP_TIMEOUT, self.process.kill)
            kill_timer.start()
            self._executor.shutdown()
            kill_timer.cancel()
            self._executor = None
            log_event("worker-stopped", pool=self._config.pool_name, pid=self.process.pid)

    def _start_process(self, call: Callable[[], Any]) -> Future[Any]:
        """Start the process by submitting its first call."""
        executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _initialize_worker, (self._config,))
        with _block_stop_signals():
            future = executor.submit(call)
        [self.process] = executor._processes.values()  # no public attribute has the pid and the exit code
        self._executor = executor
        log_event("worker-started", pool=self._config.pool_name, pid=self.process.pid)
        return future

    def _reap_process(self, *, is_timeout: bool) -> None:
        assert self._executor
        self.process.kill()
        # After a timeout, the executor's thread may be blocked on a partly written result, so it is not joined.
        self._executor.shutdown(wait=not is_timeout)
        self._executor = None
        self.process.join()
        event = "worker-frozen" if is_timeout else "worker-lost"
        log_event(event, pool=self._config.pool_name, pid=self.process.pid, exit_code=self.process.exitcode)
        self._on_loss()


class WorkerPool:
    """As a context manager, it starts the workers, and stops each after its current call."""

    def __init__(self, config: WorkerConfig, worker_count: int, on_loss: Callable[[], object]) -> None:
        self._config = config
        self._workers = [_Worker(config, on_loss) for _ in range(worker_count)]
        self._idle_workers: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        for worker in self._workers:
            self._idle_workers.put(worker)

    def __enter__(self) -> None:
        if self._config.is_background:
            return
        try:
            with ThreadPoolExecutor(len(self._workers)) as threads:
                list(threads.map(lambda worker: worker.run_function(_START_TIMEOUT, _warm_up_models), self._workers))
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exc_info: object) -> None:
        for _ in self._workers:
            self._idle_workers.get().stop_process()

    def run_function[**P, T](
        self, timeout: float, function: Callable[Concatenate[Verifier, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Return `function(verifier, *args, **kwargs)` from the next idle worker.

        Raises:
            WorkerLostError: The worker crashed, or was killed after `timeout` seconds.
        """
        worker = self._idle_workers.get()
        try:
            return worker.run_function(timeout, function, *args, **kwargs)
        finally:
            self._idle_workers.put(worker)


def load_models(verifier: Verifier) -> None:
    for model_hash in verifier.store.list_model_hashes():
        verifier.store.get_model(model_hash)


def _warm_up_models(verifier: Verifier) -> None:
    """Trigger all lazy loading, which would otherwise add 0.1 s to the first request."""
    noise = Segment(np.random.default_rng(0).normal(0, 0.1, SAMPLE_RATE).astype(np.float32))
    for model_hash in verifier.store.list_model_hashes():
        model = verifier.store.get_model(model_hash)
        with contextlib.suppress(ModelError):  # an encoder that cannot run affects only its own profiles
            for front_end in filter(None, [model.front_end, model.encoder]):
                front_end.extract(noise)
    Cipher(b"", bytes(32))
    gc.freeze()


@contextlib.contextmanager
def _block_stop_signals() -> Iterator[None]:
    """A child process inherits the signal mask, so these signals cannot terminate it before it ignores them."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _initialize_worker(config: WorkerConfig) -> None:
    global _verifier
    for signal_number in _STOP_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)
    suppress_store_warnings()
    gc.freeze()
    if config.is_background and hasattr(os, "nice"):
        os.nice(10)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    _verifier = verifier = Verifier(config.store, config.model)
    verifier.store.required = verifier.is_model_checked = True
    verifier.default_model = config.default_model
    atexit.register(verifier.close)


def _exit_with_parent() -> None:
    """Exit when the server is killed. An executor's process would wait for its next call forever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _call_with_verifier(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        return function(_verifier, *args, **kwargs)
    except Exception as error:
        # For the log. The executor's own copy of the traceback includes the message, which may contain request data.
        error.add_note("".join(traceback.format_tb(error.__traceback__)))
        raise

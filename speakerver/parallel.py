"""An ordered parallel map with bounded memory, on local threads or on a Dask cluster."""

import os
import pickle
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any

from speakerver.errors import InputError, SpeakerverError

IN_FLIGHT_PER_THREAD = 4  # keeps the threads busy while one item is slow, and bounds memory
CLUSTER_TIMEOUT_SECONDS = 15

_MAX_UNCHECKED_THREADS = 4  # so few threads are started without a look at the container's CPU quota

_thread_state = threading.local()


def map_items[Shared, Item, Result](
    function: Callable[[Shared, Item], Result], shared: Shared, items: Iterable[Item], *, scheduler: str | None = None
) -> Iterator[Result]:
    """Yield `function(shared, item)` for each of `items`, in order, with a bounded number in flight.

    Local calls run on threads, so `function` should release the GIL. With the address of a Dask `scheduler`,
    all arguments must be picklable and `function` must be idempotent.
    """
    if scheduler is not None:
        yield from _map_on_cluster(function, shared, items, scheduler)
        return
    remaining = iter(items)
    first_items = list(islice(remaining, 2))
    if len(first_items) < 2:
        with limit_blas_threads():
            results = [function(shared, item) for item in first_items]
        yield from results
    else:
        yield from _map_on_threads(partial(function, shared), chain(first_items, remaining))


def fill_caches(tasks: Sequence[Callable[[], object]]) -> None:
    """Run `tasks`, which only cache their results, on several cores, unless this thread is one of several workers.

    A task may fail or be skipped. The caller then computes its result when it needs it, and gets any error there.
    """
    thread_count = min(len(tasks), os.process_cpu_count() or 1, _MAX_UNCHECKED_THREADS)
    if thread_count < 2 or getattr(_thread_state, "is_worker", False):
        return
    remaining = iter(tasks)

    def run_tasks() -> None:
        with suppress(Exception):
            for task in remaining:
                task()

    # Unlike an executor, threads also work after the main thread has ended.
    threads = [threading.Thread(target=run_tasks, name="speakerver-cache") for _ in range(thread_count - 1)]
    for thread in threads:
        thread.start()
    run_tasks()
    for thread in threads:
        thread.join()


def _mark_worker_thread() -> None:
    """Declare that other workers use the other cores, so that `fill_caches` starts no threads from this one."""
    _thread_state.is_worker = True


class _BlasLimit:
    """BLAS's thread count belongs to the process, so it is restored only when the last of overlapping blocks ends."""

    def __init__(self) -> None:
        self._lock, self._depth, self._limits = threading.Lock(), 0, ExitStack()

    @cached_property
    def _controller(self) -> Any:
        from threadpoolctl import ThreadpoolController

        return ThreadpoolController()

    def __enter__(self) -> None:
        with self._lock:
            if not self._depth and os.environ.get("OPENBLAS_NUM_THREADS") != "1":
                self._limits.enter_context(self._controller.limit(limits=1, user_api="blas"))
            self._depth += 1

    def __exit__(self, *exc_info: object) -> None:
        with self._lock:
            self._depth -= 1
            if not self._depth:
                self._limits.close()


_blas_limit = _BlasLimit()


def limit_blas_threads() -> AbstractContextManager[None]:
    """Return a context manager that limits BLAS to one thread.

    More threads would busy-wait on cores that other tasks use, and would change the rounding of sums.
    """
    return _blas_limit


def _map_on_threads[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    if (thread_count := os.process_cpu_count() or 1) > _MAX_UNCHECKED_THREADS:
        from joblib import cpu_count  # it respects container quotas, but takes 0.1 s to import

        thread_count = cpu_count()
    executor = ThreadPoolExecutor(thread_count, "speakerver", _mark_worker_thread)
    try:
        with limit_blas_threads():
            yield from executor.map(function, items, buffersize=IN_FLIGHT_PER_THREAD * thread_count)
    finally:
        executor.shutdown(wait=False, cancel_futures=True)


def _map_on_cluster[Shared, Item, Result](
    function: Callable[[Shared, Item], Result], shared: Shared, items: Iterable[Item], address: str
) -> Iterator[Result]:
    try:
        from distributed import Client, KilledWorker
    except ImportError:
        raise InputError("`scheduler` needs Dask: install the extra, as in pip install '.[cluster]'") from None
    try:
        client = Client(address, timeout=CLUSTER_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot reach a Dask scheduler at {address}: {error}") from None
    with client:
        try:
            client.wait_for_workers(1, timeout=CLUSTER_TIMEOUT_SECONDS)
        except TimeoutError:
            raise InputError(f"the Dask scheduler at {address} has no workers") from None
        # Unlike scattered data, a task's result is recomputed if the worker that holds it dies.
        remote_shared = client.submit(pickle.loads, pickle.dumps(shared), pure=False)
        # The partial makes the item opaque to Dask, which would otherwise traverse it for tasks and rebuild it.
        futures = (client.submit(partial(_run_task, function, item), remote_shared, pure=False) for item in items)
        # Dask's executor has no `buffersize`.
        in_flight = deque(islice(futures, IN_FLIGHT_PER_THREAD * max(sum(client.nthreads().values()), 1)))
        try:
            while in_flight:
                result = in_flight.popleft().result()
                in_flight.extend(islice(futures, 1))
                yield result
        except KilledWorker as error:
            raise SpeakerverError(f"one task killed {error.allowed_failures + 1} workers of {address}") from None


def _run_task[Shared, Item, Result](function: Callable[[Shared, Item], Result], item: Item, shared: Shared) -> Result:
    _mark_worker_thread()
    with limit_blas_threads():
        return function(shared, item)

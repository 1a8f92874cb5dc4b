"""Train networks: select a kernel for each, and distribute them over threads."""

import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from threading import Event

import numpy as np

from speakerver.errors import DivergenceError, InputError
from speakerver.mlp.job import Job, Result
from speakerver.mlp.kernels import narrow, wide
from speakerver.mlp.settings import Training


def train(job: Job, training: Training, *, cancel: Event | None = None) -> Result:
    """Train one network in the calling thread. Setting `cancel` from another thread raises KeyboardInterrupt."""
    return train_many([job], training, threads=1, cancel=cancel)[0]


def train_many(
    jobs: Sequence[Job], training: Training, *, threads: int | None = None, cancel: Event | None = None
) -> list[Result]:
    """Train independent networks, on all cores unless `threads` is given.

    Each result depends only on its own job, bit for bit. Small networks of one shape share SIMD lanes, so a
    batch of them is several times faster than one call each.
    """
    queues: dict[tuple[int, int, int], deque[tuple[int, Job]]] = defaultdict(deque)
    for index, job in sorted(enumerate(jobs), key=lambda item: -len(item[1].labels)):
        queues[job.network.shape].append((index, job))
    results: dict[int, Result] = {}

    def run_worker(stop: Event) -> None:
        for shape, queue in queues.items():
            kernel = narrow if narrow.supports_shape(shape) and not training.decay else wide
            for finished in kernel.train_jobs(_drain_queue(queue), shape, training):
                if stop.is_set() or (cancel and cancel.is_set()):
                    raise KeyboardInterrupt
                for index, result in finished:
                    _check_finite(jobs[index], result)
                    results[index] = result

    worker_count = max(1, min(get_thread_count(threads), len(jobs)))
    run_in_threads([run_worker] * worker_count, worker_count)
    return [results[index] for index in range(len(jobs))]


def get_thread_count(threads: int | None) -> int:
    """Return `threads`, or for None the number of CPUs available to this process."""
    if threads is None:
        return os.process_cpu_count() or 1
    if threads < 1:
        raise InputError(f"`threads` must be at least 1, not {threads}")
    return threads


def run_in_threads[T](tasks: Sequence[Callable[[Event], T]], threads: int) -> list[T]:
    """Run `tasks` on `threads` threads. Each receives an event that is set on Ctrl-C or when another task fails."""
    stop = Event()
    if threads == 1:
        return [task(stop) for task in tasks]
    with ThreadPoolExecutor(threads) as pool:
        try:
            futures = [pool.submit(task, stop) for task in tasks]
            for future in as_completed(futures):
                future.result()
        finally:
            stop.set()
    return [future.result() for future in futures]


def _drain_queue[T](queue: deque[T]) -> Iterator[T]:
    while True:
        try:
            yield queue.popleft()
        except IndexError:  # checking for emptiness first would race with the other threads
            return


def _check_finite(job: Job, result: Result) -> None:
    # A non-finite input always makes the weights non-finite, so the data is scanned only after a failure.
    if np.isfinite(result.energy) and all(np.isfinite(array).all() for array in result.network.arrays):
        return
    if not np.isfinite(job.patterns).all():
        raise InputError("the training feature vectors contain NaN or infinity")
    raise DivergenceError(f"training diverged in epoch {result.epochs}: lower the learning rate or scale the inputs")

import itertools
import operator
import os
import subprocess
import sys
import threading
import time
from contextlib import ExitStack

import pytest
from joblib import cpu_count
from threadpoolctl import threadpool_info, threadpool_limits

from speakerver import parallel
from speakerver.errors import InputError


def test_results_keep_input_order_when_early_items_are_slow():
    def delay_every_fifth_item(_, item):
        time.sleep(0.02 if item % 5 == 0 else 0)
        return item

    assert list(parallel.map_items(delay_every_fifth_item, None, range(30))) == list(range(30))


def test_read_ahead_of_an_infinite_input_is_bounded():
    items = itertools.count()
    results = parallel.map_items(operator.add, 100, items)
    assert next(results) == 100
    results.close()
    assert next(items) <= parallel.IN_FLIGHT_PER_THREAD * cpu_count() + 1


def test_one_thread_runs_per_cpu():
    barrier = threading.Barrier(cpu_count(), timeout=10)
    assert sorted(parallel.map_items(lambda *_: barrier.wait(), None, range(cpu_count()))) == list(range(cpu_count()))


def test_exception_is_raised_at_its_item_index():
    results = parallel.map_items(operator.truediv, 6, [3, 2, 0, 1])
    assert [next(results), next(results)] == [2, 3]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_single_item_runs_inline_without_importing_joblib():
    code = (
        "import sys, threading; from speakerver.parallel import map_items as run;"
        "print(*run(lambda *_: threading.current_thread().name, 0, [0]), 'joblib' in sys.modules, *run(max, 0, []))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["MainThread", "False"]


def test_missing_dask_error_names_the_cluster_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(InputError, match=r"\[cluster\]"):
        next(parallel.map_items(max, 0, [1], scheduler="unused"))


def count_blas_threads():
    return max(pool["num_threads"] for pool in threadpool_info() if "numpy" in pool["filepath"])


def test_blas_limit_lasts_until_the_last_overlapping_block_ends(monkeypatch):
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    first, second = ExitStack(), ExitStack()
    with threadpool_limits(2, "blas"):
        first.enter_context(parallel.limit_blas_threads())
        second.enter_context(parallel.limit_blas_threads())
        first.close()
        assert count_blas_threads() == 1
        second.close()
        assert count_blas_threads() == 2


def test_fill_caches_runs_tasks_concurrently_and_ignores_errors(monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 2)
    barrier, results = threading.Barrier(2, timeout=10), []
    parallel.fill_caches([lambda: results.append(barrier.wait())] * 2 + [lambda: 1 / 0])
    assert sorted(results) == [0, 1]


def test_fill_caches_skips_its_tasks_in_a_worker_thread():
    results = []
    list(parallel.map_items(lambda *_: parallel.fill_caches([lambda: results.append(1)] * 2), None, range(2)))
    assert not results

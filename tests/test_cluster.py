"""Real Dask workers, as processes on loopback."""

import os
import socket
import subprocess
import sys
import time

import pytest

from speakerver import Verifier, parallel
from speakerver.datasets.speakers import find_speakers
from speakerver.errors import InputError

distributed = pytest.importorskip("distributed")


@pytest.fixture
def cluster(tmp_path):
    """A client of a scheduler with two workers, and the workers' processes by id. Nothing restarts a worker."""
    settings = {"host": "127.0.0.1", "protocol": "tcp", "scheduler_port": 0, "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=0, **settings) as local, distributed.Client(local) as client:
        command = [sys.executable, "-m", "distributed.cli.dask_worker", local.scheduler_address]
        command += ["--host", "127.0.0.1", "--nthreads", "1", "--no-nanny", "--no-dashboard"]
        command += ["--dashboard-address", "127.0.0.1:0"]
        workers = [subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) for _ in range(2)]
        try:
            client.wait_for_workers(2, timeout=120)
            yield client, {worker.pid: worker for worker in workers}
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()


def test_cluster_that_loses_a_worker_gives_the_local_scores(cluster, demo_directory, run_cli, tmp_path):
    client, workers = cluster
    address = client.scheduler.address
    assert set(parallel.map_items(lambda *_: time.sleep(0.2) or os.getpid(), 0, range(8), scheduler=address)) == set(
        workers
    )

    recordings = find_speakers(demo_directory / "enroll")
    speakers = {name + copy: clips[:4] for copy in ("", "-b", "-c", "-d") for name, clips in recordings.items()}
    store, remote, pids = tmp_path / "local.db", tmp_path / "remote.db", client.run(os.getpid)
    with Verifier(store) as verifier:
        list(verifier.enroll_many(speakers))
    results, killed = [], False
    with Verifier(remote) as verifier:
        for result in verifier.enroll_many(speakers, scheduler=address):
            results.append(result)
            busiest, tasks = max(client.processing().items(), key=lambda entry: len(entry[1]))
            if tasks and not killed:
                workers[pids[busiest]].kill()
                killed = True
    assert killed, "the worker must be killed while it has tasks"
    assert [result.status for result in results] == ["enrolled"] * 24
    assert len(client.nthreads()) == 1

    run_cli("score", demo_directory / "trials", "--store", store, "--out", tmp_path / "local-scores", "--decisions")
    run_cli(
        "score",
        demo_directory / "trials",
        "--store",
        remote,
        "--out",
        tmp_path / "cluster-scores",
        "--decisions",
        "--scheduler",
        address,
    )
    local_rows, cluster_rows = (
        [line.split() for line in (tmp_path / name).read_text().splitlines()]
        for name in ("local-scores", "cluster-scores")
    )
    assert [[*row[:2], row[3]] for row in cluster_rows] == [[*row[:2], row[3]] for row in local_rows]
    # BLAS may round differently in another process, which can move the last printed digit.
    assert [float(row[2]) for row in cluster_rows] == pytest.approx([float(row[2]) for row in local_rows], abs=2e-4)


def test_unreachable_scheduler_error_names_the_address(monkeypatch):
    monkeypatch.setattr(parallel, "CLUSTER_TIMEOUT_SECONDS", 0.5)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(InputError, match=f"cannot reach a Dask scheduler at {address}"):
            next(parallel.map_items(max, 0, [1], scheduler=address))

import contextlib
import threading

import pytest

from speakerver.service.app import create_app, create_listener, create_server
from speakerver.service.connections import ConnectionLimits


@pytest.fixture(scope="session")
def start_server():
    """A context manager that serves a `VerificationService` from a thread of this process, and yields its port."""

    @contextlib.contextmanager
    def start_server(service, limits=None, telephony=None):
        limits = limits or ConnectionLimits.from_policy(service.policy, service.worker_count)
        ready = threading.Event()
        server = create_server(create_app(service, ready.set, telephony), limits=limits)
        with create_listener("127.0.0.1", 0) as listener:
            port = listener.getsockname()[1]
            (thread := threading.Thread(target=server.run, args=([listener],))).start()
            try:
                assert ready.wait(60)
                yield port
            finally:
                server.should_exit = True
                thread.join()

    return start_server


@pytest.fixture
def set_policy(monkeypatch):
    """A function that replaces the policy of a running service for one test."""

    def set_policy(service, policy):
        monkeypatch.setattr(service, "policy", policy)
        monkeypatch.setattr(service.claims, "policy", policy)

    return set_policy

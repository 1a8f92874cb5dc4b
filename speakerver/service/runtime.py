"""The components of a running service and their lifecycle, independent of HTTP."""

import contextlib
import itertools
import threading
import time
from collections.abc import Iterator

from speakerver.errors import StoreError
from speakerver.models.model import Model
from speakerver.operations.arguments import validate_far
from speakerver.service.admin import AdminOperations
from speakerver.service.attempts import AttemptTracker
from speakerver.service.call_registry import CallRegistry
from speakerver.service.claims import ClaimProcessor
from speakerver.service.key_limits import KeyLimits
from speakerver.service.live import LiveOperations
from speakerver.service.policy import Policy
from speakerver.service.queues import create_queues
from speakerver.service.telemetry import Metrics, log_event, suppress_store_warnings
from speakerver.service.workers import WorkerConfig, WorkerPool, load_models
from speakerver.store.engines import Address
from speakerver.verifier import Verifier

_CLEANUP_INTERVAL = 60  # seconds


class VerificationService:
    """`claims`, `admin`, `live` and `calls` have the operations. They block, so coroutines run them through `queues`.

    `store` must exist, and have its service state.
    """

    def __init__(self, store: Address | None, model: Model | None, policy: Policy, worker_count: int) -> None:
        validate_far(policy.far)
        suppress_store_warnings()
        self.policy, self.worker_count = policy, worker_count
        self.metrics, self.queues = Metrics(), create_queues(policy, worker_count)
        self._verifier = verifier = Verifier(store, model)
        self.store = verifier.store
        self.store.required = True
        # `verifier.model` downloads the model if necessary, and raises if the store is unusable or has another model.
        trainer_config = WorkerConfig("trainer", store, model, default_model=verifier.model, is_background=True)
        self._trainer = WorkerPool(trainer_config, 1, self.metrics.lost_workers.inc)
        self._scorers = WorkerPool(WorkerConfig("scorer", store), worker_count, self.metrics.lost_workers.inc)
        self._attempts, self._key_limits = AttemptTracker(self.store, policy), KeyLimits(self.store, policy)
        self.claims = ClaimProcessor(verifier, self._scorers, self._attempts, self._key_limits, policy, self.metrics)
        self.admin = AdminOperations(verifier, self._scorers, self._trainer, self._attempts, policy, self.metrics)
        self.live = LiveOperations(verifier, self._scorers, policy, self.metrics)
        self.calls = CallRegistry(self.store, self.claims, self.live)
        self.is_stopping = False  # set when shutdown begins, which must not wait for monitored streams

    @contextlib.contextmanager
    def run_workers(self) -> Iterator[None]:
        """Run the worker processes and the cleanup thread. On exit, wait for the operations in progress."""
        stop_event = threading.Event()
        cleanup_thread = threading.Thread(target=self._run_periodic_cleanup, args=(stop_event,), name="cleanup")
        with self._verifier, self._scorers, self._trainer:
            load_models(self._verifier)  # stream decoders need the calibrations
            cleanup_thread.start()
            try:
                yield
            finally:
                for queue in self.queues:
                    queue.close()
                stop_event.set()
                cleanup_thread.join()

    def begin_shutdown(self) -> None:
        self.is_stopping = True

    def check_health(self) -> None:
        """Raise unless the store is readable and has a key, the audit log is writable, and a worker responds."""
        self.store.read_header()
        if not self.store.keys.list_keys():
            raise StoreError(f"{self.store}: has no keys; create one with: speakerver keys add")
        self.store.audit.check_writable()
        self._scorers.run_function(self.policy.verify_timeout, load_models)

    def _run_periodic_cleanup(self, stop_event: threading.Event) -> None:
        """Do the store writes that requests should not wait for: last-use times every second, and expiry."""
        for elapsed_seconds in itertools.count():
            is_stopping = stop_event.wait(1)
            self.claims.flush_last_use()
            if is_stopping:
                return
            if elapsed_seconds % _CLEANUP_INTERVAL == 0:
                try:
                    self.store.audit.collect_changes()
                    self._attempts.delete_expired_rows()
                    self._key_limits.update_capacity()
                    self.store.idempotency_cache.drop_expired(time.time())
                    self.calls.delete_expired_rows()
                except StoreError as error:
                    log_event("housekeeping-failed", cause=str(error))

"""Limits on the number of concurrent requests, and on the size and rate of uploads."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal, NamedTuple

from starlette.requests import Request
from starlette.types import Message

from speakerver.service.policy import Policy, RefusalError, build_busy_refusal

type Resource = Literal["queued", "open", "spooled_bytes"]

_MAX_FORM_BYTES = 64 << 10  # of a request without a file
_SPOOL_THRESHOLD_BYTES = 1 << 20  # Starlette spools a larger upload to a temporary file


@dataclass(kw_only=True)
class RequestQueue:
    """A thread pool and limits for one kind of request, so that an overload of one kind does not delay the others.

    It needs no lock, because only the event loop updates the counts.
    """

    thread_count: int
    max_queued: int  # calls that are waiting or running
    max_open: int  # requests or streams, including those that are still uploading
    max_body_bytes: int = _MAX_FORM_BYTES
    max_spooled_bytes: int = 0  # of all open requests
    upload_timeout: float = 0

    def __post_init__(self) -> None:
        self._executor = ThreadPoolExecutor(self.thread_count)
        self._limits = {"queued": self.max_queued, "open": self.max_open, "spooled_bytes": self.max_spooled_bytes}
        self._counts = Counter[Resource]()

    async def run_call[T](self, function: Callable[[], T]) -> T:
        self.check_capacity("queued")
        return await self.run_admitted_call(function)

    async def run_admitted_call[T](self, function: Callable[[], T]) -> T:
        """Run a step of an operation in progress. It counts toward `max_queued`, but is never refused."""
        self._counts["queued"] += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._executor, function)
        finally:
            self._counts["queued"] -= 1

    def check_capacity(self, resource: Resource, amount: int = 1) -> None:
        if self._counts[resource] + amount > self._limits[resource]:
            raise build_busy_refusal()

    @contextlib.contextmanager
    def reserve_capacity(self, resource: Resource, amount: int = 1) -> Iterator[None]:
        self.check_capacity(resource, amount)
        self._counts[resource] += amount
        try:
            yield
        finally:
            self._counts[resource] -= amount

    def close(self) -> None:
        self._executor.shutdown()


class Queues(NamedTuple):
    default: RequestQueue  # key lookups, challenges and other short store operations
    admin: RequestQueue
    scoring: RequestQueue
    stream: RequestQueue
    enrollment: RequestQueue


def create_queues(policy: Policy, worker_count: int) -> Queues:
    max_queued = policy.max_queued_per_worker * worker_count
    return Queues(
        default=RequestQueue(thread_count=4, max_queued=1024, max_open=4096, upload_timeout=policy.read_timeout),
        admin=RequestQueue(thread_count=2, max_queued=1024, max_open=4096, upload_timeout=policy.read_timeout),
        scoring=RequestQueue(
            thread_count=2 * worker_count + 2,
            max_queued=max_queued,
            max_open=512,
            max_body_bytes=policy.max_test_bytes,
            max_spooled_bytes=24 * policy.max_test_bytes,
            upload_timeout=policy.test_upload_timeout,
        ),
        stream=RequestQueue(
            thread_count=worker_count + 1, max_queued=max_queued, max_open=policy.max_streams_per_worker * worker_count
        ),
        enrollment=RequestQueue(
            thread_count=1,
            max_queued=64,
            max_open=128,
            max_body_bytes=policy.max_enrollment_bytes,
            max_spooled_bytes=4 * policy.max_enrollment_bytes,
            upload_timeout=policy.enrollment_upload_timeout,
        ),
    )


def limit_upload(request: Request, queue: RequestQueue, policy: Policy, stack: contextlib.ExitStack) -> Request:
    """Wrap `request` so that reading its body raises once it is too large or too slow, even without Content-Length.

    The spooled bytes stay reserved until `stack` exits.
    """
    loop = asyncio.get_running_loop()
    start_time, received_bytes = loop.time(), 0

    def check_size(byte_count: int) -> None:
        if byte_count > (max_bytes := queue.max_body_bytes):
            limit = f"{max_bytes / (1 << 20):g} MiB" if max_bytes >> 20 else f"{max_bytes >> 10} KiB"
            raise RefusalError(413, "too-large", f"the upload is larger than the limit of {limit}")

    async def receive_message() -> Message:
        nonlocal received_bytes
        timeout = min(policy.read_timeout + received_bytes / policy.min_upload_rate, queue.upload_timeout)
        try:
            async with asyncio.timeout_at(min(start_time + timeout, loop.time() + policy.read_timeout)):
                message = await request.receive()
        except TimeoutError:
            raise RefusalError(408, "stalled", "the upload timed out", {"Connection": "close"}) from None
        chunk_bytes = len(message.get("body", b""))
        received_bytes += chunk_bytes
        check_size(received_bytes)
        if received_bytes > _SPOOL_THRESHOLD_BYTES:
            stack.enter_context(queue.reserve_capacity("spooled_bytes", chunk_bytes))
        return message

    check_size(int(request.headers.get("Content-Length", 0)))
    return Request(request.scope, receive_message)

"""Signed posts of call results to the operator's callback URL."""

import asyncio
import contextlib
import hmac
import http.client
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit, urlunsplit

from speakerver.service.telemetry import log_event
from speakerver.service.telephony.config import SignedEndpoint

SIGNATURE_HEADER = "Speakerver-Signature"

_TIMEOUT = 5  # seconds, for each socket operation
_ATTEMPT_DELAYS = (0, 1, 5)  # seconds
_SHUTDOWN_TIMEOUT = 10
_MAX_PENDING_POSTS = 1024
_THREAD_COUNT = 8


class CallbackSender:
    """Posts in the background. After a failure, the result remains readable by its call ID."""

    def __init__(self, endpoint: SignedEndpoint) -> None:
        self._endpoint, self._executor = endpoint, ThreadPoolExecutor(_THREAD_COUNT, "callback")
        self._tasks: set[asyncio.Task[None]] = set()

    def schedule_post(
        self, body: bytes, request_id: str | None, previous_post: asyncio.Task[None] | None
    ) -> asyncio.Task[None] | None:
        """Post `body` once `previous_post` has ended, so that the results of one call arrive in order."""
        if len(self._tasks) >= _MAX_PENDING_POSTS:
            log_event("callback-failed", request_id=request_id, cause="too many posts are pending")
            return previous_post
        self._tasks.add(task := asyncio.create_task(self._post_with_retries(body, request_id, previous_post)))
        task.add_done_callback(self._tasks.discard)
        return task

    async def aclose(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_SHUTDOWN_TIMEOUT)
        for task in self._tasks:
            task.cancel()
        self._executor.shutdown(wait=False, cancel_futures=True)

    async def _post_with_retries(
        self, body: bytes, request_id: str | None, previous_post: asyncio.Task[None] | None
    ) -> None:
        if previous_post:
            await asyncio.wait([previous_post])
        for delay in _ATTEMPT_DELAYS:
            await asyncio.sleep(delay)
            try:
                status = await asyncio.get_running_loop().run_in_executor(self._executor, self._post_body, body)
            except (OSError, http.client.HTTPException) as error:
                cause = type(error).__name__
                continue
            if 200 <= status < 300:
                return
            cause = f"status {status}"
            if status < 500 and status != 429:
                break
        log_event("callback-failed", request_id=request_id, cause=cause)

    def _post_body(self, body: bytes) -> int:
        """Return the response's status. `http.client` follows no redirect, and uses no proxy."""
        url, timestamp = urlsplit(self._endpoint.url), int(time.time())
        signature = hmac.new(self._endpoint.secret, b"%d.%b" % (timestamp, body), "sha256").hexdigest()
        headers = {"Content-Type": "application/json", SIGNATURE_HEADER: f"t={timestamp},v1={signature}"}
        connection_class = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        with contextlib.closing(connection_class(url.netloc, timeout=_TIMEOUT)) as connection:
            connection.request("POST", urlunsplit(("", "", url.path or "/", url.query, "")), body, headers)
            with connection.getresponse() as response:
                return response.status

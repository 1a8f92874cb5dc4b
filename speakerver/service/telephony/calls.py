"""Run a registered call on an adapter's audio, and publish its results."""

import asyncio
import contextlib
import functools
import time
from abc import abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from typing import Any

from speakerver.errors import StoreError
from speakerver.service.call_registry import CALL_ADAPTER, HEARTBEAT_INTERVAL
from speakerver.service.problems import record_error
from speakerver.service.runtime import VerificationService
from speakerver.service.schemas import Problem, VerifyResponse
from speakerver.service.streams.claims import StreamRequest, verify_stream
from speakerver.service.streams.enrollment import EnrollmentStreamRequest, enroll_stream
from speakerver.service.streams.results import StreamResult, get_result_type
from speakerver.service.streams.session import StreamSession
from speakerver.service.telephony.callback import CallbackSender
from speakerver.service.telephony.config import SignedEndpoint
from speakerver.store.calls import CallRow

CALL_ID_TIMEOUT = 5  # seconds from the connection


class CallSession(StreamSession):
    """The audio of a telephone call. Results go to the store and the callback URL, never to the telephone system."""

    on_acceptance: Callable[[VerifyResponse], Awaitable[None]]

    @abstractmethod
    async def receive_call_id(self) -> str: ...

    @abstractmethod
    async def receive_audio_format(self) -> tuple[int, str]:
        """Return the sample rate and the encoding."""

    async def send_acceptance(self, response: VerifyResponse) -> None:
        await self.on_acceptance(response)

    async def send_progress(self, speech_seconds: float) -> None:
        pass


class CallRunner:
    def __init__(self, service: VerificationService, callback: SignedEndpoint | None) -> None:
        self.service, self._sender = service, CallbackSender(callback) if callback else None

    async def aclose(self) -> None:
        if self._sender:
            await self._sender.aclose()

    async def run_call(
        self,
        session: CallSession,
        operation: str,
        log_fields: dict[str, object],
        on_start: Callable[[], object] = lambda: None,
    ) -> int:
        """Run the call of `session`, and return the HTTP status that describes it. Its result is stored by then.

        `on_start` is called once the call ID has matched a registration.
        """
        service, start_time = self.service, time.perf_counter()
        try:
            session.set_timeout(CALL_ID_TIMEOUT)
            call_id = await session.receive_call_id()
            row = await service.queues.default.run_call(lambda: service.calls.start_call(call_id))
            log_fields["request_id"] = row.record["request_id"]
            on_start()
            await self._run_registered_call(session, row, log_fields)
            status = 200
        except Exception as error:
            status = record_error(log_fields, error).status
        log_fields["status"] = status
        service.metrics.count_request(operation, status, time.perf_counter() - start_time)
        return status

    async def _run_registered_call(self, session: CallSession, row: CallRow, log_fields: dict[str, object]) -> None:
        calls, last_post = self.service.calls, None

        async def publish_result(name: str, fields: dict[str, Any], *, is_final: bool) -> None:
            nonlocal row, last_post
            add_result = functools.partial(calls.add_result, row, name, fields, is_final=is_final)
            row = await self.service.queues.default.run_admitted_call(add_result)
            if self._sender:
                body = CALL_ADAPTER.dump_json(calls.describe_call(row))
                last_post = self._sender.schedule_post(body, row.record["request_id"], last_post)

        session.on_acceptance = lambda response: publish_result("verdict", asdict(response), is_final=False)
        heartbeat = asyncio.create_task(self._send_heartbeats(row))
        try:
            result = await self._run_action(session, row)
        except Exception as error:
            refusal = record_error(log_fields, error)
            await publish_result("error", asdict(Problem(refusal.code, str(refusal))), is_final=True)
            raise
        finally:
            heartbeat.cancel()
        await publish_result(get_result_type(result), asdict(result), is_final=True)

    async def _run_action(self, session: CallSession, row: CallRow) -> StreamResult:
        service, queue = self.service, self.service.queues.stream
        authenticate = functools.partial(service.calls.authenticate_call, row)
        queue.check_capacity("queued")
        with queue.reserve_capacity("open"), service.metrics.open_streams.track_inprogress():
            session.set_timeout(service.policy.stream_timeout)
            sample_rate, encoding = await session.receive_audio_format()
            fields = row.record["request"] | {"sample_rate": sample_rate, "encoding": encoding}
            if row.record["action"] == "enroll":
                return await enroll_stream(service, session, EnrollmentStreamRequest(**fields), authenticate)
            return await verify_stream(service, session, StreamRequest(**fields), authenticate)

    async def _send_heartbeats(self, row: CallRow) -> None:
        """Without these, all instances report the call as failed, as they must if this process is killed."""
        while True:
            await asyncio.sleep(HEARTBEAT_INTERVAL)
            with contextlib.suppress(StoreError):
                await self.service.queues.default.run_admitted_call(lambda: self.service.calls.extend_deadline(row))

"""Monitoring of an accepted stream for a speaker change, over any transport."""

import functools
from collections.abc import Callable

from speakerver.service.claims import Admission
from speakerver.service.policy import RefusalError
from speakerver.service.problems import to_refusal
from speakerver.service.runtime import VerificationService
from speakerver.service.streams.session import StreamSession
from speakerver.store.audit import Actor
from speakerver.streaming.monitor import MAX_MONITOR_SECONDS, MonitorDecoder, MonitorResult


async def monitor_stream(
    service: VerificationService,
    session: StreamSession,
    admission: Admission,
    monitor: MonitorDecoder,
    authenticate: Callable[[], Actor],
) -> MonitorResult:
    """Run `monitor` until the speaker changes or the audio ends, and audit the outcome."""
    live, queues = service.live, service.queues
    session.set_timeout(MAX_MONITOR_SECONDS + service.policy.stream_timeout)
    try:
        while True:
            if session.is_ended:
                monitor.close_input()
            while task := monitor.get_next_task():
                run_task = functools.partial(live.run_monitor_task, admission, task, authenticate)
                monitor.apply_result(await queues.stream.run_admitted_call(run_task))
            if result := monitor.result:
                break
            if service.is_stopping:
                raise RefusalError(503, "unavailable", "monitoring ended because the service is shutting down")
            monitor.feed_chunk(await session.receive_audio())
    except Exception as error:
        await queues.default.run_admitted_call(
            functools.partial(live.record_monitor_result, admission, to_refusal(error))
        )
        raise
    await queues.default.run_admitted_call(functools.partial(live.record_monitor_result, admission, result))
    return result

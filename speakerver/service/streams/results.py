"""The results of a stream, and their names in messages."""

from typing import Literal

from speakerver.operations.enrollment import Enrolment
from speakerver.service.schemas import VerifyResponse
from speakerver.streaming.monitor import MonitorResult

type StreamResult = VerifyResponse | MonitorResult | Enrolment


def get_result_type(result: StreamResult) -> Literal["verdict", "monitor", "enrollment"]:
    if isinstance(result, VerifyResponse):
        return "verdict"
    return "monitor" if isinstance(result, MonitorResult) else "enrollment"

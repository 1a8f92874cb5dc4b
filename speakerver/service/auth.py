"""Routes that authenticate the API key, apply their queue's limits, validate the fields and call the endpoint.

FastAPI only generates their OpenAPI description. Its own handler runs dependencies only after it has read the upload,
ignores unknown fields, and spends more CPU time on binding arguments than the store spends on a whole request.
"""

import contextlib
import functools
import inspect
import time
from collections.abc import Callable, Coroutine
from typing import Any, ClassVar

import pydantic
from fastapi import Request, Response
from fastapi.routing import APIRoute
from fastapi.security.utils import get_authorization_scheme_param
from starlette.requests import HTTPConnection

from speakerver.service.fields import Fields, read_fields, validate_fields
from speakerver.service.policy import RefusalError
from speakerver.service.problems import build_error_response
from speakerver.service.queues import RequestQueue, limit_upload
from speakerver.service.runtime import VerificationService
from speakerver.store.audit import Actor
from speakerver.store.keys import Role

_KEY_CACHE_TTL = 2  # seconds after its last use in which a key may start an upload without a prior lookup


class AuthenticatedRoute(APIRoute):
    """An endpoint that requires a key with one of `roles`. It runs on a thread of the queue `queue_name`.

    `request.state` gives it the `actor`, and the `arrival_time` at which the request was complete.
    """

    roles: ClassVar[tuple[Role, ...]] = ("admin", "verify")
    queue_name: ClassVar[str] = "default"
    list_fields: ClassVar[tuple[str, ...]] = ()

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        return self.handle_request

    async def handle_request(self, request: Request) -> Response:
        service, start_time = get_service(request), time.perf_counter()
        queue: RequestQueue = getattr(service.queues, self.queue_name)
        try:
            key = get_bearer_key(request)
            # `_call_endpoint` always checks the key. This earlier check avoids reading an unauthorized upload.
            if request.app.state.key_cache.get((key, self.roles), 0) < time.monotonic():
                await service.queues.default.run_call(lambda: self._authorize_key(request, key))
            queue.check_capacity("queued")
            with contextlib.ExitStack() as stack:
                stack.enter_context(queue.reserve_capacity("open"))
                limited_request = limit_upload(request, queue, service.policy, stack)
                fields = await read_fields(limited_request, stack, has_file="audio" in self._schema.model_fields)
                request.state.arrival_time = time.time()
                response = await queue.run_call(lambda: self._call_endpoint(request, key, fields))
        except Exception as error:
            response = build_error_response(request, error)
        service.metrics.count_request(self.name, response.status_code, time.perf_counter() - start_time)
        response.raw_headers.append((b"cache-control", b"no-store"))
        return response

    @functools.cached_property
    def _schema(self) -> type[pydantic.BaseModel]:
        """A model of the endpoint's parameters after `request`."""
        _, *parameters = inspect.signature(self.endpoint).parameters.values()
        fields: dict[str, Any] = {
            parameter.name: (parameter.annotation, ... if parameter.default is parameter.empty else parameter.default)
            for parameter in parameters
        }
        return pydantic.create_model(self.name, **fields)

    @functools.cached_property
    def _serializer(self) -> pydantic.TypeAdapter:
        return pydantic.TypeAdapter(self.response_model)

    def _authorize_key(self, request: Request, key: str) -> None:
        if authenticate_key(request, key).role not in self.roles:
            raise RefusalError(403, "forbidden", "this operation requires an admin key")
        request.app.state.key_cache[key, self.roles] = time.monotonic() + _KEY_CACHE_TTL

    def _call_endpoint(self, request: Request, key: str, fields: Fields) -> Response:
        self._authorize_key(request, key)
        result = self.endpoint(request, **vars(validate_fields(self._schema, fields, self.list_fields)))
        if isinstance(result, Response):
            return result
        if result is None:
            return Response(status_code=204)
        return Response(self._serializer.dump_json(result), self.status_code or 200, media_type="application/json")


class ScoringRoute(AuthenticatedRoute):
    queue_name = "scoring"


class AdminRoute(AuthenticatedRoute):
    roles = ("admin",)
    queue_name = "admin"


class AdminScoringRoute(AdminRoute):
    queue_name = "scoring"


class EnrollmentRoute(AdminRoute):
    queue_name = "enrollment"
    list_fields = ("audio", "text")


def get_service(connection: HTTPConnection) -> VerificationService:
    return connection.app.state.service


def get_bearer_key(connection: HTTPConnection) -> str:
    scheme, key = get_authorization_scheme_param(connection.headers.get("Authorization"))
    return key if scheme.lower() == "bearer" else ""


def authenticate_key(connection: HTTPConnection, key: str) -> Actor:
    """Look up `key` in the store, without a cache, and set and return `connection.state.actor`. It blocks."""
    service = get_service(connection)
    role_and_name = service.store.keys.authenticate_key(key) if key else None
    if role_and_name is None:
        service.metrics.refused_keys.inc()
        message = "a valid key is required, sent as 'Authorization: Bearer KEY'"
        raise RefusalError(401, "unauthorized", message, {"WWW-Authenticate": "Bearer"})
    connection.state.actor = actor = Actor(*role_and_name, connection.state.request_id)
    connection.state.log_fields["key_name"] = actor.key_name
    return actor

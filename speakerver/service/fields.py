"""Parsing and validation of request fields, from forms, JSON and query strings."""

import contextlib
import json
from collections.abc import Sequence
from typing import Any
from urllib.parse import parse_qsl

import pydantic
from starlette.datastructures import UploadFile
from starlette.requests import Request

from speakerver.service.policy import RefusalError

type Fields = Sequence[tuple[str, Any]]


async def read_fields(request: Request, stack: contextlib.ExitStack, *, has_file: bool) -> Fields:
    """Return the fields of the body and of the query string. Uploaded files stay open until `stack` exits."""
    content_type = request.headers.get("Content-Type", "").lower()
    if content_type.startswith("application/json"):
        if has_file:
            raise RefusalError(415, "bad-request", "`audio` is a file, so the body must be multipart/form-data")
        body_fields = parse_json_fields(await request.body(), "the body")
    elif content_type.startswith("application/x-www-form-urlencoded") and not has_file:
        body_fields = _parse_urlencoded(await request.body(), "the body")
    else:
        try:
            body_fields = (await request.form()).multi_items()
        except ValueError as error:
            raise RefusalError(400, "bad-request", "the body is not valid form data") from error
        for _, value in body_fields:
            if isinstance(value, UploadFile):
                stack.callback(value.file.close)
    query_string = request.scope["query_string"]
    query_fields = _parse_urlencoded(query_string, "the query string") if query_string else []
    if query_fields and request.method == "POST":
        raise _build_field_error(query_fields[0][0], "POST takes its fields in the body, not in the query string")
    return [*body_fields, *query_fields]


def parse_json_fields(text: bytes | str, source: str) -> Fields:
    """Return the members of a JSON object that are not null. `source` names `text` in the error message."""
    try:
        # Numbers are kept as strings, because a speaker's name may be numeric.
        pairs = json.loads(text or b"{}", object_pairs_hook=tuple, parse_int=str, parse_float=str)
    except ValueError, RecursionError:
        pairs = None
    if not isinstance(pairs, tuple):
        raise RefusalError(400, "bad-request", f"{source} is not a JSON object")
    return [(name, value) for name, value in pairs if value is not None]


def validate_fields[T: pydantic.BaseModel](schema: type[T], fields: Fields, list_fields: Sequence[str] = ()) -> T:
    """Return `fields` as an instance of `schema`. Unknown fields are refused, and only `list_fields` may repeat."""
    values: dict[str, Any] = {}
    for name, value in fields:
        if name not in schema.model_fields:
            known_names = ", ".join(schema.model_fields) or "none"
            raise _build_field_error(name, f"no such field; this operation takes {known_names}")
        if name in list_fields:
            values.setdefault(name, []).append(value)
        elif name in values:
            raise _build_field_error(name, "is given more than once")
        elif value != "" or name == "speaker":  # an HTML form also submits its blank inputs
            values[name] = value
    try:
        return schema.model_validate(values)
    except pydantic.ValidationError as error:
        first_error = error.errors()[0]
        raise _build_field_error(str(first_error["loc"][0]), first_error["msg"]) from None


def _build_field_error(name: str, message: str) -> RefusalError:
    escaped_name = repr(name[:40])[1:-1]  # the client's name may contain line breaks or lone surrogates
    return RefusalError(422, "bad-input", f"`{escaped_name}`: {message}")


def _parse_urlencoded(data: bytes, source: str) -> Fields:
    """Decode both raw and percent-encoded bytes as UTF-8. Starlette decodes raw bytes as Latin-1."""
    try:
        return [(name.decode(), value.decode()) for name, value in parse_qsl(data, keep_blank_values=True)]
    except UnicodeDecodeError:
        raise RefusalError(400, "bad-request", f"{source} is not valid UTF-8") from None

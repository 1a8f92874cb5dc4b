"""The field types and the helpers that all modules of routes share."""

import io
from datetime import datetime
from pathlib import PurePath
from typing import Annotated, Any

from fastapi import APIRouter, File, Form, Query, UploadFile

from speakerver.audio import HEADERLESS_FORMATS
from speakerver.service.auth import AuthenticatedRoute
from speakerver.service.claims import Upload
from speakerver.service.schemas import Problem

Name = Annotated[str, Form(description="The speaker's name: any printable text.")]
Recording = Annotated[UploadFile, File(description="WAV, FLAC, MP3, Ogg, m4a, WebM or a similar format.")]
Recordings = Annotated[list[UploadFile], File(description="One or more recordings.")]
Texts = Annotated[list[str] | None, Form(description="The digits said in each recording, in the same order.")]
Channel = Annotated[int | None, Form(ge=1, description="The channel to use; 1 is the left.")]
Far = Annotated[float | None, Form(description="The target false-accept rate. Admin key only.")]
Force = Annotated[bool, Form(description="Enroll the recordings even if they appear to be of another speaker.")]
ConsentReference = Annotated[str | None, Form(description="Record consent, with your reference to a form or a call.")]
ConsentTime = Annotated[str | None, Form(description="When `consent` was given, in ISO 8601. The default is now.")]
Time = Annotated[datetime | None, Query(description="ISO 8601; UTC if it has no offset.")]


def create_router(route_class: type[AuthenticatedRoute]) -> APIRouter:
    responses: dict[int | str, dict[str, Any]] = {"4XX": {"model": Problem, "description": "Refused"}}
    tag = "Either key" if "verify" in route_class.roles else "Admin key"
    return APIRouter(route_class=route_class, tags=[tag], responses=responses)


def read_upload(upload: UploadFile) -> Upload:
    data, suffix = upload.file.read(), PurePath(upload.filename or "").suffix.lower()
    if suffix not in HEADERLESS_FORMATS:
        return data
    named_file = io.BytesIO(data)
    named_file.name = f"upload{suffix}"  # only the suffix identifies a headerless format
    return named_file

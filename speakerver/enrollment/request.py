"""The input and output types of `build_profile`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from speakerver.audio.decode import Audio
from speakerver.audio.waveform import DecodeOptions
from speakerver.errors import AudioError, InputError
from speakerver.models.model import Model
from speakerver.models.profile import Profile


class SourceProfile(NamedTuple):
    """The profile that a re-enrollment replaces, and its model."""

    model: Model
    profile: Profile


@dataclass(frozen=True)
class EnrollmentRequest:
    name: str
    recordings: Sequence[Audio]
    texts: Sequence[str | None] | None = None  # if not None, at least one digit must be learned from them
    options: DecodeOptions = field(default_factory=DecodeOptions)
    previous: Profile | None = None  # the profile to which the recordings are added
    source_profile: SourceProfile | None = None
    auto: bool = False
    force: bool = False  # skip the screening for other speakers
    allow_voice_only: bool = False  # allow replacing a profile that requires a challenge, without `texts`


@dataclass
class EnrollmentOutcome:
    profile: Profile | None = None
    unreadable: list[AudioError] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    error: InputError | None = None

"""The check that replacing a profile does not silently remove the speaker's challenge requirement."""

from speakerver.errors import DamagedProfileError, InputError, UnknownSpeakerError
from speakerver.models.names import parse_profile_key
from speakerver.store.profiles import Store


def check_voice_only_replacement(store: Store, name: str) -> None:
    """Raise `InputError` if a voice-only profile would replace one that requires a challenge.

    A profile that is too damaged to read is assumed to require one. Read the revision to overwrite before this call,
    so that a concurrent change fails the write.
    """
    if parse_profile_key(name)[1]:  # a watchlist entry is never verified
        return
    try:
        if not store.read_info(name).prompted:
            return
        cause = f"{name!r} is verified only by challenge"
    except UnknownSpeakerError:
        return
    except DamagedProfileError:
        cause = f"the damaged profile of {name!r} may require a challenge"
    raise InputError(
        f"{cause}, but the replacement would be verified by voice alone; "
        "enroll it with texts, or use `allow_voice_only`"
    )

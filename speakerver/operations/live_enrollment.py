"""The checks that precede enrollment from a stream, so that no audio is collected for an enrollment that must fail."""

from datetime import datetime

from speakerver.errors import OptedOutError, SpeakerExistsError
from speakerver.models.profile import normalize_name
from speakerver.operations.consent import create_consent
from speakerver.operations.enrollment import select_conflict_policy
from speakerver.store.profiles import Store


def check_enrollable(
    store: Store, name: str, *, add: bool, replace: bool, consent: str | None, consent_time: datetime | str | None
) -> None:
    """Raise if `name` cannot be enrolled now with these arguments. The enrollment itself checks again."""
    create_consent(consent, consent_time)
    if store.find_opt_out_time(name := normalize_name(name)):
        raise OptedOutError.from_name(name)
    if select_conflict_policy(add=add, replace=replace) == "refuse" and store.find_metadata(name):
        raise SpeakerExistsError(f"{name!r} is already enrolled; use `add` to add audio or `replace` to overwrite")

"""Real speakers of digit strings, as callers in the service's benchmarks."""

import secrets
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from speakerver import Verifier
from speakerver.store.challenges import IssuedChallenge
from speakerver.store.profiles import Store

SPEAKER_COUNT = 12

type Recordings = dict[Path, str]  # with the digits of each


def read_callers(speech_directory: Path, part: str) -> dict[str, Recordings]:
    """Return the recordings of each speaker, in the part "enroll" or "test"."""
    set_directory = speech_directory / "digits"
    rows = map(str.split, (set_directory / "text").read_text().splitlines())
    texts = {set_directory / path: "".join(digits) for path, *digits in rows}
    directories = sorted((set_directory / part).iterdir())[:SPEAKER_COUNT]
    return {directory.name: {file: texts[file] for file in sorted(directory.iterdir())} for directory in directories}


def enroll_callers(verifier: Verifier, speech_directory: Path) -> None:
    for name, recordings in read_callers(speech_directory, "enroll").items():
        verifier.enroll(name, list(recordings), texts=list(recordings.values()))


def copy_profiles(
    source: Path, target: Path | str, source_names: Mapping[str, str], watchlist: str | None = None
) -> None:
    """Copy profiles from the store `source` to `target`. `source_names` maps each new name to the name to copy."""
    with Store(source) as original, Store(target) as store:
        profiles = {name: original.read_profile(name) for name in set(source_names.values())}
        copies = []
        for name, source_name in source_names.items():
            info = replace(profiles[source_name].info, name=name, id=secrets.token_hex(16), watchlist=watchlist)
            copies.append((replace(profiles[source_name], info=info), None))
        store.save_profiles(original.get_enrollment_model(), copies)


def insert_challenge(store: Store, name: str, digits: str) -> str:
    """Insert a challenge for `digits` and return its ID. A recorded caller cannot answer a random challenge."""
    challenge = IssuedChallenge(secrets.token_hex(16), store.find_metadata(name).id, digits, time.time() + 3600)
    store.challenges.add_challenge(challenge)
    return challenge.id

"""Kill a writer at random points, and check the store after each kill.

Prints how many kills interrupted a transaction. It runs as a separate process because it forks.
"""

import os
import random
import signal
import sys
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from speakerver import Verifier
from speakerver.arrays import serialize_arrays
from speakerver.enrollment.request import EnrollmentOutcome
from speakerver.operations import enrollment
from speakerver.store.profiles import Store

NAME = "changing"


def serialize_profile(profile):
    sources = profile.retained.groups[0].sources.tobytes()
    return serialize_arrays(profile.speaker_model.to_arrays()), serialize_arrays(profile.digits), sources


def run_write_loop(path, model, versions, rng):
    """Enroll and delete in a loop. Training is stubbed, so that most of the time is spent in writes."""

    def choose_profile(model, request):
        profile = rng.choice(versions)
        return EnrollmentOutcome(replace(profile, info=replace(profile.info, name=request.name)))

    enrollment.build_profile = choose_profile
    verifier = Verifier(path, model)
    while True:
        is_enrolled = verifier.store.find_revision(NAME) is not None
        if is_enrolled and rng.random() < 0.4:
            verifier.delete(NAME)
        else:
            verifier.enroll(NAME, b"audio", replace=is_enrolled, allow_voice_only=True)


def main(path, kill_count):
    with closing(Store(path)) as store:
        model, versions = (
            store.get_enrollment_model(),
            [store.read_profile(entry.info.name) for entry in store.list_entries()],
        )
    expected_profiles, rng, interrupted_count = (
        [serialize_profile(profile) for profile in versions],
        random.Random(0),
        0,
    )
    for _ in range(kill_count):
        delay = rng.choice([0, rng.uniform(0, 0.03)])
        if (writer_pid := os.fork()) == 0:
            try:
                run_write_loop(path, model, versions, rng)
            finally:
                os._exit(1)
        for _ in range(100_000):  # wait for the first write, even on a loaded machine
            if Path(f"{path}-journal").exists():
                break
            time.sleep(0.0005)
        time.sleep(delay)
        os.kill(writer_pid, signal.SIGKILL)
        assert os.WIFSIGNALED(os.waitpid(writer_pid, 0)[1]), "the writer exited before the kill"
        interrupted_count += Path(f"{path}-journal").exists()
        with closing(Store(path)) as store:
            assert [
                serialize_profile(store.read_profile(profile.info.name)) for profile in versions
            ] == expected_profiles
            assert not store.find_revision(NAME) or serialize_profile(store.read_profile(NAME)) in expected_profiles
        Path(f"{path}-journal").unlink(missing_ok=True)  # SQLite does not remove an empty journal
    print(interrupted_count)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))

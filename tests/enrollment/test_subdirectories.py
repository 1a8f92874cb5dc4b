import pytest

from speakerver.errors import InputError
from speakerver.verifier import Verifier


@pytest.mark.parametrize("speakers", [("s01", "s02", "s03"), ("s04", "s05", "s06")])
def test_subdirectories_with_different_voices_are_refused(shared_directory, tmp_path, speakers):
    directories = [shared_directory / "speech/digits/enroll" / speaker for speaker in speakers]
    with Verifier(tmp_path / "store.db") as verifier:
        with pytest.raises(InputError, match="enroll may be a directory level above the speakers"):
            verifier.enroll("north", directories)
        assert verifier.speakers() == []


def test_sessions_on_different_channels_are_one_speaker(shared_directory, tmp_path):
    directories = [shared_directory / "speech" / path for path in ("digits/enroll/s01", "digits-room/test/s01")]
    with Verifier(tmp_path / "store.db") as verifier:
        assert verifier.enroll("ann", directories).recordings > 8  # the first directory has 8

from pathlib import Path

import pytest

from speakerver.audio.clip import Clip
from speakerver.datasets.lists import SPACE, Row
from speakerver.datasets.segments import parse_segments
from speakerver.errors import InputError

ROW, PATH = Row(Path("manifest.csv"), 2, "", SPACE, []), Path("call.wav")


@pytest.mark.parametrize("timecode", ["00:01:23", "0:07.5"])
def test_timecode_column_is_refused(timecode):
    with pytest.raises(InputError, match="timecodes"):
        parse_segments([(ROW, {"starttime": timecode})], [PATH])


@pytest.mark.parametrize("text", ["14:01:23", "2026-03-01 00:10"])
def test_time_of_day_column_selects_whole_recording(text):
    assert parse_segments([(ROW, {"starttime": text})], [PATH]) == [Clip(PATH)]

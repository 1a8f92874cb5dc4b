import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from speakerver.arrays import deserialize_arrays, serialize_arrays
from speakerver.errors import ModelError
from speakerver.models import model
from speakerver.models.model import BUILT_IN, Model

PAPER = Model.load("paper")
REWRITTEN = PAPER.with_calibration(PAPER.calibration)


def flip_bit(data, position, bit):
    return data[:position] + bytes([data[position] ^ 1 << bit]) + data[position + 1 :]


@pytest.mark.parametrize("model", [*map(Model.load, BUILT_IN), REWRITTEN], ids=[*BUILT_IN, "rewritten"])
@given(st.data())
def test_any_bit_flip_is_detected(model, data):
    header = 8 + int.from_bytes(model.data[:8], "little")
    position = data.draw(st.integers(0, header) | st.integers(header, len(model.data) - 1))
    with pytest.raises(ModelError, match="damaged"):
        Model(flip_bit(model.data, position, data.draw(st.integers(0, 7))))


def test_model_without_checksum_is_rejected():
    arrays = deserialize_arrays(REWRITTEN.data)
    del arrays["checksum"]
    with pytest.raises(ModelError, match="damaged"):
        Model(serialize_arrays(arrays))


def test_newer_format_error_suggests_upgrade():
    arrays = deserialize_arrays(REWRITTEN.data)
    del arrays["checksum"]
    settings = json.loads(arrays["settings"].tobytes()) | {"format": model.FORMAT_VERSION + 1}
    arrays["settings"] = np.frombuffer(json.dumps(settings).encode(), np.uint8)
    with pytest.raises(ModelError, match="upgrade"):
        Model(serialize_arrays(arrays | {"checksum": np.frombuffer(model._compute_checksum(arrays), np.uint8)}))


def test_config_and_calibration_round_trip():
    config = replace(PAPER.config, digits=replace(PAPER.config.digits, threshold=0.25))
    config = replace(config, sound_classes=replace(config.sound_classes, gain=1.5))
    built = Model.build("other", PAPER.front_end, PAPER.mixtures, config, PAPER.calibration)
    assert (built.format, built.config, built.calibration) == (model.FORMAT_VERSION, config, PAPER.calibration)
    np.testing.assert_array_equal(built.background_vectors, PAPER.background_vectors)

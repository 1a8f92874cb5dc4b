"""Calls with one speaker on each channel."""

import io

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import signal

from speakerver.audio import augment
from speakerver.audio.crosstalk import CrosstalkFilter
from speakerver.audio.decode import decode_audio
from speakerver.audio.waveform import DecodeOptions, read_piped_waveform
from speakerver.errors import AudioError

RATE = 16_000
GAP = RATE // 2


def simulate_echo(samples, delay_seconds, seed=0):
    """Return `samples` at the same level, after a room, a telephone band and a delay."""
    reverberant = signal.fftconvolve(samples, augment.draw_room_response(np.random.default_rng(seed)))
    echo = signal.lfilter(*signal.butter(2, [300, 3000], "band", fs=RATE), reverberant)
    return np.pad(echo, (int(delay_seconds * RATE), 0))[: len(samples)] * samples.std() / echo[: len(samples)].std()


def create_call(caller, agent, leakage_db, delay_seconds=0.0):
    """Return a call in which the agent speaks before and after the caller, and the slice of the caller's turn."""
    agent_side = np.concatenate([agent, np.zeros(len(caller) + 4 * GAP), agent])
    caller_side = np.pad(caller, len(agent) + 2 * GAP)
    leakage = 10 ** (leakage_db / 20) * (simulate_echo(agent_side, delay_seconds) if delay_seconds else agent_side)
    call = np.column_stack([caller_side + leakage, agent_side]).astype(np.float32)
    return call, slice(len(agent) + 2 * GAP, -len(agent) - 2 * GAP)


def read_pipe(samples, channel):
    soundfile.write(file := io.BytesIO(), samples, RATE, "FLOAT", format="WAV")
    file.seek(0)
    return np.concatenate(list(read_piped_waveform(file, channel)))


def check_only_turn_remains(samples, call, turn):
    assert len(samples) == len(call)
    np.testing.assert_allclose(samples[turn], call[turn, 0], atol=1e-3)
    assert np.delete(samples, turn).var() < 0.01 * np.delete(call[:, 0], turn).var()


@pytest.mark.parametrize(
    ("leakage_db", "delay_seconds"), [(-6, 0), (-10, 0.15), (-20, 0), (-20, 0.1), (-20, 0.4), (-40, 0)]
)
def test_crosstalk_is_muted_in_a_file(caller, agent, leakage_db, delay_seconds):
    call, turn = create_call(caller, agent, leakage_db, delay_seconds)
    check_only_turn_remains(decode_audio(call, sample_rate=RATE, channel=1)[:, 0], call, turn)
    np.testing.assert_array_equal(decode_audio(call, sample_rate=RATE, channel=2)[:, 0], call[:, 1])


@pytest.mark.parametrize("delay_seconds", [0, 0.2])
def test_crosstalk_is_muted_in_a_pipe(caller, agent, delay_seconds):
    call, turn = create_call(caller, agent, -20, delay_seconds)
    check_only_turn_remains(read_pipe(call, 1), call, turn)


def test_caller_is_accepted_and_agent_is_rejected(verifier, caller, agent):
    call, _ = create_call(caller, agent, -20)
    verdicts = [verifier.verify(f"synthetic-{name}", call, sample_rate=RATE, channel=1) for name in ("bass", "alto")]
    assert [verdict.accepted for verdict in verdicts] == [True, False]


@settings(max_examples=10)
@given(st.lists(st.integers(0, 8 * RATE), max_size=20).map(sorted))
def test_output_is_independent_of_block_boundaries(caller, agent, cuts):
    call, _ = create_call(caller, agent, -20)
    expected, actual = (
        np.concatenate(list(CrosstalkFilter(0).filter_blocks(np.split(call, indices)))) for indices in ([], cuts)
    )
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(("gain", "is_reverberant"), [(1, False), (-1, False), (0.25, False), (0.5, True)])
@pytest.mark.parametrize("channel", [1, 2])
def test_stereo_of_one_speaker_is_unchanged(caller, gain, is_reverberant, channel):
    other = gain * (simulate_echo(caller, 0.002) if is_reverberant else np.roll(caller, 9))
    stereo = np.column_stack([caller, other]).astype(np.float32)
    np.testing.assert_array_equal(decode_audio(stereo, sample_rate=RATE, channel=channel)[:, 0], stereo[:, channel - 1])
    np.testing.assert_array_equal(read_pipe(stereo, channel), stereo[:, channel - 1])


def test_channel_with_only_crosstalk_raises_audio_error(agent):
    call = np.column_stack([0.1 * agent, agent])
    with pytest.raises(AudioError, match="channel 1 contains only crosstalk"):
        DecodeOptions(RATE, 1).load(call)
    with pytest.raises(AudioError, match="channel 1 contains only crosstalk"):
        read_pipe(call, 1)


@pytest.mark.parametrize("leakage_db", [-np.inf, -20])
@pytest.mark.parametrize("gain_db", [-26, -40])
def test_quiet_side_requires_channel_and_is_kept(caller, agent, gain_db, leakage_db):
    call, turn = create_call(np.float32(10 ** (gain_db / 20)) * caller, agent, leakage_db)
    with pytest.raises(AudioError, match="different sources"):
        DecodeOptions(RATE).load(call)
    np.testing.assert_allclose(decode_audio(call, sample_rate=RATE, channel=1)[turn, 0], call[turn, 0], atol=1e-5)


def test_quiet_side_is_kept_while_the_other_side_speaks(caller, agent):
    call = np.column_stack([0.05 * caller, np.resize(agent, len(caller))])
    with pytest.raises(AudioError, match="different sources"):
        DecodeOptions(RATE).load(call)
    np.testing.assert_array_equal(decode_audio(call, sample_rate=RATE, channel=1)[:, 0], call[:, 0])


def test_unused_channel_with_noise_or_echo_is_not_a_side(caller):
    noise = np.random.default_rng(0).normal(0, 0.003, len(caller))
    for unused in (noise, 0.03 * simulate_echo(caller, 0.2)):
        np.testing.assert_allclose(DecodeOptions(RATE).load(np.column_stack([unused, caller])), caller, atol=1e-6)

"""End-to-end tests of the built-in model: impostors are rejected on any shared channel, and scores are independent."""

import itertools

import numpy as np
import pytest
import soundfile
import soxr
from scipy import signal

from speakerver import SpeakerverError, Verifier

SAMPLE_RATE = 16_000


def simulate_landline(samples):
    band = signal.sosfilt(signal.butter(6, [300, 3400], "band", fs=SAMPLE_RATE, output="sos"), samples)
    return soxr.resample(soxr.resample(band, SAMPLE_RATE, 8000), 8000, SAMPLE_RATE)


def simulate_resonant_microphone(samples):
    peaks = sum(
        signal.lfilter(*signal.iirpeak(frequency, 4, fs=SAMPLE_RATE), samples) for frequency in (900, 2600, 5200)
    )
    return signal.sosfilt(signal.butter(2, 400, "high", fs=SAMPLE_RATE, output="sos"), peaks + 0.1 * samples)


def read_recordings(directory, channel=np.asarray):
    return [channel(soundfile.read(file)[0]) for file in sorted(directory.iterdir())]


def compute_acceptance_rates(store, directory, names, channel):
    """Return the acceptance rates of target and of non-target trials, with `channel` applied to all audio."""
    targets, nontargets = [], []
    with Verifier(store) as verifier:
        for name in names:
            verifier.enroll(name, read_recordings(directory / "enroll" / name, channel), sample_rate=SAMPLE_RATE)
        for speaker in names:
            for samples, name in itertools.product(read_recordings(directory / "test" / speaker, channel)[:4], names):
                (targets if name == speaker else nontargets).append(
                    verifier.verify(name, samples, sample_rate=SAMPLE_RATE).accepted
                )
    return np.mean(targets), np.mean(nontargets)


@pytest.mark.parametrize("channel", [simulate_landline, simulate_resonant_microphone])
def test_demo_impostors_are_rejected_on_shared_channel(demo_directory, tmp_path, channel):
    names = sorted(directory.name for directory in (demo_directory / "enroll").iterdir())
    target_rate, nontarget_rate = compute_acceptance_rates(tmp_path / "s.db", demo_directory, names, channel)
    assert nontarget_rate <= 0.02
    assert target_rate >= 0.8


@pytest.mark.parametrize("channel", [simulate_landline, simulate_resonant_microphone])
def test_an4_impostors_are_rejected_on_shared_channel(shared_directory, tmp_path, channel):
    directory = shared_directory / "speech/an4"
    male_speakers = [
        name for name, sex in map(str.split, (directory / "spk2gender").read_text().splitlines()) if sex == "m"
    ]
    target_rate, nontarget_rate = compute_acceptance_rates(tmp_path / "s.db", directory, male_speakers[:10], channel)
    assert nontarget_rate <= 0.02
    assert target_rate >= 0.4


def test_demo_set_has_no_errors_at_default_threshold(verifier, demo_directory):
    for file in sorted(demo_directory.glob("*/*/*.flac")):
        for candidate in verifier.identify(file, top=6).ranking:
            passes = candidate.score >= verifier.model.calibration.compute_threshold(0.01)
            assert passes == (candidate.speaker == file.parent.name), (file, candidate)


def test_score_is_independent_of_other_speakers(verifier, demo_directory, tmp_path):
    with Verifier(tmp_path / "alone.db") as single_speaker_verifier:
        single_speaker_verifier.enroll("synthetic-tenor", demo_directory / "enroll/synthetic-tenor")
        for speaker in ("tenor", "bass"):
            file = demo_directory / f"test/synthetic-{speaker}/00.flac"
            assert single_speaker_verifier.verify("synthetic-tenor", file) == verifier.verify("synthetic-tenor", file)


def synthesize_melody():
    time, notes = np.arange(5000) / SAMPLE_RATE, np.random.default_rng(0).integers(0, 12, 24)
    partials = np.arange(1, 12)[:, None]
    tones = (np.sin(2 * np.pi * 196 * 2 ** (note / 12) * partials * time) / partials for note in notes)
    return np.concatenate([np.exp(-9 * time) * tone.sum(0) for tone in tones])


def test_music_gets_no_decision_and_cannot_be_enrolled(verifier):
    verdict = verifier.verify("synthetic-alto", synthesize_melody(), sample_rate=SAMPLE_RATE)
    assert (verdict.decision, verdict.code, verdict.speech_seconds) == ("no-decision", "not-enough-speech", 0)
    with pytest.raises(SpeakerverError, match="other sounds, not speech"):
        verifier.enroll("piano", [synthesize_melody()], sample_rate=SAMPLE_RATE)


def test_recorded_noises_get_no_decision(verifier, shared_directory):
    decisions = [verifier.identify(file).decision for file in sorted(shared_directory.glob("speech/augment/noise/*"))]
    assert "accept" not in decisions
    assert decisions.count("no-decision") >= 0.9 * len(decisions)


def test_explained_terms_sum_to_score(run_cli, store, demo_directory):
    result = run_cli(
        "verify", "synthetic-bass", demo_directory / "test/synthetic-bass/00.flac", "--store", store, "--explain"
    )
    terms = {term: float(value) for value, term in (line.split(maxsplit=1) for line in result.stderr.splitlines())}
    assert "mlp_sounds" in terms
    assert sum(terms.values()) == pytest.approx(float(result.stdout.split("score ")[1].split(",")[0]), abs=0.1)

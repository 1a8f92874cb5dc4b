import json
import shutil
from pathlib import Path

import kaldi_native_fbank
import numpy as np
import onnx
import pytest
import soundfile
import soxr

from speakerver import Verifier
from speakerver.audio.clip import Clip
from speakerver.audio.waveform import DecodeOptions
from speakerver.datasets.speakers import find_speakers
from speakerver.encoders.pretrained import PretrainedEncoder
from speakerver.errors import ModelError
from speakerver.evaluation import adaptation
from speakerver.features.vad import Segment
from speakerver.models.model import Model
from speakerver.models.registry import resolve_model

BASS = "synthetic-bass"
NEMO = {
    "framework": "nemo",
    "window_size_ms": "25",
    "window_stride_ms": "10",
    "window_type": "hann",
    "feat_dim": "80",
    "feature_normalize_type": "per_feature",
}


@pytest.fixture(scope="module")
def background_directory(demo_directory, tmp_path_factory):
    """A directory of twelve speakers with one long recording each: four demo speakers at three speeds."""
    directory = tmp_path_factory.mktemp("others")
    for name in ("baritone", "mezzo", "soprano", "tenor"):
        files = sorted((demo_directory / f"enroll/synthetic-{name}").iterdir())[:7]
        samples = np.concatenate([soundfile.read(file)[0] for file in files])
        for speed in (0.85, 1, 1.2):
            (directory / f"{name}-{speed}").mkdir()
            soundfile.write(directory / f"{name}-{speed}/all.wav", soxr.resample(samples, speed, 1), 16_000)
    return directory


@pytest.mark.parametrize("is_pretrained", [False, True])
def test_adapted_model_scores_target_above_nontarget(
    run_cli, background_directory, demo_directory, tmp_path, encoder_file_factory, is_pretrained
):
    model, store = tmp_path / "site.model", tmp_path / "site.db"
    encoder = ["--encoder", str(encoder_file_factory())] * is_pretrained
    report = json.loads(run_cli("adapt", background_directory, "--out", model, "--json", *encoder).stdout)
    assert (report["speakers"], report["model_hash"]) == (12, Model.load(model).hash)
    assert report["rates"]["false_accepts"] < 0.1
    # One recording of each speaker cannot show how later sessions score.
    assert (report["rates"]["false_rejects"], report["rates"]["false_reject_interval"][1]) == (None, 1)
    assert (
        run_cli(
            "enroll", "--speaker", BASS, demo_directory / "enroll" / BASS, "--model", model, "--store", store
        ).exit_code
        == 0
    )
    model.unlink()
    with Verifier(store) as verifier:
        target, nontarget = (
            verifier.verify(BASS, demo_directory / "test" / name / "00.flac") for name in (BASS, "synthetic-alto")
        )
    assert target.score > nontarget.score
    assert not nontarget


def test_only_multi_session_speakers_have_target_trials(background_directory, tmp_path):
    speakers = find_speakers(background_directory)
    for name in list(speakers)[:5]:
        (tmp_path / name).mkdir()
        speakers[name].append(Clip(Path(shutil.copy(speakers[name][0].path, tmp_path / name))))
    corpus = adaptation._read_corpus(speakers, DecodeOptions())
    assert corpus.is_cross_session
    assert [voice.has_target_trials for voice in corpus.trial_voices.values()] == [True] * 5 + [False] * 7


def test_adapt_rejects_too_few_speakers(run_cli, demo_directory, tmp_path):
    result = run_cli("adapt", demo_directory / "enroll", "--out", tmp_path / "site.model")
    assert (result.exit_code, "found 6" in result.stderr) == (2, True)
    assert not (tmp_path / "site.model").exists()


@pytest.mark.parametrize(
    ("export", "window", "scale"),
    [
        ({"names": ("feats", "embs"), "batch": "B"}, "hamming", 32768),
        ({"metadata": {"framework": "wespeaker"}}, "hamming", 32768),
        ({"names": ("feature", "embedding")}, "povey", 1),
    ],
)
def test_fbank_options_match_toolkit(demo_directory, encoder_file_factory, export, window, scale):
    samples = soundfile.read(demo_directory / "test" / BASS / "00.flac", dtype="float32")[0][3000:15000]
    samples *= 0.1 / samples.std()
    options = kaldi_native_fbank.FbankOptions()
    options.frame_opts.dither, options.frame_opts.window_type, options.mel_opts.num_bins = 0, window, 80
    fbank = kaldi_native_fbank.OnlineFbank(options)
    fbank.accept_waveform(16_000, (samples * scale).tolist())
    expected = np.array([fbank.get_frame(index) for index in range(fbank.num_frames_ready)])
    actual = PretrainedEncoder.read(encoder_file_factory(**export)).compute_fbank(samples)
    assert np.abs(actual - (expected - expected.mean(0))).max() < 0.01


def test_nemo_encoder_receives_transposed_input_and_length(encoder_file_factory):
    encoder = PretrainedEncoder.read(encoder_file_factory(metadata=NEMO))
    assert encoder.extract(Segment(np.random.default_rng(0).standard_normal(3000, np.float32))).shape == (1, 48)


def test_hub_source_is_parsed_into_repository_and_file(encoder_file_factory, monkeypatch):
    calls, file = [], str(encoder_file_factory())
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *args, local_dir: calls.append(args) or file)
    PretrainedEncoder.create_unfitted("hf:owner/repo/onnx/model.onnx")
    assert calls == [("owner/repo", "onnx/model.onnx")]


@pytest.mark.parametrize("source", ["missing.onnx", "notes.onnx", "hf:only-a-name"])
def test_invalid_encoder_error_names_source(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.onnx").write_text("not a network")
    with pytest.raises(ModelError, match=source):
        PretrainedEncoder.create_unfitted(source)


def test_external_weights_are_embedded(encoder_file_factory, tmp_path):
    embedded_file, external_file = encoder_file_factory(), tmp_path / "outside.onnx"
    onnx.save(onnx.load(embedded_file), external_file, save_as_external_data=True, location="weights.bin")
    arrays = PretrainedEncoder.read(external_file).arrays
    (tmp_path / "weights.bin").unlink()
    samples = np.random.default_rng(0).standard_normal(9000, np.float32)
    assert np.array_equal(
        PretrainedEncoder(arrays).embed(samples), PretrainedEncoder.read(embedded_file).embed(samples)
    )
    with pytest.raises(ModelError, match=r"outside.onnx: .*another file.*weights.bin"):
        PretrainedEncoder.read(external_file)


def test_adapting_large_keeps_encoder_and_weights(run_cli, background_directory, tmp_path, fake_campplus):
    output_file = tmp_path / "large.model"
    assert (
        run_cli(
            "adapt", background_directory, "--out", output_file, "--model", "large", "--encoder", fake_campplus
        ).exit_code
        == 0
    )
    adapted, original = Model.load(output_file), resolve_model("large", fake_campplus)
    assert adapted.name == "adapted-large"
    assert {**adapted.calibration.weights, "offset": 0} == {**original.calibration.weights, "offset": 0}
    assert np.array_equal(adapted.encoder.arrays["onnx"], original.encoder.arrays["onnx"])
    assert adapted.calibration.thresholds != original.calibration.thresholds

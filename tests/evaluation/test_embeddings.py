import json
import shutil

import kaldi_native_io
import numpy as np
import pytest
import soundfile

from speakerver import Verifier
from speakerver.errors import AudioError, ModelError


@pytest.fixture
def audio_directory(demo_directory, tmp_path, monkeypatch):
    """A directory in the working directory, with two recordings each of two speakers, and one of silence."""
    monkeypatch.chdir(tmp_path)
    (directory := tmp_path / "calls").mkdir()
    for name in ("alto0", "alto1", "bass0", "bass1"):
        shutil.copy(demo_directory / f"test/synthetic-{name[:-1]}/0{name[-1]}.flac", directory / f"{name}.flac")
    soundfile.write(directory / "silent.wav", np.zeros(16_000), 16_000)
    return directory


def test_matrix_has_row_per_id_and_nearest_neighbor_is_same_speaker(run_cli, audio_directory, tmp_path):
    summary = json.loads(run_cli("embed", "calls", "--out", "all.npy", "--json").stdout)
    ids, matrix = (tmp_path / "all.ids").read_text().splitlines(), np.load("all.npy")
    assert ids == [f"calls/{name}.flac" for name in ("alto0", "alto1", "bass0", "bass1")]
    assert list(summary["left_out"]) == ["calls/silent.wav"]
    np.testing.assert_allclose(matrix, [Verifier().embed(name) for name in ids], atol=1e-5)
    similarity = matrix @ matrix.T
    np.testing.assert_allclose(similarity.diagonal(), 1, atol=1e-5)
    assert (similarity - 2 * np.eye(4)).argmax(1).tolist() == [1, 0, 3, 2]


def test_kaldi_reads_ark_and_scp(run_cli, audio_directory):
    (audio_directory / "wav.scp").write_text("u1 alto0.flac\nu2 bass0.flac\n")
    for _ in range(2):  # the second run replaces the first's files
        assert run_cli("embed", "calls", "--out", "xvector.ark").exit_code == 0
    for specifier in ("scp:xvector.scp", "ark:xvector.ark"):
        with kaldi_native_io.SequentialFloatVectorReader(specifier) as reader:
            vectors = {name: vector.copy() for name, vector in reader}
        assert list(vectors) == ["u1", "u2"]
        np.testing.assert_allclose(vectors["u2"], Verifier().embed(audio_directory / "bass0.flac"), atol=1e-5)
    assert "exists and is not" in run_cli("embed", "calls", "--out", "calls/wav.ark").stderr


def test_invalid_input_raises_error_and_writes_no_files(run_cli, audio_directory, tmp_path):
    (audio_directory / "alto1.flac").rename(audio_directory / "my take.flac")
    (audio_directory / "text.wav").write_text("not audio")
    for arguments, expected_message in (
        (["calls", "--out", "x.ark"], "my take"),
        (["calls", "--out", "x.npy"], "cannot be decoded"),
        (["calls", "--out", "x.txt"], "must end in"),
        (["calls/silent.wav", "--out", "x.npy"], "silent"),
    ):
        assert expected_message in run_cli("embed", *arguments).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["calls"]
    with pytest.raises(AudioError, match=r"silent\.wav: not enough usable speech"):
        Verifier().embed(audio_directory / "silent.wav")
    with pytest.raises(ModelError, match="no embeddings"):
        Verifier(model="paper").embed(audio_directory / "alto0.flac")

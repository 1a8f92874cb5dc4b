"""Resuming an AutoMLP search from a checkpoint file."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_iris

from speakerver import AutoMLPClassifier
from speakerver.errors import InputError
from speakerver.mlp.checkpoint import Checkpoint

VALUES, LABELS = load_iris(return_X_y=True)


def fit_classifier(file, values=VALUES, **settings):
    return AutoMLPClassifier(**{"rounds": 4, "n_jobs": 1} | settings).fit(values, LABELS, checkpoint=file)


@pytest.mark.parametrize("shard_rows", [30, 100, 1000])
def test_interrupted_search_resumes_to_the_same_network(shard_rows, tmp_path, monkeypatch):
    monkeypatch.setattr("speakerver.mlp.dataset.SHARD_ROWS", shard_rows)
    uninterrupted, file, save, saved_rounds = (
        fit_classifier(None, random_state=1),
        tmp_path / "search",
        Checkpoint.save,
        [],
    )

    def save_and_interrupt(checkpoint, search):
        save(checkpoint, search)
        saved_rounds.append(search.rounds)
        if search.rounds == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "save", save_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit_classifier(file, random_state=1)
    for _ in range(2):  # the second call has no rounds left
        np.testing.assert_array_equal(fit_classifier(file).predict_proba(VALUES), uninterrupted.predict_proba(VALUES))
    assert saved_rounds == [1, 2, 3, 4]
    assert fit_classifier(file, rounds=5).search_.rounds == 5
    assert fit_classifier(file, rounds=None, time_budget=1e-9).search_.rounds == 5


def test_mismatched_or_corrupt_file_is_rejected_and_unchanged(tmp_path):
    fit_classifier(file := tmp_path / "search", rounds=1)
    before = file.read_bytes()
    for change in ({"values": VALUES[::-1]}, {"population": 3}, {"rectified": False}):
        with pytest.raises(InputError, match="other data or settings"):
            fit_classifier(file, **change)
    assert file.read_bytes() == before
    for content, message in ((before[:-9], "damaged"), (b"notes", "is not an AutoMLP checkpoint")):
        file.write_bytes(content)
        with pytest.raises(InputError, match=message):
            fit_classifier(file)
        assert file.read_bytes() == content


def test_checkpoint_of_version_0_1_resumes(tmp_path):
    # Version 0.1.0 wrote the file after two rounds. Do not regenerate it.
    file = shutil.copy(Path(__file__).with_name("released.automlp"), tmp_path)
    search = fit_classifier(file, rounds=3, population=2, max_hidden=5, random_state=1).search_
    assert search.seed == np.random.RandomState(0).randint(2**31)
    assert [len(member.schedule) for member in search.members] == [3, 3]

"""Tests of the enrollment's handling of texts, and of its screening for other speakers."""

import json

import pytest

from speakerver import Verifier
from speakerver.errors import InputError, UnknownSpeakerError

BASS, ALTO = "synthetic-bass", "synthetic-alto"
DIGIT_WORDS = ["oh", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


@pytest.fixture(scope="module")
def transcripts(demo_directory):
    lines = (line.split(" ", 1) for line in (demo_directory / "text").read_text().splitlines())
    return {demo_directory / path: text for path, text in lines}


@pytest.fixture(scope="module")
def file_lister(demo_directory):
    return lambda name, part="enroll": sorted((demo_directory / part / name).iterdir())


@pytest.fixture
def empty_verifier(tmp_path):
    with Verifier(tmp_path / "empty.db") as verifier:
        yield verifier


def test_texts_accept_digit_words_and_path_keys(empty_verifier, demo_directory, transcripts, file_lister):
    texts = {
        str(file): " ".join(DIGIT_WORDS[int(digit)] for digit in transcripts[file].split()).title()
        for file in file_lister(BASS)
    }
    enrollment = empty_verifier.enroll("ana", demo_directory / "enroll" / BASS, texts=texts)
    assert (enrollment.missing_digits, enrollment.left_out) == ("", [])


@pytest.mark.parametrize("header", ["Digits", "Text", "Transcript", "Prompt"])
def test_digits_are_learned_from_manifest_column(run_cli, transcripts, file_lister, tmp_path, header):
    rows = [f"ana,{file},{transcripts[file].replace(' ', '')}.0" for file in file_lister(BASS)[:3]]
    (tmp_path / "list.csv").write_text("\n".join([f"Speaker,File,{header}", *rows]))
    (enrollment,) = json.loads(run_cli("enroll", tmp_path / "list.csv", "--json").stdout)
    enrolled_digits = {digit for file in file_lister(BASS)[:3] for digit in transcripts[file].split()}
    assert set(enrollment["missing_digits"]) == set("0123456789") - enrolled_digits


def test_manifest_with_sentences_enrolls_without_digits(run_cli, file_lister, tmp_path):
    (tmp_path / "list.csv").write_text(f"speaker,path,sentence\nana,{file_lister(BASS)[0]},Good morning")
    (enrollment,) = json.loads(run_cli("enroll", tmp_path / "list.csv", "--json").stdout)
    assert (enrollment["status"], enrollment["missing_digits"]) == ("enrolled", None)


@pytest.mark.parametrize(
    ("texts", "cause"),
    [
        (["uno due", "tre"], "uno due"),
        ([None, ""], "has a text"),
        ({"other.wav": "12"}, "has a text"),
        (["1" * 200] * 2, "at most 100"),
    ],
)
def test_unusable_texts_fail_enrollment(empty_verifier, file_lister, texts, cause):
    with pytest.raises(InputError, match=cause):
        empty_verifier.enroll("ana", file_lister(BASS)[:2], texts=texts)
    assert empty_verifier.speakers() == []


def test_misaligned_texts_fail_and_single_mismatch_is_reported(empty_verifier, transcripts, file_lister):
    texts = [transcripts[file] for file in file_lister(BASS)]
    with pytest.raises(InputError, match="do not say the digits"):
        empty_verifier.enroll("ana", file_lister(BASS), texts=texts[1:] + texts[:1])
    (message,) = empty_verifier.enroll("ana", file_lister(BASS), texts=[texts[1], *texts[1:]]).left_out
    assert message.startswith(f"{file_lister(BASS)[0]}: does not seem to say {texts[1]}")


def test_added_digits_enable_prompts_only_when_complete(empty_verifier, transcripts, file_lister):
    (first, *rest), test_file = file_lister(BASS), file_lister(BASS, "test")[0]
    empty_verifier.enroll("ana", file_lister(BASS))
    before = empty_verifier.verify("ana", test_file)
    assert empty_verifier.enroll("ana", first, texts=transcripts, add=True).missing_digits
    assert not empty_verifier.show("ana").prompted
    assert empty_verifier.enroll("ana", rest, texts=transcripts, add=True).recordings == 10
    assert empty_verifier.show("ana").prompted
    assert empty_verifier.verify("ana", test_file) == before
    assert empty_verifier.verify("ana", test_file, prompt=transcripts[test_file])


def test_profile_created_with_digits_stays_prompted(empty_verifier, transcripts, file_lister):
    for file in file_lister(BASS)[:2]:
        assert empty_verifier.enroll("ana", file, texts=transcripts, add=True).missing_digits
        assert empty_verifier.show("ana").prompted


def test_adding_nontarget_speech_requires_force(run_cli, store, verifier, file_lister):
    before, nontarget_files = verifier.show(BASS), file_lister(ALTO, "test")
    result = run_cli("enroll", "--speaker", BASS, *nontarget_files, "--add", "--store", store)
    assert (result.exit_code, "--force" in result.stderr, verifier.show(BASS)) == (2, True, before)
    (message,) = verifier.enroll(BASS, [*file_lister(BASS, "test")[:3], nontarget_files[0]], add=True).left_out
    assert message == f"{nontarget_files[0]}: sounds like someone else"
    assert run_cli("enroll", "--speaker", BASS, nontarget_files[1], "--add", "--force", "--store", store).exit_code == 0
    assert verifier.show(BASS).recordings == before.recordings + 4


@pytest.mark.parametrize("file_count", [1, 3])
def test_equal_mix_of_two_speakers_is_rejected(empty_verifier, file_lister, file_count):
    with pytest.raises(InputError, match="more than one voice"):
        empty_verifier.enroll("ana", file_lister(BASS)[:file_count] + file_lister(ALTO)[:file_count])
    with pytest.raises(UnknownSpeakerError):
        empty_verifier.show("ana")


def test_outlier_in_first_position_is_dropped(empty_verifier, file_lister):
    assert empty_verifier.enroll("ana", file_lister(ALTO)[:1] + file_lister(BASS)[:5]).recordings == 5
    assert not empty_verifier.verify("ana", file_lister(ALTO, "test")[0])


def test_integer_names_and_digit_lists_are_accepted(verifier, transcripts, file_lister):
    test_file = file_lister(BASS, "test")[0]
    assert (
        verifier.enroll(7, test_file).speaker == verifier.show("7").name == verifier.verify(7, test_file).speaker == "7"
    )
    assert verifier.verify(BASS, test_file, prompt=list(map(int, transcripts[test_file].split())))
    for name, prompt in [(BASS, 516), (BASS, [0.5, None]), (BASS, []), (None, None), (1.5, None)]:
        with pytest.raises(InputError):
            verifier.verify(name, test_file, prompt=prompt)

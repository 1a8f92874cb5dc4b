import io
import json
import re
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone
from pathlib import Path

import numpy as np
import pytest
import soundfile
from fastapi.testclient import TestClient

from speakerver import Verifier
from speakerver.service import attempts
from speakerver.service.app import create_app
from speakerver.service.policy import Policy
from speakerver.service.runtime import VerificationService
from speakerver.service.workers import WorkerPool
from speakerver.store.profiles import Store

POLICY = Policy(allow_replay=True, max_failures=3, max_test_bytes=2 << 20, max_test_seconds=20)
ALTO, VOICE_ONLY = "synthetic-alto", "no digits"
VERIFY_OPERATIONS = ["POST /challenges", "POST /verify", "GET /stream", "GET /key", "GET /metrics"]
VERIFY_OPERATIONS += ["POST /calls", "GET /calls", "GET /attempts"]
ADMIN_OPERATIONS = ["POST /speakers", "POST /recordings", "GET /speakers", "DELETE /speakers", "DELETE /locks"]
ADMIN_OPERATIONS += ["POST /identify", "GET /audit"]
ADMIN_OPERATIONS += ["POST /watchlists", "GET /watchlists", "DELETE /watchlists", "GET /watchlist-hits"]
ADMIN_OPERATIONS += ["GET /consent", "POST /opt-outs", "DELETE /opt-outs"]
ADMIN_OPERATIONS += ["GET /stream/enroll", "POST /calls/enroll"]
ADMIN_OPERATIONS += ["GET /keys", "POST /keys", "DELETE /keys"]


class ApiClient:
    def __init__(self, client, keys, store, service):
        self.client, self.keys, self.store, self.service = client, keys, store, service

    def __call__(self, role, operation, audio=(), **fields):
        method, path = operation.split()
        files = [("audio", ("a", file if isinstance(file, bytes) else file.read_bytes())) for file in audio]
        arguments = {"data": fields, "files": files or None} if method == "POST" else {"params": fields}
        return self.client.request(method, path, headers=self.get_headers(role), **arguments)

    def get_headers(self, role):
        return {"Authorization": f"Bearer {self.keys.get(role, role)}"} if role else {}

    def verify_with_challenge(self, role, speaker, audio, **fields):
        challenge = self(role, "POST /challenges", speaker=speaker).json()["challenge"]
        return self(role, "POST /verify", [audio], speaker=speaker, challenge=challenge, **fields)


@pytest.fixture(scope="module")
def store_with_voice_only_speaker(template_store, demo_directory, tmp_path_factory):
    store = shutil.copy(template_store, tmp_path_factory.mktemp("service"))
    with Verifier(store) as verifier:
        verifier.delete("synthetic-bass")
        verifier.enroll(VOICE_ONLY, demo_directory / "enroll/synthetic-bass")
    return Path(store)


@pytest.fixture(scope="module")
def service(address_factory, store_with_voice_only_speaker):
    address = address_factory(store_with_voice_only_speaker)
    with Store(address) as store:
        keys = store.keys.create_role_keys()
    service = VerificationService(address, None, POLICY, 1)
    with TestClient(create_app(service)) as client:
        yield ApiClient(client, keys, address, service)


@pytest.fixture
def api(service, monkeypatch):
    """An API client. Every challenge has the digits of the alto's first test recording."""
    monkeypatch.setattr(attempts, "generate_digits", lambda count: "3498")
    for speaker in (ALTO, VOICE_ONLY):
        service("admin", "DELETE /locks", speaker=speaker)
    return service


@pytest.fixture
def get_recording(demo_directory):
    return lambda voice, index=0, split="test": demo_directory / f"{split}/synthetic-{voice}/{index:02}.flac"


def parse_error(response):
    assert "\n" not in response.json()["detail"]
    return response.status_code, response.json()["error"]


def encode_silence(seconds, file_format="WAV"):
    file = io.BytesIO()
    soundfile.write(file, np.zeros(int(16000 * seconds)), 16000, format=file_format)
    return file.getvalue()


def test_all_operations_except_health_require_key(api):
    paths = api.client.get("/openapi.json").json()["paths"]
    operations = {f"{method.upper()} {path}" for path in paths for method in paths[path]}
    assert operations == {"GET /health", *VERIFY_OPERATIONS, *ADMIN_OPERATIONS}
    assert api(None, "GET /health").json() == {"status": "ok"}
    for operation in VERIFY_OPERATIONS + ADMIN_OPERATIONS:
        for key in (None, "wrong", api.keys["admin"][:-1]):
            assert parse_error(api(key, operation, speaker=ALTO)) == (401, "unauthorized")


def test_revoked_key_is_refused_on_next_request(api):
    key = api.service.store.keys.create_key("brief", "verify")
    assert api(key, "GET /key").json() == {"role": "verify", "name": "brief"}
    api.service.store.keys.revoke_key("brief")
    for operation in VERIFY_OPERATIONS:
        assert parse_error(api(key, operation, speaker=ALTO)) == (401, "unauthorized")


def test_verify_key_gets_no_admin_operations_or_scores(api, get_recording):
    for operation in ADMIN_OPERATIONS:
        assert parse_error(api("verify", operation, speaker=ALTO)) == (403, "forbidden")
    assert parse_error(api.verify_with_challenge("verify", ALTO, get_recording("alto"), far=0.5)) == (403, "forbidden")
    result = api.verify_with_challenge("verify", ALTO, get_recording("alto")).json()
    assert (result["decision"], result["score"], result["threshold"]) == ("accept", None, None)


def test_admin_scores_match_python_api(api, get_recording):
    with Verifier(api.store) as verifier:
        expected = verifier.verify(ALTO, get_recording("alto"), prompt="3498", far=0.001)
        ranking = verifier.identify(get_recording("alto")).ranking
    result = api.verify_with_challenge("admin", ALTO, get_recording("alto"), far=0.001).json()
    assert result == {key: getattr(expected, key, 0) for key in result}
    identification = api("admin", "POST /identify", [get_recording("alto")], top=1).json()
    assert (identification["speaker"], identification["ranking"]) == (
        ALTO,
        [{"speaker": ALTO, "score": ranking[0].score}],
    )


def test_recording_with_other_digits_is_rejected(api, get_recording):
    result = api.verify_with_challenge("verify", ALTO, get_recording("alto", 1)).json()
    assert result["decision"] == "reject"
    assert "voice matches" in result["reason"]
    assert "digits are not" in result["reason"]


def test_voice_mismatch_reason_hides_digit_result_from_verify_key(api, get_recording, monkeypatch):
    reasons = {"verify": set(), "admin": set()}
    for digits in ("3498", "9999"):  # the alto's recording, claimed as the mezzo's
        monkeypatch.setattr(attempts, "generate_digits", lambda count, digits=digits: digits)
        for role, role_reasons in reasons.items():
            api("admin", "DELETE /locks", speaker="synthetic-mezzo")
            result = api.verify_with_challenge(role, "synthetic-mezzo", get_recording("alto")).json()
            assert result["code"] == "voice-mismatch"
            role_reasons.add(result["reason"])
    assert (len(reasons["verify"]), len(reasons["admin"])) == (1, 2)
    assert "digits" not in reasons["verify"].pop()


def test_prompted_speaker_requires_challenge(api, get_recording):
    for role in ("admin", "verify"):
        assert parse_error(api(role, "POST /verify", [get_recording("alto")], speaker=ALTO)) == (
            428,
            "challenge-required",
        )
    other = api("verify", "POST /challenges", speaker="synthetic-tenor").json()["challenge"]
    response = api("verify", "POST /verify", [get_recording("alto")], speaker=ALTO, challenge=other)
    assert parse_error(response) == (410, "invalid-challenge")
    assert parse_error(api("verify", "POST /challenges", speaker=VOICE_ONLY)) == (409, "no-digits")
    assert api("verify", "POST /verify", [get_recording("bass")], speaker=VOICE_ONLY).json()["decision"] == "accept"


def test_challenge_is_accepted_once_among_concurrent_requests(api, get_recording):
    fields = {"speaker": ALTO, "challenge": api("verify", "POST /challenges", speaker=ALTO).json()["challenge"]}
    with ThreadPoolExecutor(8) as pool:
        responses = pool.map(lambda _: api("verify", "POST /verify", [get_recording("alto")], **fields), range(8))
    assert sorted(response.status_code for response in responses) == [200] + [410] * 7


def test_failures_lock_speaker_until_unlock(api, get_recording):
    def verify_upload(audio, name=VOICE_ONLY):
        return api("verify", "POST /verify", [audio], speaker=name)

    assert {verify_upload(encode_silence(2)).json()["decision"] for _ in range(4)} == {"no-decision"}
    assert [verify_upload(get_recording("soprano")).json()["decision"] for _ in range(3)] == ["reject"] * 3
    response = verify_upload(get_recording("bass"), f" {VOICE_ONLY} ")
    assert parse_error(response) == (429, "locked")
    assert 0 < int(response.headers["Retry-After"]) <= POLICY.lock_seconds
    assert [entry["name"] for entry in api("admin", "GET /speakers").json() if entry["locked_seconds"]] == [VOICE_ONLY]
    assert api("admin", "DELETE /locks", speaker=VOICE_ONLY).status_code == 204
    assert verify_upload(get_recording("bass")).json()["decision"] == "accept"


def test_decisions_and_refusals_are_audited_and_counted(api, get_recording):
    def count_acceptances():
        pattern = r'speakerver_decisions_total\{decision="accept",operation="verify"\} (\S+)'
        return sum(map(float, re.findall(pattern, api("verify", "GET /metrics").text)))

    before = count_acceptances()
    api.verify_with_challenge("verify", ALTO, get_recording("alto"))
    api("verify", "POST /verify", [get_recording("alto")], speaker=ALTO)
    refused, decided = api("admin", "GET /audit", limit=2).json()
    assert (refused["outcome"], refused["reason"]) == ("refused", "challenge-required")
    assert (decided["role"], decided["speaker"], decided["outcome"]) == ("verify", ALTO, "accept")
    assert decided["score"] > decided["threshold"]
    assert api("admin", "GET /audit", limit=1, before=refused["number"]).json() == [decided]
    assert count_acceptances() == before + 1
    assert ALTO not in api("verify", "GET /metrics").text


@pytest.mark.parametrize("name", ["../a/b?c=d#e%2F", '<img src=x> "O\'Brien" & 김민준'])
def test_delete_erases_profile_and_name_in_audit_rows(api, get_recording, name):
    first, second = [get_recording("mezzo", 0, "enroll")], [get_recording("mezzo", 1, "enroll")]
    assert parse_error(api("admin", "POST /recordings", first, speaker=name)) == (404, "unknown-speaker")
    assert api("admin", "POST /speakers", first, speaker=name, text="1 2 3 4").json()["missing_digits"] == "056789"
    assert parse_error(api("admin", "POST /speakers", first, speaker=name)) == (409, "speaker-exists")
    assert parse_error(api("verify", "POST /challenges", speaker=name)) == (409, "missing-digits")
    assert api("admin", "POST /recordings", second, speaker=name, force=True).json()["recordings"] == 2
    assert (
        api("admin", "POST /speakers", second, speaker=name, replace=True, allow_voice_only=True).json()["recordings"]
        == 1
    )
    assert api("verify", "POST /verify", first, speaker=name).json()["speaker"] == name
    assert name in [entry["name"] for entry in api("admin", "GET /speakers").json()]

    assert api("admin", "DELETE /speakers", speaker=name).status_code == 204
    assert parse_error(api("verify", "POST /verify", first, speaker=name)) == (404, "unknown-speaker")
    assert [entry["speaker"] for entry in api("admin", "GET /audit", limit=2).json()] == [None, None]
    for file in Path(api.store).parent.glob("*"):
        # Read in a subprocess, because closing the file here would release the service's locks on it.
        assert name.encode() not in subprocess.run(["cat", file], capture_output=True, check=True).stdout
        assert file.stat().st_mode & 0o077 == 0


def test_error_detail_is_one_line_without_store_path(api, get_recording):
    responses = [
        (api("verify", "POST /verify", [get_recording("alto")], speaker="nobody"), 404, "unknown-speaker"),
        (api("verify", "POST /verify", [b"not audio"], speaker=VOICE_ONLY), 422, "bad-audio"),
        (api("verify", "POST /verify", [b""], speaker=VOICE_ONLY), 422, "bad-audio"),
        (api("verify", "POST /verify", speaker=VOICE_ONLY), 422, "bad-input"),
        (api("verify", "POST /challenges", speaker="a\nb"), 422, "bad-input"),
        (api("admin", "POST /verify", [get_recording("bass")], speaker=VOICE_ONLY, far="nan"), 422, "bad-input"),
        (api("admin", "POST /speakers", [get_recording("bass")], speaker="new", text=["1", "2"]), 422, "bad-input"),
        (api("admin", "POST /speakers", [encode_silence(3)], speaker="new"), 422, "bad-audio"),
        (api("verify", "POST /verify", [encode_silence(21, "FLAC")], speaker=VOICE_ONLY), 413, "too-large"),
        (api("verify", "POST /verify", [bytes(POLICY.max_test_bytes)], speaker=VOICE_ONLY), 413, "too-large"),
    ]
    for response, *expected in responses:
        assert list(parse_error(response)) == expected, response.text
        assert str(Path(api.store).parent) not in response.text


def test_unknown_or_repeated_field_is_named_in_error(api, get_recording):
    def post_verify(url="/verify", **fields):
        files, data = {"audio": get_recording("bass").read_bytes()}, {"speaker": VOICE_ONLY, **fields}
        return api.client.post(url, data=data, files=files, headers=api.get_headers("verify"))

    responses = {
        "prompt": post_verify(prompt="9999"),
        "challenge": post_verify("/verify?challenge=1"),
        "speaker": post_verify(speaker=[VOICE_ONLY, ALTO]),
        "audio": api("verify", "POST /verify", [get_recording("bass"), get_recording("alto")], speaker=VOICE_ONLY),
        "texts": api("admin", "POST /speakers", [get_recording("bass")], speaker="new", texts="1234"),
        "name": api("admin", "GET /audit", name=ALTO),
    }
    for field, response in responses.items():
        assert parse_error(response) == (422, "bad-input")
        assert response.json()["detail"].startswith(f"`{field}`")


def test_library_error_names_request_field(api, get_recording):
    response = api("admin", "POST /speakers", [get_recording("bass")], speaker="new", text=["1", "2"])
    assert response.json()["detail"].startswith("`text` ")


def test_operations_without_file_accept_json(api):
    def send_request(operation, **body):
        return api.client.request(
            *operation.split(), headers=api.get_headers("admin") | body.pop("headers", {}), **body
        )

    assert send_request("POST /challenges", json={"speaker": ALTO}).json()["digits"] == "3498"
    assert send_request("DELETE /locks", json={"speaker": ALTO}).status_code == 204
    assert parse_error(send_request("POST /challenges", json={"speaker": 7})) == (404, "unknown-speaker")
    for body in ({"speaker": ALTO, "digits": "1"}, {"speaker": [ALTO]}, {}):
        assert parse_error(send_request("POST /challenges", json=body)) == (422, "bad-input")
    for text in ("[]", "{", "[" * 9999, '{"speaker": "\\ud800"}'):
        assert send_request(
            "POST /challenges", content=text, headers={"Content-Type": "application/json"}
        ).status_code in (
            400,
            422,
        )
    assert parse_error(send_request("POST /verify", json={"speaker": ALTO})) == (415, "bad-request")


def test_speaker_pagination_and_audit_filters(api, get_recording):
    all_speakers, pages = api("admin", "GET /speakers").json(), [api("admin", "GET /speakers", limit=4).json()]
    while pages[-1]:
        pages.append(api("admin", "GET /speakers", limit=4, after=pages[-1][-1]["number"]).json())
    assert sorted((entry for page in pages for entry in page), key=lambda entry: entry["name"]) == all_speakers
    assert len(pages[0]) == 4
    assert api("admin", "GET /speakers", speaker=VOICE_ONLY).json() == all_speakers[:1]

    alto, voice_only = (api("admin", "GET /audit", speaker=name).json() for name in (ALTO, VOICE_ONLY))
    assert ({row["speaker"] for row in alto}, {row["speaker"] for row in voice_only}) == ({ALTO}, {VOICE_ONLY})
    time.sleep(0.002)
    middle = datetime.now(timezone(timedelta(hours=9))).isoformat()
    api("admin", "DELETE /locks", speaker=ALTO)
    assert [row["action"] for row in api("admin", "GET /audit", since=middle).json()] == ["unlock"]
    assert api("admin", "GET /audit", speaker=ALTO, until=middle).json() == alto


def test_request_log_has_request_id_and_no_names_or_keys(api, get_recording, capsys):
    headers = api.get_headers("verify") | {"X-Request-ID": "call-7"}
    files = {"audio": (ALTO, get_recording("soprano").read_bytes())}
    response = api.client.post("/verify", data={"speaker": VOICE_ONLY}, files=files, headers=headers)
    assert (response.headers["X-Request-ID"], response.json()["code"]) == ("call-7", "voice-mismatch")
    [row] = api("admin", "GET /audit", limit=1, speaker=VOICE_ONLY).json()
    assert (row["request_id"], row["key_name"], row["code"]) == ("call-7", "verify", "voice-mismatch")
    assert '"' not in api.client.get(f"/{ALTO}", headers={"X-Request-ID": 'a"b'}).headers["X-Request-ID"]
    refused = api("admin", "GET /metrics").text, api("wrong", "GET /key"), api("admin", "GET /metrics").text
    counts = [float(re.search(r"^speakerver_refused_keys_total (.*)", text, re.M)[1]) for text in refused[::2]]
    assert counts[1] == counts[0] + 1

    log = capsys.readouterr().err
    lines = [json.loads(line) for line in log.splitlines()][-6:]
    assert [line["status"] for line in lines] == [200, 200, 404, 200, 401, 200]
    assert (lines[0]["operation"], lines[0]["request_id"], lines[0]["key_name"]) == ("verify", "call-7", "verify")
    assert not [secret for secret in (ALTO, VOICE_ONLY, *api.keys.values()) if secret in log]


def test_replace_is_audited_and_preserves_lock(api, get_recording):
    results = [api("verify", "POST /verify", [get_recording("soprano")], speaker=VOICE_ONLY).json() for _ in range(3)]
    assert [bool(result["locked_seconds"]) for result in results] == [False, False, True]
    recordings = [get_recording("bass", index, "enroll") for index in range(6)]
    assert api("admin", "POST /speakers", recordings, speaker=VOICE_ONLY, replace=True).status_code == 201
    rows = api("admin", "GET /audit", speaker=VOICE_ONLY, limit=4).json()
    assert [(row["action"], row["speaker"]) for row in rows] == [("replace", VOICE_ONLY)] + [("verify", VOICE_ONLY)] * 3
    assert parse_error(api("verify", "POST /verify", [get_recording("bass")], speaker=VOICE_ONLY)) == (429, "locked")


def test_idempotent_retry_gets_cached_response_and_counts_once(api, get_recording):
    def send_request(key, voice="soprano"):
        headers, files = (
            api.get_headers("verify") | {"Idempotency-Key": key},
            {"audio": get_recording(voice).read_bytes()},
        )
        return api.client.post("/verify", data={"speaker": ALTO, "challenge": challenge}, files=files, headers=headers)

    challenge = api("verify", "POST /challenges", speaker=ALTO).json()["challenge"]
    first, *repeated = (send_request("one").json() for _ in range(POLICY.max_failures + 1))
    assert (first["decision"], first["score"], repeated) == ("reject", None, [first] * POLICY.max_failures)
    assert parse_error(send_request("two")) == parse_error(send_request("one", "alto")) == (410, "invalid-challenge")


def test_concurrently_deleted_speaker_is_neither_accepted_nor_recreated(api, get_recording, monkeypatch):
    def run_with_deletion(pool, *args, **kwargs):
        is_verification = args[1] is Verifier.verify_entry
        verdict = run_function(pool, *args, **kwargs) if is_verification else None
        store.delete_profile(VOICE_ONLY)
        return verdict if is_verification else run_function(pool, *args, **kwargs)

    run_function = WorkerPool.run_function
    monkeypatch.setattr(WorkerPool, "run_function", run_with_deletion)
    with Store(api.store) as store:
        profile, model = store.read_profile(VOICE_ONLY), store.get_enrollment_model()
        for operation in ("POST /verify", "POST /recordings"):
            assert parse_error(api("admin", operation, [get_recording("bass", 4)], speaker=VOICE_ONLY)) == (
                409,
                "speaker-changed",
            )
            assert store.find_metadata(VOICE_ONLY) is None
            store.save_profiles(model, [(profile, None)])


def test_require_challenge_refuses_voice_only_speaker(api, get_recording, set_policy):
    set_policy(api.service, Policy(require_challenge=True))
    assert parse_error(api("admin", "POST /verify", [get_recording("bass")], speaker=VOICE_ONLY)) == (
        428,
        "challenge-required",
    )
    assert parse_error(api("verify", "POST /challenges", speaker=VOICE_ONLY)) == (409, "missing-digits")


def test_replay_is_rejected_by_default_except_for_idempotent_retry(api, get_recording, set_policy):
    set_policy(api.service, Policy())
    files, headers = {"audio": get_recording("bass", 5).read_bytes()}, api.get_headers("verify")
    retries = [{"Idempotency-Key": "replay"}] * 2 + [{"Idempotency-Key": "another"}, {}]
    results = [
        api.client.post("/verify", data={"speaker": VOICE_ONLY}, files=files, headers=headers | retry)
        for retry in retries
    ]
    assert [result.json()["code"] for result in results] == ["match", "match", "heard-before", "heard-before"]
    assert (
        api("verify", "POST /verify", [get_recording("bass", 0, "enroll")], speaker=VOICE_ONLY).json()["code"]
        == "heard-before"
    )


def test_headerless_format_is_detected_from_file_name(api, get_recording):
    file = io.BytesIO()
    soundfile.write(file, soundfile.read(get_recording("bass"))[0][::2], 8000, "ULAW", format="RAW")
    files = {"audio": ("call.ulaw", file.getvalue())}
    response = api.client.post("/verify", data={"speaker": VOICE_ONLY}, files=files, headers=api.get_headers("verify"))
    assert response.json()["speech_seconds"] > 1


def test_pages_load_no_external_resources(api):
    for page in ("/", "/docs"):
        urls = re.findall(r'(?:src|href)="([^"]+)"', api.client.get(page).text)
        assert urls
        for url in urls:
            assert "//" not in url
            assert api.client.get(url).status_code == 200


def test_common_audio_formats_are_decoded_over_http(api, shared_directory, tmp_path):
    if "://" in api.store:
        pytest.skip("decoding does not depend on the engine")
    if not (shutil.which("ffmpeg") and shutil.which("sox")):
        pytest.skip("needs ffmpeg and sox to make the files")
    digits = shared_directory / "speech/digits"
    texts = dict(line.split(maxsplit=1) for line in (digits / "text").read_text().splitlines())
    files = sorted((digits / "enroll/s01").iterdir())
    api("admin", "POST /speakers", files, speaker="s01", text=[texts[f"enroll/s01/{file.name}"] for file in files])
    subprocess.run(
        ["sh", shared_directory / "bench/everyday_files.sh", digits / "test/s01/00.flac", tmp_path], check=True
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attempts, "generate_digits", lambda count: texts["test/s01/00.flac"].replace(" ", ""))
        decisions = {
            file: api.verify_with_challenge("verify", "s01", file).json().get("decision")
            for file in tmp_path.glob("*/*")
        }
    assert len(decisions) == 31
    for file, decision in decisions.items():
        assert decision in (("no-decision", None) if file.parent.name == "never" else ("accept",)), file.name

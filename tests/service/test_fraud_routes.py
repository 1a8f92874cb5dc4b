"""The routes for watchlists, consent and opt-outs."""

import pytest
from fastapi.testclient import TestClient

from speakerver.service.app import create_app
from speakerver.service.policy import Policy
from speakerver.service.runtime import VerificationService
from speakerver.store.profiles import Store

ALTO, BASS = "synthetic-alto", "synthetic-bass"


@pytest.fixture(scope="module")
def service_address(address_factory, template_store):
    return address_factory(template_store)


@pytest.fixture(scope="module")
def send_request(service_address):
    with Store(service_address) as store:
        keys = store.keys.create_role_keys()

    def send_request(operation, audio=(), role="admin", **fields):
        method, path = operation.split()
        files = [("audio", ("a", file.read_bytes())) for file in audio]
        arguments = {"data": fields, "files": files or None} if method == "POST" else {"params": fields}
        return client.request(method, path, headers={"Authorization": f"Bearer {keys[role]}"}, **arguments)

    with TestClient(create_app(VerificationService(service_address, None, Policy(), 1))) as client:
        yield send_request


def test_watchlist_hit_is_audited_and_hidden_from_the_verify_key(
    send_request, service_address, demo_directory, run_cli
):
    enrollment, test = (
        sorted((demo_directory / "enroll" / BASS).iterdir()),
        [demo_directory / "test" / BASS / "00.flac"],
    )
    entry = {"watchlist": "fraud", "entry": "case 12"}
    assert send_request("POST /watchlists", enrollment, **entry).json()["duplicate_of"] == [BASS]
    assert send_request("POST /watchlists", enrollment, **entry).json()["error"] == "entry-exists"
    assert [row["entry"] for row in send_request("GET /watchlists").json()] == ["case 12"]
    responses = []
    for speaker in ALTO, BASS:
        challenge = send_request("POST /challenges", speaker=speaker).json()["challenge"]
        responses.append(send_request("POST /verify", test, "verify", speaker=speaker, challenge=challenge))
    assert responses[0].json() | {"speaker": BASS} == responses[1].json()
    assert responses[1].json()["code"] == "watchlist-match"
    assert "case 12" not in responses[1].text and "fraud" not in responses[1].text
    assert send_request("POST /identify", test).json()["watchlist_match"]["entry"] == "case 12"

    hits = send_request("GET /watchlist-hits").json()
    assert [(hit["entry"], hit["speaker"]) for hit in hits] == [("case 12", name) for name in (None, BASS, ALTO)]
    assert send_request("GET /watchlist-hits", limit=1, before=hits[0]["number"]).json() == hits[1:2]
    assert send_request("GET /audit", limit=1).json()[0]["speaker"] == "case 12 (watchlist fraud)"
    assert run_cli("watchlist", "hits", "--store", service_address).stdout.count("case 12") == 3
    assert [send_request("DELETE /watchlists", **entry).status_code for _ in range(2)] == [204, 404]
    assert {hit["entry"] for hit in send_request("GET /watchlist-hits").json()} == {None}


def test_consent_and_opt_out(send_request, demo_directory):
    audio = sorted((demo_directory / "enroll" / ALTO).iterdir())
    enrollment = send_request("POST /speakers", audio, speaker="O'Hara", consent="form 7", consent_time="2026-03-01")
    assert enrollment.json()["duplicate_of"] == [ALTO]
    consent = send_request("GET /consent", speaker="O\u2019Hara").json()["consent"]
    assert consent == {"time": "2026-03-01T00:00:00+00:00", "reference": "form 7"}
    assert [send_request("POST /opt-outs", speaker="O'Hara").json()["erased"] for _ in range(2)] == [True, False]
    assert send_request("GET /consent", speaker="O'Hara").json()["opted_out"]
    refusal = send_request("POST /speakers", audio, speaker="O'Hara")
    assert (refusal.status_code, refusal.json()["error"]) == (409, "opted-out")
    assert [send_request("DELETE /opt-outs", speaker="O'Hara").status_code for _ in range(2)] == [204, 404]
    actions = [entry["action"] for entry in send_request("GET /audit", limit=5).json()]
    assert actions == ["lift-opt-out", "opt-out", "opt-out", "delete", "enroll"]

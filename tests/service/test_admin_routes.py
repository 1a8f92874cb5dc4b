"""The audit log in HTTP, Python and the command line; key management; and the attempt status."""

import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from fastapi.testclient import TestClient

from speakerver import Verifier
from speakerver.errors import InputError
from speakerver.service.app import create_app
from speakerver.service.attempts import AttemptTracker
from speakerver.service.policy import Policy, RefusalError
from speakerver.service.runtime import VerificationService
from speakerver.store.audit import Actor, Event

ALTO, BASS = "synthetic-alto", "synthetic-bass"
POLICY = Policy(max_failures=2, max_unanswered=3, max_key_failures=4)
DAY_SECONDS = 86_400


@pytest.fixture
def api(address):
    """A client of a service whose workers are not started."""
    service = VerificationService(address, None, POLICY, 1)
    keys, client = service.store.keys.create_role_keys(), TestClient(create_app(service))

    def send_request(key, operation, **fields):
        method, path = operation.split()
        arguments = {"data" if method == "POST" else "params": fields}
        return client.request(method, path, headers={"Authorization": f"Bearer {keys.get(key, key)}"}, **arguments)

    with service.store:
        yield SimpleNamespace(send_request=send_request, service=service, store=service.store)
    for queue in service.queues:
        queue.close()


def test_audit_filters_agree_in_http_python_and_cli(api, address, run_cli):
    alto_id, bass_id = (api.store.find_metadata(name).id for name in (ALTO, BASS))
    for day, (key_name, action, speaker_id, outcome, code, reason) in enumerate(
        [
            ("web", "verify", alto_id, "reject", "voice-mismatch", "the voice does not match"),
            ("ivr", "verify", bass_id, "accept", "match", "the voice matches"),
            ("ivr", "verify", alto_id, "reject", "hung-up", "hung-up"),
            ("web", "challenge", alto_id, "refused", "locked", "locked"),
            ("web", "delete", "former-id", "done", None, None),
        ]
    ):
        event = Event(day * DAY_SECONDS, "verify", key_name, str(day), action, speaker_id, outcome, code, reason=reason)
        api.store.audit.record_event(event)
    with Verifier(address) as verifier:
        for name, filters, expected_days in [
            (None, {}, "43210"),
            (ALTO, {}, "320"),
            (ALTO, {"outcome": "reject"}, "20"),
            (None, {"action": "verify", "key_name": "ivr"}, "21"),
            (None, {"code": "locked"}, "3"),
            (None, {"since": "1970-01-02", "until": "1970-01-04T09:00+09:00"}, "21"),
            (None, {"before": verifier.list_audit_entries()[1].number, "limit": 2}, "21"),
            (BASS, {"code": "x' OR '1'='1"}, ""),
        ]:
            entries = [dataclasses.asdict(entry) for entry in verifier.list_audit_entries(name, **filters)]
            assert "".join(entry["request_id"] for entry in entries) == expected_days
            fields = filters | ({"speaker": name} if name else {})
            assert api.send_request("admin", "GET /audit", **fields).json() == entries
            flags = [f"--{parameter.replace('_', '-')}={value}" for parameter, value in filters.items()]
            result = run_cli("audit", *filter(None, [name]), *flags, "--store", address, "--json")
            assert json.loads(result.stdout) == entries
    lines = run_cli("audit", "--store", address).stdout.splitlines()
    assert lines[1].split()[1:] == ["1970-01-05", "00:00:00", "(deleted)", "delete", "done", "web"]
    assert lines[3].endswith("reject   ivr  the client canceled or disconnected before the decision")


@pytest.mark.parametrize(
    ("flag", "value"),
    [("outcome", "rejected"), ("since", "yesterday"), ("limit", 0), ("before", 1 << 64), ("key-name", "a\0")],
)
def test_invalid_audit_filter_is_named(store, run_cli, flag, value):
    result = run_cli("audit", f"--{flag}", value, "--store", store)
    assert (result.exit_code, result.stderr.startswith(f"error: --{flag} must be")) == (2, True)


def test_audit_of_unserved_store_is_empty_and_creates_no_file(store, verifier, run_cli):
    assert verifier.list_audit_entries(ALTO) == []
    assert run_cli("audit", "--store", store).stdout.startswith("No audit entry")
    assert not list(store.parent.glob("*.service"))
    assert run_cli("audit", "--store", store.with_name("missing.db")).exit_code == 2
    with pytest.raises(InputError, match="must be earlier"):
        verifier.list_audit_entries(since="2027-01-02", until="2027-01-01")


def test_created_key_is_returned_once_and_changes_are_audited(api):
    created = api.send_request("admin", "POST /keys", name="web").json()
    assert api.send_request(created["key"], "GET /key").json() == {"role": "verify", "name": "web"}
    assert [key["name"] for key in api.send_request("admin", "GET /keys").json()] == ["admin", "verify", "web"]
    for operation, fields in [
        ("POST /keys", {"name": "web"}),
        ("POST /keys", {"name": "a b"}),
        ("POST /keys", {"name": "root", "role": "root"}),
        ("DELETE /keys", {"name": "missing"}),
        ("DELETE /keys", {"name": "a\0"}),
    ]:
        assert api.send_request("admin", operation, **fields).json()["error"] == "bad-input"
    assert created["key"] not in "".join(api.send_request("admin", f"GET /{path}").text for path in ("keys", "audit"))
    assert api.send_request("admin", "DELETE /keys", name="web").status_code == 204
    assert api.send_request(created["key"], "GET /key").status_code == 401
    assert [(row["key_name"], row["description"]) for row in api.send_request("admin", "GET /audit").json()] == [
        ("admin", "revoked the key web"),
        ("admin", "created the verify key web"),
    ]


def test_concurrent_revocations_keep_one_admin_key(api):
    response = api.send_request("admin", "DELETE /keys", name="admin")
    assert (response.status_code, response.json()["error"]) == (409, "last-admin-key")
    actor, names = Actor("admin", "admin", None), [f"admin-{index}" for index in range(7)]
    for name in names:
        api.service.admin.create_key(actor, name, "admin")
    with ThreadPoolExecutor(8) as executor:
        futures = [executor.submit(api.service.admin.revoke_key, actor, name) for name in ["admin", *names]]
    assert [type(future.exception()) for future in futures if future.exception()] == [RefusalError]
    assert [key.role for key in api.store.keys.list_keys()] == ["admin", "verify"]


def test_attempt_status_follows_failures_and_both_kinds_of_lock(api):
    def get_status():
        status = api.send_request("verify", "GET /attempts", speaker=ALTO).json()
        return status["attempts_left"], round(status["locked_seconds"] / 60)

    tracker, metadata = AttemptTracker(api.store, POLICY), api.store.find_metadata(ALTO)
    for expected_status in [(2, 0), (1, 0)]:
        assert get_status() == expected_status
        tracker.reserve_failure(metadata)
    assert get_status() == (0, 15)
    api.send_request("admin", "DELETE /locks", speaker=ALTO)
    assert get_status() == (2, 0)
    for _ in range(POLICY.max_unanswered):
        tracker.create_challenge(metadata)
    assert get_status() == (0, 15)


def test_unknown_names_in_attempt_status_count_against_key_limit(api):
    errors = [api.send_request("verify", "GET /attempts", speaker=f"n{index}").json()["error"] for index in range(5)]
    assert errors == ["unknown-speaker"] * 4 + ["key-limited"]

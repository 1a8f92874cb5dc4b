"""The page in Chromium, without real-time audio: a stub replaces the microphone module.

With SPEAKERVER_SCREENSHOTS=DIRECTORY, the tests save each view there, at desktop width and at 320 px.
"""

import os
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from speakerver import Verifier
from speakerver.service.attempts import AttemptTracker
from speakerver.service.policy import Policy
from speakerver.service.runtime import VerificationService
from speakerver.store.audit import Event
from speakerver.store.profiles import Store

if not shutil.which("chromium") and os.environ.get("CI") != "true":
    pytest.skip("needs chromium", allow_module_level=True)

from playwright.sync_api import expect, sync_playwright

TIMEOUT_MS = 90_000  # the first enrollment after installation compiles the kernels
expect.set_options(timeout=TIMEOUT_MS)

ALTO, TENOR, OHARA = "synthetic-alto", "synthetic-tenor", "O'Hara <b>"
POLICY = Policy(max_failures=2, challenge_seconds=3000, allow_replay=True)
# Recording N consists of the text "take-N".
MICROPHONE_STUB = """
let takeCount = 0;
export async function startRecording(onFrame) {
  onFrame(new Int16Array(160), 16000, -20);
  return async () => new Blob([`take-${++takeCount}`]);
}
"""


@pytest.fixture(scope="module")
def server(start_server, template_store, demo_directory, tmp_path_factory):
    address = shutil.copy(template_store, tmp_path_factory.mktemp("page"))
    with Verifier(address) as verifier:
        verifier.delete("synthetic-bass")
        verifier.enroll(OHARA, demo_directory / "enroll/synthetic-bass")
    with Store(address) as store:
        keys = store.keys.create_role_keys()
    service = VerificationService(address, None, POLICY, 1)
    with start_server(service) as port:
        yield SimpleNamespace(url=f"http://127.0.0.1:{port}/", keys=keys, store=service.store)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium") or "chromium")


@pytest.fixture
def page(server, browser):
    """The page, signed in as an admin. The test fails if a script throws."""
    errors = []
    with browser.new_context(viewport={"width": 1040, "height": 600}, timezone_id="Asia/Seoul") as context:
        page = context.new_page()
        page.set_default_timeout(TIMEOUT_MS)
        page.on("pageerror", lambda error: errors.append(error))
        page.route(
            "**/microphone.js", lambda route: route.fulfill(body=MICROPHONE_STUB, content_type="text/javascript")
        )
        page.clock.install()
        page.goto(server.url)
        submit_input(page, "Key", server.keys["admin"])
        expect(page.locator("#speakers li").first).to_be_visible()
        yield page
    assert errors == []


def submit_input(page, label, text):
    page.get_by_label(label, exact=True).fill(text)
    page.keyboard.press("Enter")


def press_button(page, name):
    page.get_by_role("button", name=name, exact=True).press("Enter")


def open_view(page, name):
    page.get_by_role("link", name=name, exact=True).press("Enter")


def press_and_answer(page, name, *, accept):
    """Press the button `name`, and return the message of its confirmation dialog."""
    messages = []
    page.once(
        "dialog", lambda dialog: (messages.append(dialog.message), dialog.accept() if accept else dialog.dismiss())
    )
    press_button(page, name)
    [message] = messages
    return message


def check_layout(page, name):
    """Assert that the view fits a width of 320 px."""
    for width in (320, 1040):
        page.set_viewport_size({"width": width, "height": 600})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        if directory := os.environ.get("SPEAKERVER_SCREENSHOTS"):
            page.screenshot(path=Path(directory, f"{name}-{width}.png"), full_page=True)


def record_take(page):
    button = page.locator("#enroll .record")
    expect(button).to_be_focused()
    page.keyboard.press("Space")
    expect(button).to_have_text("Done")
    page.clock.fast_forward(1000)
    page.keyboard.press("Space")
    page.clock.fast_forward(300)
    expect(page.locator("#enroll .record:visible", has_text="Checking")).to_have_count(0)


def test_takes_survive_dismissed_confirmations_and_can_be_redone(page):
    press_button(page, f"Add speech: {ALTO}")
    record_take(page)
    page.get_by_label("New speaker's name").fill("Ana")
    for name in ("Start", f"Replace: {TENOR}", "Cancel", "Forget key"):
        assert press_and_answer(page, name, accept=False) == f"Discard 1 recorded string of {ALTO}?"
    page.locator("#enroll .record").focus()
    check_layout(page, "enroll")
    record_take(page)
    page.get_by_label("Consent reference").fill("form-7")
    page.get_by_role("button", name="Redo 2").press("Enter")
    page.keyboard.press("Escape")
    page.get_by_role("button", name="Redo 1").press("Enter")
    record_take(page)
    check_layout(page, "review")

    page.evaluate("""() => {
      const originalFetch = fetch;
      window.fetch = (path, request) => {
        if (request.method === "POST") window.postedBody = request.body;
        return originalFetch(path, request);
      };
    }""")
    press_button(page, "Save")
    expect(page.locator("#enroll .notice")).to_contain_text("Nothing was saved")
    assert page.evaluate("Promise.all(postedBody.getAll('audio').map((file) => file.text()))") == ["take-3", "take-2"]
    assert page.evaluate("postedBody.get('consent')") == "form-7"
    expect(page.locator("#takes button:visible")).to_have_count(2)
    check_layout(page, "failure")

    press_and_answer(page, f"Replace: {TENOR}", accept=True)
    expect(page.locator("#enroll-progress")).to_contain_text("0 of 6")
    expect(page.get_by_label("Consent reference")).to_have_value("")


def test_verify_key_sees_remaining_attempts_lock_after_cancel_and_unlock(page, server):
    tracker, metadata = AttemptTracker(server.store, POLICY), server.store.find_metadata(TENOR)
    notice, attempt_count = page.locator("#verify .notice"), page.locator("#attempts-left")
    press_button(page, "Forget key")
    submit_input(page, "Key", server.keys["verify"])
    expect(page.locator("#views")).to_be_hidden()
    tracker.reserve_failure(metadata)
    submit_input(page, "Who is speaking?", TENOR)
    expect(attempt_count).to_have_text("1 attempt left before a lockout.")
    check_layout(page, "attempts")

    page.keyboard.press("Space")
    expect(page.locator("#verify .record")).to_have_text("Done")
    page.keyboard.press("Escape")
    expect(notice).to_contain_text("Try again")
    expect(attempt_count).to_contain_text("1 attempt left")
    tracker.reserve_failure(metadata)  # the service counts a stream's last audio after the stream has closed
    page.clock.fast_forward(2000)
    expect(notice).to_contain_text("is locked for 15 min")
    expect(notice).not_to_contain_text("Try again")
    check_layout(page, "locked")

    with page.expect_response("**/attempts?*"):
        press_button(page, "Get digits")
    expect(notice).to_have_text(f"{TENOR} is locked for 15 min. An admin can unlock them sooner.")
    tracker.unlock_speaker(metadata)
    page.clock.fast_forward(2000)
    expect(notice).to_be_hidden()
    expect(attempt_count).to_contain_text("2 attempts left")


def test_search_ignores_typographic_apostrophes(page):
    search_input = page.get_by_label("Find a speaker")
    search_input.evaluate("(input) => (input.hidden = false)")  # it appears only for more than 10 speakers
    search_input.fill("o\N{RIGHT SINGLE QUOTATION MARK}hara")
    expect(page.locator("#speakers .name")).to_have_text([OHARA])


def test_history_shows_reasons_and_is_filtered_and_paginated(page, server):
    speaker_id, rows = server.store.find_metadata(OHARA).id, page.locator("#history li")
    event = Event(time.time(), "verify", "web", "call-7", "verify", speaker_id, "accept", "match", 7.5, 2.25, "matches")
    for _ in range(49):
        server.store.audit.record_event(event)
    for changes in [
        {"code": "hung-up", "reason": "hung-up", "score": None, "time": 1_767_283_200},  # 2026-01-02 01:00 in Seoul
        {"code": "voice-mismatch", "reason": "the voice does not match", "score": -3.0},
    ]:
        server.store.audit.record_event(event._replace(outcome="reject", **changes))
    press_button(page, f"History: {OHARA}")
    expect(rows).to_have_count(50)
    press_button(page, "Show older")
    expect(rows).to_have_count(51)
    expect(rows.last).to_be_focused()

    page.get_by_label("Outcome").select_option("Rejected")
    expect(rows).to_have_count(2)
    expect(rows).to_contain_text(["The voice does not match.", "The client canceled or disconnected"])
    expect(rows.first).to_contain_text("score -3.00, threshold 2.25")
    expect(rows.locator(".name")).to_have_text([OHARA] * 2)
    check_layout(page, "history")
    page.get_by_label("From", exact=True).fill("2026-01-02")
    page.get_by_label("To", exact=True).fill("2026-01-02")
    press_button(page, "Apply")
    expect(rows).to_have_count(1)
    expect(rows).to_contain_text("The client canceled")
    submit_input(page, "Speaker", "nobody")
    expect(page.locator("#history .notice")).to_contain_text("No such speaker")
    expect(rows).to_have_count(0)


def test_new_key_is_shown_once_and_last_admin_key_has_no_revoke_button(page, server):
    open_view(page, "Keys")
    expect(page.locator("#keys li").first).to_contain_text("the last admin key")
    expect(page.get_by_role("button", name="Revoke: admin")).to_have_count(0)
    page.get_by_label("Role").select_option("admin")
    submit_input(page, "New key's name", "ops")
    expect(page.get_by_role("button", name="Copy")).to_be_focused()
    key = page.locator("#created-key code").inner_text()
    assert tuple(server.store.keys.authenticate_key(key)) == ("admin", "ops")
    expect(page.locator("#keys li")).to_have_count(3)
    check_layout(page, "keys")
    press_button(page, "I have saved it")
    assert key not in page.content()

    assert "will be signed out" in press_and_answer(page, "Revoke: admin", accept=False)
    press_and_answer(page, "Revoke: ops", accept=True)
    expect(page.locator("#keys .name")).to_have_text(["admin", "verify"])
    assert server.store.keys.authenticate_key(key) is None


def test_watchlist_entry_is_added_matched_and_removed(page, server, demo_directory):
    open_view(page, "Watchlists")
    expect(page.locator("#hits")).to_contain_text("No attempt has matched")
    page.get_by_label("Watchlist", exact=True).fill("fraud")
    page.get_by_label("Recordings").set_input_files(sorted((demo_directory / "enroll/synthetic-soprano").iterdir()))
    submit_input(page, "New entry's name", "case <i>7")
    expect(page.locator("#watchlists .notice")).to_contain_text("already enrolled as synthetic-soprano")

    audio = (demo_directory / "test/synthetic-soprano/00.flac").read_bytes()
    response = page.request.post(
        f"{server.url}verify",
        headers={"Authorization": f"Bearer {server.keys['verify']}"},
        multipart={"speaker": OHARA, "audio": {"name": "a.flac", "mimeType": "audio/flac", "buffer": audio}},
    )
    assert response.json()["code"] == "watchlist-match"
    page.reload()
    expect(page.locator("#hits li")).to_contain_text(f"{OHARA} RejectedThe voice matched case <i>7 (watchlist fraud).")
    check_layout(page, "watchlists")
    press_and_answer(page, "Remove: case <i>7 (watchlist fraud)", accept=True)
    expect(page.locator("#hits li")).to_contain_text("an entry that has been removed")
    press_button(page, f"History: {OHARA}")
    page.get_by_label("Reason").select_option("Watchlist match")
    expect(page.locator("#history li")).to_have_count(1)
    expect(page.locator("#history li")).to_contain_text("The voice is on a watchlist.")


def test_opt_out_erases_profile_and_blocks_enrollment_until_lifted(page, server):
    name, notice = "synthetic-mezzo", page.locator("#consent .notice")
    expect(page.locator("#speakers li")).to_have_count(6)
    check_layout(page, "speakers")
    press_button(page, f"Consent: {name}")
    expect(notice).to_contain_text("No consent recorded")
    press_and_answer(page, "Record opt-out", accept=False)
    assert server.store.find_metadata(name)
    press_and_answer(page, "Record opt-out", accept=True)
    expect(notice).to_contain_text("The profile was erased")
    assert server.store.find_metadata(name) is None
    check_layout(page, "consent")

    open_view(page, "Speakers")
    submit_input(page, "New speaker's name", name)
    expect(page.locator("#enroll .notice")).to_contain_text("has opted out")
    open_view(page, "Consent")
    press_and_answer(page, "Lift opt-out", accept=True)
    expect(notice).to_contain_text("Not enrolled")

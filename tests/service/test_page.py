"""The page in Chromium, with a file of synthetic speech as its microphone.

With SPEAKERVER_SCREENSHOTS=DIRECTORY, the tests save screenshots there; page.png is the README's.
"""

import contextlib
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
from make_demo_voices import VOICES, synthesize_digits
from service_process import run_service

from speakerver.store.profiles import Store

if not (shutil.which("chromium") and shutil.which("espeak-ng")) and os.environ.get("CI") != "true":
    pytest.skip("needs chromium and espeak-ng", allow_module_level=True)

from playwright.sync_api import expect, sync_playwright

TIMEOUT_MS = 90_000  # the first enrollment after installation compiles the kernels
expect.set_options(timeout=TIMEOUT_MS)

NAME = "Ana (synthetic)"


class PageDriver:
    """Operates the page with the keyboard only."""

    def __init__(self, page, microphone):
        self.page, self.microphone = page, microphone
        self.rng = np.random.default_rng(0)

    def submit_input(self, label, text):
        self.page.get_by_label(label, exact=True).fill(text)
        self.page.keyboard.press("Enter")

    def read_prompt(self, section):
        expect(self.page.locator(f"{section} .record")).to_be_focused()
        expect(self.page.locator(f"{section} .record")).to_have_text("Record")
        return self.page.locator(f"{section} .digits").inner_text()

    def play_digits(self, digits, voice="synthetic-alto"):
        """Press Record. Chromium rereads the file each time that the microphone is opened."""
        soundfile.write(self.microphone, np.pad(synthesize_digits(digits, *VOICES[voice], self.rng), (8000, 0)), 16000)
        self.page.evaluate("capture = null")
        self.page.keyboard.press("Space")
        self.page.wait_for_function("() => capture?.hasSound")

    def record_digits(self, digits, voice="synthetic-alto"):
        """Record one enrollment prompt, and press Done once the file has ended."""
        self.play_digits(digits, voice)
        self.page.wait_for_function("() => capture.silenceSeconds > 0.4 && capture.seconds > 1")
        self.page.keyboard.press("Space")
        expect(self.page.locator("#enroll .record:visible", has_text=re.compile("Done|Checking"))).to_have_count(0)

    def press_button(self, name):
        self.page.get_by_role("button", name=name, exact=True).press("Enter")

    def save_screenshot(self, name):
        if directory := os.environ.get("SPEAKERVER_SCREENSHOTS"):
            self.page.screenshot(path=Path(directory, f"{name}.png"), full_page=True)


# Measures the audio that the page receives, so that the tests wait for audio time instead of wall-clock time.
CAPTURE_MONITOR_SCRIPT = """
window.capture = null;
window.AudioWorkletNode = class extends AudioWorkletNode {
  constructor(context, ...rest) {
    super(context, ...rest);
    const stats = (capture = { seconds: 0, hasSound: false, silenceSeconds: 0 });
    this.port.addEventListener("message", ({ data }) => {
      const seconds = data.length / context.sampleRate;
      stats.seconds += seconds;
      stats.hasSound ||= data.some((sample) => sample > 2000);
      stats.silenceSeconds = data.some((sample) => sample > 50) ? 0 : stats.silenceSeconds + seconds;
    });
  }
};
"""


@contextlib.contextmanager
def open_page(url, directory, *flags, width=1040, height=600):
    """Fails if the page throws, or sends a request to another host."""
    microphone, errors = directory / "microphone.wav", []
    flags = ["--use-fake-device-for-media-stream", f"--use-file-for-fake-audio-capture={microphone}%noloop", *flags]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium") or "chromium", args=flags)
        page = browser.new_page(viewport={"width": width, "height": height})
        page.set_default_timeout(TIMEOUT_MS)
        page.add_init_script(CAPTURE_MONITOR_SCRIPT)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: request.url.startswith((url, "data:")) or errors.append(request.url))
        page.goto(url)
        yield PageDriver(page, microphone)
        browser.close()
    assert errors == []


# The request reaches the service, but the page gets a network error.
DROP_NEXT_RESPONSE_SCRIPT = """() => {
  const originalFetch = fetch;
  window.fetch = async (path, request) => {
    const response = await originalFetch(path, request);
    if (request.method !== "POST") return response;
    window.fetch = originalFetch;
    throw new TypeError("Failed to fetch");
  };
}"""


def test_enroll_verify_and_delete(tmp_path, demo_directory):
    with (
        run_service(tmp_path / "store.db", "--workers", "1", "--challenge-seconds", "300", "--allow-replay") as service,
        open_page(service.url, tmp_path, "--use-fake-ui-for-media-stream") as driver,
    ):
        page = driver.page
        driver.submit_input("Key", "wrong")
        expect(page.locator("#sign-in .notice")).to_contain_text("does not know this key")
        driver.submit_input("Key", service.keys["admin"])
        expect(page.locator("#speakers")).to_contain_text("Nobody is enrolled")

        driver.submit_input("New speaker's name", NAME)
        for _ in range(5):
            driver.record_digits(driver.read_prompt("#enroll"))
        expect(page.locator("#speakers")).to_contain_text("Nobody is enrolled")
        page.evaluate(DROP_NEXT_RESPONSE_SCRIPT)
        driver.record_digits(driver.read_prompt("#enroll"))
        page.get_by_label("Consent reference").fill("form-7")
        driver.press_button("Save")
        driver.press_button("Send again")
        expect(page.locator("#enroll .notice")).to_contain_text("can now be verified")
        expect(page.locator("#speakers .state")).to_have_text("Ready")
        expect(page.locator("#speakers li")).to_contain_text("all ten digits")
        driver.press_button(f"Consent: {NAME}")
        expect(page.locator("#consent .notice")).to_contain_text("Reference: form-7")
        page.go_back()

        verdict = page.locator("#verify .notice")
        driver.submit_input("Who is speaking?", NAME)
        driver.play_digits(driver.read_prompt("#verify"), "synthetic-bass")
        expect(verdict).to_contain_text("RejectedThe voice does not match")
        expect(page.locator("#attempts-left")).to_have_text("4 attempts left before a lockout.")
        page.keyboard.press("Enter")
        driver.play_digits(driver.read_prompt("#verify").translate(str.maketrans("0123456789", "5678901234")))
        expect(verdict).to_contain_text("RejectedThe voice matches, but the digits are not")
        page.keyboard.press("Enter")
        driver.play_digits(driver.read_prompt("#verify"))
        expect(page.locator("#verify .status")).to_contain_text("heard")
        driver.save_screenshot("page")
        expect(verdict).to_contain_text("Accepted")

        driver.press_button(f"Add speech: {NAME}")
        driver.record_digits(driver.read_prompt("#enroll"), "synthetic-bass")
        driver.record_digits(driver.read_prompt("#enroll"), "synthetic-bass")
        driver.press_button("Save")
        expect(page.locator("#enroll .notice")).to_contain_text(f"does not verify as '{NAME}'.One person must")
        driver.save_screenshot("refused")

        page.once("dialog", lambda dialog: dialog.accept())
        page.get_by_role("button", name=f"Delete: {NAME}").press("Enter")
        expect(page.locator("#speakers .name")).to_have_count(0)
        expect(verdict).to_be_hidden()


def test_narrow_viewport_shows_denied_microphone_error(store, verifier, demo_directory, tmp_path):
    name = '<img src="x" onerror="alert(1)"> 김/' + "long" * 20
    verifier.enroll(name, demo_directory / "enroll/synthetic-bass")
    with (
        run_service(store, "--workers", "1") as service,
        open_page(service.url, tmp_path, "--use-fake-ui-for-media-stream=deny", width=340, height=553) as driver,
    ):
        page = driver.page
        driver.submit_input("Key", service.keys["admin"])
        expect(page.locator("#speakers .name").first).to_have_text(name)
        driver.submit_input("Who is speaking?", "synthetic-alto")
        driver.read_prompt("#verify")
        page.keyboard.press("Space")
        expect(page.locator("#verify .notice")).to_contain_text("not allowed to use the microphone")
        expect(page.locator("#verify .notice")).to_be_in_viewport(ratio=1)
        page.keyboard.press("Tab")
        expect(page.locator("#verify .cancel")).to_be_focused()
        assert page.evaluate("document.documentElement.scrollWidth") <= 340
        driver.save_screenshot("phone")

        page.get_by_role("button", name="Forget key").press("Enter")
        driver.submit_input("Key", service.keys["verify"])
        expect(page.locator("section:visible h2")).to_have_text(["Verify"])
        driver.submit_input("Who is speaking?", "nobody")
        expect(page.locator("#verify .notice")).to_contain_text("No such speaker")

        page.get_by_role("link", name="API").press("Enter")
        expect(page.locator("body")).to_contain_text("/challenges")
        driver.save_screenshot("openapi")


def test_error_notices_offer_actions_and_stale_state_is_cleared(store, verifier, demo_directory, tmp_path):
    with (
        run_service(store, "--workers", "1", "--max-failures", "1", "--challenge-seconds", "300") as service,
        open_page(service.url, tmp_path, "--use-fake-ui-for-media-stream", width=375, height=553) as driver,
    ):
        page, verdict, record = driver.page, *map(driver.page.locator, ("#verify .notice", "#verify .record"))
        page.clock.install()
        page.reload()
        driver.submit_input("Key", service.keys["admin"])
        driver.submit_input("Who is speaking?", "synthetic-tenor")
        driver.read_prompt("#verify")
        page.get_by_label("Who is speaking?").fill("synthetic-alto")
        expect(record).to_be_hidden()

        page.keyboard.press("Enter")
        driver.read_prompt("#verify")
        page.clock.fast_forward(301_000)
        expect(verdict).to_contain_text("The digits have expired")
        expect(record).to_be_hidden()
        driver.press_button("Get new digits")

        digits = driver.read_prompt("#verify")
        soundfile.write(driver.microphone, np.zeros(16_000), 16_000)
        record.dblclick(delay=100)
        page.wait_for_function("() => capture?.seconds > 1")
        expect(record).to_have_text("Done")
        record.click()
        expect(verdict).to_contain_text("No sound was detected")
        assert driver.read_prompt("#verify") == digits

        driver.play_digits(digits[:5], "synthetic-bass")
        expect(verdict).to_contain_text("is locked for 15 min")
        driver.save_screenshot("locked")
        driver.press_button("Unlock: synthetic-alto")
        expect(verdict).to_be_hidden()

        driver.press_button("Get digits")
        driver.play_digits(driver.read_prompt("#verify") * 3)
        expect(page.locator("#verify .status")).to_contain_text(re.compile(r"heard [1-9]"))
        page.keyboard.press("Escape")
        expect(verdict).to_contain_text(re.compile("Canceled.*is locked for"))
        driver.press_button("Unlock: synthetic-alto")

        verifier.enroll("by voice", demo_directory / "enroll/synthetic-bass")
        driver.submit_input("Who is speaking?", "by voice")
        driver.read_prompt("#verify")
        expect(record).to_be_in_viewport(ratio=1)
        driver.play_digits("1 5 7 9")
        expect(page.locator("#verify .status")).to_contain_text("heard")
        page.clock.fast_forward(3000)
        assert record.text_content() == "Checking…"
        expect(verdict).to_contain_text("Rejected")
        verifier.delete("by voice")

        page.route_web_socket("**/stream", lambda socket: None)  # from now on, it never responds
        page.reload()
        driver.submit_input("Who is speaking?", "synthetic-alto")
        driver.play_digits(driver.read_prompt("#verify"))
        page.clock.fast_forward(16_000)
        expect(verdict).to_contain_text(re.compile("does not respond.*Try again"))

        driver.submit_input("New speaker's name", "synthetic-alto")
        driver.press_button("Replace")
        expect(page.locator("#enroll-progress")).to_contain_text("the old profile stays")
        verifier.delete("synthetic-tenor")
        expect(page.locator("#speakers li")).to_have_count(5)

        with Store(store) as opened_store:
            keys = opened_store.keys.create_role_keys(replace=True)
        expect(page.locator("#sign-in .notice")).to_contain_text("does not know this key")
        driver.submit_input("Key", keys["verify"])
        expect(page.locator("section:visible h2")).to_have_text(["Verify"])
        assert "synthetic" not in page.content()

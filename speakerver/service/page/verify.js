// Verification: requests a challenge, streams the microphone, and shows the decision.

import { sendRequest } from "./api.js";
import { watchAttempts } from "./attempts.js";
import { readName } from "./names.js";
import { formatCount, formatMinutes, formatSentence, showNotice } from "./notice.js";
import { Recorder } from "./recorder.js";
import { openStream } from "./stream.js";

const HEADINGS = {
  accept: { severity: "success", title: "Accepted" },
  reject: { severity: "error", title: "Rejected" },
  "no-decision": { severity: "warning", title: "No decision" },
};
const VERDICT_HINTS = {
  "voice-mismatch": "If this is the right person, try somewhere quieter, with the microphone used to enroll.",
  "wrong-digits": "Read each digit by itself, and say nothing else.",
  "heard-before": "Speak live; a recording does not pass.",
  "watchlist-match": "An admin can review this under Watchlists.",
  "not-enough-speech": "Watch that the level meter moves as you speak.",
};
// Errors that a retry does not resolve. `isCurrent` tells from the speaker's entry whether the error still applies.
const PERSISTENT_ERRORS = {
  "unknown-speaker": { hint: "Check the spelling; capitals count.", isCurrent: (entry) => !entry },
  "missing-digits": {
    hint: "An admin can add them, with Add speech.",
    isCurrent: (entry) => entry && entry.missing_digits !== "",
  },
};

// Without a prompt the service cannot detect the end of the utterance, so a pause this long ends the stream.
const END_PAUSE_MS = 3000;

const section = document.querySelector("#verify");
const nameInput = section.querySelector("input");
const attemptCount = section.querySelector("#attempts-left");
const recorder = new Recorder(section, () => {
  const lines = ["Canceled. If speech was detected, it may count as a failed attempt."];
  showOutcome(attempt.stream ? { lines } : {}, attempt.stream ? { "Try again": startAttempt } : {});
});
let attempt = null; // { speaker, abortController, countdownTimer, stream }

function stopAttempt() {
  attempt?.abortController.abort();
  clearInterval(attempt?.countdownTimer);
  recorder.close();
  showAttemptCount(null);
}

function showAttemptCount(status) {
  const message = status?.attempts_left ? `${formatCount(status.attempts_left, "attempt")} left before a lockout.` : "";
  if (attemptCount.textContent !== message) attemptCount.textContent = message;
}

// Ends an attempt that was not accepted. `notice` is shown with `actions` or, while the speaker is locked, with the
// remaining time. The status is polled: a canceled stream is counted after it closes, and any admin can end a lock.
function showOutcome(notice, actions, lockedSeconds = 0) {
  stopAttempt();
  attempt.abortController = new AbortController();
  const { speaker } = attempt;
  const describeLock = (seconds) =>
    seconds ? `${speaker} is locked for ${formatMinutes(seconds)}. An admin can unlock them sooner.` : "";
  let lockText = describeLock(lockedSeconds);
  const renderNotice = (scroll) => {
    const lockNotice = { ...notice, severity: "error", lines: [...(notice.lines ?? []), lockText] };
    showNotice(section, { ...(lockText ? lockNotice : { ...notice, actions }), scroll });
  };
  renderNotice(true);
  watchAttempts(speaker, attempt.abortController.signal, (status) => {
    showAttemptCount(status);
    if (status && describeLock(status.locked_seconds) === lockText) return;
    const wasLocked = Boolean(lockText);
    lockText = describeLock(status?.locked_seconds);
    if (!status || (wasLocked && !lockText)) [notice, actions] = [{}, {}];
    renderNotice(!wasLocked && section.contains(document.activeElement));
  });
}

function showDecision(verdict, digits) {
  const { score, threshold } = verdict;
  const details = [`Claim: ${verdict.speaker}`];
  if (digits) details.push(`prompt ${digits}`);
  if (score !== null) details.push(`score ${score.toFixed(1)}, threshold ${threshold.toFixed(1)}`);
  const hint = verdict.locked_seconds ? "" : VERDICT_HINTS[verdict.code];
  const notice = { ...HEADINGS[verdict.decision], lines: [formatSentence(verdict.reason), hint, details.join(" · ")] };
  if (verdict.decision !== "accept") return showOutcome(notice, { "Try again": startAttempt }, verdict.locked_seconds);
  stopAttempt();
  showNotice(section, { ...notice, speaker: verdict.speaker });
}

const showExpiry = () =>
  showOutcome({ severity: "warning", lines: ["The digits have expired."] }, { "Get new digits": startAttempt });

function showFailure(error, speaker) {
  if (error.code === "invalid-challenge") return showExpiry();
  if (error.code === "locked" && error.retryAfterSeconds) return showOutcome({}, {}, error.retryAfterSeconds);
  const { hint, isCurrent } = PERSISTENT_ERRORS[error.code] ?? {};
  const notice = { severity: "error", lines: [formatSentence(error.message), hint] };
  if (!hint && attempt.stream) return showOutcome(notice, { "Try again": startAttempt });
  stopAttempt();
  showNotice(section, { ...notice, ...(hint ? { speaker, isCurrent } : { actions: { "Try again": startAttempt } }) });
}

function startCountdown(seconds) {
  const deadline = Date.now() + 1000 * seconds;
  const updateCountdown = () => {
    const remainingSeconds = Math.ceil((deadline - Date.now()) / 1000);
    remainingSeconds > 0 ? recorder.setCountdown(`${remainingSeconds} s left`) : showExpiry();
  };
  attempt.countdownTimer = setInterval(updateCountdown, 250);
  updateCountdown();
}

// Called at the first sound, so that a muted microphone does not consume the challenge.
function startStream(speaker, challenge, digits, sampleRate) {
  const { signal } = attempt.abortController;
  const onProgress = (speechSeconds) => {
    recorder.setStatus(speechSeconds ? `heard ${speechSeconds.toFixed(1)} s of speech` : "");
    if (speechSeconds && !challenge) recorder.scheduleFinish(END_PAUSE_MS);
  };
  const stream = openStream({ speaker, challenge, sample_rate: sampleRate }, onProgress, signal);
  // The challenge is consumed in any case, so an error also ends this attempt.
  stream.verdict
    .then(
      (verdict) => signal.aborted || showDecision(verdict, digits),
      (error) => signal.aborted || showFailure(error, speaker),
    )
    .finally(() => dispatchEvent(new Event("speakers-changed")));
  return stream;
}

function showChallenge(speaker, { challenge, digits = "", expires_in }) {
  const instruction = challenge
    ? `${speaker}: press Record and read these digits. It stops by itself.`
    : `${speaker} has no digits enrolled, so only the voice is checked. Press Record and talk until it stops.`;
  const onComplete = () => {
    clearInterval(attempt.countdownTimer);
    recorder.setCountdown("");
    attempt.stream.endAudio();
  };
  recorder.showPrompt(instruction, digits, onComplete, (frame, sampleRate) => {
    attempt.stream ??= startStream(speaker, challenge, digits, sampleRate);
    attempt.stream.sendMessage(frame);
  });
  if (challenge) startCountdown(expires_in);
}

async function startAttempt() {
  stopAttempt();
  showNotice(section);
  const speaker = readName(nameInput);
  attempt = { speaker, abortController: new AbortController() };
  const { signal } = attempt.abortController;
  const result = await sendRequest("POST", "challenges", { speaker }, { signal }).catch((error) => error);
  if (signal.aborted) return;
  if (result instanceof Error && result.code !== "no-digits") return showFailure(result, speaker);
  showChallenge(speaker, result);
  const status = await sendRequest("GET", "attempts", { speaker }, { signal }).catch(() => null);
  if (signal.aborted) return;
  // A speaker without digits gets no challenge, so no request has reported their lock yet.
  if (status?.locked_seconds && result instanceof Error) showOutcome({}, {}, status.locked_seconds);
  else showAttemptCount(status);
}

// A challenge or a decision applies only to the name for which it was requested.
nameInput.oninput = () => {
  stopAttempt();
  showNotice(section);
};

section.querySelector("form").onsubmit = (event) => {
  event.preventDefault();
  startAttempt();
};

// Enrollment. All recordings are sent in one request, so that the service validates them together before saving.

import { findSpeaker, sendRequest } from "./api.js";
import { fetchConsent } from "./consent.js";
import { readName } from "./names.js";
import { createElement, formatCount, formatDigits, formatSentence, showError, showNotice } from "./notice.js";
import { Recorder } from "./recorder.js";
import { describeVoiceMatches } from "./watchlists.js";

// Six prompts of five digits contain every digit three times.
const PROMPT_COUNT = 6;
const ADDITIONAL_PROMPT_COUNT = 2;
const PROMPT_LENGTH = 5;
// After these errors, it is unknown whether the service saved the enrollment.
const RETRYABLE_CODES = ["no-response", "worker-lost", "unavailable", "busy", "stalled"];

const section = document.querySelector("#enroll");
const progress = section.querySelector("#enroll-progress");
const takeList = section.querySelector("#takes");
const consentField = section.querySelector("#enroll-consent");
const consentInput = consentField.querySelector("input");
const recorder = new Recorder(section, () => cancelRecording(currentJob));
// The enrollment that is not saved yet. Each of its `takes` is { digits, audio }, with `audio` once it is recorded.
let currentJob = null;

export const isReady = (entry) => entry.enough && !(entry.prompted && entry.missing_digits);

function* generatePrompts() {
  for (;;) {
    const remainingDigits = [..."0123456789"];
    const drawDigit = () => remainingDigits.splice(Math.floor(Math.random() * remainingDigits.length), 1)[0];
    while (remainingDigits.length) yield Array.from({ length: PROMPT_LENGTH }, drawDigit).join("");
  }
}

function showProgress(fraction, text) {
  const bar = progress.querySelector("progress");
  fraction === null ? bar.removeAttribute("value") : (bar.value = fraction);
  progress.querySelector("p").textContent = text;
  progress.hidden = false;
}

const getVersion = (entry) => JSON.stringify(entry && [entry.number, entry.updated, entry.speech_seconds]);

const countRecordedTakes = (job) => job?.takes.filter((take) => take.audio).length ?? 0;

// Returns whether the unsaved takes may be discarded. The user is asked if there are any.
export function confirmDiscard() {
  const takeCount = countRecordedTakes(currentJob);
  if (!takeCount) return true;
  const takes = `${formatCount(takeCount, "recorded string")} of ${currentJob.speaker}`;
  return confirm(currentJob.isSubmitted ? `Saving the ${takes} is not confirmed. Go on?` : `Discard ${takes}?`);
}

export function discardJob() {
  currentJob = null;
  recorder.close();
  progress.hidden = takeList.hidden = consentField.hidden = true;
}

function cancelEnrollment() {
  if (!confirmDiscard()) return;
  discardJob();
  showNotice(section, { lines: ["Canceled. These strings were not saved."] });
}

// Canceling a redo keeps the earlier take.
const cancelRecording = (job) => (job.activeTake.audio ? continueEnrollment(job) : cancelEnrollment());

// `mode` is "new", "add" or "replace". `previousEntry` is the speaker's entry of GET /speakers, if they are enrolled.
function startEnrollment(speaker, mode, previousEntry) {
  const takeCount = mode === "add" && previousEntry.missing_digits === "" ? ADDITIONAL_PROMPT_COUNT : PROMPT_COUNT;
  const prompts = generatePrompts();
  const takes = Array.from({ length: takeCount }, () => ({ digits: prompts.next().value }));
  currentJob = { speaker, mode, previousEntry, takes };
  consentInput.value = "";
  continueEnrollment(currentJob);
}

// Shows the progress, and a Redo button for each recorded take.
function showTakes(job) {
  const [recordedCount, takeCount] = [countRecordedTakes(job), job.takes.length];
  const suffix = job.mode === "replace" ? " · the old profile stays until all are accepted" : "";
  showProgress(recordedCount / takeCount, `${recordedCount} of ${takeCount} strings${suffix}`);
  const createButton = (take, index) =>
    createElement("button", `Redo ${index + 1}`, {
      className: "secondary",
      title: formatDigits(take.digits),
      ariaLabel: `Redo ${index + 1}: ${formatDigits(take.digits)}`,
      hidden: !take.audio,
      onclick: () => recordTake(job, take),
    });
  takeList.replaceChildren(...job.takes.map(createButton));
  takeList.hidden = !recordedCount;
  consentField.hidden = false;
}

function recordTake(job, take) {
  job.activeTake = take;
  showNotice(section);
  showTakes(job);
  const task = take.audio ? `redo string ${job.takes.indexOf(take) + 1}. Press` : "press";
  const instruction = `${job.speaker}: ${task} Record, read these digits, then press Done.`;
  recorder.showPrompt(instruction, take.digits, (audio) => {
    take.audio = audio;
    continueEnrollment(job);
  });
}

// Prompts for the next missing take. Saving waits for a confirmation, so that the last take can also be redone.
function continueEnrollment(job) {
  const missingTake = job.takes.find((take) => !take.audio);
  if (missingTake) return recordTake(job, missingTake);
  recorder.close();
  showTakes(job);
  showNotice(section, {
    lines: [`All strings of ${job.speaker} are recorded. Redo any that was misread or noisy, then save.`],
    actions: { Save: () => submitEnrollment(job), Discard: cancelEnrollment },
  });
}

async function submitEnrollment(job) {
  const { speaker, mode, takes } = job;
  showNotice(section);
  showProgress(null, "Checking and saving…");
  takeList.hidden = consentField.hidden = true;
  try {
    const isSaved = job.isSubmitted && getVersion(await findSpeaker(speaker)) !== getVersion(job.previousEntry);
    job.isSubmitted = true;
    const [audio, text] = [takes.map((take) => take.audio), takes.map((take) => take.digits)];
    const consent = consentInput.value.trim() || null;
    const fields = { speaker, audio, text, consent, replace: mode === "replace" ? true : null };
    const path = mode === "add" ? "recordings" : "speakers";
    const enrollment = isSaved ? {} : await sendRequest("POST", path, fields, { timeoutSeconds: 120 });
    const entry = await findSpeaker(speaker);
    if (!entry) throw new Error("The speaker was deleted during the enrollment");
    if (job === currentJob) showSuccess(entry, enrollment);
  } catch (error) {
    if (job === currentJob) showFailure(job, error);
  }
  dispatchEvent(new Event("speakers-changed"));
}

function showSuccess(entry, enrollment) {
  const { name, missing_digits: missingDigits } = entry;
  const matchWarnings = describeVoiceMatches(enrollment);
  const warnings = (enrollment.left_out ?? []).map((message) =>
    formatSentence(message.replace(/^recording (\d+):/, "string $1 was left out:")),
  );
  const missing = missingDigits ? `the digits ${formatDigits(missingDigits)}` : !entry.enough && "more speech";
  const readyText = enrollment.watchlist_match ? `${name} is saved.` : `${name} can now be verified.`;
  discardJob();
  showNotice(section, {
    severity: missing || matchWarnings.length ? "warning" : "success",
    title: missing ? "Not finished" : "Enrolled",
    lines: [missing ? `${name} still needs ${missing}.` : readyText, ...matchWarnings, ...warnings],
    actions: missing ? { "Add speech": () => requestEnrollment(name, "add") } : {},
    speaker: name,
    isCurrent: (latestEntry) => getVersion(latestEntry) === getVersion(entry) && !latestEntry.locked_seconds,
  });
}

function showFailure(job, error) {
  progress.hidden = true;
  if (RETRYABLE_CODES.includes(error.code)) {
    const lines = [formatSentence(error.message), "The strings are still here, and will not be saved twice."];
    return showNotice(section, { severity: "error", lines, actions: { "Send again": () => submitEnrollment(job) } });
  }
  // The advice after the semicolon is about request fields, such as `force`, that this page does not offer.
  const cause = error.code === "bad-input" ? error.message.replace(/; (if |check |[^;']*`)[^']*$/, "") : error.message;
  job.isSubmitted = false;
  showTakes(job);
  showNotice(section, {
    severity: "error",
    title: "Nothing was saved",
    lines: [
      formatSentence(cause.replace(/\brecording (?=\d)/g, "string ")),
      "One person must read every string, a digit at a time, somewhere quiet. Redo single strings, or start again.",
    ],
    actions: {
      "Start again": () => requestEnrollment(job.speaker, job.mode),
      "Save again": () => submitEnrollment(job),
      Discard: cancelEnrollment,
    },
  });
}

// Starts an enrollment, but first asks for the mode if `name` is already enrolled.
export async function requestEnrollment(name, mode = "new") {
  if (!confirmDiscard()) return;
  discardJob();
  showNotice(section);
  try {
    const [entry, consentStatus] = await Promise.all([findSpeaker(name), fetchConsent(name)]);
    if (currentJob) return; // a concurrent request has started one
    if (consentStatus.opted_out) {
      const lines = [`${name} has opted out, and cannot be enrolled until that is lifted under Consent.`];
      return showNotice(section, { severity: "warning", lines });
    }
    if (!entry || mode !== "new") return startEnrollment(entry?.name ?? name, entry ? mode : "new", entry);
    showNotice(section, {
      severity: "warning",
      lines: [`${entry.name} is already enrolled.`],
      actions: {
        "Add speech": () => requestEnrollment(name, "add"),
        Replace: () => requestEnrollment(name, "replace"),
      },
      speaker: name,
    });
  } catch (error) {
    showError(section, error, { "Try again": () => requestEnrollment(name, mode) });
  }
}

section.querySelector("form").onsubmit = (event) => {
  event.preventDefault();
  const name = readName(section.querySelector("input"));
  if (name) requestEnrollment(name);
};

addEventListener("beforeunload", (event) => countRecordedTakes(currentJob) && event.preventDefault());

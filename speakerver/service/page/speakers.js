// The speaker list, and the actions on each speaker.

import { findSpeaker, sendRequest } from "./api.js";
import { showConsent } from "./consent.js";
import { isReady, requestEnrollment } from "./enroll.js";
import { showHistory } from "./history.js";
import { foldPunctuation, readName, toSearchKey } from "./names.js";
import { clearStaleNotices, formatDigits, formatMinutes, showError, showNotice } from "./notice.js";

const MAX_VISIBLE_ROWS = 50;
const PAGE_SIZE = 1000;
const REFRESH_INTERVAL_MS = 3000;

const section = document.querySelector("#speakers");
const searchInput = section.querySelector("input");
let speakers = [];
let renderedState = null;
let latestRefreshId = 0;
let pendingRefreshCount = 0;
let hasRefreshFailed = false;

function describeSpeaker(speaker) {
  const details = [`${speaker.speech_seconds.toFixed(1)} s of speech`];
  if (!speaker.enough) details.push("needs more");
  if (!speaker.prompted) details.push("voice only, no challenge");
  if (speaker.missing_digits) details.push(`lacks the digits ${formatDigits(speaker.missing_digits)}`);
  else if (speaker.prompted) details.push("all ten digits");
  return details.join(" · ");
}

function getStatus(speaker) {
  if (speaker.locked_seconds) return ["error", `Locked for ${formatMinutes(speaker.locked_seconds)}`];
  return isReady(speaker) ? ["success", "Ready"] : ["warning", "Not ready"];
}

async function deleteResource(path, name, outcome, isCurrent) {
  try {
    await sendRequest("DELETE", path, { speaker: name });
    showNotice(section, { lines: [`${outcome} ${name}.`], speaker: name, isCurrent });
  } catch (error) {
    showError(section, error);
  }
  section.querySelector("h2").focus();
  await refreshSpeakers();
}

function createRow(speaker) {
  const { name } = speaker;
  const actions = {
    history: () => showHistory(name),
    consent: () => showConsent(name),
    add: () => requestEnrollment(name, "add"),
    replace: () => requestEnrollment(name, "replace"),
    unlock: () => deleteResource("locks", name, "Unlocked", (entry) => entry && !entry.locked_seconds),
    delete: () =>
      confirm(`Delete ${name}? This cannot be undone.`) &&
      deleteResource("speakers", name, "Deleted", (entry) => !entry),
  };
  const row = document.querySelector("#speaker").content.cloneNode(true);
  row.querySelector(".name").textContent = name;
  const [severity, label] = getStatus(speaker);
  Object.assign(row.querySelector(".state"), { className: `state ${severity}`, textContent: label });
  row.querySelector(".hint").textContent = describeSpeaker(speaker);
  row.querySelector("[data-action=unlock]").hidden = !speaker.locked_seconds;
  for (const button of row.querySelectorAll("button")) {
    button.ariaLabel = `${button.textContent}: ${name}`;
    button.onclick = actions[button.dataset.action];
  }
  return row;
}

const getRowState = (entry) => [entry.name, entry.number, entry.updated, describeSpeaker(entry), getStatus(entry)];

function renderList() {
  const query = toSearchKey(readName(searchInput));
  const matches = speakers.filter((entry) => toSearchKey(entry.name).includes(query));
  const visibleSpeakers = matches.slice(0, MAX_VISIBLE_ROWS);
  const total = speakers.length < PAGE_SIZE ? speakers.length : "many; type a whole name to find any other";
  const countText = visibleSpeakers.length < speakers.length ? `Showing ${visibleSpeakers.length} of ${total}.` : "";
  const hint = speakers.length ? countText : "Nobody is enrolled yet.";
  // An unchanged list is not rendered again, so that no button is replaced during a click.
  const state = JSON.stringify([hint, visibleSpeakers.map(getRowState)]);
  if (state === renderedState) return;
  renderedState = state;
  const focusedLabel = section.contains(document.activeElement) && document.activeElement.ariaLabel;
  Object.assign(section.querySelector(".hint"), { textContent: hint, hidden: !hint });
  section.querySelector("ul").replaceChildren(...visibleSpeakers.map(createRow));
  [...section.querySelectorAll("li button")].find((button) => button.ariaLabel === focusedLabel)?.focus();
  document.querySelector("#names").replaceChildren(...speakers.map(({ name }) => new Option(name)));
  searchInput.hidden = speakers.length <= 10 && !searchInput.value;
}

// Returns the first page, plus the speaker whose name is in the search box if they are on a later page.
async function fetchSpeakers() {
  const page = await sendRequest("GET", "speakers", { limit: PAGE_SIZE });
  const name = readName(searchInput);
  const needsLookup = page.length === PAGE_SIZE && name && !page.some((entry) => entry.name === name);
  const extraEntry = needsLookup && (await findSpeaker(name));
  const isOnLaterPage = extraEntry && !page.some((entry) => entry.name === extraEntry.name);
  return [...page, ...(isOnLaterPage ? [extraEntry] : [])].sort((a, b) => a.name.localeCompare(b.name));
}

const findEntry = (name) =>
  speakers.find((entry) => entry.name === name) ??
  speakers.find((entry) => foldPunctuation(entry.name) === foldPunctuation(name));

export async function refreshSpeakers() {
  if (section.hidden) return;
  const [refreshId, requestTime] = [++latestRefreshId, performance.now()];
  pendingRefreshCount += 1;
  const result = await fetchSpeakers().catch((error) => error);
  pendingRefreshCount -= 1;
  if (refreshId !== latestRefreshId) return;
  if (result instanceof Error) {
    const lines = [result.message, "This list may be out of date."];
    if (!hasRefreshFailed) showNotice(section, { severity: "error", lines, scroll: false });
    hasRefreshFailed = true;
    return;
  }
  if (hasRefreshFailed) showNotice(section);
  [speakers, hasRefreshFailed] = [result, false];
  renderList();
  // A name that is missing from a full page may be on a later one.
  const missingEntry = speakers.length < PAGE_SIZE ? null : undefined;
  clearStaleNotices((name) => findEntry(name) ?? missingEntry, requestTime);
}

searchInput.oninput = () => {
  renderList();
  if (speakers.length >= PAGE_SIZE) refreshSpeakers();
};
section.addEventListener("shown", refreshSpeakers);
addEventListener("speakers-changed", refreshSpeakers);
// The list is polled, because other admins, the command line and other clients' failed attempts also change it.
setInterval(() => document.hidden || pendingRefreshCount || refreshSpeakers(), REFRESH_INTERVAL_MS);

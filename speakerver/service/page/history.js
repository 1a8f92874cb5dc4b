// The audit log, with its filters.

import { readName } from "./names.js";
import { formatSentence, formatTime } from "./notice.js";
import { createPagedList } from "./pagination.js";
import { createRow } from "./rows.js";

const ACTION_LABELS = {
  verify: "Verification",
  challenge: "Challenge",
  identify: "Identification",
  monitor: "Call monitoring",
  enroll: "Enrolled",
  add: "Speech added",
  replace: "Profile replaced",
  delete: "Deleted",
  unlock: "Unlocked",
  "watchlist-hit": "Watchlist hit",
  "opt-out": "Opted out",
  "lift-opt-out": "Opt-out lifted",
  "create-key": "Key created",
  "revoke-key": "Key revoked",
};
const OUTCOME_STATUSES = {
  accept: ["success", "Accepted"],
  reject: ["error", "Rejected"],
  "no-decision": ["warning", "No decision"],
  refused: ["warning", "Refused"],
  repeated: ["", "Repeated request"],
};

const section = document.querySelector("#history");
const form = section.querySelector("form");
const loadEntries = createPagedList(section, {
  path: "audit",
  createEntryRow,
  noun: "event",
  emptyText: "No event matches.",
});

export const describeScore = ({ score, threshold }) =>
  score === null || threshold === null ? "" : `score ${score.toFixed(2)}, threshold ${threshold.toFixed(2)}`;

export const getSpeakerLabel = (entry) => entry.speaker ?? (entry.speaker_id ? "(deleted speaker)" : "");

function createEntryRow(entry) {
  const action = ACTION_LABELS[entry.action] ?? entry.action;
  const request = entry.request_id && `request ${entry.request_id}`;
  return createRow({
    title: getSpeakerLabel(entry) || action,
    status: OUTCOME_STATUSES[entry.outcome] ?? ["", getSpeakerLabel(entry) && action],
    text: entry.description && formatSentence(entry.description),
    details: [
      formatTime(entry.time),
      entry.outcome !== "done" && action,
      describeScore(entry),
      `key ${entry.key_name ?? entry.role}`,
      request,
    ],
  });
}

// Returns the start of the local day that is `dayOffset` days after `date` (YYYY-MM-DD), or null without a `date`.
function getDayStart(date, dayOffset) {
  if (!date) return null;
  const time = new Date(`${date}T00:00`);
  time.setDate(time.getDate() + dayOffset);
  return time.toISOString();
}

function applyFilters() {
  const { speaker, action, outcome, code, since, until } = form.elements;
  until.setCustomValidity(until.value && until.value < since.value ? "“To” must not be earlier than “From”." : "");
  if (!form.reportValidity()) return;
  loadEntries({
    speaker: readName(speaker) || null,
    action: action.value || null,
    outcome: outcome.value || null,
    code: code.value || null,
    since: getDayStart(since.value, 0),
    until: getDayStart(until.value, 1),
  });
}

export function showHistory(speaker) {
  form.reset();
  form.elements.speaker.value = speaker;
  location.hash = "#/history";
}

form.elements.action.append(...Object.entries(ACTION_LABELS).map(([value, label]) => new Option(label, value)));
form.elements.outcome.append(...Object.entries(OUTCOME_STATUSES).map(([value, [, label]]) => new Option(label, value)));
form.onsubmit = (event) => {
  event.preventDefault();
  applyFilters();
};
form.onchange = (event) => event.target.matches("select") && applyFilters();
section.querySelector(".clear").onclick = () => {
  form.reset();
  applyFilters();
};
section.addEventListener("shown", applyFilters);

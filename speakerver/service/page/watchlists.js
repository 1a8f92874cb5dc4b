// The watchlist hits and entries.

import { sendRequest } from "./api.js";
import { describeScore, getSpeakerLabel, showHistory } from "./history.js";
import { readName, toSearchKey } from "./names.js";
import { formatSentence, formatTime, showError, showNotice } from "./notice.js";
import { createPagedList } from "./pagination.js";
import { createRow } from "./rows.js";

const MAX_VISIBLE_ROWS = 50;

const hitSection = document.querySelector("#hits");
const section = document.querySelector("#watchlists");
const form = section.querySelector("form");
const submitButton = form.querySelector("button");
const searchInput = section.querySelector("input[type=search]");
const loadHits = createPagedList(hitSection, {
  path: "watchlist-hits",
  createEntryRow: createHitRow,
  noun: "hit",
  emptyText: "No attempt has matched a watchlist.",
});
let entries = [];

const describeEntry = ({ watchlist, entry }) => `${entry} (watchlist ${watchlist})`;

// Returns the warnings about other profiles with the voice of `enrollment`.
export const describeVoiceMatches = ({ duplicate_of: duplicates = [], watchlist_match: match }) => [
  ...(duplicates.length ? [`This voice is already enrolled as ${duplicates.join(", ")}.`] : []),
  ...(match ? [`This voice matches ${describeEntry(match)}.`] : []),
];

function createHitRow(hit) {
  return createRow({
    title: getSpeakerLabel(hit) || "Identification",
    status: ["error", "Rejected"],
    text: `The voice matched ${hit.entry === null ? "an entry that has been removed" : describeEntry(hit)}.`,
    details: [
      formatTime(hit.time),
      describeScore(hit),
      hit.key_name && `key ${hit.key_name}`,
      hit.request_id && `request ${hit.request_id}`,
    ],
    actions: hit.speaker ? { History: () => showHistory(hit.speaker) } : {},
  });
}

async function removeEntry({ watchlist, entry }) {
  if (!confirm(`Remove ${entry} from the watchlist ${watchlist}? This cannot be undone.`)) return;
  try {
    await sendRequest("DELETE", "watchlists", { watchlist, entry });
    showNotice(section, { lines: [`Removed ${describeEntry({ watchlist, entry })}.`] });
  } catch (error) {
    showError(section, error);
  }
  section.querySelector("h2").focus();
  await Promise.all([refreshEntries(), loadHits()]);
}

const createEntryRow = (entry) =>
  createRow({
    title: describeEntry(entry),
    status: ["warning", entry.needs_upgrade ? "Outdated model" : ""],
    details: [`${entry.speech_seconds.toFixed(1)} s of speech`, `updated ${formatTime(entry.updated)}`],
    actions: { Remove: () => removeEntry(entry) },
  });

function renderEntries() {
  const query = toSearchKey(readName(searchInput));
  const matches = entries.filter((entry) => toSearchKey(describeEntry(entry)).includes(query));
  const rows = matches.slice(0, MAX_VISIBLE_ROWS).map(createEntryRow);
  section.querySelector("ul").replaceChildren(...rows);
  const countText = `Showing ${rows.length} of ${entries.length}.`;
  section.querySelector(".summary").textContent = entries.length ? countText : "No voice is on a watchlist.";
  searchInput.hidden = entries.length <= 10 && !searchInput.value;
}

async function refreshEntries() {
  try {
    entries = await sendRequest("GET", "watchlists");
    const names = new Set(entries.map(({ watchlist }) => watchlist));
    section.querySelector("datalist").replaceChildren(...[...names].map((name) => new Option(name)));
    renderEntries();
  } catch (error) {
    showError(section, error);
  }
}

form.onsubmit = async (event) => {
  event.preventDefault();
  if (submitButton.ariaDisabled === "true") return;
  const { watchlist, entry, audio, channel } = form.elements;
  const names = { watchlist: readName(watchlist), entry: readName(entry) };
  submitButton.ariaDisabled = true;
  showNotice(section, { lines: ["Checking and saving…"] });
  try {
    const fields = { ...names, audio: [...audio.files], channel: channel.value || null };
    const enrollment = await sendRequest("POST", "watchlists", fields, { timeoutSeconds: 600 });
    const warnings = [...describeVoiceMatches(enrollment), ...enrollment.left_out.map(formatSentence)];
    const lines = [`Added ${describeEntry(names)}.`, ...warnings];
    showNotice(section, { severity: warnings.length ? "warning" : "success", lines });
    entry.value = audio.value = "";
  } catch (error) {
    showError(section, error);
  }
  submitButton.ariaDisabled = false;
  await refreshEntries();
};

searchInput.oninput = renderEntries;
section.addEventListener("shown", refreshEntries);
hitSection.addEventListener("shown", () => loadHits());

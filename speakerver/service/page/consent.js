// A person's consent record and opt-out.

import { sendRequest } from "./api.js";
import { readName } from "./names.js";
import { formatTime, showError, showNotice } from "./notice.js";

const section = document.querySelector("#consent");
const nameInput = section.querySelector("input");
let latestRequestId = 0;

export const fetchConsent = (speaker) => sendRequest("GET", "consent", { speaker });

function describeStatus({ speaker, enrolled, consent, opted_out: optOutTime }) {
  if (optOutTime) {
    const lines = [`${speaker} opted out on ${formatTime(optOutTime)}. Enrollment under this name is blocked.`];
    return { severity: "warning", title: "Opted out", lines };
  }
  if (!enrolled) {
    return { title: "Not enrolled", lines: [`Nobody is enrolled as ${speaker}. Check the spelling; capitals count.`] };
  }
  if (!consent) {
    const lines = [`${speaker} is enrolled without a consent reference. Add speech or Replace can record one.`];
    return { severity: "warning", title: "No consent recorded", lines };
  }
  const lines = [`${speaker} consented on ${formatTime(consent.time)}.`, `Reference: ${consent.reference}`];
  return { severity: "success", title: "Consent recorded", lines };
}

// `resultText` describes the change that preceded this lookup.
async function loadStatus(speaker, resultText) {
  const requestId = ++latestRequestId;
  const result = await fetchConsent(speaker).catch((error) => error);
  if (requestId !== latestRequestId) return;
  if (result instanceof Error) return showError(section, result);
  const notice = describeStatus(result);
  const actions = result.opted_out
    ? { "Lift opt-out": () => liftOptOut(result.speaker) }
    : { "Record opt-out": () => recordOptOut(result.speaker) };
  // The button does not take the focus, so that a repeated Enter cannot start an erasure.
  showNotice(section, { ...notice, lines: [resultText, ...notice.lines], actions, focus: false });
}

async function recordOptOut(speaker) {
  const effect = "Any profile under this name is erased, which cannot be undone.";
  if (!confirm(`Record an opt-out for ${speaker}? ${effect}`)) return;
  try {
    const { erased } = await sendRequest("POST", "opt-outs", { speaker });
    await loadStatus(speaker, erased ? "The profile was erased." : "No profile had this name, so none was erased.");
  } catch (error) {
    showError(section, error);
  }
}

async function liftOptOut(speaker) {
  if (!confirm(`Lift the opt-out of ${speaker}? They can then be enrolled again.`)) return;
  try {
    await sendRequest("DELETE", "opt-outs", { speaker });
    await loadStatus(speaker, "The opt-out was lifted.");
  } catch (error) {
    showError(section, error);
  }
}

function clearStatus() {
  latestRequestId += 1;
  showNotice(section);
}

function lookUpName() {
  clearStatus();
  if (readName(nameInput)) loadStatus(readName(nameInput));
}

export function showConsent(speaker) {
  nameInput.value = speaker;
  location.hash = "#/consent";
}

// A status and its button apply only to the name for which they were requested.
nameInput.oninput = clearStatus;
section.querySelector("form").onsubmit = (event) => {
  event.preventDefault();
  lookUpName();
};
section.addEventListener("shown", lookUpName);

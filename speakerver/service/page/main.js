// Entry point: asks for an API key, and shows the sections that its role may use.

import { clearKey, getKey, sendRequest, setKey } from "./api.js";
import { confirmDiscard, discardJob } from "./enroll.js";
import "./keys.js";
import { showError, showNotice } from "./notice.js";
import "./speakers.js";
import "./verify.js";
import "./watchlists.js";

// The sections of each view, by role and URL fragment. A role's first view is its default.
const VIEWS = {
  admin: {
    "#/speakers": ["enroll", "verify", "speakers"],
    "#/history": ["history"],
    "#/watchlists": ["hits", "watchlists"],
    "#/consent": ["consent"],
    "#/keys": ["keys"],
  },
  verify: { "#/verify": ["verify"] },
  none: { "#/sign-in": ["sign-in"] },
};

const signInSection = document.querySelector("#sign-in");
const forgetKeyButton = document.querySelector("#forget-key");
const viewLinks = document.querySelector("#views");
let role = "none";

// Each section of the view receives the event "shown", on which it loads its data.
function showView() {
  const view = Object.hasOwn(VIEWS[role], location.hash) ? location.hash : Object.keys(VIEWS[role])[0];
  const sectionIds = VIEWS[role][view];
  for (const link of viewLinks.children) link.ariaCurrent = link.hash === view ? "page" : null;
  for (const section of document.querySelectorAll("section")) {
    section.hidden = !sectionIds.includes(section.id);
    if (!section.hidden) section.dispatchEvent(new Event("shown"));
  }
  document.getElementById(sectionIds[0]).querySelector("h2[tabindex], input").focus({ preventScroll: true });
  scrollTo(0, 0);
}

function showSections(newRole) {
  role = newRole;
  forgetKeyButton.hidden = role === "none";
  viewLinks.hidden = role !== "admin";
  showView();
  if (role !== "none") showNotice(signInSection);
}

async function authenticateKey() {
  try {
    showSections((await sendRequest("GET", "key")).role);
  } catch (error) {
    if (error.code === "unauthorized") return;
    showSections("none");
    showError(signInSection, error);
  }
}

signInSection.querySelector("form").onsubmit = (event) => {
  event.preventDefault();
  setKey(signInSection.querySelector("input").value.trim());
  event.target.reset();
  authenticateKey();
};

addEventListener("hashchange", showView);

forgetKeyButton.onclick = () => {
  if (!confirmDiscard()) return;
  discardJob();
  clearKey();
  location.reload();
};

// The reload removes all data that was fetched with the key.
addEventListener("unauthorized", () => {
  discardJob();
  clearKey();
  sessionStorage.setItem("unauthorized", "true");
  location.reload();
});

if (getKey()) authenticateKey();
else showSections("none");
if (sessionStorage.getItem("unauthorized")) showError(signInSection, new Error("The service does not know this key"));
sessionStorage.removeItem("unauthorized");

// Management of the API keys.

import { sendRequest } from "./api.js";
import { formatTime, showError, showNotice } from "./notice.js";
import { createRow } from "./rows.js";

const section = document.querySelector("#keys");
const form = section.querySelector("form");
const createdKeyPanel = section.querySelector("#created-key");
const createdKeyText = createdKeyPanel.querySelector("code");
const copyButton = createdKeyPanel.querySelector(".copy");
let isCreating = false;

async function revokeKey(name, isOwnKey) {
  const effect = isOwnKey ? "This tab uses it, and will be signed out." : "Its clients are refused immediately.";
  if (!confirm(`Revoke the key ${name}? ${effect} This cannot be undone.`)) return;
  try {
    await sendRequest("DELETE", "keys", { name });
    showNotice(section, { lines: [`Revoked ${name}.`] });
  } catch (error) {
    showError(section, error);
  }
  section.querySelector("h2").focus();
  await refreshKeys();
}

function createKeyRow({ name, role, created }, isOwnKey, isLastAdmin) {
  // Revoking its own key reloads this tab, which would lose a new key that is not copied yet.
  const canRevoke = !isLastAdmin && !(isOwnKey && !createdKeyPanel.hidden);
  return createRow({
    title: name,
    status: [role === "admin" ? "warning" : "", role],
    details: [
      `created ${formatTime(created)}`,
      isOwnKey && "used by this tab",
      isLastAdmin && "the last admin key, so it cannot be revoked",
    ],
    actions: canRevoke ? { Revoke: () => revokeKey(name, isOwnKey) } : {},
  });
}

async function refreshKeys() {
  try {
    const [keys, ownKey] = await Promise.all([sendRequest("GET", "keys"), sendRequest("GET", "key")]);
    const adminKeys = keys.filter(({ role }) => role === "admin");
    const isLastAdmin = (key) => adminKeys.length === 1 && key === adminKeys[0];
    const rows = keys.map((key) => createKeyRow(key, key.name === ownKey.name, isLastAdmin(key)));
    section.querySelector("ul").replaceChildren(...rows);
  } catch (error) {
    showError(section, error);
  }
}

// The form is hidden while a key is shown, so that a second key cannot overwrite it.
function showCreatedKey(createdKey) {
  createdKeyPanel.querySelector("bdi").textContent = createdKey?.name ?? "";
  createdKeyText.textContent = createdKey?.key ?? "";
  copyButton.textContent = "Copy";
  [createdKeyPanel.hidden, form.hidden] = [!createdKey, Boolean(createdKey)];
  (createdKey ? copyButton : form.querySelector("input")).focus();
}

form.onsubmit = async (event) => {
  event.preventDefault();
  if (isCreating) return;
  isCreating = true;
  showNotice(section);
  const fields = { name: form.elements.name.value.trim(), role: form.elements.role.value };
  try {
    showCreatedKey(await sendRequest("POST", "keys", fields));
    form.reset();
  } catch (error) {
    showError(section, error);
  }
  isCreating = false;
  await refreshKeys();
};

copyButton.onclick = async () => {
  getSelection().selectAllChildren(createdKeyText);
  try {
    await navigator.clipboard.writeText(createdKeyText.textContent);
    copyButton.textContent = "Copied";
  } catch {
    showError(section, new Error("The browser denies access to the clipboard. The key is selected; copy it manually"));
  }
};

createdKeyPanel.querySelector(".dismiss").onclick = () => {
  showNotice(section);
  showCreatedKey(null);
  refreshKeys();
};
section.addEventListener("shown", refreshKeys);

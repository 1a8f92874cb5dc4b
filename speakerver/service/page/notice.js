// The notice under each section. All content is set as text, never as HTML.

export const createElement = (tag, textContent, properties) =>
  Object.assign(document.createElement(tag), { textContent }, properties);

// Maps each section whose notice is about a speaker to { speaker, isCurrent, shownTime }.
const speakerNotices = new Map();

// Replaces the notice of `section`. Without `options`, it clears the notice.
// `actions` maps button labels to click handlers. `isCurrent` tells from the entry of `speaker` whether the notice
// still applies. The first button takes the focus, unless `focus` is false.
export function showNotice(section, options = {}) {
  const { severity = "", title, lines = [], actions = {}, speaker, isCurrent = Boolean, scroll = true } = options;
  const notice = section.querySelector(".notice");
  if (notice.contains(document.activeElement)) section.querySelector("form button, h2[tabindex]").focus();
  const buttons = Object.entries(actions).map(([label, onclick]) => createElement("button", label, { onclick }));
  const buttonBar = createElement("div", "", { className: "actions" });
  buttonBar.append(...buttons);
  notice.className = `notice ${severity}`;
  notice.replaceChildren(
    ...(title ? [createElement("strong", title)] : []),
    ...lines.filter(Boolean).map((line) => createElement("p", line)),
    ...(buttons.length ? [buttonBar] : []),
  );
  speakerNotices.delete(section);
  if (speaker) speakerNotices.set(section, { speaker, isCurrent, shownTime: performance.now() });
  // The focus is not taken from another section.
  const canTakeFocus = document.activeElement === document.body || section.contains(document.activeElement);
  if (canTakeFocus && options.focus !== false) buttons[0]?.focus({ preventScroll: true });
  if (notice.childElementCount && scroll) notice.scrollIntoView({ block: "nearest" });
}

export const showError = (section, error, actions) =>
  showNotice(section, { severity: "error", lines: [formatSentence(error.message)], actions });

// Clears the notices that contradict a speaker list requested at `requestTime`.
// `getEntry` returns a speaker's entry, null if they are not enrolled, or undefined if that is unknown.
export function clearStaleNotices(getEntry, requestTime) {
  for (const [section, { speaker, isCurrent, shownTime }] of speakerNotices) {
    const entry = getEntry(speaker);
    if (shownTime < requestTime && entry !== undefined && !isCurrent(entry)) showNotice(section);
  }
}

export const formatSentence = (text) => text[0].toUpperCase() + text.slice(1) + (/[.?]$/.test(text) ? "" : ".");

export const formatDigits = (digits) => [...digits].join(" ");

export const formatMinutes = (seconds) => `${Math.ceil(seconds / 60)} min`;

export const formatCount = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

// Returns the ISO 8601 `timestamp` in the browser's time zone and locale.
export const formatTime = (timestamp) =>
  new Date(timestamp).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });

// The rows of the admin lists. All content is set as text, never as HTML.

import { createElement } from "./notice.js";

// `status` is [severity, label]. Empty `details` are omitted. `actions` maps button labels to click handlers.
export function createRow({ title, status: [severity, label] = ["", ""], text, details = [], actions = {} }) {
  const content = createElement("div");
  content.append(
    createElement("bdi", title, { className: "name" }),
    " ",
    createElement("span", label, { className: `state ${severity}` }),
    ...(text ? [createElement("p", text)] : []),
    createElement("p", details.filter(Boolean).join(" · "), { className: "hint" }),
  );
  const buttons = Object.entries(actions).map(([action, onclick]) =>
    createElement("button", action, { className: "secondary", ariaLabel: `${action}: ${title}`, onclick }),
  );
  const buttonBar = createElement("div", "", { className: "actions", hidden: !buttons.length });
  buttonBar.append(...buttons);
  const row = createElement("li", "", { tabIndex: -1 });
  row.append(content, buttonBar);
  return row;
}

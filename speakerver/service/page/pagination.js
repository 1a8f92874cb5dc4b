// A list of events, newest first, with a button that appends the next page.

import { sendRequest } from "./api.js";
import { formatCount, showError, showNotice } from "./notice.js";

const PAGE_SIZE = 50;

// Returns a function that replaces the list of `section` with the first page of GET `path` for its argument `query`.
export function createPagedList(section, { path, createEntryRow, noun, emptyText }) {
  const list = section.querySelector("ul");
  const summary = section.querySelector(".summary");
  const olderButton = section.querySelector(".older");
  let abortController = null;

  async function loadPage(query, before) {
    abortController?.abort();
    const { signal } = (abortController = new AbortController());
    showNotice(section);
    if (!before) {
      list.replaceChildren();
      [summary.textContent, olderButton.hidden] = ["Loading…", true];
    }
    const fields = { ...query, before, limit: PAGE_SIZE + 1 };
    const result = await sendRequest("GET", path, fields, { signal }).catch((error) => error);
    if (signal.aborted) return;
    if (result instanceof Error) {
      if (!before) summary.textContent = "";
      return showError(section, result);
    }
    const rows = result.slice(0, PAGE_SIZE).map(createEntryRow);
    list.append(...rows);
    if (before) rows[0]?.focus();
    olderButton.hidden = result.length <= PAGE_SIZE;
    olderButton.onclick = () => loadPage(query, result[PAGE_SIZE - 1].number);
    const rowCount = list.childElementCount;
    summary.textContent = rowCount ? `Showing ${formatCount(rowCount, noun)}, newest first.` : emptyText;
  }

  return (query = {}) => loadPage(query, null);
}

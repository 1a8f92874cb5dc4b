// Polling of a speaker's remaining attempts and lock.

import { sendRequest } from "./api.js";

const POLL_INTERVAL_MS = 2000;

// Calls `onStatus` with each response of GET /attempts until `signal` aborts, or with null if `speaker` is deleted.
export async function watchAttempts(speaker, signal, onStatus) {
  while (!signal.aborted) {
    if (!document.hidden) {
      const result = await sendRequest("GET", "attempts", { speaker }, { signal }).catch((error) => error);
      if (signal.aborted) return;
      if (result.code === "unknown-speaker") return onStatus(null);
      if (!(result instanceof Error)) onStatus(result);
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
  }
}

// HTTP requests to the service, authenticated with the API key in this tab's session storage.

export const NO_RESPONSE_MESSAGE = "The service does not respond. Is “speakerver serve” still running?";

// `code` is the service's error code, or "no-response".
export class ApiError extends Error {
  constructor(message, code, retryAfterSeconds = 0) {
    super(message);
    Object.assign(this, { code, retryAfterSeconds });
  }
}

export const getKey = () => sessionStorage.getItem("key");
export const setKey = (key) => sessionStorage.setItem("key", key);
export const clearKey = () => sessionStorage.removeItem("key");

// An array in `fields` repeats its field, and null omits it. `signal` aborts the request.
export async function sendRequest(method, path, fields = {}, { timeoutSeconds = 15, signal } = {}) {
  const pairs = Object.entries(fields).flatMap(([name, value]) => [value ?? []].flat().map((item) => [name, item]));
  const request = {
    method,
    headers: { Authorization: `Bearer ${encodeURIComponent(getKey())}` },
    signal: AbortSignal.any([AbortSignal.timeout(1000 * timeoutSeconds), ...(signal ? [signal] : [])]),
  };
  if (method === "POST") {
    request.body = new FormData();
    for (const [name, value] of pairs) request.body.append(name, value);
  } else if (pairs.length) {
    path += `?${new URLSearchParams(pairs)}`;
  }
  const response = await fetch(path, request).catch(() => {
    throw new ApiError(NO_RESPONSE_MESSAGE, "no-response");
  });
  const body = await response.json().catch(() => null);
  if (response.status === 401) dispatchEvent(new Event("unauthorized"));
  if (!response.ok) {
    const message = body?.detail ?? `The service returned status ${response.status}`;
    throw new ApiError(message, body?.error ?? "no-response", Number(response.headers.get("Retry-After")));
  }
  if (body === null && response.status !== 204) throw new ApiError(NO_RESPONSE_MESSAGE, "no-response");
  return body;
}

// Resolves to the entry of GET /speakers for the name `speaker`, or to null if it is not enrolled.
export const findSpeaker = (speaker) =>
  sendRequest("GET", "speakers", { speaker }).then(
    ([entry]) => entry,
    (error) => (error.code === "unknown-speaker" ? null : Promise.reject(error)),
  );

// The verification of one claim over the WebSocket /stream.

import { ApiError, getKey, NO_RESPONSE_MESSAGE, sendRequest } from "./api.js";

const RESPONSE_TIMEOUT_MS = 15000; // for the first message, and for the verdict after the last frame
const HANDSHAKE_MESSAGE =
  "The service responds, but its stream does not. A proxy must forward WebSockets and the Host header";

// Returns `sendMessage` for each frame of audio, `endAudio`, and a promise of the `verdict`. `signal` disconnects.
export function openStream(claim, onProgress, signal) {
  const url = new URL("stream", document.baseURI);
  url.protocol = url.protocol.replace("http", "ws");
  const socket = new WebSocket(url, ["speakerver", `bearer.${getKey()}`]);
  let queuedMessages = [JSON.stringify(claim)]; // null once the socket is open
  let isEnded = false;
  let timer;
  const { promise: verdict, resolve, reject } = Promise.withResolvers();
  const rejectWithoutResponse = () => reject(new ApiError(NO_RESPONSE_MESSAGE, "no-response"));
  const resetTimer = (isResponseExpected) => {
    clearTimeout(timer);
    if (isResponseExpected) timer = setTimeout(rejectWithoutResponse, RESPONSE_TIMEOUT_MS);
  };
  const sendMessage = (message) =>
    queuedMessages ? queuedMessages.push(message) : socket.readyState === socket.OPEN && socket.send(message);

  resetTimer(true);
  socket.onopen = () => {
    for (const message of queuedMessages) socket.send(message);
    queuedMessages = null;
  };
  socket.onmessage = ({ data }) => {
    const message = JSON.parse(data);
    if (message.type === "verdict") return resolve(message);
    if (message.type === "error") return reject(new ApiError(message.detail, message.error));
    resetTimer(isEnded);
    onProgress(message.speech_seconds);
  };
  // Browsers do not expose why a handshake failed, so an HTTP request determines the cause.
  socket.onclose = () =>
    queuedMessages
      ? sendRequest("GET", "key").then(() => reject(new ApiError(HANDSHAKE_MESSAGE)), reject)
      : rejectWithoutResponse();
  signal.addEventListener("abort", rejectWithoutResponse);
  const closeSocket = () => {
    resetTimer(false);
    socket.onclose = null;
    socket.close();
  };
  verdict.then(closeSocket, closeSocket);

  const endAudio = () => {
    isEnded = true;
    sendMessage("end");
    resetTimer(true);
  };
  return { sendMessage, endAudio, verdict };
}

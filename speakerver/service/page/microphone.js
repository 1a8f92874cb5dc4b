// Microphone capture. The device is open only during a recording.

const ERROR_MESSAGES = {
  NotAllowedError:
    "The browser was not allowed to use the microphone. Allow it for this page, with the icon beside the address, " +
    "and check that your system's privacy settings let the browser use it. Then press Record again.",
  NotFoundError: "No microphone was found. Connect one, then press Record again.",
  NotReadableError: "The microphone cannot be opened. Close other programs that use it, then press Record again.",
};

// The browser's audio processing is disabled, because it alters a voice differently in each recording.
const CONSTRAINTS = { channelCount: 1, echoCancellation: false, noiseSuppression: false, autoGainControl: false };

const MAX_SAMPLE_RATE = 48000; // that /stream accepts

const computePeakLevel = (frame) =>
  20 * Math.log10(frame.reduce((peak, sample) => Math.max(peak, Math.abs(sample)), 1) / 32768);

async function createAudioContext() {
  let context = new AudioContext();
  if (context.sampleRate > MAX_SAMPLE_RATE) {
    context.close();
    context = new AudioContext({ sampleRate: MAX_SAMPLE_RATE });
  }
  await context.audioWorklet.addModule(new URL("capture.js", import.meta.url));
  return context;
}

// Starts recording. `onFrame` receives each frame of 16-bit samples, the sample rate, and the peak level in dBFS.
// Returns a function that stops the recording and resolves to it as a Blob.
export async function startRecording(onFrame) {
  if (!navigator.mediaDevices) {
    throw new Error("Browsers offer the microphone only to pages on localhost or HTTPS. Open the page that way.");
  }
  const context = await createAudioContext();
  const stream = await navigator.mediaDevices.getUserMedia({ audio: CONSTRAINTS }).catch((error) => {
    context.close();
    throw new Error(ERROR_MESSAGES[error.name] ?? `The microphone cannot be used: ${error.message}`);
  });

  const capture = new AudioWorkletNode(context, "capture", { channelCount: 1, channelCountMode: "explicit" });
  capture.port.onmessage = ({ data }) => onFrame(data, context.sampleRate, computePeakLevel(data));
  // Its output is silent. Some browsers process only nodes that are connected to the destination.
  context.createMediaStreamSource(stream).connect(capture).connect(context.destination);
  context.resume();

  const chunks = [];
  const recorder = new MediaRecorder(stream, { audioBitsPerSecond: 128000 });
  recorder.ondataavailable = (event) => chunks.push(event.data);
  const stopped = new Promise((resolve) => (recorder.onstop = resolve));
  recorder.start();

  return async () => {
    capture.port.onmessage = null;
    recorder.stop();
    await stopped;
    for (const track of stream.getTracks()) track.stop();
    context.close();
    return new Blob(chunks);
  };
}

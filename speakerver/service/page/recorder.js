// The recording widget: the prompt digits, the level meter and the Record button.

import { startRecording } from "./microphone.js";
import { formatDigits, showError, showNotice } from "./notice.js";

const MAX_DURATION_MS = 20000;
// Recording continues this long after Done, which users press during the last digit.
const TAIL_MS = 250;
// An earlier press of Done is ignored as accidental, such as the second click of a double click.
const MIN_DURATION_MS = 700;
const SILENCE_THRESHOLD_DB = -60;
const METER_DECAY_DB = 4; // per frame
// The number of silent frames before the first sound that are passed to `onFrame`.
const PRE_ROLL_FRAMES = 8;

export class Recorder {
  #section;
  #element;
  #button;
  #meter;
  #session = null; // the current prompt: { onComplete, onFrame, stopRecording, timer, startTime, hasSound }

  // `onCancel` is called for the Cancel button and the Escape key. It is responsible for calling `close`.
  constructor(section, onCancel) {
    this.#section = section;
    this.#element = section.querySelector(".recorder");
    this.#element.append(document.querySelector("#recorder").content.cloneNode(true));
    this.#button = this.#element.querySelector(".record");
    this.#meter = this.#element.querySelector("meter");
    this.#button.onclick = (event) => {
      const session = this.#session;
      if (this.#button.ariaDisabled === "true" || event.detail > 1) return;
      if (!session.stopRecording) this.#startRecording(session);
      else if (performance.now() - session.startTime > MIN_DURATION_MS) this.#finishRecording(session);
    };
    const cancelSession = () => this.#session && onCancel();
    this.#element.querySelector(".cancel").onclick = cancelSession;
    this.#element.addEventListener("keydown", (event) => event.key === "Escape" && cancelSession());
  }

  // `onComplete` receives the recording as a Blob, unless the prompt has been closed or replaced.
  // `onFrame` receives each frame of samples and the sample rate, starting just before the first sound.
  showPrompt(instruction, digits, onComplete, onFrame) {
    this.#discardSession();
    this.#session = { onComplete, onFrame };
    this.#element.hidden = false;
    this.#element.querySelector(".instruction").textContent = instruction;
    this.#element.querySelector(".digits").textContent = formatDigits(digits);
    this.#setButtonLabel("Record");
    this.setCountdown("");
    this.setStatus("");
    this.#button.focus({ preventScroll: true });
    this.#element.scrollIntoView({ block: "nearest" });
  }

  setCountdown(text) {
    this.#element.querySelector(".countdown").textContent = text;
  }

  setStatus(text) {
    this.#element.querySelector(".status").textContent = text;
  }

  // Finishes the recording after `delayMs`. A later call replaces the timer.
  scheduleFinish(delayMs) {
    const session = this.#session;
    if (!session?.stopRecording) return;
    clearTimeout(session.timer);
    session.timer = setTimeout(() => this.#finishRecording(session), delayMs);
  }

  close() {
    this.#discardSession();
    if (this.#element.contains(document.activeElement)) this.#section.querySelector("form button").focus();
    this.#element.hidden = true;
  }

  #discardSession() {
    clearTimeout(this.#session?.timer);
    this.#session?.stopRecording?.();
    this.#session = null;
  }

  #setButtonLabel(label) {
    this.#button.textContent = label;
    // Unlike `disabled`, this keeps the keyboard focus.
    this.#button.ariaDisabled = label.endsWith("…");
    this.#element.classList.toggle("recording", label === "Done");
    this.#meter.value = this.#meter.min;
  }

  async #startRecording(session) {
    showNotice(this.#section);
    this.#setButtonLabel("Opening…");
    try {
      const bufferedFrames = [];
      session.hasSound = false;
      const stopRecording = await startRecording((frame, sampleRate, levelDb) => {
        if (session !== this.#session) return;
        this.#meter.value = Math.max(levelDb, this.#meter.value - METER_DECAY_DB);
        session.hasSound ||= levelDb >= SILENCE_THRESHOLD_DB;
        bufferedFrames.push(frame);
        if (session.hasSound) for (const samples of bufferedFrames.splice(0)) session.onFrame?.(samples, sampleRate);
        else if (bufferedFrames.length > PRE_ROLL_FRAMES) bufferedFrames.shift();
      });
      if (session !== this.#session) return void stopRecording();
      Object.assign(session, { stopRecording, startTime: performance.now() });
      this.scheduleFinish(MAX_DURATION_MS);
      this.#setButtonLabel("Done");
    } catch (error) {
      this.#handleError(session, error);
    }
  }

  async #finishRecording(session) {
    const { stopRecording } = session;
    session.stopRecording = null;
    clearTimeout(session.timer);
    this.#setButtonLabel("Checking…");
    try {
      await new Promise((resolve) => setTimeout(resolve, TAIL_MS));
      const audio = await stopRecording();
      if (session !== this.#session) return;
      if (!session.hasSound) throw new Error("No sound was detected. Unmute the microphone, then press Record again");
      session.onComplete(audio);
    } catch (error) {
      this.#handleError(session, error);
    }
  }

  #handleError(session, error) {
    if (session !== this.#session) return;
    showError(this.#section, error);
    this.#setButtonLabel("Record");
  }
}

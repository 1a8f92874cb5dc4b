// Runs on the audio thread, and posts the microphone's samples as 16-bit PCM, 40 ms at a time.

class CaptureProcessor extends AudioWorkletProcessor {
  #frame = new Int16Array(Math.round(0.04 * sampleRate));
  #sampleCount = 0;

  process([[samples = []]]) {
    for (const sample of samples) {
      this.#frame[this.#sampleCount++] = Math.round(32767 * Math.max(-1, Math.min(1, sample)));
      if (this.#sampleCount < this.#frame.length) continue;
      this.port.postMessage(this.#frame);
      this.#sampleCount = 0;
    }
    return true;
  }
}

registerProcessor("capture", CaptureProcessor);

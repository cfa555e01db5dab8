// All that a page knows of a run, from the frames that frames.py makes. Every view of the chart draws from it.

import { Series } from "./series.js";

export class Store {
  facts = {};
  listeners = new Set();
  #lines = new Map(); // by a branch's id, or "" for the present line; each holds its series by key
  #next = null; // the number of the frame that is due

  // False if a frame has been missed, so that everything must be asked for again.
  take(frame, buffer) {
    if (frame.number === 0) {
      this.facts = {};
      this.#lines.clear();
    } else if (frame.number !== this.#next) {
      const isWaiting = this.#next === null;
      this.#next = null;
      return isWaiting;
    }
    this.#next = frame.number + 1;
    Object.assign(this.facts, frame.facts);
    let position = buffer?.byteOffset ?? 0;
    const read = (kind, count) => {
      const start = position;
      position += count * kind.BYTES_PER_ELEMENT;
      return count ? new kind((buffer.buffer ?? buffer).slice(start, position)) : [];
    };
    for (const { line, key, offset, count, first, wide } of frame.series) {
      const values = read(wide ? Float64Array : Float32Array, count);
      const steps = first === null ? read(Uint32Array, count) : Uint32Array.from(values, (_, n) => first + n);
      if (!this.#lines.has(line)) this.#lines.set(line, new Map());
      const own = this.#lines.get(line);
      own.set(key, own.get(key) ?? new Series()).get(key).put(offset, steps, values);
    }
    for (const line of this.#lines.keys()) {
      if (line && !this.facts.branches.some((branch) => branch.id === line)) this.#lines.delete(line);
    }
    this.listeners.forEach((listener) => listener());
    return true;
  }

  series(key, line = "") {
    return this.#lines.get(line)?.get(key) ?? new Series();
  }

  get firstStep() {
    const starts = [...this.#lines.keys()].map((line) => this.series("train/loss", line)).filter((one) => one.length);
    return Math.min(this.facts.step, ...starts.map((one) => one.steps[0] - 1));
  }

  // How many epochs are done at a step, with a fraction.
  epochAt(step) {
    const number = this.series("epoch/loss").indexAt(step);
    const [start, length] = this.#epoch(number);
    return this.facts.firstEpoch + number + (length ? (step - start) / length : 0);
  }

  stepAt(epoch) {
    const done = epoch - this.facts.firstEpoch;
    const number = Math.max(0, Math.min(Math.floor(done), this.series("epoch/loss").length));
    const [start, length] = this.#epoch(number);
    return start + (done - number) * length;
  }

  // The first step and the length of an epoch. One that has not ended is taken to be like the last.
  #epoch(number) {
    const ends = this.series("epoch/loss");
    const start = number ? ends.steps[number - 1] : this.firstStep;
    if (number < ends.length) return [start, ends.steps[number] - start];
    return [start, this.facts.stepsPerEpoch ?? (number ? this.#epoch(number - 1)[1] : 0)];
  }
}

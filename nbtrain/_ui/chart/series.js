// One series of a run: its steps and values, and summaries that keep drawing fast at a million of them.

const BLOCK = 64;

export class Series {
  length = 0;
  steps = new Uint32Array(0);
  values = new Float64Array(0);
  #blocks = [];

  // Replace everything from `offset` on.
  put(offset, steps, values) {
    const length = offset + values.length;
    if (length > this.values.length) {
      const [oldSteps, oldValues] = [this.steps, this.values];
      this.steps = new Uint32Array(Math.ceil(length * 1.5));
      this.values = new Float64Array(this.steps.length);
      this.steps.set(oldSteps);
      this.values.set(oldValues);
    }
    this.steps.set(steps, offset);
    this.values.set(values, offset);
    this.length = length;
    this.#blocks.length = Math.min(this.#blocks.length, Math.floor(offset / BLOCK));
  }

  // The first index whose step is this one or later.
  indexAt(step) {
    let [low, high] = [0, this.length];
    while (low < high) {
      const middle = (low + high) >> 1;
      if (this.steps[middle] < step) low = middle + 1;
      else high = middle;
    }
    return low;
  }

  // At most about `most` buckets that cover these steps, with one value beyond each end.
  // Their sizes are powers of two, so a curve holds still while it grows.
  buckets(from, to, most) {
    const start = Math.max(0, this.indexAt(from) - 1);
    const end = Math.min(this.length, this.indexAt(to) + 1);
    const size = 2 ** Math.max(0, Math.ceil(Math.log2((end - start) / most)));
    const buckets = [];
    for (let index = start; index < end; index += size - (index % size)) {
      buckets.push(this.#summary(index, Math.min(end, index + size - (index % size))));
    }
    return buckets;
  }

  // `low` and `high` are the indices of the extremes; -1 if no value is finite.
  #summary(start, end, useBlocks = true) {
    const found = { low: -1, high: -1, sum: 0, count: 0, last: end - 1 };
    const take = (low, high, sum, count) => {
      if (found.low < 0 || this.values[low] < this.values[found.low]) found.low = low;
      if (found.high < 0 || this.values[high] > this.values[found.high]) found.high = high;
      found.sum += sum;
      found.count += count;
    };
    for (let index = start; index < end;) {
      if (useBlocks && index % BLOCK === 0 && index + BLOCK <= end) {
        const block = this.#blocks[index / BLOCK] ??= this.#summary(index, index + BLOCK, false);
        if (block.count) take(block.low, block.high, block.sum, block.count);
        index += BLOCK;
      } else {
        if (Number.isFinite(this.values[index])) take(index, index, this.values[index], 1);
        index += 1;
      }
    }
    return found;
  }

  // [step, value] of each bucket's lowest and highest, so that a spike of one step survives. NaN makes a gap.
  extremes(buckets) {
    return buckets.flatMap(({ low, high, last }) => {
      const indices = low === high ? [low] : [Math.min(low, high), Math.max(low, high)];
      return indices.map((index) => index < 0 ? [this.steps[last], NaN] : [this.steps[index], this.values[index]]);
    });
  }

  // A moving mean over a share of the buckets. It only looks back, so that no effect comes before its cause.
  smoothed(buckets, share) {
    const width = Math.max(1, Math.round(buckets.length * share));
    return buckets.map((bucket, number) => {
      let [sum, count] = [0, 0];
      for (const earlier of buckets.slice(Math.max(0, number + 1 - width), number + 1)) {
        sum += earlier.sum;
        count += earlier.count;
      }
      return [this.steps[bucket.last], bucket.count ? sum / count : NaN];
    });
  }
}

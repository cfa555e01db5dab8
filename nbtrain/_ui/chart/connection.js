// Join a widget's model to a store. The kernel sends nothing until it is told that the chart has loaded.

import { Store } from "./store.js";

export function connect(model) {
  const store = new Store();
  const send = (kind, value) => model.send({ kind, value });
  const page = String(performance.timeOrigin);
  model.on("msg:custom", (frame, buffers) => {
    if ("number" in frame && !store.take(frame, buffers[0])) send("loaded", page);
  });
  send("loaded", page);
  return { store, send };
}

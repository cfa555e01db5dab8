// Everything that is known of one step, as text.

import { element, swatch } from "./dom.js";
import { formatStep, formatValue } from "./scales.js";

// A series' value at a step. One that has none there gives its last before, if `orBefore`, with that step.
function valueAt(series, step, orBefore) {
  const index = series.indexAt(step + 1) - 1;
  if (index < 0 || !(orBefore || series.steps[index] === step)) return null;
  const when = series.steps[index] === step ? "" : ` (step ${formatStep(series.steps[index])})`;
  return formatValue(series.values[index]) + when;
}

// `pane`: the plan of the pane under the pointer, for which the branches' values are given too.
export function describeStep(store, step, pane, branches) {
  const { panes, marks, spikes, failed } = store.facts;
  const row = (title, curves, line, colour) => {
    const cells = curves.flatMap((curve) => {
      const text = valueAt(store.series(curve.key, line), step, !line);
      const label = curves.length > 1 ? [swatch(colour ?? curve.colour), `${curve.label} `] : [];
      return text === null ? [] : [element("td", {}, ...label, text)];
    });
    return cells.length ? [element("tr", {}, element("td", {}, title), ...cells)] : [];
  };
  const rows = [
    ...(step <= store.facts.step ? panes.flatMap((plan) => row(plan.title, plan.curves, "")) : []),
    ...branches.flatMap((branch) => row(branch.name, pane.curves, branch.id, branch.colour)),
  ];
  const notes = new Set(marks.filter((mark) => mark.step === step).map((mark) => mark.text));
  if (spikes.includes(step)) notes.add("a spike");
  if (step === failed) notes.add("this step failed");
  return [
    element("b", {}, `step ${formatStep(step)} · epoch ${Number(store.epochAt(step).toFixed(2))}`),
    element("table", {}, ...rows),
    ...[...notes].map((note) => element("div", {}, note)),
  ];
}

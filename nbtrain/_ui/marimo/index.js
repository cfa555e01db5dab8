// Draws the tree that tree.py describes, with the class names of ipywidgets, so that one style sheet serves both.

import { connect } from "../chart/connection.js";
import { element } from "../chart/dom.js";
import { ChartView } from "../chart/view.js";

// Each takes `act(value)`, which tells the kernel, and gives an element and the function that updates it.
const KINDS = {
  HTML() {
    const content = element("div", { class: "widget-html-content" });
    return [element("div", { class: "widget-html" }, content), (node) => content.innerHTML = node.value];
  },
  Image() {
    const image = element("img");
    return [image, (node) => image.src = node.value];
  },
  Button(act) {
    let isOn;
    const button = element("button", { class: "widget-button", onclick: () => act(!isOn) });
    return [button, ({ description, tooltip, disabled, value }) => {
      Object.assign(button, { textContent: description, title: tooltip ?? "", disabled, ariaPressed: isOn = value });
    }];
  },
  ToggleButton: (act) => KINDS.Button(act),
  Checkbox(act) {
    const [box, text] = [element("input", { type: "checkbox", onchange: () => act(box.checked) }), element("span")];
    return [element("label", { class: "widget-checkbox" }, box, text), (node) => {
      [box.checked, text.textContent] = [node.value, node.description];
    }];
  },
  Text(act) {
    const field = element("input", { onkeydown: (event) => event.stopPropagation() });
    field.addEventListener("change", () => {
      act(field.value);
      field.value = "";
    });
    return [element("div", { class: "widget-text" }, field), ({ placeholder, disabled }) => {
      Object.assign(field, { placeholder, disabled });
    }];
  },
  FloatSlider(act, place = (value) => value, back = place) {
    const slider = element("input", { type: "range", onchange: () => act(back(Number(slider.value))) });
    return [element("div", { class: "widget-slider" }, slider), ({ min, max, step, disabled, value }) => {
      Object.assign(slider, { min, max, step, disabled, value: place(value) });
    }];
  },
  IntSlider: (act) => KINDS.FloatSlider(act),
  FloatLogSlider: (act) => KINDS.FloatSlider(act, Math.log10, (power) => 10 ** power),
  HBox: () => box("widget-hbox"),
  VBox: () => box("widget-vbox"),
  Tab() {
    const [bar, pages] = [element("div", { class: "widget-hbox" }), element("div")];
    let open = 0;
    const update = (node, children) => {
      pages.replaceChildren(children[open]);
      bar.replaceChildren(...children.map((_, number) => {
        const onclick = () => update(node, children, open = number);
        return element("button", { "aria-pressed": number === open, onclick }, node.titles[number] ?? "");
      }));
    };
    return [element("div", {}, bar, pages), update];
  },
};

function box(kind) {
  const root = element("div", { class: `widget-box ${kind}` });
  return [root, (_, children) => root.replaceChildren(...children)];
}

export default {
  render({ model, el }) {
    const made = new Map();
    model.on("msg:custom", ({ root, nodes = {} }) => {
      if (!root && !made.size) return; // the whole tree is on its way
      for (const [name, node] of Object.entries(nodes)) {
        if (!made.has(name)) {
          const act = (value) => send("act", [name, value]);
          const [drawn, update] = node.kind === "Box" ? [chart.root, () => {}] : KINDS[node.kind](act);
          made.set(name, { drawn, update, own: drawn.className });
        }
        const { drawn, update, own } = made.get(name);
        drawn.className = [own, ...node.classes].join(" ");
        update(node, node.children.map((child) => made.get(child).drawn));
      }
      if (root) el.replaceChildren(made.get(root).drawn);
    });
    const { store, send } = connect(model);
    const chart = new ChartView(store, send);
    return () => chart.close();
  },
};

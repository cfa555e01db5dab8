"""The panel's widgets. A handler may run on any thread, so all that it does is send a command."""

import html
import math
from collections import deque
from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from nbtrain._control.commands import Command, Edit, Evaluate, Press, Rewind, Save, SkipBatch
from nbtrain._control.view import Readout

Send = Callable[[Command], None]

_BUTTONS = {
    "play": ("Play", "play", "Go on training"),
    "pause": ("Pause", "pause", "Pause after this step"),
    "step": ("Step", "step-forward", "Make one update"),
    "epoch": ("Epoch", "fast-forward", "Train to the end of this epoch"),
    "eval": ("Evaluate", "check", "Score the model on the evaluation data"),
    "save": ("Save", "save", "Write a checkpoint"),
    "stop": ("Stop", "stop", "Save and stop, as Jupyter's stop button does"),
    "rewind": ("Rewind", "backward", "Go back to the step on the slider; the present stays as a branch"),
    "reset": ("Reset", "fast-backward", "Go back to step 0; the present stays as a branch"),
    "skip_batch": ("Skip batch", "forward", "Pass over the batch that failed"),
}
_COMMANDS: dict[str, Command] = {"eval": Evaluate(), "save": Save(), "reset": Rewind(0), "skip_batch": SkipBatch()}
_COMMANDS |= {button: Press(button) for button in ("play", "pause", "step", "epoch", "stop")}
_BLANK = b'<svg xmlns="http://www.w3.org/2000/svg" width="800" height="280"/>'  # holds the place of the first frame
# The output below the panel holds the picture for a saved notebook. While the widgets live, it would be a double.
_STYLE = """<style>
.jp-OutputArea-child:has(.nbtrain-panel) + .jp-OutputArea-child:has(.jp-RenderedImage) { display: none; }
.nbtrain-panel .widget-image { max-width: 100%; height: auto; object-fit: contain; align-self: flex-start; margin: 0; }
.nbtrain-panel .widget-tab-contents { padding: 4px; border: none; background: none; }
.nbtrain-panel .widget-html-content { line-height: 1.5; align-self: center; }
.nbtrain-panel .widget-button { width: auto; min-width: 70px; }
.nbtrain-panel .widget-checkbox { width: auto; margin-right: 12px; }
.nbtrain-panel .widget-hbox { flex-wrap: wrap; align-items: center; }
.nbtrain-panel .widget-hprogress { width: 99%; height: 10px; }
.nbtrain-panel .widget-hprogress .progress { height: 5px; margin: 0; }
.nbtrain-panel .nbtrain-label { margin-right: 8px; }
.nbtrain-log { max-height: 9em; overflow: auto; display: flex; flex-direction: column-reverse; }
.nbtrain-log pre { white-space: pre-wrap; margin: 0; line-height: 1.35; font-size: 12px; }
</style>"""


class Controls:
    """One set of widgets, which every output of a trainer shows, so that all agree."""

    def __init__(self, readout: Readout, send: Send, redraw: Callable[[], None]) -> None:
        self._send, self._redraw = send, redraw
        self._all: list[Any] = []
        self._styles: dict[type, Any] = {}
        self._layout = self._own(widgets.Layout())
        self._shown: dict[Any, float] = {}  # what we last put in each slider, to tell that from the user's edits
        self._lines: deque[str] = deque(maxlen=200)
        self._logged = False
        self._status = self._make(widgets.HTML, "status")
        self._bar = self._make(widgets.FloatProgress, "progress", max=1)
        self._buttons = {name: self._button(name) for name in _BUTTONS}
        self._rates = {name: self._rate_slider(name, len(readout.rates) > 1) for name in readout.rates}
        self._knobs = {name: self._knob_slider(name, *knob[1:]) for name, knob in readout.knobs.items()}
        self._timeline = self._make(widgets.IntSlider, "timeline", max=0, tooltip="The step to rewind to")
        self.log_scale = self._switch("Log scale")
        self.show_rates = self._switch("Rate and gradient")
        self._log = self._make(widgets.HTML, "text")
        self._images = {"": self._make(widgets.Image, "curves", format="svg+xml", value=_BLANK)}
        self._pictures = self._row([self._images[""]])
        self._tabs: Any = None
        self._body = self._make(widgets.VBox, "body", children=[self._pictures])
        buttons = list(self._buttons.values())
        labels = [("learning rate" if len(self._rates) == 1 else f"{name} rate") for name in self._rates] + [
            *self._knobs
        ]
        sliders = [*self._rates.values(), *self._knobs.values()]
        going_back = [self._labelled("step", self._timeline), *buttons[7:]]
        rows = [
            self._make(widgets.HTML, "style", value=_STYLE, layout=self._own(widgets.Layout(display="none"))),
            self._row(buttons[:7]),
            self._status,
            self._bar,
            self._body,
            self._row(list(map(self._labelled, labels, sliders))),
            self._row([*going_back * readout.can_rewind, self.log_scale, self.show_rates]),
            self._log,
        ]
        self.root = self._make(widgets.VBox, "panel", children=rows)

    def show(self, readout: Readout, status: str, done: float | None, *, clickable: bool, sliders: bool) -> None:
        """Bring the widgets into line with the run. Only values that differ are sent."""
        running, at_rest = readout.state == "running", readout.state not in ("running", "rewinding")
        enabled = {
            **dict.fromkeys(("play", "step", "epoch"), at_rest),
            "pause": running,
            "eval": readout.can_evaluate and (running or at_rest),
            "save": running or at_rest,
            "stop": readout.in_call,
            **dict.fromkeys(("rewind", "reset"), at_rest and readout.step > 0),
            "skip_batch": readout.non_finite,
        }
        for name, button in self._buttons.items():
            button.disabled = not (enabled[name] and clickable)
        self._skip_layout.display = None if readout.non_finite else "none"
        self._status.value = status
        self._bar.value = round(done, 3) if done is not None else float(readout.state == "finished") or self._bar.value
        for slider in (*self._rates.values(), *self._knobs.values()):
            slider.disabled = not clickable
        for name, slider in self._rates.items() if sliders else ():
            self._put_rate(slider, readout.rates.get(name, 0.0))
        for name, slider in self._knobs.items() if sliders else ():
            self._put(slider, readout.knobs[name][0])
        self._timeline.disabled = not (at_rest and clickable)
        if at_rest and self._timeline.max != readout.step:
            self._timeline.max = readout.step
            self._timeline.value = readout.step
        if self._logged:
            self._logged = False
            self._log.value = f'<div class="nbtrain-log"><pre>{html.escape("".join(self._lines).rstrip())}</pre></div>'

    def write(self, text: str) -> None:
        """Add to the log, which the next `show` sends."""
        for piece in text[-20_000:].splitlines(keepends=True):
            line = self._lines.pop() if self._lines and not self._lines[-1].endswith("\n") else ""
            self._lines.append(piece[:2000] if line.endswith("\r") and piece != "\n" else (line + piece)[-2000:])
        self._logged = True

    def show_picture(self, name: str, data: bytes, *, tab: bool = False) -> None:
        """`name` is "" for the curves. Another picture goes beside them, or into a tab of its own."""
        if name not in self._images:
            image = self._images[name] = self._make(widgets.Image, "picture", format="png", value=data)
            if not tab:
                self._pictures.children += (image,)
                self._images[""].layout = self._own(widgets.Layout(flex="1 1 480px", min_width="0", max_width="800px"))
                return
            if self._tabs is None:
                self._tabs = self._make(widgets.Tab, "tabs", children=[self._pictures])
                self._tabs.set_title(0, "Curves")  # ipywidgets 7 has no `titles`
                self._body.children = [self._tabs]
            self._tabs.children += (image,)
            self._tabs.set_title(len(self._tabs.children) - 1, name)
        with self._images[name].hold_sync():
            self._images[name].format, self._images[name].value = "png", data

    def close(self) -> None:
        while self._all:
            widget = self._all.pop()
            widget.unobserve_all()
            widget.close()

    def _own(self, widget: Any) -> Any:
        self._all.append(widget)
        return widget

    def _make(self, kind: Any, css: str, **options: Any) -> Any:
        # A layout and a style are widgets too, each with its own messages, so they are shared.
        if (style := kind.class_traits().get("style")) is not None:
            if style.klass not in self._styles:
                self._styles[style.klass] = self._own(style.klass())
            options["style"] = self._styles[style.klass]
        if "tooltip" in options and "tooltip" not in kind.class_traits():  # ipywidgets 7
            del options["tooltip"]
        return self._own(kind(_dom_classes=[f"nbtrain-{css}"], **{"layout": self._layout, **options}))

    def _row(self, children: list[Any]) -> Any:
        return self._make(widgets.HBox, "row", children=children)

    def _labelled(self, text: str, slider: Any) -> Any:
        # A widget's own description is cut short, and takes $ for mathematics.
        return self._row([self._make(widgets.HTML, "label", value=html.escape(text)), slider])

    def _button(self, name: str) -> Any:
        text, icon, tooltip = _BUTTONS[name]
        button = self._make(widgets.Button, name, description=text, icon=icon, tooltip=tooltip, disabled=True)
        if name == "skip_batch":
            button.layout = self._skip_layout = self._own(widgets.Layout(display="none"))
        button.on_click(lambda _: self._send(Rewind(self._timeline.value) if name == "rewind" else _COMMANDS[name]))
        return button

    def _switch(self, text: str) -> Any:
        switch = self._make(widgets.Checkbox, "switch", description=text, indent=False)
        switch.observe(lambda _: self._redraw(), "value")
        return switch

    def _rate_slider(self, name: str, is_one_of_several: bool) -> Any:
        options = {"min": -6, "max": 1, "step": 0.01, "readout_format": ".3g"}
        return self._slider(
            widgets.FloatLogSlider, "lr", lambda lr: {"lr": {name: lr} if is_one_of_several else lr}, options
        )

    def _knob_slider(self, name: str, low: float, high: float, is_whole: bool) -> Any:
        step = 1 if is_whole else 10 ** math.floor(math.log10((high - low) / 50))
        options = {"min": low, "max": high, "step": step, **({} if is_whole else {"readout_format": ".3g"})}
        return self._slider(
            widgets.IntSlider if is_whole else widgets.FloatSlider, "knob", lambda v: {name: v}, options
        )

    def _slider(self, kind: Any, css: str, edit: Callable[[Any], dict[str, Any]], options: dict[str, Any]) -> Any:
        slider = self._make(kind, css, continuous_update=False, tooltip="Drag, or click the number and type", **options)

        def changed(change: Any) -> None:
            if change.new != self._shown.get(slider):
                self._shown[slider] = change.new
                self._send(Edit(edit(change.new)))

        slider.observe(changed, "value")
        return slider

    def _put_rate(self, slider: Any, rate: float) -> None:
        if 1e-12 < rate < 1e6:
            slider.min, slider.max = (
                min(slider.min, math.floor(math.log10(rate))),
                max(slider.max, math.ceil(math.log10(rate))),
            )
        self._put(slider, min(max(rate, 10.0**slider.min), 10.0**slider.max))

    def _put(self, slider: Any, value: float) -> None:
        self._shown[slider] = value
        slider.value = value

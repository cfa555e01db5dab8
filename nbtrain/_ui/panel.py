"""The panel in a notebook: its outputs, and how often it is drawn.

Each showing takes two outputs, the widgets and a picture, since a reopened notebook shows nothing of an output
that has a widget. Their "text/plain" never changes: nbval compares the first version with the saved last one.
"""

import base64
import time
import uuid
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from IPython.display import display
from PIL import Image

from nbtrain._control.view import Readout
from nbtrain._ui import figures, kernel
from nbtrain._ui.chart import Chart
from nbtrain._ui.controls import Controls, Send
from nbtrain._ui.status import Pace, status_line

_TEXT = "nbtrain panel (its controls need a running kernel and ipywidgets; the stop button works without them)"
_NO_CLICKS = "This kernel cannot pass on clicks while a cell runs. Jupyter's stop button stops and saves."
_STATUS_SECONDS = 0.4
_SHARE = 0.025  # of the time goes into the curves
_PICTURES_SHARE = 0.1  # and this into pictures that the user has asked for
_LONGEST_WAIT = 1.6  # seconds between two frames of the curves, however costly they are
_STILL_SECONDS = 60.0

Draw = Callable[[], Image.Image]


@dataclass(eq=False)
class _Output:
    cell: str | None
    stays_live: bool
    name: str = field(default_factory=lambda: uuid.uuid4().hex)

    def publish(self, first: dict[str, Any], second: dict[str, Any], *, update: bool = True) -> None:
        for suffix, text, bundle in (("a", _TEXT, first), ("b", "", second)):
            display({"text/plain": text, **bundle}, raw=True, display_id=self.name + suffix, update=update)


class Panel:
    """It knows the run only through `read` and `send`, so the run may be in another process."""

    _open: ClassVar["weakref.WeakSet[Panel]"] = weakref.WeakSet()

    def __init__(self, read: Callable[[], Readout | None], send: Send, readout: Readout) -> None:
        self._read = read
        self.controls = Controls(readout, send, self._ask_for_frame)
        self.closed = False
        self.clickable = True
        self.pictures: dict[str, tuple[Draw, bool]] = {}  # those waiting to be drawn, and whether each is a tab
        self._chart = Chart(live=True)
        self._pace = Pace(readout)
        self._outputs: list[_Output] = []
        self._in_this_cell: _Output | None = None
        self._images: dict[str, Image.Image] = {}
        self._still: dict[str, Any] = {}
        self._drawn: object = None
        self._reloads = kernel.tap.reloads
        self._status_due = self._frame_due = self._pictures_due = 0.0
        self._still_due = time.monotonic() + _STILL_SECONDS
        self._open.add(self)

    def show(self, *, stays_live: bool) -> None:
        """Put the panel in the running cell, unless it is there already."""
        if self._in_this_cell is not None:
            self._in_this_cell.stays_live |= stays_live
            return
        cell = kernel.cell_id()
        for panel in list(self._open) if cell else ():  # a cell that is run again has lost its outputs
            if panel._in_this_cell is None and any(output.cell == cell for output in panel._outputs):
                panel._outputs = [output for output in panel._outputs if output.cell != cell]
                if panel is not self and not panel._outputs:
                    panel.close()
        self._in_this_cell = output = _Output(cell, stays_live)
        self._outputs.append(output)
        output.publish(self._widget(), {}, update=False)

    def begin(self, readout: Readout) -> None:
        self._pace, speed = Pace(readout), self._pace.speed
        self._pace.speed = speed

    def refresh(self, *, now: bool = False, sliders: bool = True, pictures: bool = True) -> None:
        """Send what has changed, as far as the time budget allows. `now` sends the status regardless."""
        clock = time.monotonic()
        if self.closed or not (now or clock >= self._status_due) or (readout := self._read()) is None:
            return
        self._status_due = clock + _STATUS_SECONDS
        self._pace.update(readout)
        status = status_line(readout, self._pace, "" if self.clickable else _NO_CLICKS)
        self.controls.show(readout, status, self._pace.done(readout), clickable=self.clickable, sliders=sliders)
        if readout.state == "rewinding":
            return
        at_rest = readout.state != "running" and (readout.in_call or not now)
        if clock >= self._frame_due or at_rest:
            self._draw_curves(readout)
        if pictures and self.pictures and (clock >= self._pictures_due or at_rest):
            self._draw_pictures()
        if clock >= self._still_due:
            self.keep_still()

    def _ask_for_frame(self) -> None:
        """From any thread: have the next `refresh` draw, since the user has asked for other axes."""
        self._status_due = self._frame_due = 0.0
        kernel.soon(self.refresh)

    def keep_still(self) -> None:
        """Draw the present state in full, and put it where a saved notebook keeps it."""
        self.refresh_fully()
        for output in self._outputs:
            display({"text/plain": "", **self._still}, raw=True, display_id=f"{output.name}b", update=True)

    def refresh_fully(self, *, closing: bool = False) -> None:
        if self.closed or (readout := self._read()) is None:
            return
        self._still_due = time.monotonic() + _STILL_SECONDS
        self._draw_pictures()
        figure = Chart(live=False).figure_for(readout, **self._switches())
        with figures.styled():
            figure.canvas.draw()
        if readout.state != "running" and not closing:
            self.controls.show_picture("", figures.png(figure.pixels()))
            self._drawn = self._content(readout)
        picture = figures.stacked([figure.pixels(), *self._images.values()])
        self._still = {"image/png": base64.b64encode(picture).decode()}
        if not closing:
            self.refresh(now=True)

    def end_cell(self, *, finished: bool) -> None:
        """At the end of a cell. A finished call leaves only its picture; any other keeps its controls."""
        output, self._in_this_cell = self._in_this_cell, None
        if self.closed:
            return
        # After a reload the page gets no more updates of outputs, so the widgets are all that it has.
        if output is not None and finished and not output.stays_live and self._reloads == kernel.tap.reloads:
            self.refresh_fully(closing=True)
            self._outputs.remove(output)
            output.publish(self._still, {})
            if not self._outputs:
                self.close()
                return
        self.keep_still()

    def close(self) -> None:
        """Leave the last picture in every output, and free the widgets."""
        if not self.closed:
            self.closed = True
            for output in self._outputs:
                output.publish(self._still, {})
            self.controls.close()
            self.pictures.clear()
            self._open.discard(self)

    def _widget(self) -> dict[str, Any]:
        view = {"version_major": 2, "version_minor": 0, "model_id": self.controls.root.model_id}
        return {"application/vnd.jupyter.widget-view+json": view}

    def _switches(self) -> dict[str, bool]:
        return {"log": self.controls.log_scale.value, "rates": self.controls.show_rates.value}

    def _content(self, readout: Readout) -> object:
        return readout.history._lengths(), len(readout.history.events), len(readout.branches), self._switches()

    def _draw_curves(self, readout: Readout) -> None:
        began, content = time.monotonic(), self._content(readout)
        if content != self._drawn and ("train/loss" in readout.history or readout.state != "running"):
            self.controls.show_picture("", figures.png(self._chart.frame(readout, **self._switches())))
            if self._drawn is not None:  # the first frame builds the figure, so it says nothing of the next one's cost
                self._frame_due = began + min((time.monotonic() - began) / _SHARE, _LONGEST_WAIT)
            self._drawn = content

    def _draw_pictures(self) -> None:
        began = time.monotonic()
        waiting, self.pictures = self.pictures, {}
        for name, (draw, tab) in waiting.items():
            try:
                self._images[name] = draw()
            except Exception as error:  # a picture must not end a run
                self.controls.write(f"A picture could not be drawn: {type(error).__name__}: {error}\n")
            else:
                self.controls.show_picture(name, figures.png(self._images[name]), tab=tab)
        self._pictures_due = began + (time.monotonic() - began) / _PICTURES_SHARE

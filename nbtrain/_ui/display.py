"""A trainer's view: it chooses between the panel, the bar and nothing."""

import contextlib
import functools
import io
import math
import time
import traceback
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from nbtrain._control.activity import CallKind
from nbtrain._control.commands import Command
from nbtrain._control.link import Link
from nbtrain._control.view import Readout, View
from nbtrain._errors import NbtrainError
from nbtrain._notices import Notices
from nbtrain._results import RunResult
from nbtrain._ui import kernel
from nbtrain._ui.previews import Previews

if TYPE_CHECKING:
    from nbtrain._ui.bar import Bar
    from nbtrain._ui.panel import Panel

POLL_SECONDS = 0.02


def panel_class(display: str, notice: Callable[[str], None]) -> "type[Panel] | None":
    """`Panel`, if this setting asks for one and it can be had."""
    if display not in ("auto", "dashboard"):
        return None
    if kernel.shell() is None:
        if display == "dashboard":
            notice("The panel needs a Jupyter kernel, and there is none here.")
        return None
    try:
        from nbtrain._ui.panel import Panel
    except ImportError as error:
        notice(f"The panel is unavailable ({error}). Training and the stop button work without it.")
        return None
    return Panel


class Writer(io.TextIOBase):
    """A text stream that hands what is written to a function."""

    def __init__(self, write: Callable[[str], None]) -> None:
        self._write = write

    def write(self, text: str) -> int:
        self._write(text)
        return len(text)


class Display(View):
    link: Link

    def __init__(self) -> None:
        self._panel: Panel | None = None
        self._bar: Bar | None = None
        self._notices = Notices(print)
        self._open_calls = 0  # a rewind can be made inside a held call
        self._is_outside_cell = False
        self._awaits_end_of_cell = False
        self._shows_finished = False

    @property
    def panel(self) -> "Panel | None":
        if self._panel is not None and self._panel.closed:
            self._panel = None
        return self._panel

    def read(self) -> Readout:
        if (readout := self.link.read()) is None:
            raise ReferenceError("the trainer is gone")
        return readout

    def dashboard(self) -> None:
        if panel := self._open_panel("dashboard"):
            panel.show(stays_live=True)
            panel.refresh(now=True)
            self._await_end_of_cell()

    def begin(self, kind: CallKind, display: str, *, is_background: bool) -> None:
        self._open_calls += 1
        is_long = kind in ("fit", "epoch")
        if is_long and not self._is_outside_cell and (opened := self._open_panel(display)):
            opened.show(stays_live=is_background)
        if panel := self.panel:
            panel.clickable = is_background or kernel.tap.open(in_cell=not self._is_outside_cell)
            panel.begin(self.read())
            panel.refresh(now=kind != "step" and not self._awaits_end_of_cell)
            self._await_end_of_cell()
        elif display != "none" and self._open_calls == 1 and kind != "step" and not is_background:
            from nbtrain._ui.bar import Bar

            self._bar = Bar(self.read(), stays=kind == "fit", delay=0 if is_long else 1)
        self.due = 0.0 if self._panel or self._bar else math.inf

    def poll(self) -> None:
        self.due = time.monotonic() + (self._bar.seconds if self._bar else POLL_SECONDS)
        if self._bar is not None:
            self._bar.refresh(self.read())
        elif panel := self.panel:
            kernel.tap.drain()
            if not (self.link.has_clicks and self.link.is_at_boundary):  # a click must not wait for a frame
                self._refresh(panel)

    def end(self, kind: CallKind, result: RunResult | None, summary: str, *, is_background: bool) -> None:
        self._open_calls -= 1
        if self._open_calls:
            return
        self.due, bar, self._bar = math.inf, self._bar, None
        if bar is not None:
            bar.refresh(self.read())
            bar.close()
        is_finished = result is not None and result.status == "finished"
        if panel := self.panel:
            panel.clickable = True
            if kind in ("fit", "epoch"):
                self._shows_finished = is_finished and not is_background
                self._refresh(panel, now=kind == "fit" or not is_finished)
            self._await_end_of_cell()
        if summary and (bar or panel):
            self.notice(summary)

    def changed(self) -> None:
        if panel := self.panel:
            self._refresh(panel, now=bool(self._open_calls))
            if not self._open_calls:
                self._await_end_of_cell()

    def after_cell(self, function: Callable[[], object]) -> None:
        if kernel.shell() is not None:
            kernel.after_cell(function)

    def notice(self, text: str) -> None:
        (print if self._bar is None else self._bar.write)(text)

    def report(self, error: BaseException) -> None:
        is_ours = isinstance(error, NbtrainError) or error.__traceback__ is None
        lines = traceback.format_exception_only(error) if is_ours else traceback.format_exception(error, limit=-3)
        self.notice("".join(lines).rstrip())

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        """What is printed goes to the panel, not to whichever cell happens to be running."""
        if (panel := self.panel) is None:
            yield
            return
        log: Any = Writer(panel.controls.write)
        before, self._is_outside_cell = self._is_outside_cell, True
        try:
            with contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
                yield
        finally:
            self._is_outside_cell = before

    def close(self) -> None:
        """The trainer is gone. This may be called in the middle of anything, so the widgets are closed later."""
        if (panel := self.panel) is not None:
            panel.pictures.clear()
            kernel.soon(panel.close)

    def _open_panel(self, display: str) -> "Panel | None":
        if self.panel is None and (kind := panel_class(display, self._notices.once)):
            self._previews = Previews(self.link)
            self._panel = kind(self._read_for_panel, self._send, self.read())
        return self._panel if display in ("auto", "dashboard") else None

    def _read_for_panel(self) -> Readout | None:
        readout = self.link.read()
        if readout is not None and self._panel is not None and self.link.trainer() is not None:
            self._panel.pictures.update(self._previews.outdated(readout))
        return readout

    def _refresh(self, panel: "Panel", *, now: bool = False) -> None:
        # A slider must not jump back while its edit waits, and a picture needs the model at a step boundary.
        try:
            panel.refresh(now=now, sliders=not self.link.has_clicks, pictures=self.link.is_at_boundary)
        except Exception as error:  # hours of training must not end for want of a picture
            self._notices.once(f"The panel could not be drawn ({type(error).__name__}: {error}). Training goes on.")

    def _await_end_of_cell(self) -> None:
        if not self._awaits_end_of_cell:
            self._awaits_end_of_cell = True
            # The trainer is held until then, so that `Trainer(...).fit()` too leaves its picture.
            kernel.after_cell(functools.partial(self._end_cell, self.link.trainer()))

    def _end_cell(self, trainer: object) -> None:
        self._awaits_end_of_cell, is_finished, self._shows_finished = False, self._shows_finished, False
        if panel := self.panel:
            panel.end_cell(finished=is_finished)
        kernel.soon(self.link.serve)

    def _send(self, command: Command) -> None:
        """From a widget's handler, on any thread."""
        self.link.send(command)
        kernel.soon(self.link.serve)

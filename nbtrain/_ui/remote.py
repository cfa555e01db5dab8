"""The display of a launched run: rank 0 feeds it, and the notebook's process mirrors it."""

import dataclasses
import sys
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from nbtrain._control.activity import CallKind
from nbtrain._control.commands import Command, Press
from nbtrain._control.link import Link
from nbtrain._control.view import Readout, View
from nbtrain._history import History
from nbtrain._results import RunResult
from nbtrain._ui import kernel
from nbtrain._ui.display import POLL_SECONDS, panel_class
from nbtrain._ui.previews import Previews

_WANTS_PICTURES = "pictures"  # the one message to a feed that is not a command
_FEED_SECONDS = 0.1


class Feed(View):
    """Sends what is new in the run, and takes the panel's commands."""

    def __init__(self, link: Link, connection: Any, send: Callable[[str, Any], None]) -> None:
        self._link, self._connection, self._send = link, connection, send
        self._previews: Previews | None = None
        self._lengths: dict[str, int] = {}
        self._events = 0
        self._feed_due = self._pictures_due = 0.0
        self._is_shown = False
        self._taken = 0  # messages from the mirror

    def begin(self, kind: CallKind, display: str, *, is_background: bool) -> None:
        self.due, self._is_shown = 0.0, display != "none"
        self._send("display", display)
        self.changed()

    def poll(self) -> None:
        now = time.monotonic()
        self.due = now + POLL_SECONDS
        try:
            while self._connection.poll():
                self._taken += 1
                if (message := self._connection.recv()) == _WANTS_PICTURES:
                    self._previews = Previews(self._link)
                else:
                    self._link.send(message)
        except (EOFError, OSError):  # the kernel has gone
            self._link.send(Press("stop"))
        if now >= self._feed_due:
            self.changed()
        if now >= self._pictures_due and self._link.is_at_boundary:
            self._draw(exactly=False)

    def end(self, kind: CallKind, result: RunResult | None, summary: str, *, is_background: bool) -> None:
        self._draw(exactly=True)
        self.changed()
        if summary and self._is_shown:
            self._send("summary", summary)

    def changed(self) -> None:
        if (readout := self._link.read()) is None:
            return
        history = readout.history
        new = {key: (history.steps(key)[n:], history[key][n:]) for key in history for n in [self._lengths.get(key, 0)]}
        readout = dataclasses.replace(readout, history=History(), branches={}, can_rewind=False)
        self._send("readout", (readout, new, history.events[self._events :], self._taken))
        self._lengths, self._events = history._lengths(), len(history.events)
        self._feed_due = time.monotonic() + _FEED_SECONDS

    def _draw(self, *, exactly: bool) -> None:
        began = time.monotonic()
        if self._previews is not None and (readout := self._link.read()) is not None:
            for name, (draw, tab) in self._previews.outdated(readout, exactly).items():
                try:
                    self._send("picture", (name, draw(), tab))
                except Exception as error:  # a picture must not end a run
                    self.report(error)
        self._pictures_due = began + 10 * (time.monotonic() - began)


class Mirror:
    """Shows what a `Feed` sends in the usual panel or bar, and collects the commands for it."""

    def __init__(self) -> None:
        self.commands: deque[Command | str] = deque()
        self._asked: list[Command | str] = []  # all commands so far; the feed says how many it has taken
        self._taken = 0
        self._pictures: dict[str, Any] = {}
        self._history = History()
        self._readout: Readout | None = None
        self._display, self._summary = "none", ""
        self._panel: Any = None
        self._bar: Any = None
        self._bar_due = 0.0

    def take(self, kind: str, value: Any) -> None:
        if kind == "print":
            sys.stdout.write(value)
        elif kind == "display":
            self._display = value
        elif kind == "summary":
            self._summary = value
        elif kind == "picture" and self._panel is not None:
            self._pictures[value[0]] = (lambda: value[1], value[2])
        elif kind == "readout":
            self._update(*value)

    def poll(self) -> None:
        if self._panel is not None:
            kernel.tap.drain()
            self._panel.refresh()
        elif self._bar is not None and time.monotonic() >= self._bar_due:
            self._bar.refresh(self._readout)
            self._bar_due = time.monotonic() + self._bar.seconds

    def close(self) -> None:
        """The ranks are gone, so only the picture stays."""
        if self._panel is not None:
            self._panel.draw_all(is_last=True)
            self._panel.close()
        elif self._bar is not None:
            self._bar.refresh(self._readout)
            self._bar.close()
        if self._summary:
            print(self._summary)

    def _update(self, readout: Readout, new: dict[str, Any], events: list[Any], taken: int) -> None:
        self._taken = taken
        for key, (steps, values) in new.items():
            for step, value in zip(steps, values, strict=True):
                self._history._record(step, "", {key: value})
        self._history.events += events
        before, self._readout = self._readout, dataclasses.replace(readout, history=self._history)
        if before is None:
            self._open(self._readout)
        elif self._panel is not None and before.state != readout.state:
            self._panel.refresh(now=True)

    def _open(self, readout: Readout) -> None:
        if kind := panel_class(self._display, print):
            self._panel = kind(self._read, self.ask, self._take_pictures, readout)
            self._panel.clickable = kernel.tap.open()
            self._panel.outputs.show(stays_live=False)
            self.ask(_WANTS_PICTURES)
        elif self._display != "none":
            from nbtrain._ui.bar import Bar

            self._bar = Bar(readout, stays=True)

    def ask(self, command: Command | str) -> None:
        self._asked.append(command)
        self.commands.append(command)

    def _read(self) -> Readout | None:
        on_their_way = [command for command in self._asked[self._taken :] if not isinstance(command, str)]
        return self._readout and dataclasses.replace(self._readout, clicks=self._readout.clicks + on_their_way)

    def _take_pictures(self, readout: Readout, exactly: bool) -> dict[str, Any]:
        pictures, self._pictures = self._pictures, {}
        return pictures

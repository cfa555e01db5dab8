"""The inspection of a step, with what can be done about it."""

from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets as widgets

from nbtrain._control.commands import Edit, Rewind, SkipBatch
from nbtrain._control.view import Readout, Report
from nbtrain._ui.panel.kit import Kit, reveal


class ReportBox:
    """It is shown for as long as its step is on the run's line. `send` takes commands, and pauses first."""

    def __init__(self, kit: Kit, send: Callable[..., None]) -> None:
        self._step, self._present = 0, 0
        self._rows: Sequence[int] = ()
        self._excluded: Sequence[int] = ()
        self._text = kit.make(widgets.HTML, "report")
        self._buttons: list[Any] = []
        for css, description, icon, act in (
            ("before", "Rewind to before it", "backward", lambda _: send(Rewind(self._step - 1))),
            ("without", "Rewind and skip its batch", "forward", lambda _: send(*self._before(), SkipBatch(self._step))),
            ("exclude", "", "ban", lambda _: send(*self._before(), Edit({"exclude": [*self._excluded, *self._rows]}))),
            ("close", "Close", "times", lambda _: self._close()),
        ):
            self._buttons.append(button := kit.make(widgets.Button, css, description=description, icon=icon))
            button.on_click(act)
        self.root = kit.make(widgets.VBox, "report-box", children=[self._text, kit.row(self._buttons)])
        self._line: object = None  # the list of events, which a rewind or a load replaces
        self._close()

    def take(self, report: Report) -> None:
        self._step, self._text.value, self._line = report.step, report.html, None
        self._rows = rows = report.rows
        self._buttons[
            2
        ].description = f"Rewind and exclude {f'row {rows[0]}' if len(rows) == 1 else f'these {len(rows)} rows'}"
        reveal(self._buttons[2], bool(rows))
        reveal(self.root, True)

    def show(self, readout: Readout, *, is_enabled: bool) -> None:
        if not self._step:
            return
        if readout.state != "rewinding":
            self._present, events = readout.step, readout.history.events
            is_left_out = bool(self._rows) and readout.excluded != self._excluded and self._line is not None
            self._excluded = readout.excluded
            is_skipped = self._step > readout.step and not readout.can_skip
            if is_skipped or is_left_out or (self._line is not None and self._line is not events):
                self._close()
            self._line = events
        self._buttons[0].disabled = not is_enabled or self._step > self._present
        self._buttons[1].disabled = self._buttons[2].disabled = not is_enabled

    def _before(self) -> list[Rewind]:
        return [Rewind(self._step - 1)] * (self._step <= self._present)

    def _close(self) -> None:
        self._step, self._text.value = 0, ""
        reveal(self.root, False)

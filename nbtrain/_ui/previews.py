"""The pictures of a run's `Preview` callbacks: which are out of date, and how each is drawn."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from nbtrain._control.link import Link
from nbtrain._control.view import Readout
from nbtrain.callbacks import Preview

Picture = tuple[Callable[[], Any], bool]  # what draws it, and whether it has a tab of its own


class Previews:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._shown: dict[str, tuple[int, object]] = {}

    def outdated(self, readout: Readout, exactly: bool) -> dict[str, Picture]:
        """The pictures that have not been given out for this part of the present line or, if `exactly`, this step."""
        found: dict[str, Picture] = {}
        line = readout.history.events  # a load or a rewind replaces that list
        for number, callback in enumerate(self._link.callbacks if self._link.trainer() is not None else ()):
            if isinstance(callback, Preview):
                name = callback._name if callback._tab else f"{callback._name} {number}"
                (step, shown_line), period = self._shown.get(name, (0, None)), 1 if exactly else callback._every_steps
                if step // period != readout.step // period or line is not shown_line:
                    self._shown[name] = (readout.step, line)
                    found[name] = (functools.partial(self._render, weakref.ref(callback)), callback._tab)
        return found

    def _render(self, reference: Callable[[], Any]) -> Any:
        from nbtrain._ui import figures

        preview, trainer = reference(), self._link.trainer()
        with self._link.previewing():
            return figures.rendered(functools.partial(preview._draw, trainer), wide=preview._tab)

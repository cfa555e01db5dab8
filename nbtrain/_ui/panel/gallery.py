"""The middle of the panel: the curves, as a chart or else as a picture, and the user's previews."""

import html
from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from nbtrain._ui.panel.kit import Kit, reveal

_BLANK = b'<svg xmlns="http://www.w3.org/2000/svg" width="800" height="270"/>'  # holds the place of the first frame


class Gallery:
    def __init__(self, kit: Kit, changed: Callable[[], None]) -> None:
        self._kit = kit
        self._switches = {
            name: kit.make(widgets.Checkbox, "switch", description=text, indent=False)
            for name, text in (("log", "Log scale"), ("rates", "Rate and gradient"))
        }
        for switch in self._switches.values():
            switch.observe(lambda _: changed(), "value")
        self._curves = kit.make(widgets.Image, "curves", format="svg+xml", value=_BLANK)
        self._stand_in = kit.make(
            widgets.VBox, "stand-in", children=[self._curves, kit.row([*self._switches.values()])]
        )
        self._left = kit.make(widgets.VBox, "left", children=[self._stand_in])
        self._beside = kit.row([self._left], "beside")
        self._previews: dict[str, Any] = {}
        self._tabs: Any = None
        self.root = kit.make(widgets.VBox, "body", children=[self._beside])

    @property
    def options(self) -> dict[str, bool]:
        return {name: switch.value for name, switch in self._switches.items()}

    def follow_options(self, options: dict[str, Any]) -> None:
        for name, switch in self._switches.items():
            switch.value = bool(options.get(name))

    def add_chart(self, chart: Any) -> None:
        """Only once a page has loaded it: in one that cannot, a box with that child shows an error, or nothing."""
        self._left.children = [chart, self._stand_in]

    def hide_picture(self) -> None:
        reveal(self._stand_in, False)

    def show_curves(self, png: bytes) -> None:
        with self._curves.hold_sync():
            self._curves.format, self._curves.value = "png", png

    def show_preview(self, name: str, content: bytes | str, *, tab: bool) -> None:
        """A PNG or text. It goes beside the curves, or into a tab of its own."""
        is_text, old = isinstance(content, str), self._previews.get(name)
        value = f"<pre>{html.escape(content[:20_000])}</pre>" if isinstance(content, str) else content
        if old is not None and isinstance(old, widgets.HTML) == is_text:
            old.value = value
            return
        kind, css = (widgets.HTML, "words") if is_text else (widgets.Image, "picture")
        widget = self._previews[name] = self._kit.make(kind, css, value=value)
        if old is not None:
            holder = self._tabs if tab else self._beside
            holder.children = [widget if child is old else child for child in holder.children]
            return
        if not tab:
            self._beside.children += (widget,)
            return
        if self._tabs is None:
            self._tabs = self._kit.make(widgets.Tab, "tabs", children=[self._beside])
            self._tabs.set_title(0, "Curves")  # ipywidgets 7 has no `titles`
            self.root.children = [self._tabs]
        self._tabs.children += (widget,)
        self._tabs.set_title(len(self._tabs.children) - 1, name)

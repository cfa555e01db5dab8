"""Makes a panel's widgets, and closes them."""

import html
from typing import Any

import ipywidgets as widgets

from nbtrain._ui import kernel

_PLAIN_TEXT = ("tex2jax_ignore", "mathjax_ignore")  # or $ in a user's names would start mathematics


class Kit:
    def __init__(self) -> None:
        self._all: list[Any] = []
        self._styles: dict[type, Any] = {}
        self._layout = self.build(widgets.Layout)

    def own(self, widget: Any) -> Any:
        self._all.append(widget)
        kernel.tap.panel_comms.add(widget.model_id)
        return widget

    def build(self, kind: Any, **options: Any) -> Any:
        return self.own(kind(**options))

    def make(self, kind: Any, css: str, **options: Any) -> Any:
        # A layout and a style are widgets too, each with its own messages, so they are shared.
        if (style := kind.class_traits().get("style")) is not None:
            if style.klass not in self._styles:
                self._styles[style.klass] = self.build(style.klass)
            options["style"] = self._styles[style.klass]
        if "tooltip" in options and "tooltip" not in kind.class_traits():  # ipywidgets 7
            del options["tooltip"]
        return self.build(kind, _dom_classes=[f"nbtrain-{css}", *_PLAIN_TEXT], layout=self._layout, **options)

    def row(self, children: list[Any], css: str = "row") -> Any:
        return self.make(widgets.HBox, css, children=children)

    def label(self, text: str) -> Any:
        """A widget's own description is cut short."""
        return self.make(widgets.HTML, "label", value=html.escape(text))

    def close(self, *, but: tuple[Any, ...] = ()) -> None:
        """Those that are kept also keep their layouts and styles."""
        kept = [*but, *(getattr(widget, name, None) for widget in but for name in ("layout", "style"))]
        closing, self._all = [w for w in self._all if w not in kept], [w for w in self._all if w in kept]
        for widget in reversed(closing):
            kernel.tap.panel_comms.discard(widget.model_id)
            widget.unobserve_all()
            widget.close()


def reveal(widget: Any, is_shown: bool) -> None:
    (widget.remove_class if is_shown else widget.add_class)("nbtrain-hidden")

"""A tree of ipywidgets as plain data, for `index.js` to draw, and the user's actions on the way back."""

import base64
from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

_KINDS = [
    "Tab",
    "HBox",
    "VBox",
    "Box",
    "HTML",
    "Image",
    "Button",
    "ToggleButton",
    "Checkbox",
    "Text",
    "FloatLogSlider",
    "FloatSlider",
    "IntSlider",
]
_TRAITS = ("value", "disabled", "description", "tooltip", "placeholder", "min", "max", "step", "titles")


class Tree:
    def __init__(self, root: Any, send: Callable[[dict[str, Any]], None]) -> None:
        self._root, self._send = root, send
        self._followed: dict[str, Any] = {}

    def receive(self, sender: Any, content: dict[str, Any], buffers: Any) -> None:
        kind, value = content.get("kind"), content.get("value")
        if kind == "loaded":
            self._send({"root": _name(self._root), "nodes": self._nodes(self._root, whole=True)})
        elif kind == "act" and value and (widget := self._followed.get(value[0])) and not widget.disabled:
            if isinstance(widget, widgets.Button):
                widget.click()
            else:
                widget.value = value[1]

    def _changed(self, change: Any) -> None:
        self._send({"nodes": self._nodes(change.owner, whole=False)})

    def _nodes(self, widget: Any, *, whole: bool) -> dict[str, Any]:
        """This widget after those below it: all of them, or else only the new ones."""
        children, nodes = getattr(widget, "children", ()), dict[str, Any]()
        for child in children:
            if whole or _name(child) not in self._followed:
                nodes |= self._nodes(child, whole=whole)
        if _name(widget) not in self._followed:
            self._followed[_name(widget)] = widget
            widget.observe(self._changed, [n for n in (*_TRAITS, "children", "_dom_classes") if widget.has_trait(n)])
        node = {name: getattr(widget, name) for name in _TRAITS if widget.has_trait(name)}
        node["kind"] = next(kind for kind in _KINDS if isinstance(widget, getattr(widgets, kind)))
        if node["kind"] == "Image":
            node["value"] = f"data:image/{widget.format};base64,{base64.b64encode(widget.value).decode()}"
        return nodes | {_name(widget): node | {"classes": widget._dom_classes, "children": list(map(_name, children))}}


def _name(widget: Any) -> str:
    return f"w{id(widget)}"

"""The curves of a run. Axes are drawn only when they change; a frame redraws the lines over a copy of them."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from matplotlib.ticker import EngFormatter, MaxNLocator
from PIL import Image

from nbtrain._control.view import Readout
from nbtrain._history import Event, History
from nbtrain._ui.figures import COLOURS, GREY, Picture, plain_numbers, styled
from nbtrain._ui.thinning import Thinned

_WIDTH, _ROW = 8.0, 2.8  # inches, at 100 pixels each
_OURS = ("train", "eval", "epoch", "lr", "grad_norm", "layer")  # any other key has been logged by the user
_MOST_PANES, _MOST_MARKS, _MOST_LABELS, _MOST_BRANCHES = 6, 100, 4, 8


def panes_for(recorded: Collection[str], *, rates: bool) -> dict[str, list[str]]:
    """The title of each pair of axes, with the series on it."""
    names = dict.fromkeys(key.split("/", 1)[1] for key in recorded if key.startswith(("train/", "eval/")))
    logged = [key for key in recorded if key.partition("/")[0] not in _OURS]
    losses = [name for name in names if "loss" in name and name != "loss" and name not in logged]
    panes = {"loss": ["train/loss", "eval/loss"]}
    if losses:
        panes["losses"] = [f"train/{name}" for name in losses[: len(COLOURS)]]
    for name in list(dict.fromkeys([name for name in names if "loss" not in name] + logged))[
        : _MOST_PANES - len(panes)
    ]:
        panes[f"{name} "] = [f"train/{name}", *[name] * (name in logged), f"eval/{name}"]
    for key, title in (("lr", "learning rate"), ("grad_norm", "gradient norm")) if rates else ():
        panes[title] = [other for other in recorded if other.startswith(f"{key}/")] or [key]
    return {title: [key for key in keys if key in recorded or key == "train/loss"] for title, keys in panes.items()}


@dataclass
class _Pane:
    ax: Any
    keys: list[str]
    is_log: bool
    lines: dict[str, Any] = field(default_factory=dict)
    limits: tuple[float, float] | None = None
    left: list[np.ndarray] = field(default_factory=list)  # the values of branches


class Chart:
    """`live`: leave room on the axes for what is to come, so that most frames can reuse them."""

    def __init__(self, *, live: bool) -> None:
        self._live = live
        self._layout: object = None
        self._series: dict[str, Thinned] = {}
        self._background: Any = None
        self._seen_events = 0
        self._marks: dict[str, list[Event]] = {}

    def figure_for(self, readout: Readout, *, log: bool, rates: bool) -> Picture:
        """A figure that is complete in itself."""
        with styled():
            self._update(readout, log, rates)
        return self._figure

    def frame(self, readout: Readout, *, log: bool, rates: bool) -> Image.Image:
        with styled():
            self._update(readout, log, rates)
            canvas: Any = self._figure.canvas
            if self._background is None:
                canvas.draw()
                self._background = canvas.copy_from_bbox(self._figure.bbox)
            canvas.restore_region(self._background)
            for artist in self._moving:
                self._figure.draw_artist(artist)
        return self._figure.pixels()

    def _update(self, readout: Readout, log: bool, rates: bool) -> None:
        history = readout.history
        panes = panes_for(dict.fromkeys(key for one in (history, *readout.branches) for key in one), rates=rates)
        source = history["train/loss"]._values if "train/loss" in history else None
        layout = (panes, log, [id(branch) for branch in readout.branches], id(source))
        if layout != self._layout:
            self._layout, self._source = layout, source  # kept, so that its id is not given to another
            self._build(panes, readout, log)
        for pane in self._panes:
            self._fill(pane, readout)
        self._mark_events(history)
        self._fit_steps(readout)

    def _build(self, panes: dict[str, list[str]], readout: Readout, log: bool) -> None:
        columns = min(len(panes), 2 if len(panes) == 4 else 3)
        rows = math.ceil(len(panes) / columns)
        height = _ROW if rows == 1 else 2.3 * rows
        self._figure = figure = Picture(_WIDTH, height)
        self._background, self._steps, self._seen_events, self._marks = None, (0.0, 0.0), 0, {}
        self._panes: list[_Pane] = []
        self._moving: list[Any] = []
        width, row = _WIDTH / columns, height / rows
        for number, (title, keys) in enumerate(panes.items()):
            left, bottom = number % columns * width + 0.66, (rows - 1 - number // columns) * row + 0.48
            ax = figure.add_axes((left / _WIDTH, bottom / height, (width - 0.84) / _WIDTH, (row - 0.8) / height))
            pane = _Pane(ax, keys, is_log=log and title in ("loss", "losses", "learning rate", "gradient norm"))
            ax.set_title(title.strip(), loc="left", y=1, fontweight="bold")
            ax.set_xlabel("step", labelpad=1)
            ax.set(yscale="log" if pane.is_log else "linear", autoscale_on=False, ylim=(0.1, 1))
            ax.xaxis.set(
                major_locator=MaxNLocator(8 // columns + 1, integer=True), major_formatter=EngFormatter(sep="")
            )
            ax.grid()
            self._add_branches(pane, readout)
            self._add_lines(pane, title)
            self._panes.append(pane)
        self._add_marks(self._panes[0].ax)

    def _line(self, ax: Any, **style: Any) -> Any:
        (line,) = ax.plot([], [], animated=self._live, **style)
        self._moving.append(line)
        return line

    def _add_lines(self, pane: _Pane, title: str) -> None:
        is_pair = title not in ("losses", "learning rate", "gradient norm")
        for number, key in enumerate(pane.keys):
            kind, _, name = key.partition("/")
            colour, label = (
                COLOURS[int(kind == "eval") if is_pair else number % len(COLOURS)],
                ("eval" if kind == "eval" else "train") if is_pair else f" {name}",
            )
            if kind in ("eval", "lr"):
                pane.lines[key] = self._line(pane.ax, color=colour, linewidth=1.6, markersize=3.5, label=label)
            else:
                pane.lines[key] = self._line(pane.ax, color=colour, linewidth=0.8, alpha=0.3)
                pane.lines[f"{key} smoothed"] = self._line(pane.ax, color=colour, linewidth=1.6, label=label)
        pane.lines["best"] = self._line(
            pane.ax, color=COLOURS[2], marker="*", markersize=12, linestyle="", clip_on=False
        )
        tight = {"handlelength": 1, "handletextpad": 0.4, "columnspacing": 0.8, "borderaxespad": 0, "borderpad": 0.2}
        if is_pair and len(pane.keys) > 1:
            pane.ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, **tight)
        elif len(pane.keys) > 1 or title == "losses":
            pane.ax.legend(loc="upper right", fontsize=9, labelspacing=0.2, **tight)

    def _add_branches(self, pane: _Pane, readout: Readout) -> None:
        self._furthest = max((h.steps("train/loss")[-1] for h in readout.branches if "train/loss" in h), default=0)
        for history in readout.branches[-_MOST_BRANCHES:]:
            for key in (key for key in pane.keys if key in history):
                (series := Thinned()).update(history, key)
                is_exact = key.startswith(("eval/", "lr"))
                points = series.raw() if is_exact else series.smoothed()
                pane.left.append(points[1])
                pane.ax.plot(*points, color=GREY, alpha=0.55, linewidth=1.1, linestyle=":" if is_exact else "-")

    def _add_marks(self, ax: Any) -> None:
        on_axis = {"transform": ax.get_xaxis_transform()}
        foot = {"linestyle": "", "markersize": 6, "clip_on": False, **on_axis}
        self._mark_lines = {
            "set": self._line(ax, color=COLOURS[4], linestyle="--", linewidth=1, **on_axis),
            "save": self._line(ax, color=COLOURS[2], marker="^", **foot),
            "pause": self._line(ax, color=COLOURS[3], marker="d", **foot),
        }
        style = {"color": COLOURS[4], "fontsize": 9, "va": "top", "animated": self._live, "clip_on": True, **on_axis}
        self._labels = [ax.text(0, 0.99 - 0.09 * number, "", **style) for number in range(_MOST_LABELS)]
        self._moving += self._labels

    def _fill(self, pane: _Pane, readout: Readout) -> None:
        shown = []
        for key in pane.keys:
            series = self._series.setdefault(key, Thinned())
            series.update(readout.history, key)
            x, y = series.raw()
            pane.lines[key].set(data=(x, y), marker="o" if series.count <= (60 if key[:5] == "eval/" else 1) else "")
            if f"{key} smoothed" in pane.lines:
                pane.lines[f"{key} smoothed"].set_data(*series.smoothed())
            shown.append(y)
        has_best = readout.best is not None and readout.best_step >= 0 and f"train/{readout.target}" in pane.keys
        has_best = has_best or (readout.best_step >= 0 and f"eval/{readout.target}" in pane.keys)
        pane.lines["best"].set_data([readout.best_step] * has_best, [readout.best] * has_best)
        values = np.concatenate([np.zeros(0), *shown])
        if pane.left:  # show where a branch went, but do not let one that blew up flatten the present
            own, left = values[np.isfinite(values)], np.concatenate(pane.left)
            ceiling = own.max() + abs(own.max()) if len(own) and not pane.is_log else math.inf
            values = np.concatenate([own, np.minimum(left, ceiling)])
        values = values[np.isfinite(values) & (values > 0 if pane.is_log else True)]
        if len(values):
            self._fit_values(
                pane, *(np.log10([values.min(), values.max()]) if pane.is_log else (values.min(), values.max()))
            )

    def _fit_values(self, pane: _Pane, low: float, high: float) -> None:
        if pane.limits is not None and pane.limits[0] <= low and high <= pane.limits[1]:
            return
        span = (high - low) or abs(high) * 0.2 or 1.0
        room = (0.25 if self._live else 0.05) * span
        floor = -0.03 * span if not pane.is_log and low >= 0 else -math.inf  # a loss heads for zero, and stops there
        ceiling = 1 + 0.03 * span if not pane.is_log and 0.5 < high <= 1 else math.inf
        pane.limits = (max(low - 2 * room, floor), min(high + (room if pane.limits else 0.05 * span), ceiling))
        pane.ax.set_ylim(*(10.0 ** np.clip(pane.limits, -300, 300) if pane.is_log else pane.limits))
        plain_numbers(pane.ax)
        self._background = None

    def _fit_steps(self, readout: Readout) -> None:
        recorded = readout.history.steps("train/loss")
        first, needed = recorded[0] - 1 if recorded else readout.step, max(readout.step, self._furthest)
        if needed <= self._steps[1] and self._steps[1] > self._steps[0] == first:
            return
        end = max(needed, first + 1)
        if self._live:  # grow in jumps, to the call's end once that is near
            end = first + max(10, 3 * (needed - first))
            end = (
                readout.last_step
                if readout.last_step and needed < readout.last_step <= first + 6 * (end - first)
                else end
            )
        self._steps, self._background = (first, end), None
        for pane in self._panes:
            pane.ax.set_xlim(first, end + 0.02 * (end - first))

    def _mark_events(self, history: History) -> None:
        for event in history.events[self._seen_events :]:
            kind = "pause" if event.kind in ("stop", "interrupt") else event.kind
            self._marks[kind] = [*self._marks.get(kind, [])[-_MOST_MARKS:], event]
        self._seen_events = len(history.events)
        for kind, line in self._mark_lines.items():
            steps = [event.step for event in self._marks.get(kind, [])]
            if kind == "set":
                line.set_data(np.repeat(steps, 3), [0, 1, math.nan] * len(steps))
            else:
                line.set_data(steps, [0.0 if kind == "save" else 0.95] * len(steps))
        edits = self._marks.get("set", [])[-_MOST_LABELS:]
        middle = (max(history.steps("train/loss")[-1:] or [0]) + max(self._steps)) / 3
        for label, event in zip(self._labels, edits, strict=False):
            label.set(x=event.step, text=f" {_describe(event.detail)} ", ha="right" if event.step > middle else "left")


def _describe(values: dict[str, Any]) -> str:
    return ", ".join(
        f"{name} {_describe(value)}" if isinstance(value, dict) else f"{name}={value:.3g}"
        for name, value in values.items()
    )

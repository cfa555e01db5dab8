"""Several runs on one plot, with a table of how they did and how they differ."""

import base64
import dataclasses
import html
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nbtrain._errors import CheckpointError, ConfigError
from nbtrain._history import History
from nbtrain._nested import sketch
from nbtrain._store.branches import Branch, Summary
from nbtrain.io._finding import open_checkpoint

_UNINTERESTING = {"output_path", "run_name", "display"}


@dataclass(repr=False)
class Comparison:
    """`table` has a dict for each run: its name, steps, best score, and the settings that differ between the runs."""

    table: list[dict[str, Any]]
    _histories: dict[str, History]

    def plot(self, *, log: bool = False) -> Any:
        """The overlaid curves as a matplotlib `Figure`."""
        from nbtrain._ui import figures

        return figures.overlay(self._histories, log=log)

    def _cells(self) -> list[list[str]]:
        columns = list(dict.fromkeys(column for row in self.table for column in row))
        return [columns, *([_text(row.get(column, "")) for column in columns] for row in self.table)]

    def __repr__(self) -> str:
        cells = self._cells()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)

    def _repr_html_(self) -> str:
        rows = "".join(
            f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in row)}</tr>"
            for number, row in enumerate(self._cells())
            for tag in ["td" if number else "th"]
        )
        return f'<table class="tex2jax_ignore mathjax_ignore">{rows}</table>'

    def _ipython_display_(self) -> None:
        from nbtrain._ui import figures

        figures.show({"text/plain": "Compared runs", "image/png": base64.b64encode(self.plot()._repr_png_()).decode()})
        figures.show({"text/plain": repr(self), "text/html": self._repr_html_()})


def _text(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def compare(*runs: Any) -> Comparison:
    """Overlay trainers, branches, and run folders or checkpoints on disk. Pass one dict to name them.

    >>> compare(trainer, *trainer.branches, "runs/run-2026-01-05_10-12-44-3f2a")
    >>> compare({"adam": first, "sgd": second})
    """
    if len(runs) == 1 and isinstance(runs[0], list | tuple):
        runs = tuple(runs[0])
    named = list(runs[0].items()) if len(runs) == 1 and isinstance(runs[0], Mapping) else [(None, run) for run in runs]
    if not named:
        raise ConfigError("compare needs at least one trainer, branch or run folder.")
    entries: dict[str, Summary] = {}
    for number, (name, run) in enumerate(named, 1):
        entry = _summary(run)
        entry = dataclasses.replace(entry, settings=dict(entry.settings))
        for event in entry.history.events:  # a live edit is the setting that counted in the end
            entry.settings.update(event.detail if event.kind == "set" else {})
        name = str(name or entry.name)
        entries[f"{name} ({number})" if name in entries else name] = entry
    every = [entry.settings for entry in entries.values()]
    keys = [key for key in dict.fromkeys(key for one in every for key in one) if key not in _UNINTERESTING]
    differing = [key for key in keys if any(one.get(key) != every[0].get(key) for one in every)]
    table = [
        {"run": name, "steps": e.step, f"best {e.target}": e.best, **{key: e.settings.get(key) for key in differing}}
        for name, e in entries.items()
    ]
    return Comparison(table, {name: entry.history._cut(entry.history._lengths()) for name, entry in entries.items()})


def _summary(given: Any) -> Summary:
    if isinstance(given, Branch):
        return given._summary
    if isinstance(given, str | os.PathLike):
        saved = open_checkpoint(given, peek=True)
        if saved.own is None:
            raise CheckpointError(f"{saved.path} was written by another trainer, and holds no history to compare.")
        own, name = saved.own, os.path.basename(os.path.normpath(given))
        history = History._from_state(own["history"])
        return Summary(name, history, saved.step, own["target"][0], own["progress"]["best"], own["settings"])
    if not hasattr(type(given), "_summary"):
        raise ConfigError(f"compare takes trainers, branches and paths; got {sketch(given)}.")
    return given._summary()

"""What has happened on the run's present line: its history, its edits, and the values that the user has logged."""

import contextlib
import numbers
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from nbtrain._errors import ConfigError
from nbtrain._history import Event, History
from nbtrain._nested import sketch
from nbtrain._step.losses import to_floats

Logged = list[tuple[str, Any]]


class RecordedEdit(NamedTuple):
    """A "set", a "skip" or a "change" by hand. A replay makes it again when the loop has made as many `moves`."""

    step: int
    moves: int
    kind: str
    values: dict[str, Any]


class Journal:
    def __init__(self) -> None:
        self.history = History()
        self.edits: list[RecordedEdit] = []
        self.held: Logged | None = None  # values logged during work that may yet fail or be thrown away

    def become(self, history: History, edits: list[RecordedEdit]) -> None:
        self.history._become(history)
        self.edits = list(edits)

    def event(self, step: int, kind: str, /, **detail: Any) -> None:
        self.history.events.append(Event(step, kind, detail))

    @contextlib.contextmanager
    def holding(self) -> Iterator[Logged]:
        """Values that are logged in the block go to the list that it is given, and not to the history."""
        outer, self.held = self.held, []
        try:
            yield self.held
        finally:
            self.held = outer

    def record_logged(self, step: int, logged: Logged) -> None:
        """Record each name's mean, in place of any value that it has at this step."""
        by_name: dict[str, list[float]] = {}
        for (name, _), number in zip(logged, to_floats([value for _, value in logged]), strict=True):
            by_name.setdefault(name, []).append(number)
        for name, values in by_name.items():
            self.history._put(step, name, statistics.fmean(values) if np.isfinite(values).all() else sum(values))


def loggable(name: Any, value: Any) -> Any:
    """The value as a float or, to spare a wait for its device, a tensor without axes."""
    if not isinstance(name, str) or not name.strip():
        raise ConfigError(f"log needs a name as text; got {name!r}.")
    if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_complex():
        return value.detach().reshape(()).clone()
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    if not isinstance(value, numbers.Real):
        raise ConfigError(f"log({name!r}, ...) needs one number; got {sketch(value)}.")
    return float(value)

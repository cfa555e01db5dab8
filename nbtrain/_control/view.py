"""What the controller asks of a display, and the plain data that a display is given."""

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from nbtrain._control.activity import CallKind
from nbtrain._history import History
from nbtrain._results import RunResult


@dataclass
class Readout:
    """What a display shows of a run. It can also come from another process."""

    state: str  # a trainer's status, or "rewinding"
    in_call: bool
    step: int
    epoch: int
    last_step: int | None  # where the running call will end, if that is known
    target: str
    best: float | None
    best_step: int
    saved: str
    rates: dict[str, float]
    knobs: dict[str, tuple[float, float, float, bool]]  # value, low, high, and whether it takes whole numbers
    can_evaluate: bool
    can_rewind: bool
    non_finite: bool
    history: History = field(default_factory=History)
    branches: list[History] = field(default_factory=list)


class View:
    """The display that shows nothing but notices. A view reads the run and sends commands; it changes nothing."""

    due = math.inf  # the time at which `poll` next wants to be called

    def begin(self, kind: CallKind, display: str, *, is_background: bool) -> None:
        """A call begins, perhaps inside a held one. `display` is the setting, or "none" if there is nothing to show."""

    def poll(self) -> None:
        pass

    def wait(self) -> None:
        """Let a moment of a held call pass."""
        time.sleep(0.02)
        self.poll()

    def end(self, kind: CallKind, result: RunResult | None, summary: str, *, is_background: bool) -> None:
        """The call is over; without a result, it failed. `summary` is the line for a finished `fit`."""

    def changed(self) -> None:
        """Something other than training changed the run."""

    def after_cell(self, function: Callable[[], object]) -> None:
        """Call a function when the running cell ends, if there are cells."""

    def notice(self, text: str) -> None:
        print(text)

    def report(self, error: BaseException) -> None:
        """An error that has no caller to be raised to."""
        self.notice(f"{type(error).__name__}: {error}")

    def capturing(self) -> contextlib.AbstractContextManager[object]:
        """The context of work that belongs to no cell."""
        return contextlib.nullcontext()

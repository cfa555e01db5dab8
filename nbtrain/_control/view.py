"""What the controller asks of a display, and the plain data that a display is given."""

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nbtrain._control.activity import CallKind
from nbtrain._control.commands import Command
from nbtrain._control.timing import Task
from nbtrain._history import History
from nbtrain._results import RunResult


class Times(NamedTuple):
    steps: int  # that have been timed
    step_seconds: float  # that those took, without evaluations
    evaluation_seconds: float | None  # of one
    evaluations_left: int  # in the running call


class Report(NamedTuple):
    """An inspection, for a view."""

    step: int
    html: str
    rows: list[int]  # the training rows that it blames, if they can be excluded


@dataclass
class Readout:
    """What a display shows of a run. It can also come from another process."""

    state: str  # a trainer's status, "rewinding", "waiting" (for a cell), "replaced" (by another trainer) or "died"
    reason: str  # why the last call ended
    task: Task | None
    clicks: list[Command]  # that are waiting, or that have asked the running call to end
    in_call: bool
    step: int
    epoch: int
    first_epoch: int  # that the history covers
    steps_per_epoch: int | None
    last_step: int | None  # where the running call will end, if that is known
    times: Times
    target: str
    best: float | None
    best_step: int
    saved: str
    rates: dict[str, float]  # by optimizer or submodule
    excluded: Sequence[int]  # training rows
    knobs: dict[str, tuple[float, float, float, bool]]  # value, low, high, and whether it takes whole numbers
    can_evaluate: bool
    can_skip: bool  # the next step has failed
    non_finite: bool
    has_diverged: bool
    is_deaf: bool = False  # it takes no commands from this view
    note: str = ""
    began: tuple[int, float] | None = None  # for a view that came late: the call's first step, and its seconds so far
    history: History = field(default_factory=History)
    branches: dict[str, History] = field(default_factory=dict)  # by id


def is_away(readout: Readout) -> bool:
    """Whether the model or the history is not, for now, that of the run's present step."""
    task = readout.task and readout.task.name
    return readout.state in ("rewinding", "replaced") or task in ("inspecting", "checking", "loading")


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

    def show_report(self, report: Report) -> None:
        """The answer to a click on Inspect."""

    def answer(self, command: Command, outcome: object) -> None:
        """A click has been carried out. `outcome` is its result, or the exception that it raised."""

    def after_cell(self, function: Callable[[], object]) -> None:
        """Call a function when the running cell ends, if there are cells."""

    def notice(self, text: str) -> None:
        print(text)

    def report(self, error: BaseException) -> None:
        """An error that has no caller to be raised to."""
        self.notice(f"{type(error).__name__}: {error}")

    def attending(self) -> contextlib.AbstractContextManager[object]:
        """The context of work outside a training call. It may take long."""
        return contextlib.nullcontext()

    def capturing(self) -> contextlib.AbstractContextManager[object]:
        """The context of work that belongs to no cell."""
        return contextlib.nullcontext()

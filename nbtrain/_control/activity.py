"""The run's status, and the call that is running."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from nbtrain._control.commands import End
from nbtrain._control.timing import Timing
from nbtrain._loop.progress import Goal, Progress, Unit
from nbtrain._seeding import KeptRandomState
from nbtrain._signals import signals

CallKind = Literal["step", "epoch", "fit", "replay", "trial"]
_STRENGTH = {"finished": 0, "paused": 1, "stopped": 2, "interrupted": 3}


@dataclass(eq=False)
class Call:
    """One `step`, `run_epoch`, `fit`, background run, replay or trial."""

    kind: CallKind
    unit: Unit
    until: float = math.inf
    is_background: bool = False
    is_single: bool = False  # a `step()` of one
    is_open: bool = False  # it has begun, and not yet ended
    first_moves: int = 0
    is_held: bool = False  # by the Pause button
    burst: Goal | None = None  # how far the Step or Epoch button lets a held call go
    is_halted: bool = False  # a click has cut an evaluation short, so clicks need not wait for the step's end
    ending: End | None = None
    checkpoint: Path | None = None  # the newest that it has written

    def is_reached(self, progress: Progress) -> bool:
        return progress.done(self.unit) >= self.until

    def request_end(self, end: End) -> None:
        """The strongest request wins."""
        if self.ending is None or _STRENGTH[end.status] > _STRENGTH[self.ending.status]:
            self.ending = end


class Activity:
    """Owns the status. `call` is the call whose code is running now; between its slices, a background run's is not."""

    def __init__(self) -> None:
        self._status = "ready"
        self.call: Call | None = None
        self.background_call: Call | None = None
        self.thread: int | None = None  # the one that is working on the run
        self.error: BaseException | None = None  # that ended the last background run
        self.failure: type[BaseException] | None = None  # the kind of error that ended the last call
        self.has_diverged = False  # that error came of updates that were too large
        self.reason = ""  # why the last call ended, unless it finished
        self.left_at = 0.0  # when work on the run last ended
        self.timing = Timing()

    @property
    def status(self) -> str:
        call = self.open_call
        if call is None:
            return self._status
        return "paused" if call.is_held and call.burst is None else "running"

    @property
    def open_call(self) -> Call | None:
        return next((call for call in (self.call, self.background_call) if call and call.is_open), None)

    @property
    def is_idle(self) -> bool:
        return self.thread is None and self.background_call is None

    @property
    def is_replaying(self) -> bool:
        return self.call is not None and self.call.kind == "replay"

    @property
    def is_on_other_thread(self) -> bool:
        return self.thread not in (None, threading.get_ident())

    @contextlib.contextmanager
    def working(
        self, call: Call | None, accelerators: Sequence[torch.device], on_leaving: Callable[[], None] | None = None
    ) -> Iterator[None]:
        """The surroundings of all work on a run: signals deferred, and the notebook's random state kept.

        `on_leaving` is called if no other work surrounds this.
        """
        outer = self.call, self.thread
        with signals, KeptRandomState(accelerators):
            self.call, self.thread = call or self.call, threading.get_ident()
            try:
                yield
            finally:
                self.call, self.thread = outer
                self.left_at = time.monotonic()
                if on_leaving is not None and self.thread is None:
                    on_leaving()

    def open(self, call: Call, progress: Progress) -> None:
        call.is_open, call.first_moves = True, progress.moves
        if call.is_background:
            self.background_call = call
        if call.kind != "replay":
            self.error, self.failure, self.reason = None, None, ""

    def close(self, call: Call, status: str | None, reason: str = "", error: BaseException | None = None) -> None:
        """`status` is None for a call that leaves it as it was."""
        call.is_open, self._status = False, status or self._status
        if call is self.background_call:
            self.background_call = None
        if status is not None:
            self.reason = reason if error is None else f"{type(error).__name__}: {error}"
        if error is not None:
            self.failure, self.error = type(error), error if call.is_background else None
            self.has_diverged = getattr(error, "_has_diverged", False)

    def rest(self, status: str | None = None) -> None:
        """The run has moved away from any failure."""
        self._status = status or self._status
        self.failure, self.reason = None, ""
        if status is not None:
            self.error = None

"""What can be asked of a run, and the one inbox where requests wait. Commands are plain data."""

import contextlib
import os
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from nbtrain._hardware.ranks import Ranks
from nbtrain._results import Status


@dataclass(frozen=True)
class End:
    """End the running call at the next step boundary."""

    status: Status
    reason: str = ""


@dataclass(frozen=True)
class Edit:
    values: dict[str, Any]


@dataclass(frozen=True)
class Save:
    path: str | os.PathLike[str] | None = None
    keep: bool = True
    promised: Path | None = field(default=None, compare=False)  # what a hook was told


@dataclass(frozen=True)
class CatchUp:
    """Bring the run's folder up to date after a load, and write a best model that has waited long enough."""


@dataclass(frozen=True)
class Evaluate:
    pass


@dataclass(frozen=True)
class SkipBatch:
    step: int | None = None  # whose batch it is to be


@dataclass(frozen=True)
class Inspect:
    step: int | None


@dataclass(frozen=True)
class Suspect:
    """List the training rows that are most likely to be mislabelled."""


@dataclass(frozen=True)
class Rewind:
    target: int | Literal["best"]


@dataclass(frozen=True)
class Switch:
    branch: str  # its id, since a view's list of branches may be out of date


@dataclass(frozen=True)
class Press:
    """One of the buttons that say how far training goes. Unlike `pause()`, Pause holds a blocking call open."""

    button: Literal["play", "pause", "step", "epoch", "stop"]


Command = End | Edit | Save | CatchUp | Evaluate | SkipBatch | Inspect | Suspect | Rewind | Switch | Press
PAUSE, STOP = Press("pause"), Press("stop")
Sender = Literal["hook", "caller", "view"]  # "hook" only for a hook within a transition


class Request(NamedTuple):
    command: Command
    sender: Sender


class Inbox:
    """Any thread may `post`. All else is for the thread that trains, and sees a request only after `collect`."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._posted: deque[Request] = deque()
        self._collected: list[Request] = []
        self._under_way: tuple[Command, ...] = ()

    def __bool__(self) -> bool:
        return bool(self._posted or self._collected)

    @property
    def clicks(self) -> list[Command]:
        """The clicks that are waiting. Any thread may ask."""
        return [request.command for request in (*self._collected, *tuple(self._posted)) if request.sender == "view"]

    @property
    def pending(self) -> list[Command]:
        """The clicks that are being carried out, and then those that are waiting."""
        return [*self._under_way, *self.clicks]

    @contextlib.contextmanager
    def carrying_out(self, click: Command) -> Iterator[None]:
        outer = self._under_way
        self._under_way = outer if isinstance(click, Press | End) else (*outer, click)
        try:
            yield
        finally:
            self._under_way = outer

    @property
    def has_edits(self) -> bool:
        return any(isinstance(request.command, Edit) for request in (*self._collected, *tuple(self._posted)))

    @property
    def has_stop(self) -> bool:
        """Whether one has been posted in the transition that is under way."""
        return any(isinstance(command, End) and command.status == "stopped" for command, _ in tuple(self._posted))

    def post(self, command: Command, sender: Sender) -> None:
        self._posted.append(Request(command, sender))

    def collect(self) -> None:
        """Collect what all ranks have posted, so that each request is carried out everywhere at once."""
        new = [self._posted.popleft() for _ in range(len(self._posted))]
        if self._ranks.size > 1 and self._ranks.any(bool(new)):
            first, *others = self._ranks.gather(new)
            new = list(first)
            for request in (request for own in others for request in own):
                if request not in new:  # a hook runs on every rank
                    new.append(request)
        self._collected += new

    def collect_own(self) -> None:
        """Where the other ranks may be elsewhere. Clicks reach only rank 0, so they wait until all collect them."""
        for request in tuple(self._posted):
            if self._ranks.size == 1 or request.sender != "view":
                self._posted.remove(request)
                self._collected.append(request)

    def take_requests(self, kind: Any) -> list[Any]:
        """The requests of one kind that come from code. They are carried out after any transition."""
        taken = [r for r in self._collected if r.sender != "view" and isinstance(r.command, kind)]
        if taken:
            self._collected = [r for r in self._collected if r.sender == "view" or not isinstance(r.command, kind)]
        return taken

    def take_click(self, only: Command | None = None) -> Command | None:
        """The oldest command from a view. Clicks wait until a step's evaluation and epoch end are done too."""
        for index, request in enumerate(self._collected):
            if request.sender == "view" and only in (None, request.command):
                return self._collected.pop(index).command
        return None

    def forget_hooks_requests(self) -> None:
        """A transition has failed. Its hooks will run, and ask, again."""
        for request in tuple(self._posted):
            if request.sender == "hook" and not isinstance(request.command, End):
                self._posted.remove(request)

"""The one driver. Training, background runs, replays and `find_lr` differ only in the script that they give it."""

import contextlib
import enum
import time
from collections.abc import Callable, Iterator, Sequence

import torch

from nbtrain._control.activity import Call
from nbtrain._control.commands import PAUSE, STOP, Command, End, Inbox
from nbtrain._control.timing import Timing
from nbtrain._control.view import View
from nbtrain._hardware.ranks import Ranks
from nbtrain._loop.loop import Loop
from nbtrain._signals import signals

_NOT_WORTH_HALTING = 0.5  # seconds


class Next(enum.Enum):
    ADVANCE = enum.auto()
    ASK_AGAIN = enum.auto()
    YIELD = enum.auto()  # leave the call open, to be driven on later


Script = Callable[[Call], End | Next]  # is asked before each transition; an `End` ends the call


class Halted(BaseException):
    """A click has cut an evaluation short."""


class Driver:
    def __init__(self, inbox: Inbox, timing: Timing, ranks: Ranks) -> None:
        self._inbox, self._timing, self._ranks = inbox, timing, ranks
        self.view = View()

    def drive(self, call: Call, loop: Loop, script: Script) -> End | None:
        """Make transitions until the script ends the call, or yields."""
        inbox, ranks = self._inbox, self._ranks
        with torch.enable_grad():
            while True:
                try:
                    self.poll_view()
                    if signals.count:
                        inbox.post(End("interrupted", "SIGTERM" if signals.terminated else ""), "caller")
                    if inbox or ranks.size > 1:
                        inbox.collect(ranks)
                        for request in inbox.take_requests(End):
                            call.request_end(request.command)
                    decision = script(call)
                    if decision is Next.ADVANCE:
                        self._advance(call, loop)
                    elif decision is not Next.ASK_AGAIN:
                        return None if decision is Next.YIELD else decision
                except Halted:
                    call.is_halted = True
                except KeyboardInterrupt:
                    inbox.post(End("interrupted"), "caller")

    def _advance(self, call: Call, loop: Loop) -> None:
        progress, call.is_halted = loop.progress, False
        moves, step = progress.moves, progress.step
        try:
            if progress.eval_due:
                halts = [STOP] if call.kind == "replay" else [STOP, PAUSE]
                with self.evaluating(loop.evaluation_batches, halts) as before_batch:
                    loop.advance(before_batch)
            else:
                loop.advance(self.between_batches, measures_layers=call.kind == "step" and step + 1 == call.until)
        finally:
            if progress.moves == moves:
                self._inbox.forget_hooks_requests()
            elif progress.step > step and loop.last is not None:
                self._timing.count_step(loop.last.seconds)

    @contextlib.contextmanager
    def evaluating(self, batches: int | None, halts: Sequence[Command]) -> Iterator[Callable[[], None]]:
        """Around an evaluation of the run's own data. It yields what to call before each batch.

        One of `halts`, if it is clicked, raises `Halted`, unless the evaluation is about to end anyway.
        """

        def before_batch() -> None:
            is_long = self._timing.count_batch(task) > _NOT_WORTH_HALTING
            self.between_batches()
            if is_long and self._ranks.size == 1 and any(click in halts for click in self._inbox.clicks):
                raise Halted

        with self._timing.doing("evaluating", batches and -(-batches // self._ranks.size)) as task:
            yield before_batch
            self._timing.count_evaluation(task)

    def poll_view(self) -> None:
        """Let the view draw and take clicks, if it is due to."""
        if time.monotonic() >= self.view.due:
            self.view.poll()

    def between_batches(self) -> None:
        """In an evaluation, which can simply be made again, so an interrupt need not wait for its end."""
        self.poll_view()
        if signals.count and self._ranks.size == 1:
            raise KeyboardInterrupt

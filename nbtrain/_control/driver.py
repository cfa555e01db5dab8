"""The one driver. Training, background runs, replays and `find_lr` differ only in the script that they give it."""

import enum
import time
from collections.abc import Callable

import torch

from nbtrain._control.activity import Call
from nbtrain._control.commands import End, Inbox
from nbtrain._control.view import View
from nbtrain._hardware.ranks import Ranks
from nbtrain._loop.loop import Loop
from nbtrain._signals import signals


class Next(enum.Enum):
    ADVANCE = enum.auto()
    ASK_AGAIN = enum.auto()
    YIELD = enum.auto()  # leave the call open, to be driven on later


Script = Callable[[Call], End | Next]  # is asked before each transition; an `End` ends the call


class Driver:
    def __init__(self, inbox: Inbox, ranks: Ranks) -> None:
        self._inbox, self._ranks = inbox, ranks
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
                except KeyboardInterrupt:
                    inbox.post(End("interrupted"), "caller")

    def _advance(self, call: Call, loop: Loop) -> None:
        moves, is_last_step = loop.progress.moves, call.kind == "step" and loop.progress.step + 1 == call.until
        try:
            loop.advance(self.between_batches, measures_layers=is_last_step)
        finally:
            if loop.progress.moves == moves:
                self._inbox.forget_hooks_requests()

    def poll_view(self) -> None:
        """Let the view draw and take clicks, if it is due to."""
        if time.monotonic() >= self.view.due:
            self.view.poll()

    def between_batches(self) -> None:
        """In an evaluation, which can simply be made again, so an interrupt need not wait for its end."""
        self.poll_view()
        if signals.count and self._ranks.size == 1:
            raise KeyboardInterrupt

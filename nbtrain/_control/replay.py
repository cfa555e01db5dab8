"""Reach an earlier step: restore a state before it, and train forward again with the line's edits."""

import math
from collections.abc import Callable

from nbtrain._control.activity import Call
from nbtrain._control.commands import End, Inbox, Press
from nbtrain._control.driver import Next
from nbtrain._loop.loop import Loop
from nbtrain._store.lines import Line
from nbtrain._store.snapshots import Snapshot


class Replay:
    """The driver's script for a loop that stands at `start`. It stops at a loss that is not the recorded one."""

    def __init__(
        self, line: Line, start: Snapshot, step: int, loop: Loop, inbox: Inbox, after_transition: Callable[[], None]
    ) -> None:
        self._line, self._step, self._loop, self._inbox = line, step, loop, inbox
        self._after_transition = after_transition
        self._edits = [edit for edit in reversed(line.edits[start.edits :]) if edit.step <= step]
        self.checked = start.step  # the last step whose loss is known to be the recorded one
        self.differs = False

    def __call__(self, call: Call) -> End | Next:
        loop, progress = self._loop, self._loop.progress
        if call.ending is not None or self._inbox.take_click(Press("stop")):
            return End("interrupted")
        if progress.step > self.checked:
            if progress.step > self._step or loop.last is None or not _same(loop.last.loss, self._recorded()):
                self.differs = True
                return End("finished")
            self.checked = progress.step
        loop.set_early_rates_again(is_replay=True)
        while self._edits and self._edits[-1].moves <= progress.moves:
            edit = self._edits.pop()
            loop.make_edit(edit.kind, edit.values)
        self._after_transition()
        is_there = progress.step >= self._step and not self._edits and loop.is_settled()
        return End("finished") if is_there else Next.ADVANCE

    def _recorded(self) -> float:
        return self._line.loss_at(self._loop.progress.step)


def _same(one: float, other: float) -> bool:
    return one == other or (math.isnan(one) and math.isnan(other))

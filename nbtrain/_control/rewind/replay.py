"""Reach an earlier step: from a state before it, train forward again with the line's edits."""

import math
from collections.abc import Callable

from nbtrain._control.activity import Call
from nbtrain._control.commands import STOP, End, Inbox
from nbtrain._control.driver import Next
from nbtrain._control.following import Follower
from nbtrain._errors import some
from nbtrain._loop.loop import Loop
from nbtrain._store.lines import Line
from nbtrain._store.snapshots import Snapshot


class Replay:
    """The driver's script for a loop that stands at `start`.

    The first loss that is not the recorded one decides. If it is within `rounding`, a kernel is not deterministic, and
    the replay goes on however far it drifts. Otherwise something else has changed, and the replay stops.
    """

    def __init__(
        self,
        line: Line,
        start: Snapshot,
        step: int,
        rounding: float,
        loop: Loop,
        follower: Follower,
        inbox: Inbox,
        after_transition: Callable[[], None],
    ) -> None:
        self._line, self._step, self._rounding = line, step, rounding
        self._loop, self._follower, self._inbox, self._after_transition = loop, follower, inbox, after_transition
        self._edits = [edit for edit in reversed(line.edits[start.edits :]) if edit.step <= step]
        self.checked = start.step  # the last step whose loss has been compared
        self.drift = 0.0  # the largest difference of a loss, as a share of it
        self.difference = ""  # why the step after `checked` could not be made again
        self.is_true = True  # whether the loop stands at a state of the line, though perhaps not at the one wanted

    def __call__(self, call: Call) -> End | Next:
        loop, progress = self._loop, self._loop.progress
        if call.ending is not None or self._inbox.take_click(STOP):
            return End("interrupted")
        if progress.step > self.checked:
            self._compare()
            if not self.is_true:
                return End("finished")
        loop.set_early_rates_again(is_replay=True)
        self._after_transition()
        while self._edits and self._edits[-1].moves <= progress.moves:
            edit = self._edits.pop()
            if edit.kind != "change":
                loop.make_edit(edit.kind, edit.values)
            elif others := edit.values["others"]:
                self.difference = (
                    f"the {' and '.join(others)} were changed by hand before it, and no snapshot of that is left"
                )
                return End("finished")
            else:
                self._follower.make_change(edit.values)
        is_there = progress.step >= self._step and not self._edits and loop.is_settled()
        return End("finished") if is_there else Next.ADVANCE

    def fail(self, difference: str) -> None:
        self.difference, self.is_true = difference, False

    def _compare(self) -> None:
        step, last = self._loop.progress.step, self._loop.last
        if step > self._step or last is None:
            self.fail("the epochs have another length now")
            return
        now, then = last.loss, self._line.loss_at(step)
        if now != then and not (math.isnan(now) and math.isnan(then)):
            drift = abs(now - then) / max(abs(then), 0.01)  # a loss near 0 is a difference of larger numbers
            if not self.drift and not drift <= self._rounding:
                rates = self._line.history["lr"]
                rate = rates[step - self._line.history.steps("lr")[0]]
                cause = "a weight, the data or the code has changed since, or your code has its own random generator"
                if unsaved := self._follower.unsaved_attributes():
                    cause = f"{cause}, or the model's own state in {some(unsaved, 3)} belongs in a buffer"
                cause = cause if rate == last.lr else f"its rate was {rate:.3g} and is now {last.lr:.3g}"
                self.fail(f"it was {then:.6g} and is now {now:.6g}, so {cause}" if rate == last.lr else cause)
                return
            self.drift = max(self.drift, drift)
        self.checked = step

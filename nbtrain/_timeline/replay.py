"""Reach an earlier step: from a state before it, train forward again with the line's edits."""

import math
from collections.abc import Callable

import torch

from nbtrain._driving.activity import Call
from nbtrain._driving.commands import STOP, End
from nbtrain._driving.driver import Next
from nbtrain._driving.engine import Engine
from nbtrain._errors import some
from nbtrain._folder.lines import Line
from nbtrain._loop.journal import RecordedEdit
from nbtrain._state.differences import later_averages, other_optimizer
from nbtrain._state.snapshots import Snapshot
from nbtrain._timeline.following import Follower

_LEAST_JUMP, _TIMES_THE_DRIFT = 0.05, 30  # a difference that is beyond both is no drift


class Drift:
    """Tells the drift of kernels that are not deterministic from a change that nbtrain did not see.

    Drift begins within `rounding` and grows over many steps. A change shows at once.
    """

    def __init__(self, rounding: float) -> None:
        self._rounding = rounding
        self.largest = 0.0  # difference of a loss, as a share of that loss

    def explains(self, now: float, then: float) -> bool:
        """Take in a replayed loss and the recorded one. False if they differ by more than drift."""
        if now == then or (math.isnan(now) and math.isnan(then)):
            return True
        share = abs(now - then) / max(abs(now), abs(then), 0.01)  # a loss near 0 is a difference of larger numbers
        jump = max(_LEAST_JUMP, 5 * self._rounding, _TIMES_THE_DRIFT * self.largest)
        if is_drift := share <= (jump if self.largest else self._rounding):
            self.largest = max(self.largest, share)
        return is_drift

    def in_words(self, step: int) -> str:
        return (
            f"The replay to step {step} was not exact, as some kernel is not deterministic: its losses drifted by up "
            f"to {self.largest:.1g} of the recorded ones. To prevent that, call "
            "torch.use_deterministic_algorithms(True) before you train."
        )


class Replay:
    """The driver's script for a loop that stands at `start`. It stops at a loss that drift does not explain."""

    def __init__(self, line: Line, start: Snapshot, drift: Drift, engine: Engine, follower: Follower) -> None:
        self._line, self.drift, self._engine, self._follower = line, drift, engine, follower
        self._edits = list(reversed(line.edits[start.edits :]))
        self._ranks, self._other_optimizer = start.state["run"]["ranks"], other_optimizer(engine.parts, start.state)
        loads = (event for event in reversed(line.history.events) if event.kind == "load" and event.step >= start.step)
        added = {name: event.step for event in loads for name in event.detail.get("added", ())}
        # Each average that the first state lacks, with the last step that was made without it.
        self.later_averages = {name: added.get(name, math.inf) for name in later_averages(engine.parts, start.state)}
        self.checked = start.step  # the last step whose loss has been compared
        self.difference = ""  # why the step after `checked` could not be made again
        self.is_true = True  # whether the loop stands at a state of the line, though perhaps not at the one wanted

    def script(self, step: int, after_transition: Callable[[], None], *, settles: bool) -> Callable[[Call], End | Next]:
        """Go on to this step. With `settles`, through its evaluation, its epoch's end and its changes by hand."""

        def is_wanted(edit: RecordedEdit) -> bool:
            return edit.step < step or (edit.step == step and (settles or edit.kind != "change"))

        def decide(call: Call) -> End | Next:
            loop, progress = self._engine.loop, self._engine.loop.progress
            if call.ending is not None or self._engine.inbox.take_click(STOP):
                return End("interrupted")
            if progress.step > self.checked:
                self._compare(step)
            if self.is_true:
                for name in (name for name, last in self.later_averages.items() if progress.step <= last):
                    self._engine.parts.stateful[name].empty()
                self._engine.editor.set_early_rates_again(is_replay=True)
                after_transition()
            while not self.difference and self._edits and self._edits[-1].moves <= progress.moves:
                if not is_wanted(self._edits[-1]):
                    break
                self._make(self._edits.pop())
            if progress.step < step and not self.difference:
                self.difference = self._obstacle(settles)
            if self.difference or progress.step < step:
                return End("finished") if self.difference else Next.ADVANCE
            if settles:
                is_there = not any(map(is_wanted, self._edits[-1:])) and loop.is_settled()
            else:
                is_there = progress.eval_due or progress.phase != "train" or loop.has_batch(progress.batch)
            return End("finished") if is_there else Next.ADVANCE

        return decide

    def _obstacle(self, settles: bool) -> str:
        """Why this trainer cannot make the next step as it was made; or "". A rewind gets the loop's own errors."""
        if self._ranks != self._engine.ranks.size:
            return f"it was made by {self._ranks} processes, and a replay needs as many, as inside launch()"
        if self._engine.parts.data.is_missing and not settles:
            return "it trained on data that this trainer has not been given"
        return self._other_optimizer

    def _make(self, edit: RecordedEdit) -> None:
        if edit.kind != "change":
            self._engine.editor.make(edit.kind, edit.values)
        elif others := " and ".join(edit.values["others"]):
            self.difference = f"the {others} were changed by hand before it, and no snapshot of that is left"
        else:
            self._follower.make_change(edit.values)

    def fail(self, difference: str) -> None:
        self.difference, self.is_true = difference, False

    def _compare(self, wanted: int) -> None:
        step, last = self._engine.loop.progress.step, self._engine.loop.last
        if step > wanted or last is None:
            self.fail("the epochs have another length now")
            return
        now, then, history = last.loss, self._line.loss_at(step), self._line.history
        if self.drift.explains(now, then):
            self.checked = step
        elif (rate := history["lr"][step - history.steps("lr")[0]]) != last.lr:
            self.fail(f"its rate was {rate:.3g} and is now {last.lr:.3g}")
        else:
            cause = "a weight, the data or the code has changed since, or your code has its own random generator"
            if torch.is_autocast_enabled(self._engine.parts.hardware.device.type):
                cause = f"the autocast around this call was not there then, or {cause}"
            if unsaved := self._follower.unsaved_attributes():
                cause = f"{cause}, or the model keeps state in {some(unsaved, 3)}, which cannot be saved"
            self.fail(f"it was {then:.6g} and is now {now:.6g}, so {cause}")

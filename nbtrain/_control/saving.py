"""When checkpoints and best models are written."""

import contextlib
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nbtrain._build.builder import Builder
from nbtrain._control.activity import Activity
from nbtrain._control.commands import Save
from nbtrain._errors import CheckpointError, shown
from nbtrain._loop.dispatcher import Dispatcher
from nbtrain._loop.loop import Loop
from nbtrain._seeding import KeptRandomState
from nbtrain._signals import signals
from nbtrain._store.exporting import Exporter
from nbtrain._store.files import Files
from nbtrain._store.lines import Line
from nbtrain._store.snapshots import Snapshot
from nbtrain._store.state import capture_for_file

EVERY_SECONDS = 300.0
_BEST_SECONDS = 5.0  # a best model waits in memory at least this long after the last was written


class Saving:
    """Owns the best model that is not on disk yet, and the time since the last checkpoint."""

    def __init__(self, builder: Builder, loop: Loop, files: Files, dispatcher: Dispatcher, activity: Activity) -> None:
        self._builder, self._loop, self._files = builder, loop, files
        self._dispatcher, self._activity = dispatcher, activity
        self._is_writer = builder.parts.hardware.ranks.rank == 0
        self._best: Snapshot | None = None
        self._best_due = 0.0
        self._last_chance: Any = None  # writes the best model if nothing else does
        self._seconds_trained = 0.0
        self.is_announcing = False  # on_checkpoint is being fired

    @property
    def has_unwritten_best(self) -> bool:
        return self._best is not None

    def begin(self, *, claims: bool) -> None:
        if self._is_writer and self._builder.parts.settings.save_checkpoints:
            self._files.check_writable(claims=claims)

    def end(self) -> None:
        """Write what is left, and let other trainers use the folder."""
        try:
            self.write_best()
        finally:
            if self._activity.background_call is None:
                self._files.release()

    def count_step(self) -> bool:
        """After an update. Returns whether a checkpoint is due."""
        last, settings = self._loop.last, self._builder.parts.settings
        self._seconds_trained += last.seconds if last else 0.0
        every = settings.save_step
        is_due = self._loop.progress.step % every == 0 if every else self._seconds_trained >= EVERY_SECONDS
        return is_due and settings.save_checkpoints

    def write_overdue(self) -> None:
        """After an update."""
        if self._files.is_behind or (self._best is not None and time.monotonic() >= self._best_due):
            self._files.catch_up()
            self.write_best()

    def promised_path(self, save: Save) -> Path:
        """The file that a save will write when the transition that is under way has ended."""
        if save.path is None and self._is_writer and not self._activity.is_replaying:
            self._files.claim()  # the folder could otherwise change before the write
        return self._files.checkpoint_path(self._loop.progress.step + self._loop.is_stepping, save.path)

    def save(self, save: Save) -> Path:
        """Write a checkpoint of the present state."""
        self._seconds_trained, parts, call = 0.0, self._builder.parts, self._activity.call
        if not self._is_writer:
            return self._files.checkpoint_path(self._loop.progress.step, save.path)
        with signals.postponed():
            try:
                target = self._write_checkpoint(save)
            finally:
                if call is None:
                    self._files.release()
        if call is not None:
            call.checkpoint = target
        if listeners := parts.listeners["on_checkpoint"]:
            self.is_announcing = True
            try:
                with KeptRandomState(parts.hardware.accelerators):
                    self._dispatcher.fire(listeners)
            finally:
                self.is_announcing = False
        return target

    def _write_checkpoint(self, save: Save) -> Path:
        files, journal, step = self._files, self._loop.journal, self._loop.progress.step
        if files.checkpoint_path(step, save.path).parent == files.path:
            files.prepare()
            self.write_best()
        target = files.checkpoint_path(step, save.path)
        contents = self._present_contents(saved_as=target)
        files.write_checkpoint(contents, target, keep=save.keep)
        journal.event(step, "save", path=shown(target))
        return target

    def _present_contents(self, saved_as: Path | None = None) -> dict[str, Any]:
        loop = self._loop
        state, line = capture_for_file(self._builder.parts, loop), Line(loop.journal.history, loop.journal.edits)
        contents = Exporter(self._builder).checkpoint(state, line)
        if saved_as is not None:
            contents["nbtrain"]["history"]["events"].append([loop.progress.step, "save", {"path": shown(saved_as)}])
        return contents

    def save_for_interrupt(self) -> tuple[Path | None, str]:
        """A failure is put into words, since the interrupt must still get through."""
        try:
            path = self.save(Save(keep=False))
        except CheckpointError as error:
            return None, f"NOT SAVED. {error}"
        return path, f"Saved {shown(path)}"

    def save_branch(self) -> Path:
        path = self._files.write_branch(self._present_contents()) if self._is_writer else None
        return self._builder.parts.hardware.ranks.gather(path)[0]

    def keep_best(self, *, always: bool = False) -> None:
        """The present weights are the best so far. They are written soon, but not many times a second."""
        parts = self._builder.parts
        if self._is_writer and (always or parts.settings.save_checkpoints):
            self._best = Snapshot.of(capture_for_file(parts, self._loop), self._loop)
            if always or parts.settings.save_all_best or time.monotonic() >= self._best_due:
                self.write_best()

    def forget_best(self) -> None:
        self._best = None

    def write_best(self) -> None:
        if self._last_chance is not None:
            self._last_chance.detach()
            self._last_chance = None
        if (best := self._best) is None or self._activity.is_replaying:
            return
        began, history = time.monotonic(), self._loop.journal.history
        line = Line(history, self._loop.journal.edits).up_to(best)
        contents = Exporter(self._builder).checkpoint(best.state, line)
        contents["model_loss"] = best.state["run"]["progress"]["best"]
        steps = history.steps("eval/loss") or history.steps("train/loss")
        self._files.write_best(contents, steps[0] if steps else 0)
        self._best, self._best_due = None, time.monotonic() + max(_BEST_SECONDS, 20 * (time.monotonic() - began))

    def write_best_later(self, after_cell: Callable[[Callable[[], object]], None]) -> None:
        """After a single `step()`: a loop of them must not rewrite the best model many times a second either.

        It is written when it is due, by any other call, at the end of the cell, or when the trainer or Python ends.
        """
        if self._best is not None and time.monotonic() >= self._best_due:
            self.write_best()
        elif self._best is not None and self._last_chance is None:
            self._last_chance = weakref.finalize(self._dispatcher.trainer(), self.end)
            after_cell(self._last_chance)

    def write_delayed_best(self) -> None:
        """Write what `write_best_later` has left, before another call looks at the folder."""
        if self._last_chance is not None:
            self._last_chance()

    def end_quietly(self) -> None:
        """For a call that is ending with an error of its own."""
        with contextlib.suppress(CheckpointError):
            self.end()

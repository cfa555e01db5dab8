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
from nbtrain._nested import deep_copy
from nbtrain._notices import Notices
from nbtrain._scratch import SMALL
from nbtrain._seeding import KeptRandomState
from nbtrain._signals import signals
from nbtrain._store.files import Files
from nbtrain._store.lines import Line
from nbtrain._store.moves import Move
from nbtrain._store.snapshots import Snapshot, Snapshots
from nbtrain._store.state import capture, capture_for_file, size_of
from nbtrain.io._labels import label_of
from nbtrain.io._weights import weights_of

_SHARE = 0.01  # of the time goes into automatic checkpoints, as far as the two bounds allow
_FEWEST_SECONDS, _MOST_SECONDS = 20.0, 300.0
_BYTES_A_SECOND = 1e8  # the guess for a disk that has not been written to yet
_BEST_SECONDS = 5.0  # a best model waits at least this long after the last was written
_WORTH_LEAVING_OUT = 1e8  # bytes


class Saving:
    """Owns the best model that is not on disk yet, and the time since the last checkpoint."""

    def __init__(
        self,
        builder: Builder,
        loop: Loop,
        files: Files,
        snapshots: Snapshots,
        dispatcher: Dispatcher,
        activity: Activity,
        notices: Notices,
    ) -> None:
        self._builder, self._loop, self._files, self._snapshots = builder, loop, files, snapshots
        self._dispatcher, self._activity, self._notices = dispatcher, activity, notices
        self._is_writer = builder.parts.hardware.ranks.rank == 0
        self._best: Snapshot | None = None
        self._best_due = 0.0
        self._last_chance: Any = None  # writes the best model if nothing else does
        self._seconds_trained = 0.0
        self._seconds_to_write: float | None = None
        self.has_own_cadence = False  # a callback saves, and frequent automatic checkpoints would prune its files
        self.is_announcing = False  # on_checkpoint is being fired

    @property
    def unwritten_best_step(self) -> int | None:
        return None if self._best is None else self._best.step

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
        is_due = self._loop.progress.step % every == 0 if every else self._is_due_by_time()
        return is_due and settings.save_checkpoints

    def _is_due_by_time(self) -> bool:
        if self._seconds_trained < (_MOST_SECONDS if self.has_own_cadence else _FEWEST_SECONDS):
            return False
        if self._seconds_to_write is None:
            self._seconds_to_write = size_of(capture(self._builder.parts, self._loop)) / _BYTES_A_SECOND
        return self._seconds_trained >= min(self._seconds_to_write / _SHARE, _MOST_SECONDS)

    def write_overdue(self) -> None:
        """After an update."""
        if self._files.is_behind or (self._best is not None and time.monotonic() >= self._best_due):
            self._files.catch_up()
            self.write_best()

    def promised_path(self, save: Save, *, has_edits: bool) -> Path:
        """The file that a save will write when the transition that is under way has ended."""
        if save.path is None and self._is_writer and not self._activity.is_replaying:
            self._files.claim()  # the folder could otherwise change before the write
        signature = "" if self._loop.is_stepping or has_edits else self._signature()
        return self._files.checkpoint_path(self._loop.progress.step + self._loop.is_stepping, signature, save.path)

    def save(self, save: Save) -> Path:
        """Write a checkpoint of the present state."""
        self._seconds_trained, call, step = 0.0, self._activity.call, self._loop.progress.step
        if not self._is_writer:
            return self._files.checkpoint_path(step, self._signature(), save.path)
        with signals.postponed(), self._activity.timing.doing("saving"):
            try:
                target = self._write_checkpoint(save)
            finally:
                if call is None:
                    self._files.release()
        if call is not None:
            call.checkpoint = target
        self.announce(target)
        return target

    def announce(self, path: Path) -> None:
        """A checkpoint of the present state has been written."""
        parts, self._files.newest = self._builder.parts, path
        self._loop.journal.event(self._loop.progress.step, "save", path=shown(path))
        self._suggest_leaving_out()
        if listeners := parts.listeners["on_checkpoint"]:
            self.is_announcing = True
            try:
                with KeptRandomState(parts.hardware.accelerators):
                    self._dispatcher.fire(listeners)
            finally:
                self.is_announcing = False

    def _write_checkpoint(self, save: Save) -> Path:
        files, step, signature = self._files, self._loop.progress.step, self._signature()
        if files.checkpoint_path(step, "", save.path).parent == files.path:
            files.prepare()
            self.write_best()
        target, began = files.checkpoint_path(step, signature, save.path), time.monotonic()
        if save.promised is not None and save.promised.parent == target.parent and not save.promised.exists():
            target = save.promised
        files.write_checkpoint(self._present_contents(signature, target), target, keep=save.keep)
        self._seconds_to_write = time.monotonic() - began
        return target

    def _signature(self) -> str:
        journal, model = self._loop.journal, self._builder.parts.objective.model
        return Line(journal.history, journal.edits).signature(weights_of(model))

    def _present_contents(self, signature: str, target: Path) -> dict[str, Any]:
        loop = self._loop
        state, line = capture_for_file(self._builder.parts, loop), Line(loop.journal.history, loop.journal.edits)
        contents = self._files.exporter.checkpoint(state, line)
        contents["nbtrain"]["signature"] = signature
        contents["nbtrain"]["history"]["events"].append([loop.progress.step, "save", {"path": shown(target)}])
        return contents

    def _suggest_leaving_out(self) -> None:
        frozen, builder = self._files.exporter.base.frozen_bytes, self._builder
        if (
            frozen >= _WORTH_LEAVING_OUT
            and builder.parts.settings.save_frozen
            and "save_frozen" not in builder.draft.in_code
        ):
            self._notices.once(
                f"Each checkpoint holds {frozen / 1e6:,.0f} MB of frozen weights. With save_frozen=False it leaves "
                "them out, and then loads only onto the same base weights."
            )

    def save_end_of_line(self) -> str:
        """Before the run leaves its line: write the checkpoint that outlives the kernel. Returns its name, or ""."""
        parts, files, progress, name = self._builder.parts, self._files, self._loop.progress, ""
        if self._is_writer and parts.settings.save_checkpoints:
            files.prepare()
            signature = self._signature()
            target = files.checkpoint_path(progress.step, signature, None)
            last = self._loop.journal.history.events[-1:]
            is_written = target.exists() and [(e.kind, e.step) for e in last] == [("save", progress.step)]
            if not (is_written and _moves_in(target) == progress.moves):
                with self._activity.timing.doing("saving"):
                    files.write_checkpoint(self._present_contents(signature, target), target, keep=True)
            name = target.name
        return parts.hardware.ranks.gather(name)[0]

    def change_lines(self, move: Move) -> tuple[Path | None, BaseException | None]:
        """The run is on another line: make the folder follow. Returns the new checkpoint, and what `commit` does."""
        parts, files, new_files, target = self._builder.parts, self._files, {}, None
        if self._is_writer and parts.settings.save_checkpoints:
            signature = self._signature()
            target = files.path / files.name_after(move, self._loop.progress.step, signature)
            new_files[target.name] = self._present_contents(signature, target)
            if self._best is not None:
                new_files[files.best_path.name] = self._best_contents(self._best)
                if parts.settings.checkpoint_suffix == ".pth":  # Coqui looks for the best model by its number
                    new_files[f"best_model_{self._best.step}.pth"] = new_files[files.best_path.name]
        with self._activity.timing.doing("saving"):
            interrupt = files.commit(move, new_files)
        self._best, self._seconds_trained = None, 0.0
        return target, interrupt

    def save_for_interrupt(self) -> tuple[Path | None, str]:
        """A failure is put into words, since the interrupt must still get through."""
        try:
            path = self.save(Save(keep=False))
        except CheckpointError as error:
            return None, f"NOT SAVED. {error}"
        return path, f"Saved {shown(path)}"

    def keep_best(self, *, always: bool = False) -> None:
        """The present weights are the best so far. They are written soon, but not many times a second."""
        parts, journal = self._builder.parts, self._loop.journal
        if not (self._is_writer and (always or parts.settings.save_checkpoints)):
            return
        self._best, state = None, capture_for_file(parts, self._loop)
        is_due = always or parts.settings.save_all_best or time.monotonic() >= self._best_due or self._is_last()
        if self._activity.is_replaying or not is_due:
            marks = journal.history._lengths(), len(journal.edits)
            self._best = Snapshot(deep_copy(state), *marks) if size_of(state) <= SMALL else self._snapshots.hold(state)
            return
        self._best = Snapshot(state, journal.history._lengths(), len(journal.edits))  # straight from the live tensors
        try:
            self.write_best()
        except BaseException:
            self._best = self._snapshots.hold(state)
            raise

    def _is_last(self) -> bool:
        """Whether the running call has no more steps to make, so that no better model can follow."""
        call, progress = self._activity.call, self._loop.progress
        if call is None or call.is_single:
            return False
        return progress.done(call.unit) + (call.unit == "epochs" and progress.phase == "closing") >= call.until

    def offer_best(self, best: Snapshot) -> None:
        """A best model from elsewhere, to be written into the run's folder."""
        self._best = best if self._is_writer else None

    def forget_best(self) -> None:
        self._best = None

    def write_best(self) -> None:
        if self._last_chance is not None:
            self._last_chance.detach()
            self._last_chance = None
        if (best := self._best) is None or self._activity.is_replaying:
            return
        began, history, contents = time.monotonic(), self._loop.journal.history, self._best_contents(best)
        steps = history.steps("eval/loss") or history.steps("train/loss")
        with self._activity.timing.doing("saving"):
            self._files.write_best(contents, steps[0] if steps else 0)
        self._best, self._best_due = None, time.monotonic() + max(_BEST_SECONDS, 20 * (time.monotonic() - began))

    def _best_contents(self, best: Snapshot) -> dict[str, Any]:
        line = Line(self._loop.journal.history, self._loop.journal.edits).up_to(best)
        contents = self._files.exporter.checkpoint(best.state, line)
        contents["model_loss"] = best.state["run"]["progress"]["best"]
        return contents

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


def _moves_in(path: Path) -> int | None:
    with contextlib.suppress(CheckpointError):
        return label_of(path).progress.get("moves")
    return None

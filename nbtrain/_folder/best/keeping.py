"""The one owner of the best model: it keeps those weights until they are written, and knows where they are."""

import contextlib
import math
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nbtrain._driving.engine import Engine
from nbtrain._folder import lines
from nbtrain._folder.files import Files
from nbtrain._folder.gathering import shards_to_write, state_to_write
from nbtrain._folder.lines import Line
from nbtrain._folder.past.keeping import Past
from nbtrain._nested import deep_copy
from nbtrain._scratch import SMALL, NoRoom
from nbtrain._state.capturing import State, size_of
from nbtrain._state.snapshots import Snapshot

_BEST_SECONDS = 5.0  # a best model waits at least this long after the last was written


class BestModel:
    def __init__(self, engine: Engine, files: Files, past: Past) -> None:
        self._engine, self._files, self._past = engine, files, past
        self._unwritten: Snapshot | None = None
        self._due = 0.0  # the earliest time for the next write
        self._last_chance: Any = None  # writes the best model if nothing else does
        self._checked: tuple[Path, int] | None = None  # the folder last looked into, and for which step's model
        self._is_lost = False

    @property
    def is_lost(self) -> bool:
        return self._is_lost and self._checked == (self._files.path, self._engine.loop.progress.best_step)

    @property
    def is_overdue(self) -> bool:
        return self._unwritten is not None and time.monotonic() >= self._due

    @property
    def unwritten_step(self) -> int | None:
        return None if self._unwritten is None else self._unwritten.step

    def keep(self, *, always: bool = False, on_all_ranks: bool = False) -> None:
        """The present weights are the best so far. They are written soon, but not many times a second.

        `on_all_ranks`: every rank makes this call, and so can learn that rank 0's write has failed.
        """
        if not (always or self._engine.parts.settings.save_checkpoints):
            return
        self._unwritten, shards = None, shards_to_write(self._engine)
        with self._engine.ranks.together() if on_all_ranks else contextlib.nullcontext():
            if self._files.is_writer:
                self._write_or_hold(shards or state_to_write(self._engine), always=always)

    def _write_or_hold(self, state: State, *, always: bool) -> None:
        parts, journal = self._engine.parts, self._engine.journal
        is_due = always or parts.settings.save_all_best or time.monotonic() >= self._due or self._is_last()
        marks = journal.history._lengths(), len(journal.edits)
        if self._engine.activity.is_replaying or not is_due:
            try:
                is_small = size_of(state) <= SMALL
                self._unwritten = Snapshot(deep_copy(state), *marks) if is_small else self._engine.snapshots.hold(state)
                return
            except NoRoom:
                if self._engine.activity.is_replaying:
                    raise
        self._unwritten = Snapshot(state, *marks)  # straight from the live tensors
        try:
            self.write()
        except BaseException:
            self._unwritten = None  # or, without room for a copy, later weights would pass for the best
            self._unwritten = self._engine.snapshots.hold(state)
            raise

    def _is_last(self) -> bool:
        """Whether the running call has no more steps to make, so that no better model can follow."""
        call, progress = self._engine.activity.call, self._engine.loop.progress
        if call is None or call.is_single:
            return False
        return progress.done(call.unit) + (call.unit == "epochs" and progress.phase == "closing") >= call.until

    def offer(self, best: Snapshot) -> None:
        """A best model from elsewhere, to be written into the run's folder."""
        self._unwritten = best if self._files.is_writer else None

    def forget(self) -> None:
        self._unwritten = None

    def write(self) -> None:
        if self._last_chance is not None:
            self._last_chance.detach()
            self._last_chance = None
        if (best := self._unwritten) is None or self._engine.activity.is_replaying:
            return
        began, history, contents = time.monotonic(), self._engine.journal.history, self._contents(best)
        steps = history.steps("eval/loss") or history.steps("train/loss")
        with self._engine.timing.doing("saving"):
            self._files.write_best(contents, steps[0] if steps else 0)
        self._unwritten, self._due = None, time.monotonic() + max(_BEST_SECONDS, 20 * (time.monotonic() - began))
        self._past.catch_up()

    def write_together(self) -> None:
        """As `write`, where all ranks are present. If rank 0 fails, all raise."""
        with self._engine.ranks.together():
            self.write()

    def _contents(self, best: Snapshot) -> dict[str, Any]:
        line = Line(self._engine.journal.history, self._engine.journal.edits).up_to(best)
        contents = self._files.exporter.checkpoint(best.state, line)
        contents["model_loss"] = best.state["run"]["progress"]["best"]
        return contents

    def write_later(self, after_cell: Callable[[Callable[[], object]], None]) -> None:
        """After a single `step()`: a loop of them must not rewrite the best model many times a second either.

        It is written when it is due, by any other call, at the end of the cell, or when the trainer or Python ends.
        """
        if self.is_overdue:
            self.write()
        elif self._unwritten is not None and self._last_chance is None:
            self._last_chance = weakref.finalize(self._engine.dispatcher.trainer(), self.write_and_release)
            after_cell(self._last_chance)

    def write_delayed(self) -> None:
        """Write what `write_later` has left, before another call looks at the folder."""
        if self._last_chance is not None:
            self._last_chance()

    def note_looked_for(self, *, is_lost: bool) -> None:
        """The folder has the present best model, or it waits here, or it is in no file and no replay reaches it."""
        self._checked, self._is_lost = (self._files.path, self._engine.loop.progress.best_step), is_lost

    def needs_a_look(self) -> bool:
        """Whether the folder may lack the best model. It does not touch the disk, so every call can ask."""
        step, files = self._engine.loop.progress.best_step, self._files
        if not self.is_wanted() or self._engine.ranks.size > 1:
            return self.is_wanted()
        was_checked = self._checked == (files.path, step) and not files.is_behind
        if self.unwritten_step == step or (was_checked and self._is_lost):
            return False
        return not (was_checked or step == files.best_file.step)

    def is_wanted(self) -> bool:
        progress = self._engine.loop.progress
        return progress.best_step >= 0 and self._engine.parts.settings.save_checkpoints

    def is_in(self, path: Path | None, line: Line) -> bool:
        progress = self._engine.loop.progress
        if path is None or (label := lines.label_on(line, path)) is None:
            return False
        if not label.step == progress.best_step == label.progress["best_step"]:
            return False
        if any(edit[0] == label.step and edit[2] == "change" and edit[3]["others"] for edit in label.edits):
            return path.name.startswith("best_model")  # a checkpoint may be from after that change
        has_same_terms = label.progress.get("best_terms") in (None, "", progress.best_terms)
        if has_same_terms and math.isclose(label.progress["best"], progress.best or 0.0, rel_tol=0.05):
            self._engine.loop.judge.correct_best(label.progress["best"])  # a replay may have drifted
        return label.progress["best"] == progress.best

    def write_and_release(self) -> None:
        """Write what is left, and let other trainers use the folder."""
        try:
            self.write()
        finally:
            if self._engine.activity.background_call is None:
                self._files.release()

    def files_for_new_line(self) -> dict[str, dict[str, Any]]:
        """The contents to write, by name, when the folder changes lines."""
        if self._unwritten is None:
            return {}
        names = [self._files.best_path.name]
        if self._engine.parts.settings.checkpoint_suffix == ".pth":  # Coqui looks for the best model by its number
            names.append(f"best_model_{self._unwritten.step}.pth")
        return dict.fromkeys(names, self._contents(self._unwritten))

"""When checkpoints are written."""

import contextlib
import functools
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nbtrain._credentials import hidden
from nbtrain._driving.commands import Save
from nbtrain._driving.engine import Engine
from nbtrain._errors import CheckpointError, shown, some
from nbtrain._folder.best.keeping import BestModel
from nbtrain._folder.files import Files
from nbtrain._folder.gathering import shards_to_write, state_to_write
from nbtrain._folder.lines import Line
from nbtrain._folder.moves import Move
from nbtrain._folder.origin import makeup
from nbtrain._folder.past.keeping import Past
from nbtrain._folder.unsaved_edits import UnsavedEdits
from nbtrain._objects.values import MOST_BYTES
from nbtrain._seeding import KeptRandomState
from nbtrain._signals import signals
from nbtrain._state.capturing import State, capture, size_of
from nbtrain.io._labels import ENDS_BRANCH, is_users, label_of
from nbtrain.io._weights import weights_of

_SHARE = 0.01  # of the time goes into automatic checkpoints, as far as the two bounds allow
_FEWEST_SECONDS, _MOST_SECONDS = 20.0, 300.0
_BYTES_A_SECOND = 1e8  # the guess for a disk that has not been written to yet
_WORTH_LEAVING_OUT = 1e8  # bytes


class Saving:
    """Owns the time since the last checkpoint."""

    def __init__(self, engine: Engine, files: Files) -> None:
        self._engine, self.files = engine, files
        self.unsaved, self.past = UnsavedEdits(engine, files), Past(engine, files)
        self.best = BestModel(engine, files, self.past)
        self._saved_step, self._seconds_trained = 0, 0.0
        self._seconds_to_write: float | None = None
        self.has_own_cadence = False  # a callback saves, and frequent automatic checkpoints would prune its files
        self.is_announcing = False  # on_checkpoint is being fired

    def is_unsaved(self, step: int) -> bool:
        """Whether this step of the present line came after its last checkpoint."""
        return step > max(0, self._saved_step)

    def note_loaded(self) -> None:
        self.best.forget()
        self._saved_step = self._engine.loop.progress.step

    def begin(self, *, claims: bool) -> None:
        if not self._engine.loop.progress.step and self._engine.journal.edits:  # the user has changed what was built
            self.files.exporter.identity.makeup = makeup.of(self._engine.parts)
        if self.files.is_writer and self._engine.parts.settings.save_checkpoints:
            self.files.check_writable(claims=claims)

    def end(self) -> None:
        """On all ranks."""
        with self._engine.ranks.together():
            self.best.write_and_release()

    def count_step(self) -> bool:
        """Count an update's time. Returns whether a checkpoint is due."""
        last, settings = self._engine.loop.last, self._engine.parts.settings
        self._seconds_trained += last.seconds if last else 0.0
        every = settings.save_step
        is_due = (
            self._engine.loop.progress.step % every == 0 if every else self.files.is_writer and self._is_due_by_time()
        )
        return is_due and settings.save_checkpoints

    def _is_due_by_time(self) -> bool:
        if self._seconds_trained < (_MOST_SECONDS if self.has_own_cadence else _FEWEST_SECONDS):
            return False
        if self._seconds_to_write is None:
            self._seconds_to_write = size_of(capture(self._engine.parts, self._engine.loop)) / _BYTES_A_SECOND
        return self._seconds_trained >= min(self._seconds_to_write / _SHARE, _MOST_SECONDS)

    @property
    def is_behind(self) -> bool:
        return self.files.is_behind or self.best.is_overdue

    def catch_up(self) -> None:
        """On all ranks: write what is overdue."""
        with self._engine.ranks.together():
            self.files.catch_up()
            self.best.write()

    def promised_path(self, save: Save, *, has_edits: bool) -> Path:
        """The file that a save will write when the transition that is under way has ended."""
        if save.path is None and self.files.is_writer and not self._engine.activity.is_replaying:
            self.files.claim()  # the folder could otherwise change before the write
        signature = "" if self._engine.loop.is_stepping or has_edits else self._signature()
        return self.files.checkpoint_path(
            self._engine.loop.progress.step + self._engine.loop.is_stepping, signature, save.path
        )

    def save(self, save: Save) -> Path:
        """Write a checkpoint of the present state. Within a call, the other ranks wait for it and learn how it went."""
        activity, files, ranks = self._engine.activity, self.files, self._engine.ranks
        self._seconds_trained, call, step = 0.0, activity.call, self._engine.loop.progress.step
        with signals.postponed(), activity.timing.doing("saving") as task:
            try:
                if activity.is_with_all_ranks:
                    self.gather_attributes()
                state = shards_to_write(self._engine)
                if activity.is_with_all_ranks or (state is not None and call is None):
                    target = ranks.from_first(lambda: self._write_checkpoint(save, state))
                    files.follow_first()
                elif self.files.is_writer:
                    target = self._write_checkpoint(save, state)
                else:
                    target = files.checkpoint_path(step, self._signature(), save.path)
            finally:
                if call is None:
                    files.release()
        self._saved_step = step
        if call is not None:
            call.checkpoint, self._seconds_trained = target, -task.seconds  # the next step's time includes this save
        if target.parent == files.path:
            self.unsaved.after_checkpoint()
        self.announce(target)
        return target

    def gather_attributes(self) -> None:
        """All ranks call this, so that rank 0's next file has each rank's attributes."""
        parts = self._engine.parts
        if parts.hardware.ranks.size > 1:
            parts.objective.attributes.share(parts.hardware.ranks.gather)

    def save_after_failure(self, error: BaseException) -> Path:
        """On rank 0 alone, unless the model is sharded. The state may have been replayed: the caller announces it."""
        failure = hidden(f"{type(error).__name__}: {error}"[:1000])
        with signals.postponed(), self._engine.timing.doing("saving"):
            state = shards_to_write(self._engine)
            write = functools.partial(self._write_checkpoint, Save(keep=False), state, {"failure": failure})
            target = write() if state is None else self._engine.ranks.from_first(write)
        self._saved_step = self._engine.loop.progress.step
        self.unsaved.after_checkpoint()
        return target

    def announce(self, path: Path) -> None:
        """A checkpoint of the present state has been written."""
        parts, self.files.newest = self._engine.parts, path
        self._engine.journal.event(self._engine.loop.progress.step, "save", path=shown(path))
        self._suggest_leaving_out()
        self._name_unsavable()
        is_safe = parts.hardware.ranks.size == 1 or not (
            self._engine.activity.call and self._engine.activity.call.has_failed
        )
        if is_safe and (listeners := parts.listeners["on_checkpoint"]):  # a hook may wait for ranks that are gone
            self.is_announcing = True
            try:
                with KeptRandomState(parts.hardware.accelerators):
                    self._engine.dispatcher.fire(listeners)
            finally:
                self.is_announcing = False

    def _write_checkpoint(self, save: Save, state: State | None, more: Mapping[str, Any] | None = None) -> Path:
        files, step, signature = self.files, self._engine.loop.progress.step, self._signature()
        if files.checkpoint_path(step, "", save.path).parent == files.path:
            files.prepare()
            self.best.write()
        target, began = files.checkpoint_path(step, signature, save.path), time.monotonic()
        if save.promised is not None and save.promised.parent == target.parent and not save.promised.exists():
            target = save.promised
        contents = self._present_contents(state, signature, target)
        contents["nbtrain"].update(more or {})
        files.write_checkpoint(contents, target, keep=save.keep)
        self._seconds_to_write = time.monotonic() - began
        if target.parent == files.path:
            self.past.catch_up()
        return target

    def _signature(self) -> str:
        journal, model = self._engine.journal, self._engine.parts.objective.model
        return Line(journal.history, journal.edits).signature(weights_of(model))

    def _present_contents(self, state: State | None, signature: str, target: Path) -> dict[str, Any]:
        loop = self._engine.loop
        state, line = state or state_to_write(self._engine), Line(loop.journal.history, loop.journal.edits)
        contents = self.files.exporter.checkpoint(state, line)
        contents["nbtrain"]["signature"] = signature
        contents["nbtrain"]["history"]["events"].append([loop.progress.step, "save", {"path": shown(target)}])
        return contents

    def _name_unsavable(self) -> None:
        if names := self._engine.parts.objective.attributes.unsavable():
            self._engine.notices.once(
                f"Checkpoints lack {some(names, 3)}: only numbers, text, tensors and plain containers of up to "
                f"{MOST_BYTES >> 20} MB are saved. If training depends on that, keep it in a buffer or in "
                "get_extra_state; if not, list it in ignore_attributes.",
                "unsavable attributes",
            )

    def _suggest_leaving_out(self) -> None:
        frozen, builder = self.files.exporter.base.frozen_bytes, self._engine.builder
        if (
            frozen >= _WORTH_LEAVING_OUT
            and builder.parts.settings.save_frozen
            and "save_frozen" not in builder.draft.in_code
        ):
            self._engine.notices.once(
                f"Each checkpoint holds {frozen / 1e6:,.0f} MB of frozen weights. With save_frozen=False it leaves "
                "them out, and then loads only onto the same base weights."
            )

    def save_end_of_line(self) -> str:
        """Before the run leaves its line: write the checkpoint that outlives the kernel. Returns its name, or ""."""
        self.gather_attributes()
        with self._engine.timing.doing("saving"):
            state = shards_to_write(self._engine) if self._engine.parts.settings.save_checkpoints else None
            name = self._engine.ranks.from_first(lambda: self._write_end_of_line(state))
        self.files.follow_first()
        return name

    def _write_end_of_line(self, state: State | None) -> str:
        files, progress = self.files, self._engine.loop.progress
        if not self._engine.parts.settings.save_checkpoints:
            return ""
        files.prepare()
        signature = self._signature()
        target = files.checkpoint_path(progress.step, signature, None)
        last = self._engine.journal.history.events[-1:]
        is_written = target.exists() and [(e.kind, e.step) for e in last] == [("save", progress.step)]
        if not (is_written and _moves_in(target) == progress.moves):
            contents = self._present_contents(state, signature, target)
            contents["nbtrain"][ENDS_BRANCH] = not (target.exists() and is_users(target))
            files.write_checkpoint(contents, target, keep=True)
            self.past.catch_up()
        files.write_edits(b"")
        return target.name

    def change_lines(self, move: Move) -> tuple[Path | None, BaseException | None]:
        """The run is on another line: make the folder follow. Returns the new checkpoint, and any interrupt held."""
        parts, files, new_files, target = self._engine.parts, self.files, {}, None
        self.gather_attributes()
        state = shards_to_write(self._engine) if parts.settings.save_checkpoints else None
        if self.files.is_writer and parts.settings.save_checkpoints:
            signature = self._signature()
            target = files.path / files.name_after(move, self._engine.loop.progress.step, signature)
            new_files = {
                target.name: self._present_contents(state, signature, target),
                **self.best.files_for_new_line(),
            }
        with self._engine.timing.doing("saving"), parts.hardware.ranks.together():
            interrupt = files.commit(move, new_files) if files.is_writer else None
        if not files.is_writer:  # only now, since a failure of rank 0 keeps all ranks on their line
            files.commit(move, {})
        self.best.forget()
        self._seconds_trained = 0.0
        self._saved_step = self._engine.loop.progress.step if parts.settings.save_checkpoints else -1
        self.unsaved.forget()
        return parts.hardware.ranks.gather(target)[0], interrupt

    def save_for_interrupt(self) -> tuple[Path | None, str]:
        """A failure is put into words, since the interrupt must still get through."""
        try:
            path = self.save(Save(keep=False))
        except CheckpointError as error:
            return None, f"NOT SAVED. {error}"
        return path, f"Saved {shown(path)}"

    def end_quietly(self) -> None:
        """For a call that is ending with an error of its own, perhaps on this rank alone. It raises nothing."""
        with contextlib.suppress(CheckpointError):
            self.best.write_and_release()


def _moves_in(path: Path) -> int | None:
    with contextlib.suppress(CheckpointError):
        return label_of(path).progress.get("moves")
    return None

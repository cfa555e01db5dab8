"""Get the best model back when the run's folder does not have it, so that `best_loss` and the file agree."""

import dataclasses
from collections.abc import Iterable, Iterator
from pathlib import Path

from nbtrain._driving.engine import Engine
from nbtrain._errors import CheckpointError, ConfigError
from nbtrain._folder.lines import Line
from nbtrain._folder.saving import Saving
from nbtrain._state.snapshots import Snapshot
from nbtrain._timeline.travel import Travel
from nbtrain.io._finding import model_files
from nbtrain.io._ledger import subfolders


@dataclasses.dataclass(eq=False)
class Regainer:
    engine: Engine
    saving: Saving
    travel: Travel

    def is_file_gone(self) -> bool:
        """Asked only at a save and at the end of a `fit`, which write into the folder anyway."""
        is_expected = (
            self.saving.best.is_wanted() and self.saving.best.unwritten_step is None and not self.saving.best.is_lost
        )
        return is_expected and not self.saving.files.best_path.exists()

    def ensure(self, *, is_alone: bool = False) -> None:
        """Outside a call. If the folder lacks the best model, it waits in `BestModel` afterwards.

        `is_alone`: the other ranks may not be making this call, so there can be no replay.
        """
        if not (self.saving.best.needs_a_look() or self.is_file_gone()):
            return
        step, files, line = self.engine.loop.progress.best_step, self.saving.files, Line.of(self.engine.journal)
        is_there = self.saving.best.unwritten_step == step or self.saving.best.is_in(
            files.best_after_catching_up(), line
        )
        is_there = is_there or self._take_from(files.former_best_files(), line)
        if is_alone:
            return
        is_lost = False
        if not self.engine.ranks.gather(is_there)[0]:
            here = self.engine.snapshots.hold()
            with self.travel.leaving(line, here, step):
                is_lost = self._regain(line, self.engine.snapshots.kept, here)
        self.saving.best.note_looked_for(is_lost=is_lost)

    def for_new_line(self, file: Path | None, snapshots: list[Snapshot]) -> None:
        """While the run changes lines. `file` is the best model that the folder will have unless another is written."""
        line, ranks = Line.of(self.engine.journal), self.engine.ranks
        if not self.saving.best.is_wanted() or ranks.gather(self.saving.best.is_in(file, line))[0]:
            self.saving.best.forget()
        elif not ranks.gather(self.saving.best.unwritten_step == self.engine.loop.progress.best_step)[0]:
            self._regain(line, snapshots, self.engine.snapshots.hold())

    def _take_from(self, paths: Iterable[Path], line: Line) -> bool:
        for path in paths:
            if self.saving.best.is_in(path, line):
                try:
                    self.saving.best.offer(self.travel.reach.read(path))
                except CheckpointError:
                    continue
                return True
        return False

    def _regain(self, line: Line, snapshots: list[Snapshot], here: Snapshot) -> bool:
        """By a replay, or from another file. Returns whether the best model is lost."""
        step, last = self.engine.loop.progress.best_step, self.engine.loop.last
        then = line.before_changes_at(step, self.engine.loop.progress.best_changes)
        self.saving.best.forget()
        if start := self.travel.reach.start_for(then, step, snapshots):
            try:
                self.travel.reach.check_fit(start, "replay")
            except ConfigError:
                start = None
        is_replayed = False
        if start:
            is_replayed = (
                not self.travel.replay(then, start, step).difference and self.engine.loop.progress.best_step == step
            )
            if not is_replayed:
                self.saving.best.forget()
            elif self.engine.ranks.gather(self.saving.best.unwritten_step)[0] != step:  # the replay began at that step
                self.saving.best.keep()
            best = self.engine.loop.progress.best
            self.travel.put(line, here, last)
            if is_replayed and best is not None:
                self.engine.loop.judge.correct_best(best)
        is_lost = not (is_replayed or self._take_from(self._other_files(), line))
        if is_lost:
            self.engine.notices.once(
                f"The best model so far, of step {step}, is in no file any more. The next one is written when a score "
                f"beats {self.engine.loop.progress.best:.4g}; to keep the present model now, call save()."
            )
        return is_lost

    def _other_files(self) -> Iterator[Path]:
        yield from self.saving.files.former_best_files()
        for folder in reversed(subfolders(self.saving.files.path)):
            yield from (path for path in model_files(folder) if path.name.startswith("best_model"))

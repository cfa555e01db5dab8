"""Get the best model back when the run's folder does not have it, so that `best_loss` and the file agree."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

from nbtrain._control.rewind.travel import Travel
from nbtrain._control.saving import Saving
from nbtrain._errors import CheckpointError, ConfigError
from nbtrain._loop.loop import Loop
from nbtrain._notices import Notices
from nbtrain._store import lines
from nbtrain._store.files import Files
from nbtrain._store.lines import Line
from nbtrain._store.snapshots import Snapshot, Snapshots
from nbtrain.io._finding import model_files
from nbtrain.io._ledger import subfolders


@dataclasses.dataclass(eq=False)
class BestModel:
    loop: Loop
    files: Files
    snapshots: Snapshots
    saving: Saving
    travel: Travel
    notices: Notices
    _checked: tuple[Path, int] | None = None  # the folder that was last looked into, and for which step's model
    _is_lost: bool = False

    def needs_a_look(self) -> bool:
        """Cheap, for every call."""
        step, files = self.loop.progress.best_step, self.files
        if not self._is_wanted() or self.travel.builder.parts.hardware.ranks.size > 1:
            return self._is_wanted()
        was_checked = self._checked == (files.path, step) and not files.is_behind
        if self.saving.unwritten_best_step == step or (was_checked and self._is_lost):
            return False
        return not ((was_checked or step == files.best_step) and files.best_path.exists())

    def ensure(self) -> None:
        """Outside a call. If the folder lacks the best model, it waits in `Saving` afterwards."""
        if not self.needs_a_look():
            return
        step, files, line = self.loop.progress.best_step, self.files, Line.of(self.loop.journal)
        is_there = self.saving.unwritten_best_step == step or self._is_in(files.best_after_catching_up(), line)
        self._is_lost = False
        is_there = is_there or self._take_from(files.former_best_files(), line)
        if not self.travel.builder.parts.hardware.ranks.gather(is_there)[0]:
            here = self.snapshots.hold()
            with self.travel.leaving(line, here, step):
                self._regain(line, self.snapshots.kept, here)
        self._checked = (files.path, step)

    def for_new_line(self, file: Path | None, snapshots: list[Snapshot]) -> None:
        """While the run changes lines. `file` is the best model that the folder will have unless another is written."""
        line, ranks = Line.of(self.loop.journal), self.travel.builder.parts.hardware.ranks
        if not self._is_wanted() or ranks.gather(self._is_in(file, line))[0]:
            self.saving.forget_best()
        elif not ranks.gather(self.saving.unwritten_best_step == self.loop.progress.best_step)[0]:
            self._regain(line, snapshots, self.snapshots.hold())

    def _is_wanted(self) -> bool:
        progress = self.loop.progress
        return progress.best_step >= 0 and self.travel.builder.parts.settings.save_checkpoints

    def _is_in(self, path: Path | None, line: Line) -> bool:
        progress = self.loop.progress
        if path is None or (label := lines.label_on(line, path)) is None:
            return False
        if not label.step == progress.best_step == label.progress["best_step"]:
            return False
        if any(edit[0] == label.step and edit[2] == "change" and edit[3]["others"] for edit in label.edits):
            return path.name.startswith("best_model")  # a checkpoint may be from after that change
        if math.isclose(label.progress["best"], progress.best or 0.0, rel_tol=0.05):
            self.loop.correct_best(label.progress["best"])  # a replay may have drifted
        return label.progress["best"] == progress.best

    def _take_from(self, paths: Iterable[Path], line: Line) -> bool:
        for path in paths:
            if self._is_in(path, line):
                try:
                    self.saving.offer_best(self.travel.read(path))
                except CheckpointError:
                    continue
                return True
        return False

    def _regain(self, line: Line, snapshots: list[Snapshot], here: Snapshot) -> None:
        step, last = self.loop.progress.best_step, self.loop.last
        then = line.before_changes_at(step)
        self.saving.forget_best()
        if start := self.travel.start_for(then, step, snapshots):
            try:
                self.travel.check_fit(start, "replay")
            except ConfigError:
                start = None
        is_replayed = False
        if start:
            is_replayed = not self.travel.replay(then, start, step).difference and self.loop.progress.best_step == step
            if not is_replayed:
                self.saving.forget_best()
            elif self.saving.unwritten_best_step != step:  # the replay began at that step
                self.saving.keep_best()
            best = self.loop.progress.best
            self.travel.put(line, here, last)
            if is_replayed and best is not None:
                self.loop.correct_best(best)
        self._is_lost = not (is_replayed or self._take_from(self._other_files(), line))
        if self._is_lost:
            self.notices.once(
                f"The best model so far, of step {step}, is in no file any more. The next one is written when a score "
                f"beats {self.loop.progress.best:.4g}; to keep the present model now, call save()."
            )

    def _other_files(self) -> Iterator[Path]:
        yield from self.files.former_best_files()
        for folder in reversed(subfolders(self.files.path)):
            yield from (path for path in model_files(folder) if path.name.startswith("best_model"))

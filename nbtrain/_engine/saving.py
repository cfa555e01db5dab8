"""When a run is written, under which names, and what is pruned or moved aside."""

import contextlib
import os
import shutil
import time
import weakref
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from nbtrain._compat import coqui
from nbtrain._engine.exporting import checkpoint_of, config_json
from nbtrain._engine.run import Run
from nbtrain._engine.snapshots import Snapshot
from nbtrain._engine.state import capture_for_file
from nbtrain._errors import CheckpointError, shown
from nbtrain._seeding import KeptRandomState
from nbtrain._signals import signals
from nbtrain.io._finding import MODEL_FILE, folder_prefix, model_files
from nbtrain.io._folder import RunFolder, stamp
from nbtrain.io._writing import copy_file, write_checkpoint, write_file

EVERY_SECONDS = 300.0
_BEST_SECONDS = 5.0  # a best model waits in memory at least this long after the last was written


class Saver:
    """Owns the run's folder. Only rank 0 writes."""

    folder: RunFolder

    def __init__(self, run: Run) -> None:
        self.created: set[Path] = set()  # folders that this trainer made
        self.newest: Path | None = None
        self.best: Snapshot | None = None  # a best model that is not on disk yet
        self._best_due = 0.0
        self.trained = 0.0  # seconds of training since the last checkpoint
        self._tick = 0.0
        self._in_hook = False
        self._last_chance: Any = None
        self.plan(run)
        self._first_folder = self.folder.path

    def plan(self, run: Run) -> None:
        """Go on in a new folder, to be made at the first write."""
        folder = RunFolder.planned(Path(run.config.output_path).expanduser().absolute(), run.config.run_name)
        folder.path = run.ranks.gather(folder.path)[0]
        self.use(folder, [])

    def use(self, folder: RunFolder, rotating: list[str], step: int | None = None) -> None:
        """`step`: where the run stands in a folder that may hold later files."""
        if hasattr(self, "folder"):
            self.folder.release()
        self.folder = folder
        self.rotating = rotating  # the automatic checkpoints, oldest first: all that pruning may touch
        self._behind = step
        self.retired = ""  # a former target, by which the folder's best model was picked
        self._checked = False

    def begin(self, run: Run, *, claim: bool) -> None:
        """Before training: find out now, not hours later, that the folder cannot be written."""
        self._tick = time.monotonic()
        if run.ranks.rank or not run.applied["save_checkpoints"]:
            return
        if not self._checked:
            self.folder.check_writable()
            self._checked = True
        if claim and self.folder.exists:
            self._claim(run, tidy=False)

    def end(self, run: Run) -> None:
        try:
            self.flush_best(run)
        finally:
            if run.background is None:
                self.folder.release()

    def settle(self, run: Run) -> None:
        """Write what `put_off` has left, before another call looks at the folder."""
        if self._last_chance is not None:
            self._last_chance()

    def put_off(self, run: Run) -> None:
        """After a single `step()`: a loop of them must not rewrite the best model many times a second either.

        It is written when it is due, by any other call, at the end of the cell, or when the trainer or Python ends.
        """
        if self.best is not None and time.monotonic() >= self._best_due:
            self.flush_best(run)
        elif self.best is not None and self._last_chance is None:
            self._last_chance = weakref.finalize(run.trainer(), self.end, run)
            run.view.after_cell(self._last_chance)

    def stepped(self, run: Run) -> None:
        """After an update: ask for what is due. It waits for the hooks, which a failed write must not cut off."""
        now, every = time.monotonic(), run.applied["save_step"]
        self.trained += now - self._tick
        self._tick = now
        if run.replaying:
            return
        if self._behind is not None or (self.best is not None and now >= self._best_due):
            run.queued.append(("tend", None))
        is_due = run.progress.step % every == 0 if every else self.trained >= EVERY_SECONDS
        if is_due and run.applied["save_checkpoints"]:
            run.queued.append(("save", (None, True)))

    def tend(self, run: Run) -> None:
        """Do the writing that has been put off."""
        self.catch_up(run)
        self.flush_best(run)

    def catch_up(self, run: Run) -> None:
        """The run goes on from a file that it has loaded, so the folder's later files must not pass for its own."""
        if self._behind is not None and (aside := self.set_aside(run, self._behind)):
            run.notice(f"The run's later files were moved to {shown(aside)}.")

    def save_branch(self, run: Run) -> Path:
        """Write the present state under a name that is never pruned, moved or taken for the newest."""
        path = self.folder.path
        if run.ranks.rank == 0:
            path = self.made_folder(run) / f"branch-{run.progress.step}-{stamp()}{run.applied['checkpoint_suffix']}"
            write_checkpoint(checkpoint_of(run, capture_for_file(run), run.history, run.inputs), path)
        return run.ranks.gather(path)[0]

    def made_folder(self, run: Run) -> Path:
        """The run's folder, made now if need be, for files other than checkpoints."""
        self._claim(run, tidy=True)
        return self.folder.path

    def rested(self) -> None:
        """Time has passed that was not training."""
        self._tick = time.monotonic()

    def path_for(self, run: Run, path: str | os.PathLike[str] | None = None) -> Path:
        name = f"checkpoint_{run.progress.step + run.upcoming}{run.applied['checkpoint_suffix']}"
        if path is None:
            return self.folder.path / name
        target = Path(path).expanduser().absolute()
        return target / name if target.is_dir() or os.fspath(path).endswith(("/", os.sep)) else target

    def request(self, run: Run, path: str | os.PathLike[str] | None = None, *, automatic: bool = False) -> Path:
        """Save now, or at the next step boundary when called from a hook."""
        if self._in_hook and self.newest is not None:
            return self.newest
        if run.at_boundary and not run.replaying:
            return self.save(run, path, automatic=automatic)
        if not run.replaying:
            if path is None and run.ranks.rank == 0:
                self._claim(run, tidy=False)  # the folder could otherwise change before the write
            run.queued.append(("save", (path, automatic)))
        return self.path_for(run, path)

    def save(self, run: Run, path: str | os.PathLike[str] | None = None, *, automatic: bool = False) -> Path:
        """Write a checkpoint of the present state. Only `automatic` ones are ever pruned."""
        self.trained = 0.0
        if run.ranks.rank:
            return self.path_for(run, path)
        with signals.postponed():
            try:
                target = self._write_checkpoint(run, path, automatic)
            finally:
                if run.call is None:
                    self.folder.release()
        self.newest = target
        if run.call is not None:
            run.call.checkpoint = target
        self._in_hook = True
        try:
            with (
                KeptRandomState(run.accelerators) if run.hooks.listeners["on_checkpoint"] else contextlib.nullcontext()
            ):
                run.fire("on_checkpoint")
        finally:
            self._in_hook = False
        return target

    def _write_checkpoint(self, run: Run, path: Any, automatic: bool) -> Path:
        is_ours = path is None or self.path_for(run, path).parent == self.folder.path
        if is_ours:
            self._claim(run, tidy=True)
            self.flush_best(run)
        target = self.path_for(run, path)
        rotating = [name for name in self.rotating if not (is_ours and name == target.name)]
        if automatic and is_ours and (target.name in self.rotating or not target.exists()):
            rotating.append(target.name)
        pruned, rotating = (
            rotating[: -run.applied["save_n_checkpoints"]],
            rotating[-run.applied["save_n_checkpoints"] :],
        )
        run.event("save", path=shown(target))
        try:
            contents = checkpoint_of(run, capture_for_file(run), run.history, run.inputs)
            contents["nbtrain"]["rotating"] = rotating
            write_checkpoint(contents, target)
        except BaseException:
            run.history.events.pop()
            raise
        if is_ours:
            self.rotating = rotating
            self._remove([self.folder.path / name for name in pruned])
        return target

    def keep_best(self, run: Run) -> None:
        """The present weights are the best so far. They are written soon, but not many times a second."""
        if run.config.save_checkpoints and run.ranks.rank == 0:
            self.best = Snapshot.of(run, capture_for_file(run))
            if not run.replaying and (run.config.save_all_best or time.monotonic() >= self._best_due):
                self.flush_best(run)

    def best_path(self, run: Run) -> Path:
        return self.folder.path / f"best_model{run.applied['checkpoint_suffix']}"

    def flush_best(self, run: Run) -> None:
        if self._last_chance is not None:
            self._last_chance, _ = None, self._last_chance.detach()
        best = self.best
        if best is None or run.replaying:
            return
        began, config = time.monotonic(), SimpleNamespace(**run.applied)
        history = run.history._cut(best.lengths)
        history.events = [event for event in history.events if event.step <= best.step]
        contents = checkpoint_of(run, best.state, history, run.inputs[: best.inputs])
        contents["model_loss"] = best.state["run"]["progress"]["best"]
        contents["nbtrain"]["rotating"] = self.rotating
        with signals.postponed():
            self._claim(run, tidy=True)
            if self.retired:
                former = [file for file in model_files(self.folder.path) if file.name.startswith("best_model")]
                self.folder.move(former, self.folder.path / f"best-by-{folder_prefix(self.retired)}-{stamp()}")
                self.retired = ""
            path = self.best_path(run)
            numbered = path.with_name(f"best_model_{best.step}{config.checkpoint_suffix}")
            try:
                write_checkpoint(contents, path)
                self.best = None
                if config.save_all_best or config.checkpoint_suffix == ".pth":
                    copy_file(path, numbered)
                    own = run.history.steps("eval/loss") or run.history.steps("train/loss")
                    self._remove([] if config.save_all_best else self._earlier_bests(own[0] if own else 0, best.step))
            finally:
                self.folder.note_own_writes()
        self._best_due = time.monotonic() + max(_BEST_SECONDS, 20 * (time.monotonic() - began))

    def _earlier_bests(self, first: int, step: int) -> list[Path]:
        """This run's own numbered best models before `step`. Those of a trainer that we took over from stay."""
        matches = [(path, MODEL_FILE.fullmatch(path.name)) for path in model_files(self.folder.path)]
        return [
            p for p, m in matches if m and m["kind"] == "best_model" and m["step"] and first <= int(m["step"]) < step
        ]

    def set_aside(self, run: Run, step: int) -> Path | None:
        """Move the files from after `step` into a subfolder, and return that if there were any."""
        self._behind = None
        if run.ranks.rank or not self.folder.exists:
            return None
        self._claim(run, tidy=False)
        later = self.folder.later_than(step)
        if not later:
            return None
        aside = self._aside(step)
        self.folder.move(later, aside)
        self.rotating = [name for name in self.rotating if (self.folder.path / name).exists()]
        if self.newest in later:
            self.newest = None
        return aside

    def bring_back(self, run: Run, source: Path, aside: Path | None, step: int) -> Path | None:
        """Undo `set_aside`. Files that are in the way join `aside`, which is returned."""
        self._claim(run, tidy=False)
        files = model_files(source)
        in_the_way = [path for file in files if (path := self.folder.path / file.name).exists()]
        if in_the_way:
            self.folder.move(in_the_way, aside := aside or self._aside(step))
        self.folder.move(files, self.folder.path)
        with contextlib.suppress(OSError):
            source.rmdir()
        return aside

    def _aside(self, step: int) -> Path:
        return self.folder.path / f"after-step-{step}-{stamp()}"

    def _claim(self, run: Run, *, tidy: bool) -> None:
        while not self.folder.claim():
            taken = self.folder
            self.use(RunFolder.planned(taken.path.parent, run.config.run_name), [])
            run.notice(
                f"Another trainer is using {shown(taken.path)}, so this run goes on in {shown(self.folder.path)}."
            )
        if self.folder.is_new:
            self.created.add(self.folder.path)
        if tidy:
            self.catch_up(run)
        if tidy:
            self._write_config(run)

    def _write_config(self, run: Run) -> None:
        """Each checkpoint holds the settings too, so a failure here must not stop one."""
        path = self.folder.path / "config.json"
        try:
            if self._first_folder != self.folder.path:
                self._bring_own_files(run)
            config = config_json(run)
            if not path.is_file() or path.read_bytes() != config:
                write_file(path, lambda file: file.write(config))
        except Exception as error:
            cause = error.__cause__ or error
            run.notice_once(
                f"{shown(path)} could not be written ({getattr(cause, 'strerror', cause)}). Checkpoints still are, and "
                "they hold the settings."
            )

    def _bring_own_files(self, run: Run) -> None:
        """A model has written files into the folder in which the run began, and the run has gone to another."""
        source, self._first_folder = self._first_folder, self.folder.path
        moved = coqui.move_files(run.config._extra, source, self.folder.path)
        if moved and {path.name for path in source.iterdir()} <= {"config.json", *(path.name for path in moved)}:
            shutil.rmtree(source)

    def _remove(self, paths: list[Path]) -> None:
        for path in paths:
            if MODEL_FILE.fullmatch(path.name) and path.parent == self.folder.path:  # the names may come from a file
                with contextlib.suppress(OSError):
                    path.unlink()
        self.folder.note_own_writes()


def save_or_say(run: Run) -> tuple[Path | None, str]:
    """Save for an interrupt. A failure is put into words, since the interrupt must still get through."""
    try:
        path = run.saver.save(run, automatic=True)
    except CheckpointError as error:
        return None, f"NOT SAVED. {error}"
    return path, f"Saved {shown(path)}"

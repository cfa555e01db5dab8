"""The run's folder: under which names a run is written, and what is pruned or moved aside. Only rank 0 writes."""

import contextlib
import dataclasses
import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nbtrain._config import TrainerConfig
from nbtrain._errors import CheckpointError, shown
from nbtrain._folder import long_history, moves
from nbtrain._folder.best.file import BestFile, without_data
from nbtrain._folder.branches import delete_files
from nbtrain._folder.config_file import ConfigFile
from nbtrain._folder.exporting import Exporter
from nbtrain._folder.lines import Line
from nbtrain._folder.moves import Move
from nbtrain._folder.naming import checkpoint_name, signature_of
from nbtrain._hardware.ranks import Ranks
from nbtrain._notices import Notices
from nbtrain._signals import signals
from nbtrain.io._finding import model_files
from nbtrain.io._folder import RunFolder
from nbtrain.io._format import Saved
from nbtrain.io._labels import ENDS_BRANCH, label_of
from nbtrain.io._ledger import MODEL_FILE, STAGED, BranchRecord, Ledger, read_ledger, run_folder_of
from nbtrain.io._removing import remove
from nbtrain.io._writing import write_checkpoint, write_file

EDITS = "nbtrain-edits.json"
PathLike = str | os.PathLike[str]


class Files:
    def __init__(self, exporter: Exporter, ranks: Ranks, notices: Notices) -> None:
        self.exporter, self._ranks, self._notices = exporter, ranks, notices
        self.is_writer = ranks.rank == 0
        self.newest: Path | None = None  # the last file that was written or loaded
        self.created: set[Path] = set()  # folders that this trainer made
        self._folder, self._ledger = self._planned(), Ledger()
        self._rotating: list[str] = []  # the automatic checkpoints, oldest first: all that pruning may touch
        self._waiting: Move | None = None  # what must move before the run goes on from the file that it has loaded
        self._former: list[Path] = []  # the folders that the run was in before, and the files that it has loaded
        self._is_checked = False
        self.best_file, self._config = BestFile(self._folder, notices), ConfigFile(exporter, notices, self.path)

    @property
    def path(self) -> Path:
        return self._folder.path

    @property
    def _settings(self) -> TrainerConfig:
        return self.exporter.settings

    @property
    def is_behind(self) -> bool:
        """Whether the folder still holds another line than that of the file which was loaded."""
        return self._waiting is not None

    @property
    def branch_records(self) -> list[BranchRecord]:
        return self._waiting.branches_after(self._ledger) if self._waiting else self._ledger.branches

    def start_new_folder(self, loaded: Path | None = None) -> None:
        """Go on in a new folder, to be made at the first write."""
        self._use(self._planned())
        if loaded is not None:
            self.newest, self._former = loaded, [loaded.parent, loaded]

    def continue_folder(self, saved: Saved, line: Line) -> None:
        """Go on in the run folder of a file that has been loaded."""
        home = run_folder_of(saved.path)
        self._use(RunFolder(home, is_new=False))
        self._rotating = [name for name in (saved.own or {}).get("rotating", []) if _is_automatic(home / str(name))]
        self._ledger, self.newest, self._former = moves.ledger_of(home), saved.path, [saved.path]
        self._waiting = moves.to_file(home, saved, line, self._ledger)

    def leave_as_branch(self, end: str, left_for: int) -> None:
        """After a load: that checkpoint, which was written just before it, ends a branch."""
        if (move := self._waiting) is not None and end in move.leaving:
            if all(record.end != end for record in move.added):
                move.leave_as_branch(end, left_for)
            if move.leaving == [end]:  # or the next load would take that file for the run's newest
                self.catch_up(says_so=False)

    def discard(self, record: BranchRecord, spared: set[str]) -> None:
        """Forget a branch, and delete its files apart from the user's and those with these names."""
        home = self.path
        self.catch_up()
        ledger = dataclasses.replace(
            self._ledger, branches=[one for one in self._ledger.branches if one.id != record.id]
        )
        if self.is_writer and home.is_dir():
            with self._borrowed() as is_ours:
                if not is_ours or self.path != home:
                    raise CheckpointError(f"Another trainer is using {shown(home)}, so nothing was discarded.")
                ledger.write(home)  # first, so that no kill leaves a branch without its end
                delete_files(home, record, spared)
                long_history.remove_unused(home)
        self._ledger = ledger

    def former_folders(self) -> list[Path]:
        return [path if path.is_dir() else run_folder_of(path) for path in self._former]

    def best_after_catching_up(self) -> Path | None:
        return self._waiting.files_after(self.path).get(self.best_path.name) if self._waiting else self.best_path

    def former_best_files(self) -> list[Path]:
        """Files other than `best_path` that may hold the run's best model."""
        former = [path for path in self.former_files() if path.name.startswith("best_model") or path in self._former]
        return former + self.best_file.newest_numbered()

    def former_files(self) -> list[Path]:
        """The files that the run has loaded, and the files of the folders that it was in before."""
        return [file for path in reversed(self._former) for file in (model_files(path) if path.is_dir() else [path])]

    def follow_first(self) -> None:
        """Rank 0 may have gone on in another folder, if it found this one taken or read-only."""
        if (path := self._ranks.gather(self.path)[0]) != self.path:
            self._use(RunFolder(path, is_new=True))

    def mark_as_chosen(self) -> None:
        """A later `load()` is to find this run newer than all that have been written so far."""
        self._ledger = dataclasses.replace(self._ledger, chosen=time.time_ns())
        with contextlib.suppress(CheckpointError), self._borrowed() as is_ours:
            if is_ours:
                self._ledger.write(self.path)

    def write_edits(self, text: bytes) -> None:
        """Write the edits since the last checkpoint; b"" for none. Without a folder, no resume would make them."""
        path = self.path / EDITS
        if self._folder.exists and (self.path.is_dir() if text else path.exists()):
            with contextlib.suppress(CheckpointError, OSError), self._borrowed() as is_ours:
                if is_ours and text:
                    write_file(path, lambda file: file.write(text))
                elif is_ours:
                    path.unlink()

    @contextlib.contextmanager
    def _borrowed(self) -> Iterator[bool]:
        """For a small write that is not worth a new folder. Yields whether this trainer may make it."""
        was_held = self._folder.is_held
        try:
            yield self.is_writer and (was_held or self._folder.claim())
        finally:
            if not was_held:
                self._folder.release()

    def _planned(self) -> RunFolder:
        folder = RunFolder.planned(self.output_path, self._settings.run_name)
        folder.path = self._ranks.gather(folder.path)[0]
        return folder

    @property
    def output_path(self) -> Path:
        return Path(self._settings.output_path).expanduser().absolute()

    def _use(self, folder: RunFolder) -> None:
        self._folder.release()
        self._former.append(self.path)
        self._folder, self._ledger = folder, Ledger()
        self.best_file.use(folder)
        self._rotating, self._waiting, self._is_checked = [], None, False

    def check_writable(self, *, claims: bool) -> None:
        """Before training: find out now, not hours later, that the folder cannot be written or is another's."""
        if not self._is_checked:
            try:
                self._folder.check_writable()
            except CheckpointError:
                if self._folder.is_new:
                    raise
                loaded, planned = self.path, RunFolder.planned(self.output_path, self._settings.run_name)
                planned.check_writable()
                self._use(planned)
                self._notices.say(f"{shown(loaded)} cannot be written, so this run goes on in {shown(self.path)}.")
            self._is_checked = True
        if claims and self._folder.exists:
            self.claim()

    def claim(self) -> None:
        """Make the folder if need be, and keep other trainers out of it until `release`."""
        while not self._folder.claim():
            taken = self.path
            self._use(RunFolder.planned(taken.parent, self._settings.run_name))
            self._notices.say(f"Another trainer is using {shown(taken)}, so this run goes on in {shown(self.path)}.")
        if self._folder.is_new:
            self.created.add(self.path)

    def release(self) -> None:
        self._folder.release()

    def checkpoint_path(self, step: int, signature: str, path: PathLike | None) -> Path:
        """Where a checkpoint of this state goes, given the user's file or folder, if any."""
        folder = self.path if path is None else Path(path).expanduser().absolute()
        if path is not None and not (folder.is_dir() or os.fspath(path).endswith(("/", os.sep))):
            return folder
        if folder != self.path:
            present = {file.name: file for file in model_files(folder)}
            return folder / checkpoint_name(step, self._settings.checkpoint_suffix, signature, present, {})
        return folder / self.name_after(self._waiting or Move("", []), step, signature)

    def name_after(self, move: Move, step: int, signature: str) -> str:
        """The name for a checkpoint of this state, in the folder as it is after a move."""
        taken, suffix = {**move.used, **self._ledger.taken}, self._settings.checkpoint_suffix
        return checkpoint_name(step, suffix, signature, move.files_after(self.path), taken)

    @property
    def best_path(self) -> Path:
        return self.best_file.path(self._settings.checkpoint_suffix)

    def prepare(self) -> None:
        """Claim the folder and bring it up to date, before a file is written into it."""
        if not self._folder.is_new:
            self.check_writable(claims=False)
        self.claim()
        self.catch_up()
        self._config.write(self.path)

    def write_checkpoint(self, contents: dict[str, Any], target: Path, *, keep: bool) -> None:
        """One that is not to `keep` is pruned in its turn, if it is in the run's folder."""
        is_ours, most = target.parent == self.path, self._settings.save_n_checkpoints
        rotating = [name for name in self._rotating if not (is_ours and name == target.name)]
        if not keep and is_ours and (target.name in self._rotating or not target.exists()):
            rotating.append(target.name)
        contents["nbtrain"]["rotating"] = rotating  # with those to prune, which may be in use
        is_automatic = target.name in rotating or contents["nbtrain"].get(ENDS_BRANCH)
        write_checkpoint(long_history.set_aside(contents, self.path) if is_ours and is_automatic else contents, target)
        self.newest = target
        if is_ours:
            ends = {record.end for record in self._ledger.branches}
            self._rotating = self._prune([name for name in rotating[:-most] if name not in ends]) + rotating[-most:]

    def write_best(self, contents: dict[str, Any], first_step: int) -> None:
        contents["nbtrain"]["rotating"] = self._rotating
        with signals.postponed():
            self.prepare()  # which may choose another folder
            self.best_file.write(contents, self._settings, first_step)

    def catch_up(self, *, says_so: bool = True) -> None:
        """The run goes on from a file that it has loaded, so other lines' files must not pass for its own."""
        if self._waiting is not None and self.is_writer:
            self.check_writable(claims=True)  # the run may go on in another folder, where nothing needs to move
        if (move := self._waiting) is not None:
            interrupt = self.commit(move, {})
            self.finish_move()
            if move.leaving and says_so:
                self._notices.say(f"The run's later files were moved to {shown(self.path / move.aside)}.")
            if interrupt is not None:
                raise interrupt

    def commit(self, move: Move, new_files: dict[str, dict[str, Any]]) -> BaseException | None:
        """Write the new line's files, and then the ledger that makes the folder change to it. Call `finish_move` next.

        If this raises, the folder keeps its line. An interrupt that came too late for that is returned.
        """
        staged = {STAGED.format(secrets.token_hex(6)): name for name in new_files}
        rotating = [name for name in self._rotating if name not in move.leaving]
        existing = move.files_after(self.path)
        rotating += [name for name in new_files if name.startswith("checkpoint") and name not in existing]
        late = None
        for name in move.leaving if self.is_writer else ():
            move.used[name] = signature_of(self.path / name) or ""
        ledger = move.applied_to(self._ledger, staged)
        if self.is_writer and (ledger.moves or ledger.branches != self._ledger.branches):
            self.claim()
            try:
                for temporary, name in staged.items():
                    new_files[name]["nbtrain"]["rotating"] = rotating
                    if (is_best := name.startswith("best_model")) or name in rotating:
                        long_history.set_aside(new_files[name], self.path)
                    contents = without_data(new_files[name], self.path) if is_best else new_files[name]
                    write_checkpoint(contents, self.path / temporary)
                self.write_edits(b"")  # they belong to the line that is left
                ledger.write(self.path)
            except BaseException as error:
                if read_ledger(self.path) != ledger:
                    for temporary in staged:
                        remove(self.path / temporary)
                    raise
                late = None if isinstance(error, Exception) else error
        self._ledger, self._rotating, self._waiting = dataclasses.replace(ledger, moves=[]), rotating, None
        self.best_file.step = None
        if self.newest is not None and self.newest.name in move.leaving + move.returning:
            self.newest = self.path / self.newest.name if self.newest.name in move.returning else None
        return late

    def finish_move(self) -> None:
        try:
            if self.is_writer and self._folder.exists:
                self.claim()
        except CheckpointError as error:
            self._notices.say(f"The run's files will be put in order at the next save or load. {error}")

    def _prune(self, names: list[str]) -> list[str]:
        """Remove those that are automatic checkpoints. Returns the names of any that could not be removed."""
        paths = [path for name in names if (path := self.path / name).parent == self.path]  # files name them
        left = [path.name for path in paths if _is_automatic(path) and not remove(path)]
        self._folder.note_own_writes()
        return left


def _is_automatic(path: Path) -> bool:
    """Only the file itself can tell: the lists in other files may be from before the user saved it."""
    with contextlib.suppress(CheckpointError):
        return MODEL_FILE.fullmatch(path.name) is not None and path.name in label_of(path).automatic
    return False

"""The run's folder: under which names a run is written, and what is pruned or moved aside. Only rank 0 writes."""

import contextlib
import dataclasses
import functools
import os
import secrets
import shutil
from pathlib import Path
from typing import Any

from nbtrain._config import TrainerConfig
from nbtrain._errors import CheckpointError, shown
from nbtrain._hardware.ranks import Ranks
from nbtrain._notices import Notices
from nbtrain._signals import signals
from nbtrain._store import moves
from nbtrain._store.exporting import Exporter
from nbtrain._store.lines import Line
from nbtrain._store.moves import Move
from nbtrain._store.naming import checkpoint_name, signature_of
from nbtrain.io._finding import folder_prefix, model_files
from nbtrain.io._folder import RunFolder, stamp
from nbtrain.io._format import Saved
from nbtrain.io._ledger import MODEL_FILE, STAGED, BranchRecord, Ledger, read_ledger, run_folder_of
from nbtrain.io._writing import copy_file, write_checkpoint, write_file

PathLike = str | os.PathLike[str]


class Files:
    def __init__(self, exporter: Exporter, ranks: Ranks, notices: Notices) -> None:
        self.exporter, self._ranks, self._notices = exporter, ranks, notices
        self.newest: Path | None = None  # the last file that was written or loaded
        self.best_step: int | None = None  # of the folder's best model, where that is known
        self.created: set[Path] = set()  # folders that this trainer made
        self._folder, self._ledger = self._planned(), Ledger()
        self._rotating: list[str] = []  # the automatic checkpoints, oldest first: all that pruning may touch
        self._waiting: Move | None = None  # what must move before the run goes on from the file that it has loaded
        self._former: list[Path] = []  # the folders that the run was in before, and the files that it has loaded
        self._former_target = ""
        self._is_checked = False
        self._first_folder = self.path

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
        self._rotating = [name for name in (saved.own or {}).get("rotating", []) if (home / name).is_file()]
        self._ledger, self.newest, self._former = moves.ledger_of(home), saved.path, [saved.path]
        self._waiting = moves.to_file(home, saved, line, self._ledger)

    def best_after_catching_up(self) -> Path | None:
        return self._waiting.files_after(self.path).get(self.best_path.name) if self._waiting else self.best_path

    def former_best_files(self) -> list[Path]:
        """Files outside the folder that may hold the run's best model."""
        found = (model_files(path) if path.is_dir() else [path] for path in reversed(self._former))
        return [p for paths in found for p in paths if p.name.startswith("best_model") or p in self._former]

    def retire_best(self, target: str) -> None:
        """The folder's best model was picked by this former target, so the next best model must not replace it."""
        self._former_target = target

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
        self._folder, self._ledger, self.best_step = folder, Ledger(), None
        self._rotating, self._waiting, self._former_target, self._is_checked = [], None, "", False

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
            return folder / f"checkpoint_{step}{self._settings.checkpoint_suffix}"
        return folder / self.name_after(self._waiting or Move("", []), step, signature)

    def name_after(self, move: Move, step: int, signature: str) -> str:
        """The name for a checkpoint of this state, in the folder as it is after a move."""
        taken, suffix = {**move.used, **self._ledger.taken}, self._settings.checkpoint_suffix
        return checkpoint_name(step, suffix, signature, move.files_after(self.path), taken)

    @property
    def best_path(self) -> Path:
        return _best_model_in(self.path, self._settings.checkpoint_suffix)

    def prepare(self) -> None:
        """Before a file is written into the folder."""
        if not self._folder.is_new:
            self.check_writable(claims=False)
        self.claim()
        self.catch_up()
        self._write_config()

    def write_checkpoint(self, contents: dict[str, Any], target: Path, *, keep: bool) -> None:
        """One that is not to `keep` is pruned in its turn, if it is in the run's folder."""
        is_ours, most = target.parent == self.path, self._settings.save_n_checkpoints
        rotating = [name for name in self._rotating if not (is_ours and name == target.name)]
        if not keep and is_ours and (target.name in self._rotating or not target.exists()):
            rotating.append(target.name)
        pruned, contents["nbtrain"]["rotating"] = rotating[:-most], rotating[-most:]
        write_checkpoint(contents, target)
        self.newest = target
        if is_ours:
            self._rotating = rotating[-most:]
            ends = {record.end for record in self._ledger.branches}
            self._remove([self.path / name for name in pruned if name not in ends])

    def write_best(self, contents: dict[str, Any], first_step: int) -> None:
        """`first_step`: the run's first. Numbered best models from before it are another trainer's, and stay."""
        settings, step = self._settings, contents["step"]
        contents["nbtrain"]["rotating"] = self._rotating
        with signals.postponed():
            self.prepare()
            bests = [path for path in model_files(self.path) if path.name.startswith("best_model")]
            if self._former_target:
                self._folder.move(bests, self.path / f"best-by-{folder_prefix(self._former_target)}-{stamp()}")
                self._former_target = ""
            try:
                write_checkpoint(contents, self.best_path)
                self.best_step = step
                if settings.save_all_best or settings.checkpoint_suffix == ".pth":
                    copy_file(self.best_path, self.path / f"best_model_{step}{settings.checkpoint_suffix}")
                    if not settings.save_all_best:
                        self._remove([path for path in bests if first_step <= _number_in(path) < step])
            finally:
                self._folder.note_own_writes()

    def catch_up(self) -> None:
        """The run goes on from a file that it has loaded, so other lines' files must not pass for its own."""
        if self._waiting is not None and self._ranks.rank == 0:
            self.check_writable(claims=True)  # the run may go on in another folder, where nothing needs to move
        if (move := self._waiting) is not None:
            interrupt = self.commit(move, {})
            self.finish_move()
            if move.leaving:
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
        is_writer, late = self._ranks.rank == 0, None
        for name in move.leaving if is_writer else ():
            move.used[name] = signature_of(self.path / name) or ""
        ledger = move.applied_to(self._ledger, staged)
        if is_writer and (ledger.moves or ledger.branches != self._ledger.branches):
            self.claim()
            try:
                for temporary, name in staged.items():
                    new_files[name]["nbtrain"]["rotating"] = rotating
                    write_checkpoint(new_files[name], self.path / temporary)
                ledger.write(self.path)
            except BaseException as error:
                if read_ledger(self.path) != ledger:
                    for temporary in staged:
                        with contextlib.suppress(OSError):
                            (self.path / temporary).unlink()
                    raise
                late = None if isinstance(error, Exception) else error
        self._ledger, self._rotating, self._waiting = dataclasses.replace(ledger, moves=[]), rotating, None
        self.best_step = None
        if self.newest is not None and self.newest.name in move.leaving + move.returning:
            self.newest = self.path / self.newest.name if self.newest.name in move.returning else None
        return late

    def finish_move(self) -> None:
        try:
            if self._ranks.rank == 0 and self._folder.exists:
                self.claim()
        except CheckpointError as error:
            self._notices.say(f"The run's files will be put in order at the next save or load. {error}")

    def _write_config(self) -> None:
        """Each checkpoint holds the settings too, so a failure here must not stop one."""
        path = self.path / "config.json"
        try:
            if self._first_folder != self.path:
                self._bring_models_files()
            config = self.exporter.config_json()
            if not path.is_file() or path.read_bytes() != config:
                write_file(path, lambda file: file.write(config))
        except Exception as error:
            cause = error.__cause__ or error
            self._notices.once(
                f"{shown(path)} could not be written ({getattr(cause, 'strerror', cause)}). Checkpoints still are, and "
                "they hold the settings."
            )

    def _bring_models_files(self) -> None:
        """The model may have written files into the folder in which the run began, and the run has gone to another."""
        source, self._first_folder = self._first_folder, self.path
        moved = self.exporter.move_named_files(source, self.path)
        if moved and {path.name for path in source.iterdir()} <= {"config.json", *(path.name for path in moved)}:
            shutil.rmtree(source)

    def _remove(self, paths: list[Path]) -> None:
        for path in paths:
            if MODEL_FILE.fullmatch(path.name) and path.parent == self.path:  # the names may come from a file
                with contextlib.suppress(OSError):
                    path.unlink()
        self._folder.note_own_writes()


def _number_in(path: Path) -> int:
    """The step in a model file's name; -1 if it has none."""
    match = MODEL_FILE.fullmatch(path.name)
    return int(match["step"]) if match and match["step"] else -1


@functools.lru_cache(maxsize=16)  # every step() asks for it
def _best_model_in(folder: Path, suffix: str) -> Path:
    return folder / f"best_model{suffix}"

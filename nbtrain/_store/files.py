"""The run's folder: under which names a run is written, and what is pruned or moved aside. Only rank 0 writes."""

import contextlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nbtrain._config import TrainerConfig
from nbtrain._errors import CheckpointError, shown, some
from nbtrain._hardware.ranks import Ranks
from nbtrain._notices import Notices
from nbtrain._signals import signals
from nbtrain._store.exporting import Exporter
from nbtrain.io._finding import MODEL_FILE, folder_prefix, model_files, open_checkpoint, runs_named
from nbtrain.io._folder import RunFolder, stamp
from nbtrain.io._format import Saved
from nbtrain.io._reading import DamagedFile
from nbtrain.io._writing import copy_file, write_checkpoint, write_file

PathLike = str | os.PathLike[str]


class Files:
    def __init__(self, exporter: Exporter, ranks: Ranks, notices: Notices) -> None:
        self._exporter, self._ranks, self._notices = exporter, ranks, notices
        self.newest: Path | None = None  # the last file that was written or loaded
        self._created: set[Path] = set()  # folders that this trainer made
        self._folder = self._planned()
        self._rotating: list[str] = []  # the automatic checkpoints, oldest first: all that pruning may touch
        self._loaded_step: int | None = None
        self._former_target = ""
        self._is_checked = False
        self._first_folder = self.path

    @property
    def path(self) -> Path:
        return self._folder.path

    @property
    def _settings(self) -> TrainerConfig:
        return self._exporter.settings

    @property
    def is_behind(self) -> bool:
        """Whether the folder may still hold files from after the one that was loaded."""
        return self._loaded_step is not None

    def start_new_folder(self, loaded: Path | None = None) -> None:
        """Go on in a new folder, to be made at the first write."""
        self._use(self._planned())
        self.newest = loaded or self.newest

    def continue_folder(self, saved: Saved) -> None:
        """Go on in the folder of a file that has been loaded."""
        folder = saved.path.parent
        self._use(RunFolder(folder, is_new=False))
        self._rotating = [name for name in (saved.own or {}).get("rotating", []) if (folder / name).is_file()]
        self._loaded_step, self.newest = saved.step, saved.path

    def retire_best(self, target: str) -> None:
        """The folder's best model was picked by this former target, so the next best model must not replace it."""
        self._former_target = target

    def _planned(self) -> RunFolder:
        folder = RunFolder.planned(self._output_path(), self._settings.run_name)
        folder.path = self._ranks.gather(folder.path)[0]
        return folder

    def _output_path(self) -> Path:
        return Path(self._settings.output_path).expanduser().absolute()

    def _use(self, folder: RunFolder) -> None:
        self._folder.release()
        self._folder = folder
        self._rotating, self._loaded_step, self._former_target, self._is_checked = [], None, "", False

    def newest_run(self, fits: Callable[[Saved], bool]) -> Saved:
        """The newest checkpoint of the newest run with this run's name that fits."""
        output_path, name = self._output_path(), self._settings.run_name
        folders = runs_named(output_path, name)
        # Run All after a restart trains a little, and may save, before it reaches the load() cell.
        for folder in sorted(folders, key=lambda folder: folder in self._created):
            with contextlib.suppress(DamagedFile):
                if fits(open_checkpoint(folder, peek=True)):
                    saved = open_checkpoint(folder)
                    if folder != folders[0] and folders[0] in self._created:
                        with contextlib.suppress(OSError):
                            os.utime(folder / "config.json")  # so that the next restart also finds this one newest
                    return saved
        found = f"; these do not fit the model, or are damaged: {some(f.name for f in folders)}" if folders else ""
        raise CheckpointError(
            f"There is no run named {name!r} under {output_path} to load{found}. Pass load() a file or a run folder."
        )

    def check_writable(self, *, claims: bool) -> None:
        """Before training: find out now, not hours later, that the folder cannot be written or is another's."""
        if not self._is_checked:
            self._folder.check_writable()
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
            self._created.add(self.path)

    def release(self) -> None:
        self._folder.release()

    def checkpoint_path(self, step: int, path: PathLike | None) -> Path:
        """Where a checkpoint of this step goes, given the user's file or folder, if any."""
        name = f"checkpoint_{step}{self._settings.checkpoint_suffix}"
        if path is None:
            return self.path / name
        target = Path(path).expanduser().absolute()
        return target / name if target.is_dir() or os.fspath(path).endswith(("/", os.sep)) else target

    @property
    def best_path(self) -> Path:
        return self.path / f"best_model{self._settings.checkpoint_suffix}"

    def prepare(self) -> None:
        """Before a file is written into the folder."""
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
            self._remove([self.path / name for name in pruned])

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
                if settings.save_all_best or settings.checkpoint_suffix == ".pth":
                    copy_file(self.best_path, self.path / f"best_model_{step}{settings.checkpoint_suffix}")
                    if not settings.save_all_best:
                        self._remove([path for path in bests if first_step <= _number_in(path) < step])
            finally:
                self._folder.note_own_writes()

    def write_branch(self, contents: dict[str, Any]) -> Path:
        """Write under a name that is never pruned, moved or taken for the newest."""
        self.prepare()
        path = self.path / f"branch-{contents['step']}-{stamp()}{self._settings.checkpoint_suffix}"
        write_checkpoint(contents, path)
        return path

    def catch_up(self) -> None:
        """The run goes on from a file that it has loaded, so the folder's later files must not pass for its own."""
        if self._loaded_step is not None and (aside := self.set_aside(self._loaded_step)):
            self._notices.say(f"The run's later files were moved to {shown(aside)}.")

    def set_aside(self, step: int) -> Path | None:
        """Move the files from after `step` into a subfolder, and return that if there were any."""
        self._loaded_step = None
        if self._ranks.rank or not self._folder.exists:
            return None
        self.claim()
        later = self._folder.later_than(step)
        if not later:
            return None
        aside = self._new_subfolder(step)
        self._folder.move(later, aside)
        self._rotating = [name for name in self._rotating if (self.path / name).exists()]
        if self.newest in later:
            self.newest = None
        return aside

    def bring_back(self, source: Path, aside: Path | None, step: int) -> Path | None:
        """Undo `set_aside`. Files that are in the way join `aside`, which is returned."""
        self.claim()
        files = model_files(source)
        if in_the_way := [path for file in files if (path := self.path / file.name).exists()]:
            self._folder.move(in_the_way, aside := aside or self._new_subfolder(step))
        self._folder.move(files, self.path)
        with contextlib.suppress(OSError):
            source.rmdir()
        return aside

    def _new_subfolder(self, step: int) -> Path:
        return self.path / f"after-step-{step}-{stamp()}"

    def _write_config(self) -> None:
        """Each checkpoint holds the settings too, so a failure here must not stop one."""
        path = self.path / "config.json"
        try:
            if self._first_folder != self.path:
                self._bring_models_files()
            config = self._exporter.config_json()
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
        moved = self._exporter.move_named_files(source, self.path)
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

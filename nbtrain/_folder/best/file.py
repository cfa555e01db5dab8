"""The best model's file in a run's folder, with its numbered copies and the state of its data."""

import contextlib
import functools
import secrets
from pathlib import Path
from typing import Any

from nbtrain._config import TrainerConfig
from nbtrain._errors import CheckpointError, shown
from nbtrain._folder import long_history
from nbtrain._notices import Notices
from nbtrain.io._finding import folder_prefix, model_files
from nbtrain.io._folder import RunFolder, stamp
from nbtrain.io._format import DATA_FILE, DATA_KEY
from nbtrain.io._labels import label_of
from nbtrain.io._ledger import MODEL_FILE
from nbtrain.io._removing import remove
from nbtrain.io._writing import InUse, copy_file, write_checkpoint, write_plain


class BestFile:
    """The caller claims the folder before a write."""

    def __init__(self, folder: RunFolder, notices: Notices) -> None:
        self._folder, self._notices = folder, notices
        self.step: int | None = None  # of the model in the file, where that is known
        self._former_target = ""
        self._stand_in: Path | None = None  # for a file that could not be replaced

    def use(self, folder: RunFolder) -> None:
        """The run goes on in this folder. After a load, that may be the same one as before."""
        self._stand_in = self._stand_in if folder.path == self._folder.path else None
        self._folder, self.step, self._former_target = folder, None, ""

    def path(self, suffix: str) -> Path:
        return _best_model_in(self._folder.path, suffix)

    def newest_numbered(self) -> list[Path]:
        """One file, or none."""
        numbered = [path for path in model_files(self._folder.path) if path.name.startswith("best_model_")]
        return sorted(numbered, key=_number_in)[-1:]

    def retire(self, target: str) -> None:
        """The folder's best model was picked by this former target, so the next best model must not replace it."""
        self._former_target = target

    def write(self, contents: dict[str, Any], settings: TrainerConfig, first_step: int) -> None:
        """`first_step`: the run's first. Numbered best models from before it are another trainer's, and stay."""
        home, step, suffix = self._folder.path, contents["step"], settings.checkpoint_suffix
        path, numbered = self.path(suffix), home / f"best_model_{step}{suffix}"
        earlier = [one for one in model_files(home) if one.name.startswith("best_model")]
        if self._former_target:
            self._folder.move(earlier, home / f"best-by-{folder_prefix(self._former_target)}-{stamp()}")
            self._former_target = ""
        replaced = _data_file_of(path)
        try:
            former_stand_in, self._stand_in = self._stand_in, None
            self._replace(without_data(long_history.set_aside(contents, home), home), path, numbered)
            if former_stand_in and former_stand_in != self._stand_in and not settings.save_all_best:
                remove(former_stand_in)
            if self._stand_in is not None:
                return
            if DATA_FILE.fullmatch(replaced) and not settings.save_all_best:
                remove(home / replaced)
            if settings.save_all_best or suffix == ".pth":
                copy_file(path, numbered)
                for one in () if settings.save_all_best else earlier:
                    if first_step <= _number_in(one) < step:
                        remove(one)
        finally:
            self._folder.note_own_writes()

    def _replace(self, contents: dict[str, Any], path: Path, numbered: Path) -> None:
        """While another program holds the old file, the best model gets a numbered one."""
        try:
            write_checkpoint(contents, path)
        except InUse:
            write_checkpoint(contents, numbered)
            self._stand_in = numbered
            self._notices.once(
                f"Another program has {shown(path)} open. Until it is closed, better models are written as "
                "best_model_<step>."
            )
        self.step = None if self._stand_in else contents["step"]


def without_data(contents: dict[str, Any], home: Path) -> dict[str, Any]:
    """For a best model in this folder: the state of the data goes into a file of its own."""
    own = contents["nbtrain"]
    if any(own["data"] or ()) or own.get("data_of_ranks"):
        name = f"nbtrain-data-{secrets.token_hex(6)}.state"
        write_plain({"nbtrain": {key: own.get(key) for key in ("data", "data_of_ranks")}}, home / name)
        own.update({"data": None, "data_of_ranks": None, DATA_KEY: name})
    return contents


def _data_file_of(path: Path) -> str:
    with contextlib.suppress(CheckpointError):
        return label_of(path).data_file
    return ""


def _number_in(path: Path) -> int:
    """The step in a model file's name; -1 if it has none."""
    match = MODEL_FILE.fullmatch(path.name)
    return int(match["step"]) if match and match["step"] else -1


@functools.lru_cache(maxsize=16)  # every step() asks for it
def _best_model_in(folder: Path, suffix: str) -> Path:
    return folder / f"best_model{suffix}"
